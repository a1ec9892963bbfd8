"""DistributedDataParallel, with CPU gradients going through shared memory."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.cluster import backend_for
from runtime_manager.comm import Communicator, Lockstep, Signature, gradients, lockstep
from runtime_manager.comm.communicator import EVERY_RANK
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.signature import Origin
from runtime_manager.comm.tensors import is_expanded
from runtime_manager.compat import torch_autograd, torch_ddp, torch_tensors
from runtime_manager.errors import CollectiveTimeoutError, PeerError, PlacementError
from runtime_manager.modules.non_dense import is_non_dense
from runtime_manager.modules.state import StateCopy
from runtime_manager.state.inventory import ModuleTensor, qualified, refuse_unplaceable, registered

_Hook = Callable[[Any, dist.GradBucket], "torch.futures.Future[Tensor]"]


_routers: dict[Communicator, list[_GradientRouter]] = {}  # Of each model wrapped in this run.
_FORWARD, _BACKWARD = Signature("forward()"), Signature("backward()")
_SENDABLE = {  # By all of torch's backends.
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
}


@lockstep
def wrap_ddp(call: Lockstep, module: nn.Module, kwargs: dict[str, Any]) -> DistributedDataParallel:
    call.require_same_tensors(_check_module(module, kwargs), 0)
    devices = {parameter.device for parameter in module.parameters()}
    on_cpu = all(device.type == "cpu" for device in devices)
    if len(devices) == 1 and not on_cpu:
        kwargs.setdefault("device_ids", list(devices))
    if "device_mesh" not in kwargs:
        kwargs["process_group"] = call.group.process_group
        _require_backend(module, kwargs["process_group"])
    comm = call.comm
    ddp = _construct(call, module, kwargs)

    plain = kwargs.keys().isdisjoint(("device_mesh", "mixed_precision"))
    if comm.size > 1 and plain and not torch_ddp.ddp_reduces_in_python(ddp):
        # With unused parameters, ranks reach a bucket at different points of backward. A hook that
        # waits there could deadlock with the model's own collectives, and torch's does not wait.
        in_step = not (ddp.find_unused_parameters or ddp.static_graph)
        if comm not in _routers:
            comm.on_close(functools.partial(_routers.pop, comm, None))
        routers = _routers.setdefault(comm, [])
        routers.append(_GradientRouter(ddp, comm, len(routers) + 1, on_cpu and in_step))
        for router in routers if len(routers) > 1 or routers[0].in_shared_memory else ():
            router.install()
        for router in routers if len(routers) > 1 else ():
            router.check_buffers()
    return ddp


def _construct(
    call: Lockstep, module: nn.Module, kwargs: dict[str, Any]
) -> DistributedDataParallel:
    """Construct DDP, and copy the first rank's state in place of its own broadcast.

    Without that broadcast the constructor is local work, so the job outlives an error in it.
    """
    entries = _synced_tensors(module, kwargs)
    hidden = [name for entry in entries if _must_hide(entry) for name in entry.names]
    copies = kwargs.get("init_sync", True)
    with ExitStack() as undo:
        state = StateCopy(call, module, entries, 0, _left_to_each_rank(module))
        if copies:
            state.receive(undo)
        call.barrier()  # With `delay_all_reduce_named_params`, it still broadcasts those.
        with torch_ddp.hidden_from_ddp(module, hidden):
            ddp = DistributedDataParallel(module, **{**kwargs, "init_sync": False})
        torch_ddp.free_group_after_reducer(vars(ddp))
        if copies:
            tensors = (torch_tensors.local_tensor(entry.tensor) for entry in entries)
            call.overwrite([tensor for tensor in tensors if not is_non_dense(tensor)], 0)
        state.load()
        undo.pop_all()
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


def _must_hide(entry: ModuleTensor) -> bool:
    """Whether DDP cannot send this tensor. Raises unless that can be done in its place."""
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


def _check_module(module: object, kwargs: dict[str, Any]) -> dict[str, str]:
    """Refuse what DDP would, and describe what must agree: it pairs tensors by position alone."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, not a {type(module).__name__}.")
    if "process_group" in kwargs:
        raise TypeError("pass the process group as group=.")
    inspect.signature(DistributedDataParallel).bind(module, **kwargs)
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


def _require_backend(module: nn.Module, group: dist.ProcessGroup) -> None:
    """torch's "No backend type" would come only in backward, and names no parameter."""
    backends, ignored = str(dist.get_backend_config(group)), torch_ddp.ignored_by_ddp(module)
    for name, parameter in module.named_parameters():
        if name not in ignored and not backend_for(backends, parameter.device.type):
            raise PlacementError(
                f"{name!r} is on {parameter.device}, and DDP's group has no backend for that "
                f"device: it has {backends}. Move the module to a device that one of these "
                "serves, or start with another backend."
            )


class _GradientRouter:
    """Takes DDP's only place for a communication hook, and gives it up to a hook of the user's.

    It sends CPU gradients through shared memory. Where a group has several models, it also checks
    that all ranks reduce the same one: torch pairs buckets by order, and would mix their gradients.
    The same goes for the buffers that forward broadcasts.
    """

    def __init__(
        self, ddp: DistributedDataParallel, comm: Communicator, number: int, may_wait: bool
    ) -> None:
        self.in_shared_memory = may_wait and comm.in_shared_memory
        self._ddp = weakref.ref(ddp)
        self._comm = comm
        self._origin = Origin(f"DDP's gradient all-reduce of model {number}")
        self._buffers_origin = Origin(f"DDP's buffer broadcast of model {number}")
        self._user: tuple[_Hook, Any] | None = None
        self._installed = False
        # At once, since a second model may come after the user's hook has taken the place.
        ddp.register_comm_hook = self  # type: ignore[method-assign]

    def install(self) -> None:
        """Does nothing if the model has a hook already: this one, or a native one of torch's."""
        if (ddp := self._ddp()) is not None and not torch_ddp.ddp_has_hook(ddp):
            DistributedDataParallel.register_comm_hook(ddp, self, _route)
            torch_ddp.unlist_comm_hook(ddp)
            self._installed = True

    def check_buffers(self) -> None:
        if (ddp := self._ddp()) is not None:
            torch_ddp.before_buffer_broadcast(ddp, self._check_forward)

    def _check_forward(self) -> None:
        if self._comm in _routers:
            origin = self._buffers_origin
            self._comm.run(origin.text, Communicator.exchange, _FORWARD, origin)

    def __call__(self, state: Any, hook: _Hook) -> None:
        if not callable(hook):
            raise TypeError("Communication hook must be callable.")
        self.install()
        if self._user is not None or not self._installed:
            raise RuntimeError("register_comm_hook can only be called once.")
        self._user = hook, state

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a DDP module has no hook, so it gets torch's own method back, and loads with
        # torch alone.
        return functools.partial, (DistributedDataParallel.register_comm_hook, self._ddp())

    def reduce(self, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        ddp, buffer = self._ddp(), bucket.buffer()
        assert ddp is not None
        by_active = torch_ddp.ddp_averages_active_ranks(ddp)
        # A model may outlive the run, on a process group that the runtime only adopted.
        running = self._comm in _routers
        if (
            running
            and (by_active or self.in_shared_memory)
            and self._user is None
            and not buffer.is_sparse
        ):
            # A rank that has joined only shadows the backward.
            weight = float(torch_autograd.in_backward()) if by_active else None
            arguments = buffer.detach(), "mean", weight, True, EVERY_RANK, gradients.of_all_reduce
            self._run(bucket.index(), all_reduce, *arguments)
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(buffer)
            return done
        if self._user is not None:
            future = self._user[0](self._user[1], bucket)
        else:
            work = ddp.process_group.allreduce([buffer.div_(ddp.process_group.size())])
            future = work.get_future().then(lambda done: done.value()[0])
        if running and len(_routers[self._comm]) > 1 and bucket.is_last():
            # At the end of backward, the one point that all ranks reach in the same order.
            check = functools.partial(self._run, bucket.index(), _check_model)
            torch_autograd.after_backward(check) if torch_autograd.in_backward() else check()
        return future

    def _run(self, index: int, operation: Callable[..., object], *args: object) -> None:
        try:
            self._comm.run(self._origin.text, operation, self._origin, *args)
        except (PeerError, CollectiveTimeoutError) as error:
            raise error from RuntimeError(f"DDP could not reduce bucket {index}")


def _check_model(comm: Communicator, origin: Origin) -> None:
    comm.exchange(_BACKWARD, origin)


# Pickles that earlier releases made name this, and `_route`.
_register_with_torch = DistributedDataParallel.register_comm_hook


def _route(router: _GradientRouter, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    return router.reduce(bucket)


_route.__annotations__.clear()  # DDP rejects annotations that are strings.
