"""Give tensors new memory in place: off meta, on another device or in another dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm.tensors import is_expanded
from runtime_manager.compat.torch_tensors import is_dtensor, local_tensor, swap_contents
from runtime_manager.state.inventory import ModuleTensor, extent, overlapping

Target = tuple[torch.device, torch.dtype]


def relocate(
    entries: Iterable[ModuleTensor], target: Callable[[ModuleTensor], Target], undo: ExitStack
) -> None:
    """Bring each tensor to its target, keeping its identity and the memory that it shares.

    A meta tensor gets uninitialised memory, so closing `undo` sends it back to meta.
    """
    for group in overlapping(entries):
        by_target: dict[Target, list[Tensor]] = {}
        for entry in group:
            by_target.setdefault(target(entry), []).append(entry.tensor)
        for (device, dtype), tensors in by_target.items():
            for tensor, data in zip(tensors, _new_data(tensors, device, dtype), strict=True):
                if tensor.is_meta:
                    lend(tensor, data, undo)
                elif _place(tensor) != _place(data):
                    grad, tensor.grad = tensor.grad, None
                    tensor.data = data
                    tensor.grad = None if grad is None else grad.to(device, dtype)


def lend(tensor: Tensor, data: Tensor, undo: ExitStack) -> None:
    """Make `tensor` hold `data` until `undo` is closed. One of the two is on meta."""
    data.requires_grad_(tensor.requires_grad and tensor.is_leaf)
    swap_contents(tensor, data)
    undo.callback(swap_contents, tensor, data)


def copy_own_part(target: Any, value: Tensor, old: Any = None) -> None:
    """Copy this rank's part of `value`, split as `torch.chunk` does, into a tensor or a DTensor.

    If `old` was a DTensor, `value` is a part already, and the last placements are those it had.
    """
    placements = list(enumerate(target.placements)) if is_dtensor(target) else []
    if old is not None and is_dtensor(old):
        del placements[len(placements) - old.device_mesh.ndim :]
    else:  # FSDP cuts what tensor parallelism has cut before it.
        placements.sort(key=lambda pair: hasattr(pair[1], "split_factor"))
    for mesh_dim, placement in placements:
        if (dim := getattr(placement, "dim", None)) is not None:
            length, mesh = value.shape[dim], target.device_mesh
            step = -(-length // mesh.size(mesh_dim))
            start = min(mesh.get_local_rank(mesh_dim) * step, length)
            value = value.narrow(dim, start, min(step, length - start))
    if value.numel():
        local_tensor(target).copy_(value)


def _place(tensor: Tensor) -> tuple[torch.device, torch.dtype, int]:
    return tensor.device, tensor.dtype, local_tensor(tensor).data_ptr()


def _new_data(tensors: list[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    def convert(tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.empty_like(tensor, device=device, dtype=dtype)
        if is_dtensor(tensor):  # It is where its mesh is.
            return tensor
        return tensor.to(device, dtype, copy=is_expanded(tensor))

    first = tensors[0].detach()
    if len(tensors) == 1:
        return [convert(first)]
    start, end = extent(tensors)
    shared = convert(first.as_strided([end - start], [1], start))
    shift = shared.storage_offset() - start
    return [
        shared.as_strided(t.shape, t.stride(), t.storage_offset() + shift).data for t in tensors
    ]
