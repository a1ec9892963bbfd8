"""The batch sampler that hands one rank's indices to torch's DataLoader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from runtime_manager.data.order import Batching, Permutation
from runtime_manager.process import seeding

_AT_ONCE = 8192  # Samples to look up together, which spreads the cost of a call of NumPy.


class Position(NamedTuple):
    """How far a loader has come. Its fields are the keys of the stored state."""

    epoch: int
    samples: int  # Handed out in this epoch, by all ranks together.
    length: int
    seed: int
    shuffle: bool


class BatchSampler:
    """Yields this rank's batches of indices, from the position given to `seek`."""

    def __init__(self, batching: Batching, position: Position, for_workers: bool) -> None:
        self._batching = batching
        self._position = position
        self._for_workers = for_workers

    def seek(self, position: Position) -> None:
        self._position = position

    def __iter__(self) -> Iterator[list[int]]:
        epoch, samples, length, seed, shuffle = self._position
        permutation = Permutation(length, seed, epoch) if shuffle else None
        epoch_seed = seeding.derive_seed("workers", seed, epoch, length)
        for starts, share, batches in self._batching.steps(samples, length):
            at_once = _AT_ONCE // (len(share) or 1) + 1
            for several in (starts[at : at + at_once] for at in range(0, len(starts), at_once)):
                positions = np.add.outer(as_array(several), as_array(share))
                indices = positions if permutation is None else permutation(positions)
                for start, own in zip(several, indices.tolist(), strict=True):
                    for batch in batches:
                        if self._for_workers:
                            stream = start + share.start + batch.start
                            yield _SeedingIndices(
                                own[batch], seeding.seed_for_rank(epoch_seed, stream)
                            )
                        else:
                            yield own[batch]


def as_array(numbers: range) -> NDArray[np.int64]:
    """NumPy would read a range one number at a time."""
    return np.arange(numbers.start, numbers.stop, numbers.step, dtype=np.int64)


class _SeedingIndices(list[int]):
    """Indices that seed the worker which unpickles them, just before it reads those samples.

    A seed for each batch makes a resumed run draw what an unbroken one would, which a seed for
    each worker cannot. A wrapper around the dataset could seed too, but would stand in its place
    in `get_worker_info()`.
    """

    def __init__(self, indices: list[int], seed: int) -> None:
        super().__init__(indices)
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._seed)


def _seed_worker(indices: list[int], seed: int) -> list[int]:
    if get_worker_info() is not None:
        seeding.seed_cpu(seed)
    return indices
