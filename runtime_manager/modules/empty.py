"""`empty_parameters`: building a module whose parameters take no memory."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat.torch_tensors import swap_contents

# On meta they change nothing, and yet take most of the time in which a model is built.
_RANDOM_FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_"})
_SET_DATA = inspect.getattr_static(Tensor, "data").__set__


@contextlib.contextmanager
def empty_parameters() -> Iterator[None]:
    mode = _NewMemory()
    with nn.modules.module.register_module_parameter_registration_hook(mode.empty), mode:
        yield


class _NewMemory(TorchFunctionMode):
    """Notes what this thread allocates, since a parameter from before must keep its values."""

    def __init__(self) -> None:
        super().__init__()
        # Each has its stand-in on meta, so that parameters which share memory go on doing so.
        self._new: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]
        self._new = weakref.WeakKeyDictionary()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__name__", "") in _RANDOM_FILLS:
            first = args[0] if args else (kwargs or {}).get("tensor")
            if isinstance(first, Tensor) and first.is_meta:
                return first
        if func == _SET_DATA and args[0].is_meta and _storage(args[1]) is not None:
            swap_contents(args[0], args[1].detach().requires_grad_(args[0].requires_grad))
            return self._move_to_meta(args[0])
        result = func(*args, **(kwargs or {}))
        if (storage := _storage(result)) is not None and storage not in self._new:
            given = (*args, *(kwargs or {}).values())
            if not any(_storage(each) is storage for each in given):
                self._new[storage] = UntypedStorage(storage.nbytes(), device="meta")
        return result

    def empty(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        self._move_to_meta(parameter)

    def _move_to_meta(self, parameter: Tensor) -> None:
        """In place, since the constructor may hold the parameter elsewhere too."""
        if (storage := _storage(parameter)) is None or storage not in self._new:
            return
        layout = parameter.storage_offset(), parameter.shape, parameter.stride()
        on_meta = torch.empty(0, dtype=parameter.dtype, device="meta")
        on_meta.set_(self._new[storage], *layout).requires_grad_(parameter.requires_grad)
        swap_contents(parameter, on_meta)


def _storage(value: object) -> UntypedStorage | None:
    if isinstance(value, Tensor) and type(value) in (Tensor, nn.Parameter) and is_plain(value):
        return None if value.is_meta else value.untyped_storage()
    return None
