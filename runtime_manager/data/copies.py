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
import itertools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from runtime_manager import nested
from runtime_manager.data.samplers import attributes
from runtime_manager.process import generators
from runtime_manager.process.seeding import derive_seed

_CONTAINERS = list, tuple, dict, set, collections.deque
# Of one copy. More are data, and not an order, and many shards may hold the same.
_MOST_ITEMS, _MOST_PARTS = 2**21, 4096
_DEPTH, _MOST_SEARCHED = 8, 1000
_COUNTER = re.compile(r"_*((cur|current)_)?(epoch|seed)(s|_count|_counter|_id|_idx|_index|_num)?")


class Copier:
    def __init__(self, shards: Any) -> None:
        self._shards = shards

    def copy(self, number: int, epoch: int) -> Any:
        """That shard, with the datasets, generators and small containers that it holds."""
        shard = self._shards[number]
        if type(shard) in _CONTAINERS and not any(map(_is_dataset, itertools.islice(shard, 16))):
            return shard if len(shard) > _MOST_ITEMS else copy.copy(shard)  # It holds samples.

        def variant(generator: object) -> int:
            return 0 if self._first_holders.get(id(generator), number) == number else number

        return _Copy(epoch, variant).of(shard)

    @functools.cached_property
    def _first_holders(self) -> dict[int, int]:
        """By a generator's id, the first shard that has it, whose draws no other may repeat."""
        holders: dict[int, int] = {}
        for number, shard in enumerate(self._shards):
            for each in nested.parts(shard, functools.partial(_held, shard)):
                if generators.is_generator(each):
                    holders.setdefault(id(each), number)
        return holders


def _held(shard: Any, value: Any) -> nested.Children | None:
    held = attributes(value) if value is shard or _is_dataset(value) else None
    is_small = type(value) in _CONTAINERS and len(value) <= _MOST_PARTS
    return nested.children(held or value) if held or is_small else None


def _is_dataset(value: object) -> bool:
    return isinstance(value, IterableDataset)


class _Copy:
    """`variant` gives what sets a generator's copy apart from other shards' copies of it, or 0."""

    def __init__(self, epoch: int, variant: Callable[[Any], int]) -> None:
        self._epoch, self._variant = epoch, variant
        self._items, self._parts = _MOST_ITEMS, _MOST_PARTS  # That may yet be copied.
        self._made: dict[int, Any] = {}

    def of(self, value: Any, depth: int = 0) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = self._new(value, depth) if depth < _DEPTH else value
        return self._made[id(value)]

    def _new(self, value: Any, depth: int) -> Any:
        if type(value) in _CONTAINERS:
            return self._container(value, depth) if self._fits(len(value)) else value
        if type(value) is np.ndarray:
            return value.copy() if self._fits(value.size) else value
        if type(value) is Tensor:
            is_plain = value.is_cpu and not (value.is_nested or value.requires_grad)
            return value.clone() if is_plain and self._fits(value.numel()) else value
        if generators.is_generator(value):
            return self._generator(value)
        is_dataset = _is_dataset(value) or (not depth and hasattr(value, "__iter__"))
        return self._dataset(value, depth) if is_dataset and _can_be_copied(value) else value

    def _fits(self, count: int) -> bool:
        self._items -= count * (fits := count <= max(self._items, 1024))
        return fits

    def _container(self, value: Any, depth: int) -> Any:
        kind, items = type(value), value.values() if type(value) is dict else value
        is_searched = len(value) <= self._parts or _is_dataset(next(iter(items), None))
        if kind not in (list, tuple, dict) or not is_searched or nested.are_scalars(items):
            return copy.copy(value)
        self._parts -= len(value)
        new = [self.of(each, depth + 1) for each in items]
        return dict(zip(value, new, strict=True)) if kind is dict else kind(new)

    def _dataset(self, value: Any, depth: int) -> Any:
        held = {name: self.of(each, depth + 1) for name, each in vars(value).items()}
        counts = self._epoch and not hasattr(value, "set_epoch")
        for name in _epoch_counters(type(value).__iter__) if counts else ():
            if type(count := held.get(name)) is int:  # A seed may go up with each sample.
                anew = derive_seed(count, self._epoch) % 2**31
                held[name] = anew if "seed" in name else count + self._epoch
        vars(new := object.__new__(type(value))).update(held)
        return new

    def _generator(self, generator: Any) -> Any:
        """It would have gone on from one epoch to the next, so each later one gets another seed."""
        try:
            new = copy.deepcopy(generator)
        except NotImplementedError:  # The system's has no state.
            return generator
        if (variant := self._variant(generator)) or self._epoch:
            generators.seed_one(new, derive_seed(generators.state_of(new), self._epoch, variant))
        return new


@functools.lru_cache(maxsize=64)
def _epoch_counters(method: Any) -> set[str]:
    """The attributes in which an `__iter__` counts, as by `self.epoch += 1`, to vary its order."""
    if (code := getattr(inspect.unwrap(method), "__code__", None)) is None:
        return set()
    stored = (each.argval for each in dis.get_instructions(code) if each.opname == "STORE_ATTR")
    return set(filter(_COUNTER.fullmatch, stored))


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
