"""The private API of Hugging Face's `datasets`, which is never imported here."""

from __future__ import annotations

import sys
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
    pending = [dataset._ex_iterable]
    while pending:
        step = pending.pop()
        for start, name in _OF_THE_WHOLE.items():
            if type(step).__name__.startswith(start):
                return name
        if getattr(step, "with_indices", False):
            return "add_column, or map or filter with_indices"
        pending += getattr(step, "ex_iterables", [])
        pending += [step.ex_iterable] if hasattr(step, "ex_iterable") else []
    return None
