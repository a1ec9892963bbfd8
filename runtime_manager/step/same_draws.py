"""Warning of ranks that train on the same random numbers, step after step.

That happens where a model trains outside any batch, so that it draws from the shared streams. The
ranks count themselves in the store, since no rank may wait for the sake of a warning.
"""

from __future__ import annotations

import itertools
import logging

import torch.distributed as dist

from runtime_manager.comm import Communicator
from runtime_manager.process.generators import States
from runtime_manager.process.seeding import derive_seed
from runtime_manager.process.streams import streams

logger = logging.getLogger("runtime_manager")

_PERIOD, _WATCHED = 20, 4  # The last so many steps of each period are watched.
_WARNING = (
    "All ranks draw the same random numbers in step after step, so they would repeat each other's "
    "dropout, noise and augmentations. The model trains outside any batch of data_loader or "
    "accumulate, which would give each its own. Use those, or set seed_per_rank=True. If the ranks "
    "are meant to draw alike, set seed_per_rank=False."
)


class SameDraws:
    """Follows the steps of one model."""

    def __init__(self, comm: Communicator, name: str) -> None:
        self._comm, self._name = comm, name
        self._steps, self._trained = 0, streams.trained
        self._seen: list[States] = []
        self._key = ""  # Under which the ranks count, once this one has.

    def note_step(self) -> None:
        self._steps += 1
        left = -self._steps % _PERIOD
        if self._key and not left:
            key, self._key = self._key, ""
            if self._comm.rank == 0 and _store().add(key, 0) == self._comm.size:
                logger.warning(_WARNING)
        if left >= _WATCHED or streams.has_looked_for_same_draws or not streams.seeds_training:
            self._trained = streams.trained
            self._seen.clear()
        elif self._trained == streams.trained and not streams.is_in_batch:
            self._seen.append(streams.shared())
            if len(self._seen) == _WATCHED:
                self._count_if_drawn()

    def _count_if_drawn(self) -> None:
        pairs = list(itertools.pairwise(self._seen))
        drawn = [v for name, v in pairs[-1][1].items() if all(a[name] != b[name] for a, b in pairs)]
        if drawn:
            streams.note_look_for_same_draws()
            self._key = f"runtime_manager/{self._name}/draws/{derive_seed(drawn)}"
            _store().add(self._key, 1)


def _store() -> dist.Store:
    assert dist.group.WORLD is not None
    return dist.group.WORLD.get_group_store()
