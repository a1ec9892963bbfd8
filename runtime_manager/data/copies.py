"""A copy of a shard for one reading, as each of torch's workers has a copy of its dataset.

A shard that keeps a position, or shuffles a list in place, would otherwise give samples that
depend on what this process has read before, and so on the workers and on any resume.
"""

from __future__ import annotations

import collections
import copy
import dis
import functools
import gc
import inspect
import re
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from runtime_manager.data.samplers import attributes
from runtime_manager.process import generators
from runtime_manager.process.seeding import derive_seed

_CONTAINERS = list, dict, set, collections.deque
_MOST_ITEMS = 2**20  # More are data, and not an order. Many shards may hold the same.
_DEPTH, _MOST_SEARCHED = 8, 1000
_COUNTER = re.compile(r"_*((cur|current)_)?(epoch|seed)(s|_count|_counter|_id|_idx|_index|_num)?")


def for_reading(value: Any, epoch: int, depth: int = 0) -> Any:
    """Copy a dataset, with the datasets, generators and small containers that it holds."""
    if type(value) in _CONTAINERS:
        if len(value) > _MOST_ITEMS:
            return value
        if type(value) is list and value and isinstance(value[0], IterableDataset):
            return [for_reading(each, epoch, depth + 1) for each in value]
        return value.copy()
    if type(value) is np.ndarray:
        return value.copy() if value.size <= _MOST_ITEMS else value
    if type(value) is Tensor:
        return value.clone() if value.is_cpu and value.numel() <= _MOST_ITEMS else value
    if generators.is_generator(value):
        return _for_epoch(value, epoch)
    is_dataset = isinstance(value, IterableDataset) or (not depth and hasattr(value, "__iter__"))
    if not (is_dataset and depth < _DEPTH and _can_be_copied(value)):
        return value
    new = object.__new__(type(value))
    vars(new).update({name: for_reading(x, epoch, depth + 1) for name, x in vars(value).items()})
    for name in _epoch_counters(type(value).__iter__) if not hasattr(value, "set_epoch") else ():
        if type(vars(new).get(name)) is int:
            vars(new)[name] += epoch
    return new


@functools.lru_cache(maxsize=64)
def _epoch_counters(method: Any) -> set[str]:
    """The attributes in which an `__iter__` counts, as by `self.epoch += 1`, to vary its order."""
    if (code := getattr(inspect.unwrap(method), "__code__", None)) is None:
        return set()
    stored = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return set(filter(_COUNTER.fullmatch, stored))


def _for_epoch(generator: Any, epoch: int) -> Any:
    """It would have gone on from one epoch to the next, so each later one gets another seed."""
    try:
        new = copy.deepcopy(generator)
    except NotImplementedError:  # The system's has no state.
        return generator
    if epoch:
        generators.seed_one(new, derive_seed(generators.state_of(new), epoch))
    return new


def _can_be_copied(value: object) -> bool:
    """Whether its attributes are all that it is, and nothing in them refers back to it."""
    kind = type(value)
    has_slots = any(vars(each).get("__slots__") for each in kind.__mro__)
    is_plain = kind.__new__ is object.__new__ and not (has_slots or hasattr(kind, "__del__"))
    if not (is_plain and attributes(value)):
        return False
    parts = [each for each in vars(value).values() if type(each) not in _CONTAINERS]
    for _ in range(3):  # As from a function, through its closure and a cell.
        parts = list(filter(_is_data, gc.get_referents(*parts)[:_MOST_SEARCHED]))
        if any(each is value for each in parts):
            return False
    return True


def _is_data(value: object) -> bool:
    is_globals = type(value) is dict and "__builtins__" in value
    return not (is_globals or isinstance(value, type | ModuleType))
