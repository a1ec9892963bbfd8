"""The accelerators that this process sees, and the one that is current."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from runtime_manager.cluster import Accelerators, nccl
from runtime_manager.compat import torch_groups
from runtime_manager.errors import StartupError

# The index that a run made current, by device type. A later run must not take it for the user's.
_moved_to: dict[str, int] = {}


def visible_accelerators() -> Accelerators:
    """Looks without making a context, so that a later fork and device choice stay possible."""
    kind, count = "cuda", torch.cuda.device_count()
    if not count:
        other = torch.accelerator.current_accelerator()
        if other is None or other.type == "cuda" or not torch.accelerator.is_available():
            return Accelerators(None, 0)
        kind, count = other.type, torch.accelerator.device_count()
    current = _current_index(kind)
    return Accelerators(kind, count, None if current == _moved_to.get(kind) else current)


def _current_index(kind: str) -> int | None:
    """`set_device` initialises torch's module for the device, so until then none was chosen."""
    module = torch.get_device_module(kind)
    if hasattr(module, "is_initialized") and module.is_initialized():
        return int(module.current_device())
    return None


def _set_device(device: torch.device) -> None:
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "set_device"):
        module.set_device(device)


def call_on(device: torch.device, function: Callable[[], None]) -> None:
    """Call `function` with `device` current. Each new thread starts on device 0."""
    _set_device(device)
    function()


def bind_device(device: torch.device, rank: int) -> None:
    """Make `device` the current one, and try it."""
    if device.type == "cpu":
        return
    try:
        if _current_index(device.type) != device.index:
            _moved_to[device.type] = device.index
        _set_device(device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError) as error:
        raise StartupError(
            f"rank {rank} cannot use {device}: {error}\n"
            'Check the driver and CUDA_VISIBLE_DEVICES, or set device="cpu".',
            [rank],
        ) from error


def gpu_identity(device: torch.device) -> str:
    """What NCCL knows the device by; empty if that is unknown, or it may be shared."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    if properties is None:
        return ""
    return nccl.gpu_identity(properties(device), torch_groups.nccl_version(), os.environ)
