"""The batch sampler that hands one rank's indices to torch's DataLoader."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from runtime_manager import seeding
from runtime_manager.data.order import Batching, Permutation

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
        batching = self._batching
        batches = (batch for _, step in batching.steps(samples, length) for batch in step)
        size = batching.micro_size or -(-batching.global_size // batching.world_size)
        while several := list(itertools.islice(batches, _AT_ONCE // size + 1)):
            indices: Iterator[int] = itertools.chain.from_iterable(several)
            if permutation is not None:
                indices = iter(permutation(np.fromiter(indices, np.int64)).tolist())
            for batch in several:
                own = list(itertools.islice(indices, len(batch)))
                if self._for_workers:
                    own = _SeedingIndices(own, seeding.seed_for_rank(epoch_seed, batch.start))
                yield own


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
