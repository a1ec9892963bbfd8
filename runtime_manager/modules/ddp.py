"""DistributedDataParallel, with CPU gradients going through shared memory."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Channel, Group, channel_of, reduce_value
from runtime_manager.compat import torch_api
from runtime_manager.errors import CollectiveTimeoutError, PeerError, PlacementError
from runtime_manager.modules.inventory import registered
from runtime_manager.modules.together import Call

_Hook = Callable[[Any, dist.GradBucket], "torch.futures.Future[Tensor]"]


def wrap_ddp(module: nn.Module, group: Group, **kwargs: Any) -> DistributedDataParallel:
    call = Call(group, "wrap_ddp")
    with call.step():
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, not a {type(module).__name__}.")
        if "process_group" in kwargs:
            raise TypeError("pass the process group as group=.")
        entries = registered(module)
        for entry in entries:
            if entry.tensor.is_meta:
                raise PlacementError(f"{entry.name!r} is on meta. Call place_module first.")
        # DDP pairs tensors by position, and checks neither buffers nor order.
        ignored = torch_api.ignored_by_ddp(module)
        layout = {
            entry.name: f"{entry.tensor.dtype} {list(entry.tensor.shape)} at position {position}, "
            f"requires_grad={entry.tensor.requires_grad}"
            for position, entry in enumerate(e for e in entries if ignored.isdisjoint(e.names))
        }
    call.require_same_tensors(layout, 0)

    devices = {parameter.device for parameter in module.parameters()}
    on_cpu = all(device.type == "cpu" for device in devices)
    if len(devices) == 1 and not on_cpu:
        kwargs.setdefault("device_ids", list(devices))
    if "device_mesh" not in kwargs:
        kwargs["process_group"] = group.process_group
    ddp = DistributedDataParallel(module, **kwargs)
    channel = channel_of(group)
    plain = kwargs.keys().isdisjoint(("device_mesh", "mixed_precision"))
    # With unused parameters, ranks reach a bucket at different points of backward. A hook that
    # waits there could deadlock with the model's own collectives, and gloo's does not wait.
    in_step = not (ddp.find_unused_parameters or ddp.static_graph)
    if (
        on_cpu
        and plain
        and in_step
        and channel.in_shared_memory
        and not torch_api.ddp_reduces_in_python(ddp)
    ):
        _GradientRouter(ddp, channel)
    return ddp


def unwrap(module: nn.Module) -> nn.Module:
    """Remove DDP and `torch.compile` wrappers, in any order and number."""
    while True:
        if isinstance(module, DistributedDataParallel):
            module = module.module
        elif (original := torch_api.uncompiled(module)) is not None:
            module = original
        else:
            return module


class _GradientRouter:
    """Takes DDP's only place for a communication hook, and gives it up to a hook of the user's."""

    def __init__(self, ddp: DistributedDataParallel, channel: Channel) -> None:
        self._ddp = weakref.ref(ddp)
        self._channel = channel
        self._user: tuple[_Hook, Any] | None = None
        ddp.register_comm_hook(self, _route)
        ddp.register_comm_hook = self  # type: ignore[method-assign]

    def __call__(self, state: Any, hook: _Hook) -> None:
        if self._user is not None:
            raise RuntimeError("register_comm_hook can only be called once.")
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        self._user = hook, state

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a DDP module has no hook, so it gets torch's own method back.
        return functools.partial, (_register_with_torch, self._ddp())

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if self._user is not None:
            return self._user[0](self._user[1], bucket)
        ddp, gradients = self._ddp(), bucket.buffer()
        assert ddp is not None
        if gradients.is_sparse or not self._channel.in_shared_memory:
            work = ddp.process_group.allreduce([gradients / ddp.process_group.size()])
            return work.get_future().then(lambda done: done.value()[0])
        weight = None
        if torch_api.ddp_averages_active_ranks(ddp):
            weight = float(torch_api.in_backward())  # A rank that has joined only shadows it.
        try:
            method = "DDP's gradient all-reduce"
            reduce_value(self._channel, method, None, gradients.detach(), "mean", weight, True)
        except (PeerError, CollectiveTimeoutError) as error:
            raise error from RuntimeError(f"DDP could not reduce bucket {bucket.index()}")
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done


def _register_with_torch(ddp: DistributedDataParallel, state: Any, hook: _Hook) -> None:
    DistributedDataParallel.register_comm_hook(ddp, state, hook)


def _route(router: _GradientRouter, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return router.reduce(bucket)


_route.__annotations__.clear()  # DDP rejects annotations that are strings.
