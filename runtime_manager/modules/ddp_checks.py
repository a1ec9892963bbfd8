"""What DDP cannot wrap or send, found before it is constructed, and named."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runtime_manager.cluster import backend_for
from runtime_manager.comm.tensors import is_expanded
from runtime_manager.compat import torch_ddp, torch_tensors
from runtime_manager.errors import PlacementError
from runtime_manager.modules.non_dense import is_non_dense
from runtime_manager.state.inventory import ModuleTensor, refuse_unplaceable, registered

_SENDABLE = {  # By all of torch's backends.
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
}


def must_hide(entry: ModuleTensor) -> bool:
    """Whether DDP must be kept from a tensor that it cannot send. Raises if it must send it."""
    tensor = entry.tensor
    if torch_tensors.is_dtensor(tensor):
        return False
    trains = entry.kind == "parameter" and tensor.requires_grad
    # NCCL has the 8-bit floats, and gloo has not.
    sendable = tensor.dtype in _SENDABLE or (tensor.is_floating_point() and not tensor.is_cpu)
    if not trains and (is_non_dense(tensor) or not sendable):
        return True
    if tensor.layout is not torch.strided or not sendable:
        raise _unsendable(entry, f"{tensor.layout}, {tensor.dtype}")
    if is_expanded(tensor) and not trains:
        raise _unsendable(entry, "it is expanded, so its elements share memory")
    if type(tensor) not in (Tensor, nn.Parameter):
        try:
            torch_ddp.flatten_as_ddp(tensor)
        except Exception as error:
            raise _unsendable(entry, f"a {type(tensor).__name__}: {error}") from error
    return False


def _unsendable(entry: ModuleTensor, why: str) -> PlacementError:
    return PlacementError(
        f"DDP cannot send {entry.name!r} ({why}). Make it a plain, contiguous tensor of a common "
        "dtype or, if it does not train, hold it as a plain attribute."
    )


def check_module(module: object, kwargs: dict[str, Any]) -> dict[str, str]:
    """Refuse what DDP would, and describe what must agree: it pairs tensors by position alone."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not a {type(module).__name__}.")
    if "process_group" in kwargs:
        raise TypeError("pass the process group as group=.")
    ignored, entries = torch_ddp.ignored_by_ddp(module), registered(module)
    shared = [entry for entry in entries if ignored.isdisjoint(entry.names)]
    refuse_unplaceable(shared, allow_dtensors=True)
    sends_all = "device_mesh" not in kwargs and kwargs.get("init_sync", True)
    for entry in shared:
        if sends_all and torch_tensors.is_dtensor(entry.tensor):
            raise PlacementError(
                f"{entry.name!r} is a DTensor. After tensor parallelism, pass the data-parallel "
                'ranks as in device_mesh=mesh["dp"]. A module that FSDP has sharded needs no DDP.'
            )
        if entry.tensor.is_nested:
            raise _unsendable(entry, "it is nested")
    for entry in entries:
        if entry.tensor.is_meta:
            raise PlacementError(f"{entry.name!r} is on meta. Call place_module first.")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise PlacementError(
            "DistributedDataParallel is not needed when a module doesn't have any parameter that "
            "requires a gradient. Use the module as it is."
        )
    return {
        entry.name: f"{entry.tensor.dtype} {list(entry.tensor.shape)} at position {position}, "
        f"requires_grad={entry.tensor.requires_grad}{_strides(entry.tensor)}"
        for position, entry in enumerate(shared)
    }


def _strides(tensor: Tensor) -> str:
    """DDP lays a gradient out as its parameter is, and averages the ranks' by address."""
    matter = tensor.requires_grad and tensor.layout is torch.strided and not tensor.is_contiguous()
    return f", strides={tensor.stride()}" if matter else ""


def require_backend(module: nn.Module, group: dist.ProcessGroup) -> None:
    """torch's "No backend type" would come only in backward, and names no parameter."""
    backends, ignored = str(dist.get_backend_config(group)), torch_ddp.ignored_by_ddp(module)
    for name, parameter in module.named_parameters():
        if name not in ignored and not backend_for(backends, parameter.device.type):
            raise PlacementError(
                f"{name!r} is on {parameter.device}, and DDP's group has no backend for that "
                f"device: it has {backends}. Move the module to a device that one of these "
                "serves, or start with another backend."
            )


def require_same_ranks(mesh: Any, ranks: tuple[int, ...]) -> None:
    """The weights are copied within the group, and torch averages gradients over the mesh."""
    if mesh.ndim == 1 and set(mesh.mesh.tolist()) != set(ranks):  # torch refuses any other mesh.
        raise ValueError("group= and device_mesh= have different ranks. Pass only one of them.")
