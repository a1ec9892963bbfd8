"""Noticing that the user has changed a dataset, without reading or copying all of it."""

from __future__ import annotations

from collections.abc import Iterable
from types import ModuleType
from typing import Any

from runtime_manager import nested
from runtime_manager.data.samplers import attributes, some_items


def outline(values: Iterable[Any], *, trusts_set_epoch: bool) -> object:
    """Something that is equal to an earlier one, unless the values have changed since."""
    seen: set[int] = set()

    def of(value: Any, depth: int) -> object:
        if type(value) in nested.SCALARS:
            return value
        if not trusts_set_epoch and hasattr(type(value), "set_epoch"):  # It may change anything.
            return object()
        if not depth or id(value) in seen or isinstance(value, type | ModuleType):
            return id(value)
        seen.add(id(value))
        if (parts := some_items(value)) is None:
            parts = list(attributes(value).values())
        return id(value), [of(each, depth - 1) for each in parts]

    return [of(each, 8) for each in values]
