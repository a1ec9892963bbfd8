"""Put a module on this rank's device with the source rank's weights, from meta too."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from runtime_manager.cluster import require_device
from runtime_manager.comm import Lockstep, autograd, lockstep
from runtime_manager.compat.torch_modules import convert_tensors, unsaved
from runtime_manager.errors import MismatchError, PlacementError
from runtime_manager.modules.memory import relocate
from runtime_manager.modules.non_dense import is_non_dense
from runtime_manager.modules.source import Filling, Source
from runtime_manager.modules.state import copying_state, overwrite
from runtime_manager.nested import label_of
from runtime_manager.state.inventory import (
    Cast,
    ModuleTensor,
    describe,
    distinct,
    put_back,
    refuse_unfillable,
    registered,
)

_Module = TypeVar("_Module", bound=nn.Module)


@lockstep
def place_module(
    call: Lockstep,
    module: _Module,
    *,
    dtype: torch.dtype | None,
    cast_buffers: bool | None,
    device: torch.device | str | int | None,
    filling: Filling,
    name: str | None,
) -> _Module:
    """Move and cast `module`. With stored weights or a meta tensor, make all ranks' alike."""
    _check_cast(dtype, cast_buffers)
    target = call.comm.device if device is None else _check_device(device, call.comm.device)
    source = Source(call, module, filling)
    cast = Cast(dtype, _uncast_buffers(module, cast_buffers))
    if not source.must_fill:
        _move(module, target, cast)
        return module

    entries = source.tensors()
    call.require_same("name", f"name={name!r}")
    call.require_same_tensors(describe(entries, cast), source.rank)
    with source.filling(entries) as (entries, undo):
        relocate(
            entries,
            lambda e: (source.device_for(e, target), cast.dtype_for(e.tensor, e.kind)),
            undo,
        )
        overwrite(call, source.sent(entries), source.rank)
    for submodule in module.modules():
        if isinstance(submodule, nn.RNNBase):
            submodule.flatten_parameters()  # cuDNN wants its weights in one block
    return module


@lockstep
def broadcast_parameters(
    call: Lockstep, target: nn.Module | Tensor | Iterable[Tensor], *, src: int, key: object
) -> None:
    """Overwrite a module's state, a tensor, or several, with `src`'s."""
    src = call.comm.require_rank("src", src)
    if not isinstance(target, nn.Module):
        entries = _entries_of(target)
        _check_broadcast(call, entries, src)
        overwrite(call, entries, src)
        return
    entries = registered(target)
    _check_broadcast(call, [entry for entry in entries if not is_non_dense(entry.tensor)], src)
    with copying_state(call, target, entries, src, mismatch=MismatchError):
        overwrite(call, entries, src)


def _check_broadcast(call: Lockstep, entries: list[ModuleTensor], src: int) -> None:
    refuse_unfillable(entries)
    for entry in entries:
        if entry.tensor.is_meta:
            raise PlacementError(
                f"{entry.name!r} is on meta, and has no memory to overwrite. Use place_module."
            )
    call.require_same("src", f"src={src}")
    call.require_same_tensors(describe(entries), src, MismatchError)


def _entries_of(target: object) -> list[ModuleTensor]:
    if isinstance(target, Tensor):
        named = {"target": target}
    elif isinstance(target, Mapping):
        named = {f"target[{label_of(key)}]": value for key, value in target.items()}
        if len(named) != len(target):
            raise TypeError(
                "target has different keys that print alike, so they cannot be matched."
            )
    elif isinstance(target, Iterable) and not isinstance(target, (set, frozenset)):
        named = {f"target[{index}]": value for index, value in enumerate(target)}
    else:  # a set too: its order differs from rank to rank
        raise TypeError(
            "target must be a module, a tensor or an ordered iterable of tensors, "
            f"not a {type(target).__name__}."
        )
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(value).__name__}.")
    return distinct((name, autograd.wait(tensor), "tensor") for name, tensor in named.items())


@torch.inference_mode(False)  # Tensors made in inference mode could never be trained.
@torch.no_grad()
def _move(module: nn.Module, device: torch.device, cast: Cast) -> None:
    entries = registered(module)
    buffers = {id(entry.tensor) for entry in entries if entry.kind == "buffer"}
    tied = [entry for entry in entries if entry.kind == "buffer" and len(entry.names) > 1]

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(cast.dtype_for(tensor, "buffer" if id(tensor) in buffers else "parameter"))

    if cast.dtype is None or not (cast.kept or any(e.tensor.is_complex() for e in entries)):
        module.to(device=device, dtype=cast.dtype)  # The module may have its own `to`.
    else:
        convert_tensors(module, convert)
        module.to(device=device)
    if tied:  # `Module.to` gives each name its own copy
        put_back(
            module, [ModuleTensor(e.names, module.get_buffer(e.names[0]), e.kind) for e in tied]
        )


def _check_cast(dtype: object, cast_buffers: object) -> None:
    if not isinstance(cast_buffers, bool | None):
        raise TypeError(f"cast_buffers must be True, False or None, not {cast_buffers!r}.")
    if dtype is None:
        return
    if not isinstance(dtype, torch.dtype) or not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"dtype must be a floating-point or complex torch.dtype, not {dtype!r}.")


def _uncast_buffers(module: nn.Module, cast_buffers: bool | None) -> frozenset[int]:
    left_out = unsaved(module) if cast_buffers is None else ()
    floats = (id(x) for x in module.buffers() if x.is_floating_point() or x.is_complex())
    return frozenset(each for each in floats if cast_buffers is False or each in left_out)


def _check_device(device: torch.device | str | int, own: torch.device) -> torch.device:
    if str(device) == own.type:  # Torch would take the current one, which is a thread's own.
        return own
    return require_device(device)
