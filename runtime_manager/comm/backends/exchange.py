"""Giving every rank each rank's message, over gloo: among peers, and among hosts."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from typing import Any

import torch

from runtime_manager.comm.backends.base import Backend
from runtime_manager.comm.backends.c10d import FOREVER

_FIRST_PART = 320 << 10
_LENGTH = 8


class BruckAllGather:
    """Among some ranks of a gloo group, in log2(N) rounds.

    gloo's own all-gather is a ring of N rounds, and aborts the process if lengths differ.
    """

    def __init__(self, gloo: Any, peers: Sequence[int], tag: int) -> None:
        self._gloo = gloo
        self._peers = peers
        self._rank = gloo.rank()
        self._index = peers.index(self._rank)
        self._tag = tag
        self._memory = memoryview(bytearray(_FIRST_PART))
        self._inbox = torch.frombuffer(self._memory, dtype=torch.uint8)

    def __call__(self, message: bytes) -> list[bytes]:
        peers, index, size = self._peers, self._index, len(self._peers)
        held = [message]  # Those of this rank and the ones after it, in a ring.
        while (count := len(held)) < size:
            outgoing = marshal.dumps(held[: size - count])
            held += self._pass_on(outgoing, peers[index - count], peers[(index + count) % size])
        return held[size - index :] + held[: size - index]

    def _pass_on(self, data: bytes, to: int, source: int) -> list[bytes]:
        gloo, tag, memory = self._gloo, self._tag, self._memory
        framed = bytearray(len(data).to_bytes(_LENGTH, "little"))
        framed += data
        outbox = torch.frombuffer(framed, dtype=torch.uint8)
        # gloo accepts a message shorter than the buffer, so one that fits needs no announcement.
        receiving = gloo.recv([self._inbox], source, tag)
        pieces = [outbox] if len(framed) <= _FIRST_PART else outbox.tensor_split([_FIRST_PART])
        # Two ranks take turns: gloo stalls for a time slice when messages cross on a busy host.
        answers = to == source and to < self._rank
        if answers:
            receiving.wait(FOREVER)
        sending = [gloo.send([piece], to, tag) for piece in pieces]
        if not answers:
            receiving.wait(FOREVER)
        end = _LENGTH + int.from_bytes(memory[:_LENGTH], "little")
        if end > _FIRST_PART:
            whole = bytearray(end)
            whole[:_FIRST_PART] = memory
            rest = torch.frombuffer(whole, dtype=torch.uint8, offset=_FIRST_PART)
            gloo.recv([rest], source, tag).wait(FOREVER)
            memory = memoryview(whole)
        for work in sending:
            work.wait(FOREVER)
        messages: list[bytes] = marshal.loads(memory[_LENGTH:end])
        return messages


class HierarchicalAllGather:
    """Within each host through `local`, and between the first ranks of the hosts by `remote`.

    `hosts` lists the group's ranks on each host. Only the first of each has a `remote`.
    """

    def __init__(
        self, local: Backend, remote: BruckAllGather | None, hosts: Sequence[Sequence[int]]
    ) -> None:
        self._local = local
        self._remote = remote
        arrival = [rank for host in hosts for rank in host]
        self._order = sorted(range(len(arrival)), key=arrival.__getitem__)

    def __call__(self, message: bytes) -> list[bytes]:
        nearby = self._local.all_gather_bytes(message) or [message] * self._local.size
        news = b""
        if self._remote is not None:
            news = marshal.dumps(self._remote(marshal.dumps(nearby)))
        bundles = marshal.loads((self._local.all_gather_bytes(news) or [news])[0])
        arrived = [message for bundle in bundles for message in marshal.loads(bundle)]
        return [arrived[index] for index in self._order]
