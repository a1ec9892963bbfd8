"""The classes that a state holds, which decide what a load builds and what a save warns of."""

from __future__ import annotations

import functools
import logging
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from runtime_manager import nested
from runtime_manager.checkpoint import per_rank
from runtime_manager.checkpoint.entries import Entry, attributes_of
from runtime_manager.checkpoint.trust import Trust, classes_in
from runtime_manager.data import DistributedLoader
from runtime_manager.errors import list_names
from runtime_manager.state.leaves import has_state

logger = logging.getLogger("runtime_manager")


def held_by(values: Sequence[Any]) -> set[Any]:
    """Those of the objects in `values`, in their attributes, and in their state dicts."""
    asked = [each for each in values if has_state(each) and not per_rank.is_iterable(each)]
    asked += [each for each in values if isinstance(each, DistributedLoader)]
    return classes_in([*values, *(each.state_dict() for each in asked)], _open)


def _open(value: Any) -> nested.Children | None:
    if isinstance(value, DistributedLoader):  # Its dataset is no part of the state.
        return None
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return nested.LIST, (), list(value.flat)
    found = attributes_of(value)
    if not isinstance(value, dict | list | tuple | set | frozenset | deque):
        return found
    inside = nested.children(value) or (nested.LIST, (), ())
    factory = getattr(value, "default_factory", None) if isinstance(value, dict) else None
    return nested.LIST, (), [*inside[1], *inside[2], *(found[2] if found else ()), factory]


class HeldClasses:
    """What a job's loads have held, which its next start will hold again."""

    def __init__(self) -> None:
        self._at_load: dict[str, set[Any]] = {}  # For each plain value, since a load replaces it.
        self._trusts_all = False
        self._warned: set[str] = set()

    def note_load(self, entries: Sequence[Entry], weights_only: bool) -> None:
        self._trusts_all |= not weights_only
        for entry in entries:
            if entry.name not in self._at_load and not has_state(entry.value):
                self._at_load[entry.name] = held_by([entry.value])

    def trust_of_next_load(self, entries: Sequence[Entry]) -> Trust:
        return Trust(functools.partial(self._held, entries))

    def _held(self, entries: Sequence[Entry]) -> set[Any]:
        known = [self._at_load[e.name] for e in entries if e.name in self._at_load]
        return held_by([e.value for e in entries if e.name not in self._at_load]).union(*known)

    def warn_of(self, refused: Collection[str]) -> None:
        if not self._trusts_all and (new := sorted({*refused} - self._warned)):
            self._warned.update(new)
            logger.warning(
                "save_checkpoint has saved %s, which load_checkpoint will refuse unless you pass "
                "weights_only=False. Save plain values or dataclasses in its place, or have an "
                "object of each such class in the state when you load.",
                list_names(new),
            )
