"""Telling tensors by their memory, since a state dict has other objects than its module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat.torch_tensors import local_tensor


def is_stored_as_tensor(leaf: object) -> bool:
    """Whether torch can read this leaf into a tensor in place. Any other is pickled."""
    return isinstance(leaf, DTensor) or (type(leaf) in (Tensor, nn.Parameter) and is_plain(leaf))  # type: ignore[arg-type]


def memory_of(tensor: Tensor) -> Hashable:
    """A value that tensors share if they are the same elements, as tied or detached ones are."""
    local = local_tensor(tensor)
    reading = local.dtype, local.is_conj(), local.is_neg()
    return local.untyped_storage(), local.storage_offset(), local.shape, local.stride(), *reading


def memories(values: Iterable[Any]) -> set[Hashable]:
    return {memory_of(each) for each in values if is_stored_as_tensor(each)}


def is_among(value: Any, memory: set[Hashable]) -> bool:
    return is_stored_as_tensor(value) and memory_of(value) in memory


class Tie(NamedTuple):
    """What a tensor shared at a save.

    Attributes:
        storage: The key of the first tensor with the same storage.
        elements: That of the first with the very same elements.
        owner: The name of an object in the state that has that storage too, if there is one.
    """

    storage: str
    elements: str
    owner: str = ""

    @classmethod
    def none(cls, key: str) -> Tie:
        return cls(key, key)


class Ties:
    """Finds those of a save. `of_objects` gives each object's name with each part of its state."""

    def __init__(self, of_objects: Callable[[], Iterable[tuple[str, Any]]]) -> None:
        self._of_objects = of_objects
        self._first: dict[Hashable, str] = {}

    def find(self, key: str, tensor: Tensor) -> Tie:
        storage = local_tensor(tensor).untyped_storage()
        firsts = (self._first.setdefault(each, key) for each in (storage, memory_of(tensor)))
        return Tie(next(firsts), next(firsts), self._owners.get(storage, ""))

    @functools.cached_property
    def _owners(self) -> dict[Hashable, str]:
        tensors = (pair for pair in self._of_objects() if is_stored_as_tensor(pair[1]))
        return {local_tensor(each).untyped_storage(): name for name, each in tensors}
