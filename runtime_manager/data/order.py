"""A loader's position, and the order of an epoch's indices."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 10
_SHORTEST_SIDE = 8  # A narrower network mixes badly.
_AT_ONCE = 8192  # Samples to look up together, which spreads the cost of a call of NumPy.


class Position(NamedTuple):
    """How far a loader has come. Its fields but the last are keys of the stored state."""

    epoch: int
    samples: int  # Handed out in this epoch, by all ranks together. For a batch sampler, batches.
    length: int  # The dataset's, when the epoch began.
    seed: int
    shuffle: bool
    step: int
    run_seed: int
    number: int  # Among the loaders since the streams were seeded.
    progress: Any = None  # A stream's.


class Order(Protocol):
    """The items of one epoch: indices, or a batch sampler's lists of them."""

    def reach(self, stop: int) -> int:
        """`stop`, or the number of items if there are fewer."""

    def take(self, start: int, stop: int) -> list[Any]: ...

    def forget_before(self, start: int) -> None: ...


class IndexedOrder:
    def __init__(self, position: Position) -> None:
        self._length = length = position.length
        is_shuffled = position.shuffle
        self._shuffle = Permutation(length, position.seed, position.epoch) if is_shuffled else None
        self._start, self._block = 0, np.arange(0)

    def reach(self, stop: int) -> int:
        return min(stop, self._length)

    def take(self, start: int, stop: int) -> list[Any]:
        if self._shuffle is None:
            return list(range(start, stop))
        if start < self._start or stop > self._start + len(self._block):
            positions = np.arange(start, self.reach(max(stop, start + _AT_ONCE)), dtype=np.int64)
            self._start, self._block = start, self._shuffle(positions)
        return list(self._block[start - self._start : stop - self._start].tolist())

    def forget_before(self, start: int) -> None:
        pass


class Permutation:
    """A seeded shuffle of `range(length)` that can be read at any position.

    It is a Feistel network over the smallest square that holds `length`. Unlike `randperm` it
    costs no time or memory for the positions of other ranks, or for those before a resume.
    Checkpoints store only a position in it, so it must never change. NumPy promises that of
    `RandomState`, and of none of its other generators.
    """

    def __init__(self, length: int, seed: int, epoch: int) -> None:
        self._length = length
        self._side = side = max(math.isqrt(length) + 1, _SHORTEST_SIDE)
        random = np.random.RandomState([seed, epoch])
        self._tables = random.randint(side, size=(_ROUNDS, side), dtype=np.int64)

    def __call__(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        left, right = np.divmod(positions, self._side)
        for table in self._tables:
            left, right = right, (left + table[right]) % self._side
        indices: NDArray[np.int64] = left * self._side + right
        if (outside := indices >= self._length).any():  # Follow their cycles back into the range.
            indices[outside] = self(indices[outside])
        return indices
