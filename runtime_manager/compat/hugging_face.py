"""The private API of Hugging Face's `datasets`, which is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

# By the start of the name of the class that implements each.
_OF_THE_WHOLE = {
    "Take": "take",
    "Skip": "skip",
    "Repeat": "repeat",
    "BufferShuffled": "shuffle",
    "Cycling": "interleave_datasets",
    "RandomlyCycling": "interleave_datasets",
    "Step": "split_dataset_by_node",
}


def is_iterable_dataset(value: object) -> bool:
    package = sys.modules.get("datasets")  # The user may have a module of that name.
    return isinstance(value, getattr(package, "IterableDataset", ()))


def step_over_the_whole(dataset: Any) -> str | None:
    """The name of a call in its making that would mean something else for each shard alone."""
    if dataset._distributed:
        return "split_dataset_by_node"
    for step in _steps(dataset._ex_iterable):
        for start, name in _OF_THE_WHOLE.items():
            if type(step).__name__.startswith(start):
                return name
        if getattr(step, "with_indices", False):
            return "add_column, or map or filter with_indices"
        if getattr(step, "drop_last_batch", False):
            return "drop_last_batch"
    return None


def files_of(dataset: Any) -> list[str]:
    """The texts in the lists by which it is sharded, in order. For files, those are their paths."""
    arguments = (getattr(step, "kwargs", {}) for step in _steps(dataset._ex_iterable))
    lists = (each for given in arguments for each in given.values() if isinstance(each, list))
    return [each for items in lists for each in items if isinstance(each, str)]


def _steps(last: Any) -> Iterator[Any]:
    yield last
    earlier = [last.ex_iterable] if hasattr(last, "ex_iterable") else []
    for each in (*earlier, *getattr(last, "ex_iterables", ())):
        yield from _steps(each)
