"""DDP's communication hook: CPU gradients in shared memory, and models that are kept apart."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Communicator, Signature
from runtime_manager.comm.communicator import EVERY_RANK
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.signature import Origin
from runtime_manager.compat import torch_autograd, torch_ddp
from runtime_manager.errors import CollectiveTimeoutError, PeerError

_Hook = Callable[[Any, dist.GradBucket], "torch.futures.Future[Tensor]"]

_routers: dict[Communicator, list[_GradientRouter]] = {}  # Of each model wrapped in this run.
# The modules of torch's hooks that give all ranks one result. That of local SGD, for one, does not.
_AVERAGING_HOOKS = ".default_hooks", ".powerSGD_hook", ".optimizer_overlap_hooks"
_FORWARD, _BACKWARD = Signature("forward()"), Signature("backward()")


def attach(ddp: DistributedDataParallel, comm: Communicator, on_cpu: bool) -> Callable[[], bool]:
    """Give a new model its router. A lone model that gains nothing by it keeps torch's own path.

    Returns:
        What tells whether the model has a hook that may leave the ranks with different gradients.
    """
    # With unused parameters, ranks reach a bucket at different points of backward. A hook that
    # waits there could deadlock with the model's own collectives, and torch's does not wait.
    may_wait = on_cpu and not (ddp.find_unused_parameters or ddp.static_graph)
    if comm not in _routers:
        comm.on_close(functools.partial(_routers.pop, comm, None))
    routers = _routers.setdefault(comm, [])
    routers.append(_GradientRouter(ddp, comm, len(routers) + 1, may_wait))
    if len(routers) > 1 and comm.is_checked:
        for router in routers:
            router.install()
            router.check_buffers()
    elif routers[-1].in_shared_memory:
        routers[-1].install()
    return routers[-1].may_differ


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
            # Not the method itself: DDP rejects annotations that are strings.
            hook = torch_autograd.skip_when_compiling(lambda _, bucket: self.reduce(bucket))
            DistributedDataParallel.register_comm_hook(ddp, None, hook)
            torch_ddp.unlist_comm_hook(ddp)
            self._installed = True

    def may_differ(self) -> bool:
        module = getattr(self._user[0], "__module__", "") if self._user else _AVERAGING_HOOKS[0]
        return not str(module).endswith(_AVERAGING_HOOKS)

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
        is_ours = self._user is None and not buffer.is_sparse
        if running and is_ours and (by_active or self.in_shared_memory):
            # A rank that has joined only shadows the backward.
            weight = float(torch_autograd.in_backward()) if by_active else None
            arguments = buffer.detach(), "mean", weight, True, EVERY_RANK
            self._run(bucket.index(), all_reduce, self._origin, *arguments)
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(buffer)
            return done
        size = ddp.process_group.size()  # It raises once the group is gone, for a user's hook too.
        if self._user is not None:
            future = self._user[0](self._user[1], bucket)
        else:
            work = ddp.process_group.allreduce([buffer.div_(size)])
            future = work.get_future().then(lambda done: done.value()[0])
        if running and self._comm.is_checked and len(_routers[self._comm]) > 1 and bucket.is_last():
            # At the end of backward, the one point that all ranks reach in the same order.
            exchange = Communicator.exchange, _BACKWARD, self._origin
            check = functools.partial(self._run, bucket.index(), *exchange)
            torch_autograd.after_backward(check) if torch_autograd.in_backward() else check()
        return future

    def _run(self, index: int, operation: Callable[..., object], *args: object) -> None:
        try:
            self._comm.run(self._origin.text, operation, *args)
        except (PeerError, CollectiveTimeoutError) as error:
            raise error from RuntimeError(f"DDP could not reduce bucket {index}")
