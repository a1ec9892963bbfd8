"""Seeing the calls of torch.distributed that its flight recorder leaves out.

torch has no hook for them, so a run wraps a few methods. The wrappers count point-to-point calls,
and give each wait a Python frame, which the watchdog's thread can find.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import blocking, torch_autograd, torch_groups
from runtime_manager.compat.cpython import variables
from runtime_manager.rendezvous.network import require_descriptors
from runtime_manager.watchdog.background import BackgroundCall

SEND, RECV, MONITORED_BARRIER = "send", "recv", "monitored_barrier"

_TAGS = 251  # Tags are counted modulo this, since a program may use a new one for each message.
_SLICE = 0.1
_GLOO_DESCRIPTORS = 4  # For a group's listener, its poller and the store, besides one a peer.


class Route(NamedTuple):
    """Calls that are matched in order. `peer` is a rank of the group, or None for any or all."""

    group_name: str
    operation: str
    peer: int | None
    tag: int | None  # None on an accelerator, which ignores tags.


class RawCall(NamedTuple):
    route: Route
    number: int
    tag: int = 0  # As it was given.


class RawCalls:
    """This rank's point-to-point calls and monitored barriers, while `watching`.

    Attributes:
        counts: How many calls there have been on each route.
        skew: By group, how much of gloo's count is of these calls.
        at_start: By group, gloo's count when the run began.
    """

    def __init__(self, before_destroy: Callable[[], None]) -> None:
        self.counts: dict[Route, int] = {}
        self.skew = Counter[str]()
        self.at_start = Counter[str]()
        self._before_destroy = before_destroy
        self._works = weakref.WeakKeyDictionary[dist.Work, RawCall]()
        # Receives whose source is not known yet, with the thread that waits for each, if any does.
        self._from_any = weakref.WeakKeyDictionary[dist.Work, BackgroundCall | None]()

    @contextlib.contextmanager
    def watching(self, abort_token: AbortToken) -> Iterator[None]:
        for group in torch_groups.registered_groups():
            self.at_start[group.group_name] = torch_groups.gloo_count(group)
        with contextlib.ExitStack() as stack:
            for kind, name, wrap in (
                (dist.ProcessGroup, "send", self._wrap_send),
                (dist.ProcessGroup, "recv", self._wrap_recv),
                (dist.ProcessGroup, "recv_anysource", self._wrap_recv_anysource),
                (dist.ProcessGroup, "monitored_barrier", self._wrap_monitored_barrier),
                (dist.ProcessGroup, "shutdown", self._wrap_shutdown),
                (dist.Work, "wait", partial(self._wrap_work, abort_token)),
                (dist.ProcessGroupGloo, "__init__", _wrap_gloo),
                (blocking.Future, "wait", _wrap_future),
            ):
                stack.enter_context(blocking.wrapping(kind, name, wrap))
            yield

    def call_in(self, frame: FrameType) -> RawCall | None:
        """The call that a wrapper's frame makes or waits for, if it is one of these."""
        if waits_for_work(frame):
            return self._works.get(variables(frame)["self"])
        return variables(frame).get("call") if is_wrapper(frame) else None

    def unfinished_from_any(self) -> list[Route]:
        works = [reference() for reference in self._from_any.keyrefs()]
        return [self._works[work].route for work in works if work is not None]

    def _count(self, route: Route) -> RawCall:
        counted = route._replace(tag=route.tag % _TAGS) if route.tag else route
        number = self.counts[counted] = self.counts.get(counted, 0) + 1
        return RawCall(counted, number, route.tag or 0)

    def _make(self, group: dist.ProcessGroup, route: Route, make: Callable[[], Any]) -> Any:
        call, before = self._count(route), torch_groups.gloo_count(group)
        try:
            work = make()
        finally:
            self.skew[route.group_name] += torch_groups.gloo_count(group) - before
        if work is not None:
            self._works[work] = call
        return work

    def _transfer(
        self,
        method: Callable[..., Any],
        operation: str,
        group: dist.ProcessGroup,
        tensors: Sequence[Tensor],
        peer: int,
        tag: int,
    ) -> Any:
        on_host = all(tensor.is_cpu for tensor in tensors)
        route = Route(group.group_name, operation, int(peer), int(tag) if on_host else None)
        return self._make(group, route, partial(method, group, tensors, peer, tag))

    def _wrap_send(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch_autograd.eager_only
        def send(self: dist.ProcessGroup, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Any:
            return calls._transfer(method, SEND, self, tensors, dstRank, tag)

        calls = self
        return send

    def _wrap_recv(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch_autograd.eager_only
        def recv(self: dist.ProcessGroup, tensors: Sequence[Tensor], srcRank: int, tag: int) -> Any:
            return calls._transfer(method, RECV, self, tensors, srcRank, tag)

        calls = self
        return recv

    def _wrap_recv_anysource(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch_autograd.eager_only
        def recv_anysource(self: dist.ProcessGroup, tensors: Sequence[Tensor], tag: int) -> Any:
            route = Route(self.group_name, RECV, None, int(tag))
            work = calls._make(self, route, partial(method, self, tensors, tag))
            calls._from_any[work] = None
            return work

        calls = self
        return recv_anysource

    def _wrap_monitored_barrier(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch_autograd.eager_only
        def monitored_barrier(self: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            route = Route(self.group_name, MONITORED_BARRIER, None, 0)
            return calls._make(self, route, partial(method, self, *args, **kwargs))

        calls = self
        return monitored_barrier

    def _wrap_shutdown(self, method: Callable[..., None]) -> Callable[..., None]:
        def shutdown(self: dist.ProcessGroup) -> None:
            calls._before_destroy()
            method(self)

        calls = self
        return shutdown

    def _wrap_work(self, abort_token: AbortToken, method: Callable[..., Any]) -> Callable[..., Any]:
        @torch_autograd.eager_only
        def wait(self: dist.Work, timeout: Any = None) -> Any:
            args = (self,) if timeout is None else (self, timeout)
            if self not in from_any:
                try:
                    return method(*args)
                finally:
                    _run_signal_handlers()
            # Closing gloo's connections does not wake this, since it waits on none of them.
            waiter = from_any[self] = from_any[self] or BackgroundCall(partial(method, *args))
            while not waiter.ended.acquire(timeout=_SLICE):
                abort_token.check()
            try:
                done = waiter.result()
                calls._count(calls._works[self].route._replace(peer=blocking.source_of(self)))
            finally:
                del from_any[self]
            return done

        calls, from_any = self, self._from_any
        return wait


def _wrap_future(method: Callable[..., Any]) -> Callable[..., Any]:
    @torch_autograd.eager_only
    def wait(self: Any) -> Any:
        try:
            return method(self)
        finally:
            _run_signal_handlers()

    return wait


def _wrap_gloo(method: Callable[..., None]) -> Callable[..., None]:
    def __init__(
        self: Any, store: dist.Store, rank: int, size: int, *args: Any, **kwargs: Any
    ) -> None:
        require_descriptors(size + _GLOO_DESCRIPTORS)  # gloo aborts the process if it runs out.
        try:
            method(self, store, rank, size, *args, **kwargs)
        finally:
            _run_signal_handlers()

    return __init__


def _run_signal_handlers() -> None:
    """Any call does that. Else the Ctrl-C that ended a wait would land in the user's `finally`."""


def is_wrapper(frame: FrameType) -> bool:
    return frame.f_code.co_filename == __file__


def waits_for_work(frame: FrameType) -> bool:
    return is_wrapper(frame) and "timeout" in frame.f_code.co_varnames


def has_timeout(frame: FrameType) -> bool:
    """Whether a wrapper's wait ends by itself, at a limit that its caller may well expect."""
    if waits_for_work(frame):
        return bool(variables(frame)["timeout"])
    call = variables(frame).get("call") if is_wrapper(frame) else None
    return call is not None and call.route.operation == MONITORED_BARRIER
