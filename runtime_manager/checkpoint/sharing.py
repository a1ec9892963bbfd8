"""Which of a load's tensors share memory, so that filling one would change another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from runtime_manager.checkpoint import modules
from runtime_manager.checkpoint.memory import is_stored_as_tensor
from runtime_manager.compat.torch_tensors import local_tensor
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import Kind, ModuleTensor, overlapping


class Sharing:
    """For one load.

    Args:
        plain: The tensors in its plain values, each with what names its storage at the save.
        of_objects: Returns those that it loads through modules, optimizers and other objects, each
            after its object's name.

    Attributes:
        generators: By a generator's id, the state that it gets.
    """

    def __init__(
        self, plain: list[tuple[str, Any]], of_objects: Callable[[], Iterable[tuple[str, Any]]]
    ) -> None:
        self.generators: dict[int, Any] = {}
        self._plain, self._of_objects = plain, of_objects
        self._newly_shared, self._owners = self._look()

    def _look(self) -> tuple[set[int], dict[int, set[str]]]:
        held = self._of_objects() if self._plain else ()
        kinds: dict[Kind, Iterable[tuple[str, Any]]] = {"tensor": self._plain, "parameter": held}
        listed = [
            ModuleTensor([name], local_tensor(each), kind)
            for kind, pairs in kinds.items()
            for name, each in pairs
            if is_stored_as_tensor(each)
        ]
        newly_shared, owners = set[int](), dict[int, set[str]]()
        for group in (each for each in overlapping(listed) if len(each) > 1):
            ids = [id(each.tensor) for each in group]
            if names := {each.name for each in group if each.kind == "parameter"}:
                owners |= dict.fromkeys(ids, names)
            elif len({each.name for each in group}) > 1:
                newly_shared.update(ids)
        return newly_shared, owners

    def is_newly_shared(self, tensor: Tensor) -> bool:
        """Whether it shares memory with a plain value from which it was apart at the save."""
        return id(local_tensor(tensor)) in self._newly_shared

    def owners_of(self, tensor: Tensor) -> set[str]:
        """The names of the objects with which it shares memory."""
        return self._owners.get(id(local_tensor(tensor)), set())

    def is_still_of_object(self, tensor: Tensor) -> bool:
        """Ask once the objects have been loaded."""
        return id(local_tensor(tensor)) in self._with_loaded_objects

    @functools.cached_property
    def _with_loaded_objects(self) -> set[int]:
        return set(self._look()[1])

    def is_of_module(self, value: Any) -> bool:
        """Whether this has the memory of any module's parameter or buffer, as in a state dict."""
        if isinstance(value, Tensor) and nn.parameter.is_lazy(value):
            return True
        return _storage_of(value) in self._of_modules

    @functools.cached_property
    def _of_modules(self) -> set[Hashable]:
        """It takes a search of all objects, so most loads never ask."""
        roots = modules.in_process()
        held = (x for m in roots for x in (*wrappers.parameter_names(m).values(), *m.buffers()))
        return set(map(_storage_of, held)) - {None}


def _storage_of(value: Any) -> Hashable:
    if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
        return None
    local = local_tensor(value)
    is_dense = local.layout is torch.strided and not local.is_nested
    return local.untyped_storage() if is_dense else None
