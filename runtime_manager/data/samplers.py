"""What a user's sampler holds: other samplers, generators, and data that drawing may change."""

from __future__ import annotations

import collections
import copy
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from runtime_manager import nested
from runtime_manager.process import generators
from runtime_manager.state.leaves import has_state

_DEPTH, _ITEMS = 4, 16


def nested_samplers(sampler: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """It and those that it wraps, as torch's `BatchSampler` does, each with the way to it."""
    yield path, sampler
    for name, each in _held(sampler) if path.count(".") < _DEPTH else ():
        if hasattr(type(each), "__iter__") and not hasattr(type(each), "__getitem__"):
            yield from nested_samplers(each, f"{path}{name}.")


def _held(sampler: Any) -> Iterator[tuple[str, Any]]:
    """Its attributes, and the objects in those that are lists or dicts of such."""
    for name, value in attributes(sampler).items():
        yield name, value
        items = value.values() if isinstance(value, dict) else value
        if isinstance(value, dict) or type(value) in (list, tuple):
            for index, each in enumerate(itertools.takewhile(_is_object, items)):
                yield f"{name}[{index}]", each


def _is_object(value: Any) -> bool:
    return isinstance(value, (*generators.KINDS, Iterable)) and not hasattr(
        type(value), "__getitem__"
    )


def attributes(value: object) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


def some_items(value: Any) -> list[Any] | None:
    """A few from all over a list, a tensor or the like, or the first of a dict."""
    if isinstance(value, dict | collections.deque):
        items = value.values() if isinstance(value, dict) else value
        return list(itertools.islice(items, 4 * _ITEMS))
    if type(value) in (list, tuple):
        return list(value[:: len(value) // _ITEMS + 1])
    is_tensor = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    if not (type(value) is np.ndarray or (is_tensor and not value.is_nested)):
        return None
    if 0 in value.shape:
        return []
    while value.ndim > 1:
        value = value[:, value.shape[1] // 2]
    return list(value[:: len(value) // _ITEMS + 1].tolist()) if value.ndim else [value.item()]


def data_of(sampler: Any) -> str:
    """Enough of its attributes to show a counter or a shuffle, unless it has a `state_dict`."""
    found = [
        (path, name, plain)
        for path, each in nested_samplers(sampler)
        if not has_state(each)
        for name, value in attributes(each).items()
        if not ("epoch" in name and hasattr(each, "set_epoch"))
        and (plain := _plain(value)) is not None
    ]
    return repr(found)


def _plain(value: Any, depth: int = 3) -> Any:
    if depth and (items := some_items(value)) is not None:
        return [_plain(each, depth - 1) for each in items]
    return value if type(value) in nested.SCALARS or isinstance(value, np.generic) else None


def entries(sampler: Any) -> dict[str, Any]:
    """Those of its `state_dict`, if it has one."""
    states = _with_states(sampler)
    return {f"{path}{key}": value for path, _, state in states for key, value in state.items()}


def outline_entries(sampler: Any) -> set[tuple[str, str]]:
    return {(key, repr(_plain(value))) for key, value in entries(sampler).items()}


def set_entries(sampler: Any, values: dict[str, Any]) -> None:
    values = copy.deepcopy(values)
    for path, each, state in _with_states(sampler) if values else ():
        each.load_state_dict({key: values.get(f"{path}{key}", old) for key, old in state.items()})


def _with_states(sampler: Any) -> Iterator[tuple[str, Any, dict[Any, Any]]]:
    for path, each in nested_samplers(sampler):
        if has_state(each) and isinstance(state := each.state_dict(), dict):
            yield path, each, state


def generator_states(sampler: Any) -> dict[str, Any]:
    return {path: generators.state_of(generator) for path, generator in _generators(sampler)}


def set_generators(sampler: Any, states: dict[str, Any]) -> None:
    """One that the sampler makes only later, as in `set_epoch`, needs no state."""
    for path, generator in _generators(sampler):
        if path in states:
            generators.set_state(generator, states[path])


def _generators(sampler: Any) -> Iterator[tuple[str, Any]]:
    methods: Any = np.random.rand, random.random
    global_ones = {id(torch.default_generator), *(id(each.__self__) for each in methods)}
    for path, each in nested_samplers(sampler):
        for name, value in _held(each):
            if generators.is_generator(value) and id(value) not in global_ones:
                yield path + name, value
