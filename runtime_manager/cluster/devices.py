"""Which backend serves which device, and which device is this rank's."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.distributed as dist

from runtime_manager.cluster import nccl
from runtime_manager.cluster.model import Accelerators, Topology
from runtime_manager.errors import ConfigError
from runtime_manager.launchers import Environment, slurm

# These show all the ranks of a host the same devices. Others may show each rank its own.
_SAME_DEVICES = ("torchrun", "launch", "deepspeed")
_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def _by_device_type(backend: str) -> dict[str, str]:
    backend = backend.lower()
    if ":" in backend:
        pairs = (pair.partition(":") for pair in backend.split(","))
        return {device_type.strip(): name.strip() for device_type, _, name in pairs}
    # torch learns the devices of "nccl2" only when a group first uses it.
    known_as = "nccl" if nccl.is_nccl(backend) else backend
    return dict.fromkeys(dist.Backend.backend_capability.get(known_as, ["cpu", "cuda"]), backend)


def require_device(device: torch.device | str | int) -> torch.device:
    """The device, with its index. torch's own error for a missing one may be an AssertionError."""
    try:
        usable = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ConfigError(
            f"device {device!r} cannot be used: {reason}. "
            "Name a device that this process has, or leave it out for this rank's own."
        ) from error
    if usable.type == "meta":
        raise ConfigError("device must hold real memory, and meta does not.")
    return usable


def backend_for(backend: str, device_type: str) -> str | None:
    """The part of `backend` that carries tensors of `device_type`, if any does."""
    return _by_device_type(backend).get(device_type)


def has_device_backend(topology: Topology) -> bool:
    """Whether the device is an accelerator with a backend of its own, such as NCCL."""
    kind = topology.device_type
    return kind != "cpu" and backend_for(topology.backend, kind) not in (None, "gloo")


def collective_device(backend: str, device: torch.device) -> torch.device:
    """Where a tensor must be for `backend`: the CPU, unless it cannot take CPU tensors."""
    return torch.device("cpu") if backend_for(backend, "cpu") else device


def default_backend(device_type: str) -> str:
    if sys.platform == "win32":  # It has no NCCL.
        return "gloo"
    # A device that has no backend of its own goes through the CPU.
    return dist.Backend.default_device_backend_map.get(device_type, "gloo")


def default_device_type(backend: str | None, accelerators: Accelerators) -> str:
    """The accelerator, unless there is none or the backend, named or default, does not serve it."""
    visible = accelerators.type if accelerators.count else None
    backend = backend or default_backend(visible or "cpu")
    if visible and backend_for(backend, visible):
        return visible
    return "cpu" if backend_for(backend, "cpu") else next(iter(_by_device_type(backend)), "cpu")


def place(topology: Topology, accelerators: Accelerators, environ: Mapping[str, str]) -> Topology:
    """Choose the device, or record why there is none."""
    index, env = topology.asked_index, Environment(environ)
    kind, backend, origins = topology.device_type, topology.backend, topology.origins
    count = accelerators.count if accelerators.type == kind else 0
    carrier = backend_for(backend, kind)
    local_rank = topology.local_rank

    def refuse(problem: str) -> Topology:
        return replace(topology, chosen_device=None, device_problem=problem)

    if not carrier and not backend_for(backend, "cpu"):
        return refuse(
            f"The backend {backend} ({origins['backend']}) cannot work with a {kind} device "
            f"({origins['device']}). Use {default_backend(kind)}, or leave the backend unset."
        )
    if kind == "cpu":
        return replace(topology, chosen_device=torch.device("cpu"))
    if count == 0:
        asker = "backend" if topology.sources["device"] == "default" else "device"
        return refuse(
            f"Rank {topology.rank} sees no {kind.upper()} device, and {origins[asker]} needs one. "
            f"Check the driver, the build of torch and the visible devices, or leave the {asker} "
            "unset to run on the CPU with gloo."
        )
    seen = f"rank {topology.rank} sees only {count} {kind.upper()} device{'s' * (count > 1)}"
    if index is not None and index >= count:
        return refuse(
            f"{origins['device']} asks for {kind}:{index}, but {seen}. Indices count the visible "
            f'devices from 0; "{kind}" alone picks this rank\'s.'
        )
    bound_to_task = topology.launcher == "slurm" and slurm.gpus_per_task(env) == count
    if index is None and (count == 1 or bound_to_task):
        index = 0  # The launcher gave each task devices of its own.
    elif index is None and local_rank is not None:
        # Where ranks may see different devices, or share one, the check at start decides.
        may_differ = topology.launcher not in _SAME_DEVICES and env.text(*_VISIBLE)
        too_few = local_rank >= count and has_device_backend(topology) and not may_differ
        if too_few and not nccl.may_share_gpus(environ):
            return refuse(
                f"Local rank {local_rank} ({origins['local_rank']}) needs a device of its own "
                f"under {carrier}, but {seen}. Start at most {count} ranks a host, or share "
                'devices with backend="gloo".'
            )
        index = local_rank % count
    device = None if index is None else torch.device(kind, index)
    return replace(topology, chosen_device=device, device_problem=None)
