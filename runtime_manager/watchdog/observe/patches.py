"""The wrappers that show a run the calls of torch.distributed for which torch has no hook.

They count point-to-point calls, and note which call each thread is in.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import torch_groups
from runtime_manager.compat.patching import patched
from runtime_manager.process.background import BackgroundCall
from runtime_manager.rendezvous.network import require_gloo_descriptors

SEND, RECV, MONITORED_BARRIER, NEW_GROUP = "send", "recv", "monitored_barrier", "new_group"

_TAGS = 251  # Tags are counted modulo this, since a program may use a new one for each message.
_SLICE = 0.1
_Method = Callable[..., Any]


class Channel(NamedTuple):
    """Calls that are matched in order. `peer` is a rank of the group, or None for any or all."""

    group_name: str
    operation: str
    peer: int | None
    tag: int | None  # None on an accelerator, which ignores tags.


class Call(NamedTuple):
    """The `number`th call on a channel."""

    channel: Channel
    number: int
    tag: int = 0  # As it was given.
    new_members: Sequence[int] = ()  # Of the group that it makes.


@dataclass(eq=False, slots=True)
class Entered:
    """One stay of a thread in a wrapper. With no `call`, it waits for some collective."""

    call: Call | None
    may_end_alone: bool  # It has a timeout, or is for a future, which any code may complete.


class Patches:
    """What the wrappers have seen. It holds numbers and names, and no object of the user's.

    Args:
        before_destroy: Is called with each process group that is about to be destroyed.

    Attributes:
        entered: By thread, the wrapper that it is in.
        counts: How many calls there have been on each channel. A receive from any rank moves to
            its sender's channel once that is known.
        gloo_offset: By group, how much of gloo's own count is not of this run's collectives. It
            counts point-to-point calls too, of which ranks make different numbers.
    """

    def __init__(self, before_destroy: Callable[[dist.ProcessGroup], None]) -> None:
        self.entered: dict[int, Entered] = {}
        self.counts: dict[Channel, int] = {}
        self.gloo_offset = Counter[str]()
        self._before_destroy = before_destroy
        self._counting = threading.RLock()
        self._works = weakref.WeakKeyDictionary[dist.Work, Call]()
        # Closing gloo's connections does not wake a receive from any rank, so a thread waits.
        self._receivers = weakref.WeakKeyDictionary[dist.Work, BackgroundCall[Any]]()

    @contextlib.contextmanager
    def applied(self, abort_token: AbortToken) -> Iterator[None]:
        for group in torch_groups.registered_groups():
            self.gloo_offset[group.group_name] = torch_groups.gloo_count(group)
        with contextlib.ExitStack() as stack:
            for owner, name, wrapper in (
                (dist.ProcessGroup, "send", self._send),
                (dist.ProcessGroup, "recv", self._recv),
                (dist.ProcessGroup, "recv_anysource", self._recv_anysource),
                (dist.ProcessGroup, "monitored_barrier", self._monitored_barrier),
                (dist.ProcessGroup, "shutdown", self._shutdown),
                (dist.Work, "wait", partial(self._wait_for_work, abort_token)),
                (torch_groups.Future, "wait", partial(self._enter, None, True)),
                (*torch_groups.GROUP_FACTORY, self._new_group),
            ):
                stack.enter_context(patched(owner, name, wrapper))
            yield

    def forget(self, group_name: str) -> None:
        """Drop the counts of a group that is gone. Its name may come again."""
        with self._counting:
            self.gloo_offset.pop(group_name, None)
            self.counts = {c: n for c, n in self.counts.items() if c.group_name != group_name}

    def _enter(self, call: Call | None, alone: bool, method: _Method, /, *a: Any, **k: Any) -> Any:
        thread = threading.get_ident()
        try:
            try:
                self.entered[thread] = Entered(call, alone)
                return method(*a, **k)
            finally:
                self.entered.pop(thread, None)
                _run_signal_handlers()
        except BaseException:  # On Python 3.10, a signal's handler may raise before that `pop`.
            self.entered.pop(thread, None)
            raise

    def _count(self, channel: Channel, change: int = 1) -> Call:
        counted = channel._replace(tag=channel.tag % _TAGS) if channel.tag else channel
        with self._counting:
            number = self.counts[counted] = self.counts.get(counted, 0) + change
        return Call(counted, number, channel.tag or 0)

    def _issue(
        self, group: dist.ProcessGroup, channel: Channel, issue: _Method, messages: int = 1
    ) -> Any:
        """Make a call that moves gloo's count by `messages`, if it is on gloo."""
        call, before = self._count(channel), torch_groups.gloo_count(group)
        try:
            work = self._enter(call, channel.operation == MONITORED_BARRIER, issue)
        finally:
            moved = torch_groups.gloo_count(group) - before  # By other threads' calls too.
            with self._counting:
                self.gloo_offset[channel.group_name] += min(moved, messages)
        if work is not None:
            self._works[work] = call
        return work

    # The wrappers' arguments have torch's names, since callers may give them as keywords.

    def _send(
        self, method: _Method, group: Any, tensors: Sequence[Tensor], dstRank: int, tag: int
    ) -> Any:
        channel = _channel(group, SEND, tensors, int(dstRank), tag)
        return self._issue(group, channel, partial(method, group, tensors, dstRank, tag))

    def _recv(
        self, method: _Method, group: Any, tensors: Sequence[Tensor], srcRank: int, tag: int
    ) -> Any:
        channel = _channel(group, RECV, tensors, int(srcRank), tag)
        return self._issue(group, channel, partial(method, group, tensors, srcRank, tag))

    def _recv_anysource(
        self, method: _Method, group: Any, tensors: Sequence[Tensor], tag: int
    ) -> Any:
        channel = _channel(group, RECV, tensors, None, tag)
        return self._issue(group, channel, partial(method, group, tensors, tag))

    def _monitored_barrier(self, method: _Method, group: Any, *args: Any, **kwargs: Any) -> Any:
        channel = Channel(group.group_name, MONITORED_BARRIER, None, 0)
        peers = 1 if group.rank() else group.size() - 1  # All report to rank 0, which answers.
        return self._issue(group, channel, partial(method, group, *args, **kwargs), 2 * peers)

    def _shutdown(self, method: _Method, group: Any) -> None:
        self._before_destroy(group)
        method(group)

    def _new_group(self, method: _Method, *args: Any, **kwargs: Any) -> Any:
        size, rank, members, backend, _, name = args[:6]
        if rank is not None and "gloo" in str(backend):
            require_gloo_descriptors(size)
        call = Call(Channel(str(name), NEW_GROUP, None, 0), 1, 0, tuple(members or range(size)))
        return self._enter(call, False, method, *args, **kwargs)

    def _wait_for_work(
        self, abort_token: AbortToken, method: _Method, work: Any, timeout: Any = None
    ) -> Any:
        call, args = self._works.get(work), (work,) if timeout is None else (work, timeout)
        if call is None or call.channel.peer is not None:
            return self._enter(call, bool(timeout), method, *args)
        if work not in self._receivers:
            self._receivers[work] = BackgroundCall(partial(method, *args))
        self._enter(call, bool(timeout), _await, self._receivers[work], abort_token)
        done = self._receivers.pop(work).result()
        self._count(self._works.pop(work).channel._replace(peer=torch_groups.source_of(work)))
        self._count(call.channel, -1)
        return done


def _channel(
    group: Any, operation: str, tensors: Sequence[Tensor], peer: int | None, tag: int
) -> Channel:
    on_host = all(tensor.is_cpu for tensor in tensors)
    return Channel(group.group_name, operation, peer, int(tag) if on_host else None)


def _await(receiver: BackgroundCall[Any], abort_token: AbortToken) -> None:
    while not receiver.ends_within(_SLICE):
        abort_token.check()


def _run_signal_handlers() -> None:
    """Python runs pending signal handlers on entering any function, even an empty one.

    Without this, the Ctrl-C that ended a wait would be raised inside the user's `finally` block.
    """
