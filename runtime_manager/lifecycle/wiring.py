"""Choosing and connecting each group's CPU transport."""

from __future__ import annotations

import contextlib
import marshal
import os
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from runtime_manager.comm import Channel, signature
from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends import (
    Courier,
    LocalTransport,
    Relay,
    Segment,
    SharedMemoryTransport,
    TorchTransport,
    Transport,
)
from runtime_manager.errors import name_ranks
from runtime_manager.lifecycle import connecting
from runtime_manager.watchdog import Waits

# Up to here, copying tensors into the agreement is faster than a second step.
_INLINE_SHARED = 1 << 10
_INLINE_TORCH = 256 << 10  # For all ranks together.


def _tag(name: str) -> int:
    return zlib.crc32(name.encode()) >> 2


class Wiring:
    """The runtime has gloo groups of its own, so its messages never mix with the user's."""

    def __init__(
        self,
        rank: int,
        nodes: Sequence[Sequence[int]],
        store: dist.Store,
        timeout: timedelta,
        gloo_settings: Callable[[], contextlib.AbstractContextManager[None]],
        waits: Waits,
        abort_token: AbortToken,
        crowded: bool,
    ) -> None:
        self.summary = "torch.distributed"
        self._rank = rank
        self._nodes = nodes
        self._seat = {
            member: (node, index)
            for node, members in enumerate(nodes)
            for index, member in enumerate(members)
        }
        self._store = store
        self._timeout = timeout
        self._gloo_settings = gloo_settings
        self._waits = waits
        self._abort_token = abort_token
        self._crowded = crowded
        self._gloo: Any = None
        self._segment: Segment | None = None

    def close(self) -> None:
        self._gloo = self._segment = None
        self._store = dist.HashStore()  # Lets go of the connection.
        self._waits.release_gloos()

    def connect_world(self, channel: Channel, shared_memory: bool) -> None:
        """To be called in the channel's turn."""
        self._gloo = self._new_gloo("world", channel)
        courier = Courier(self._gloo, channel.ranks, _tag("world"))
        channel.transport = TorchTransport(lambda: self._gloo, courier.exchange)
        obstacle = self._share_memory(channel, shared_memory)
        if obstacle is None:
            self._use_lanes("world", channel, [0] * channel.size)
            self.summary = "shared memory"
            if len(self._nodes) > 1:
                self.summary += " within each host, torch.distributed between hosts"
        else:
            self.summary += f" ({obstacle})"
        self._set_inline_bytes(channel)

    def connect_later(self, name: str, channel: Channel) -> None:
        """Connect at the first collective, which all members are sure to reach."""
        courier = Courier(self._gloo, channel.ranks, _tag(name))

        def first_exchange(message: bytes) -> list[bytes]:
            lane = self._segment.take_lane() if self._segment else None
            heard = map(marshal.loads, courier.exchange(marshal.dumps((lane, message))))
            lanes, messages = zip(*heard, strict=True)
            channel.transport = self._over_torch(name, channel, courier.exchange)
            if None not in lanes:
                self._use_lanes(name, channel, lanes)
            return list(messages)

        channel.transport = self._over_torch(name, channel, first_exchange)
        self._set_inline_bytes(channel)

    def _set_inline_bytes(self, channel: Channel) -> None:
        shared = self._segment is not None and len(self._hosts(channel)) == 1
        channel.inline_bytes = _INLINE_SHARED if shared else _INLINE_TORCH // channel.size

    def _new_gloo(self, name: str, channel: Channel) -> Any:
        store = dist.PrefixStore(f"gloo/{name}", self._store)
        make = partial(dist.ProcessGroupGloo, store, channel.rank, channel.size, self._timeout)
        with self._gloo_settings():
            gloo = connecting.connect(make, self._waits, self._abort_token)
        self._waits.add_gloo(gloo)
        return gloo

    def _over_torch(
        self, name: str, channel: Channel, exchange: Callable[[bytes], list[bytes]]
    ) -> Transport:
        def connect() -> Any:
            return self._gloo if name == "world" else self._new_gloo(name, channel)

        return TorchTransport(connect, exchange)

    def _share_memory(self, channel: Channel, wanted: bool) -> str | None:
        """Attach every host's ranks to its segment, or none at all. Return why not."""
        neighbours = self._nodes[self._seat[self._rank][0]]
        problem = None if wanted else "shared_memory=False"
        handle = segment = None
        with contextlib.ExitStack() as cleanup:
            if problem is None and self._rank == neighbours[0]:
                try:
                    descriptor, handle = Segment.create(len(neighbours))
                    cleanup.callback(os.close, descriptor)
                except OSError as error:
                    problem = str(error)
            handle = channel.tell(signature("start"), handle)[neighbours[0]]
            if problem is None and handle is not None:
                try:
                    segment = Segment.attach(handle)
                except OSError as error:
                    problem = str(error)
            problems = channel.tell(signature("start"), problem)
        if first := next(filter(None, problems), None):
            ranks = [rank for rank, problem in enumerate(problems) if problem == first]
            return f"{name_ranks(ranks)}: {first}"
        self._segment = segment
        return None

    def _hosts(self, channel: Channel) -> list[list[int]]:
        """The group's ranks on each host."""
        hosts: dict[int, list[int]] = {}
        for index, member in enumerate(channel.ranks):
            hosts.setdefault(self._seat[member][0], []).append(index)
        return list(hosts.values())

    def _use_lanes(self, name: str, channel: Channel, lanes: Sequence[int]) -> None:
        assert self._segment is not None
        hosts = self._hosts(channel)
        if len(hosts) == channel.size:
            return
        here = next(host for host in hosts if channel.rank in host)
        local: Transport = LocalTransport()
        if len(here) > 1:
            seats = [(self._seat[channel.ranks[index]][1], lanes[index]) for index in here]
            place = here.index(channel.rank)
            local = SharedMemoryTransport(
                self._segment, seats, place, self._abort_token, self._crowded
            )
        if len(hosts) == 1:
            channel.transport, channel.in_shared_memory = local, True
            return
        courier = None
        if channel.rank == here[0]:
            courier = Courier(self._gloo, [channel.ranks[host[0]] for host in hosts], _tag(name))
        channel.transport = self._over_torch(name, channel, Relay(local, courier, hosts).exchange)
