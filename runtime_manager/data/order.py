"""The order of an epoch, and how it is cut into steps and shares. Nothing here communicates."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_manager.comm.sharding import bounds

_ROUNDS = 10
_SHORTEST_SIDE = 8  # A narrower network mixes badly.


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


class Steps(NamedTuple):
    """Consecutive steps of one size."""

    starts: range  # The position at which each begins.
    share: range  # This rank's offsets from there.
    batches: list[slice]  # Of the share.


@dataclass(frozen=True)
class Batching:
    """The rules that cut an epoch's positions into steps, and each step into a rank's batches."""

    global_size: int
    micro_size: int | None
    drop_last: bool
    rank: int
    world_size: int

    def count(self, samples: int) -> int:
        """The number of steps that so many samples make."""
        full, rest = divmod(samples, self.global_size)
        fewest = self.world_size if self.micro_size is None else 1
        return full + (rest >= fewest and not self.drop_last)

    def steps(self, start: int, length: int) -> list[Steps]:
        """The steps from position `start` on: the full ones, then a last one of any size."""
        size, count = self.global_size, self.count(length - start)
        if self.drop_last or not count:
            return [self._cut(start, size, count)]
        last = start + size * (count - 1)
        return [self._cut(start, size, count - 1), self._cut(last, length - last, 1)]

    def _cut(self, start: int, size: int, count: int) -> Steps:
        share = range(*bounds(size, self.rank, self.world_size))
        micro = self.micro_size or size
        batches = [slice(at, at + micro) for at in range(0, len(share), micro)]
        return Steps(range(start, start + size * count, size), share, batches)

    def require_no_empty_share(self, samples: int, what: str) -> None:
        if self.micro_size is None and samples < self.world_size:
            raise ValueError(
                f"{what} has {samples} samples, too few to give each of {self.world_size} ranks a "
                "batch. Pass micro_batch_size, with which a rank's share may be empty, or use "
                "fewer ranks."
            )
