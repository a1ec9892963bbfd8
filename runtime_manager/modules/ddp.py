"""`wrap_ddp`: torch's DistributedDataParallel, starting from the first rank's state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Lockstep, lockstep
from runtime_manager.compat import torch_ddp
from runtime_manager.modules import ddp_checks, ddp_hook, mixed_precision, stale
from runtime_manager.modules.state import copying_state, overwrite
from runtime_manager.state.inventory import ModuleTensor, qualified, registered
from runtime_manager.step.ddp import follow

# Files from the first release's `torch.save(ddp)` name these. They never call `_route`.
_route = _register_with_torch = DistributedDataParallel.register_comm_hook


@lockstep
def wrap_ddp(
    call: Lockstep, module: nn.Module, is_mixed: bool, kwargs: dict[str, Any]
) -> DistributedDataParallel:
    call.require_same_tensors(ddp_checks.check_module(module, kwargs), 0)
    devices = {parameter.device for parameter in module.parameters()}
    on_cpu = all(device.type == "cpu" for device in devices)
    if len(devices) == 1 and not on_cpu:
        kwargs.setdefault("device_ids", list(devices))
    if "device_mesh" not in kwargs:
        kwargs["process_group"] = call.group.process_group
        ddp_checks.require_backend(module, kwargs["process_group"])
    elif kwargs["device_mesh"] is not None:
        ddp_checks.require_same_ranks(kwargs["device_mesh"], call.comm.ranks)
    if is_mixed := is_mixed and kwargs.get("mixed_precision") is None:
        mixed_precision.warn_of_rounded_steps(module)
    kind = mixed_precision.AutocastDDP if is_mixed else DistributedDataParallel
    ddp = _construct(call, kind, module, kwargs)
    stale.track(ddp)
    # Mixed precision takes the place of the hook itself, and compiled autograd calls none.
    hookable = "mixed_precision" not in kwargs and not torch_ddp.ddp_reduces_in_python(ddp)
    if call.comm.size > 1:
        in_memory = on_cpu and "device_mesh" not in kwargs
        may_differ = ddp_hook.attach(ddp, call.comm, in_memory) if hookable else lambda: False
        follow(call, ddp, may_differ)
    return ddp


def _construct(
    call: Lockstep, kind: type[DistributedDataParallel], module: nn.Module, kwargs: dict[str, Any]
) -> DistributedDataParallel:
    """Construct DDP, and copy the first rank's state in place of its own broadcast.

    Without that broadcast the constructor is local work, so the job outlives an error in it.
    """
    entries = _synced_tensors(module, kwargs)
    hidden = [name for entry in entries if ddp_checks.must_hide(entry) for name in entry.names]
    copies = kwargs.get("init_sync", True)
    own = _left_to_each_rank(module)
    with copying_state(call, module, entries, 0, own) if copies else nullcontext():
        call.barrier()  # With `delay_all_reduce_named_params`, it still broadcasts those.
        with torch_ddp.hidden_from_ddp(module, hidden):
            ddp = kind(module, **{**kwargs, "init_sync": False})
        torch_ddp.free_group_after_reducer(vars(ddp))
        overwrite(call, entries if copies else [], 0)  # Even for none, all ranks must get here.
    return ddp


def _synced_tensors(module: nn.Module, kwargs: dict[str, Any]) -> list[ModuleTensor]:
    """Return the tensors that DDP would broadcast or train."""
    ignored = torch_ddp.ignored_by_ddp(module)
    at_start = kwargs.get("init_sync", True)
    if (in_forward := kwargs.get("forward_sync_buffers")) is None:
        buffers = kwargs.get("broadcast_buffers") in (None, True)
    else:
        buffers = in_forward or at_start
    return [
        entry
        for entry in registered(module)
        if ignored.isdisjoint(entry.names)
        and (buffers if entry.kind == "buffer" else at_start or entry.tensor.requires_grad)
    ]


def _left_to_each_rank(module: nn.Module) -> Callable[[str], bool]:
    """Names that DDP is told to ignore, and those in a submodule of which it ignores all."""
    ignored, prefixes = torch_ddp.ignored_by_ddp(module), []
    for path, submodule in module.named_modules() if ignored else ():
        names = {qualified(path, name) for e in registered(submodule) for name in e.names}
        if names and names <= ignored:
            prefixes.append(qualified(path, ""))
    return lambda name: name in ignored or f"{name}.".startswith(tuple(prefixes))
