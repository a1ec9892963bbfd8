"""The private API of torch's DataLoader."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

_queues: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()


def hide_worker_info() -> None:
    """Make `get_worker_info()` None in this worker, so that no dataset splits itself again."""
    worker._worker_info = None


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """`iter(loader)`, whose workers end at once even if it is dropped in a cycle.

    The collector would close their queues first, and torch would then wait 5 s for each worker.
    """
    batches = iter(loader)
    if queues := getattr(batches, "_index_queues", None):
        _queues[batches] = queues
    return batches
