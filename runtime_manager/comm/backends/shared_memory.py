"""The transport between ranks of one host.

Ranks move in steps. In each, a rank fills one of its two slots, stamps it with the step's
number, and waits for all the others' stamps. A rank can only be one step ahead of a peer, so it
never overwrites a slot that is still being read.
"""

from __future__ import annotations

import ctypes
import os
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends.base import fold
from runtime_manager.comm.backends.buffers import padded
from runtime_manager.comm.backends.segment import HEADER, Segment

# A stamp is one aligned 8-byte store: the step above, the message's length below.
_STEP = 1 << 21
_MORE = 1 << 20
_STAMP_BYTES = 8

_SPINS = 200  # About 10 µs.
_YIELD_SECONDS = 0.002
_LONGEST_SLEEP = 0.02  # A sleep is a sixteenth of the wait so far, and so adds at most 6%.
_SMALL_REDUCE = 32 << 10
_CACHED_VIEWS = 256


class SharedMemoryTransport:
    """`seats` holds each member's (index on the host, lane). `crowded`: more ranks than cores."""

    def __init__(
        self,
        segment: Segment,
        seats: Sequence[tuple[int, int]],
        rank: int,
        abort_token: AbortToken,
        crowded: bool,
    ) -> None:
        self._memory = segment.memory
        self._words = memoryview(segment.memory).cast("Q")
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(segment.memory))
        self._capacity = Segment.capacity(seats[0][1])
        self._rank = rank
        self._size = len(seats)
        self._abort_token = abort_token
        self._spins = range(1 if crowded else _SPINS)
        self._stamp = 0
        self._views: dict[tuple[int, torch.dtype, int, int], list[Tensor]] = {}
        # Indexed by the step's parity, then by rank.
        self._slots = list(zip(*(Segment.slots(*seat) for seat in seats), strict=True))
        self._turns = [
            (
                slots[rank] // _STAMP_BYTES,
                slots[rank] + _STAMP_BYTES,
                [
                    (peer, slot // _STAMP_BYTES, slot + _STAMP_BYTES)
                    for peer, slot in enumerate(slots)
                    if peer != rank
                ],
            )
            for slots in self._slots
        ]

    def exchange(self, message: bytes) -> list[bytes]:
        length = len(message)
        if length > self._capacity:
            return self._exchange_long(message)
        memory, words = self._memory, self._words
        self._stamp = stamp = self._stamp + _STEP
        word, start, peers = self._turns[1 if stamp & _STEP else 0]
        memory[start : start + length] = message
        words[word] = stamp + length
        messages = [message] * self._size
        for peer, word, start in peers:
            if words[word] < stamp:
                self._wait(word, stamp)
            length = words[word] - stamp
            if length >= _MORE:
                return self._exchange_long(message, posted=True)
            messages[peer] = memory[start : start + length]
        return messages

    def _exchange_long(self, message: bytes, posted: bool = False) -> list[bytes]:
        pieces: list[list[bytes]] = [[] for _ in range(self._size)]
        rest, more = memoryview(message), True
        while more:
            piece, rest = rest[: self._capacity], rest[self._capacity :]
            if not posted:
                start = self._slots[self._next()][self._rank] + _STAMP_BYTES
                self._memory[start : start + len(piece)] = piece
                self._post(len(piece) + (_MORE if len(rest) else 0))
            posted, more = False, self._collect()
            for peer, _, start in self._turns[1 - self._next()][2]:
                length = self._words[start // _STAMP_BYTES - 1] % _MORE
                if length:
                    pieces[peer].append(self._memory[start : start + length])
        pieces[self._rank] = [message]
        return [b"".join(parts) for parts in pieces]

    def all_reduce(self, source: Tensor, out: Tensor, op: str) -> None:
        width, total = source.element_size(), source.numel()
        stride = self._capacity // width
        # Two ranks add as fast as they could divide the work. Elsewhere one rank computes each
        # part, which also keeps rounding that depends on the thread count the same for all.
        each_alone = source.nbytes <= _SMALL_REDUCE or (self._size == 2 and op == "sum")
        for first in range(0, total, stride):
            count = min(stride, total - first)
            side = self._next()
            ctypes.memmove(self._data(side), source.data_ptr() + first * width, count * width)
            self._post(0)
            if each_alone:
                rows = self._rows(side, source.dtype, 0, count)
                target = out if count == total else out[first : first + count]
                self._collect()
                fold(rows, op, target)
            else:
                self._collect()
                self._reduce_by_parts(side, source.dtype, count, op, out.data_ptr() + first * width)

    def _reduce_by_parts(self, side: int, dtype: torch.dtype, count: int, op: str, to: int) -> None:
        edges = [count * rank // self._size for rank in range(self._size + 1)]
        first, length = edges[self._rank], edges[self._rank + 1] - edges[self._rank]
        if length:
            target = self._rows(1 - side, dtype, first, length)[self._rank]
            fold(self._rows(side, dtype, first, length), op, target)
        self._post(0)
        self._collect()
        for rank in range(self._size):
            start, stop = edges[rank] * dtype.itemsize, edges[rank + 1] * dtype.itemsize
            ctypes.memmove(to + start, self._data(1 - side, rank) + start, stop - start)

    def broadcast(self, tensors: Sequence[Tensor], src: int) -> None:
        for pieces in self._slotfuls(tensors):
            slot = self._data(self._next(), src)
            if self._rank == src:
                for offset, address, length in pieces:
                    ctypes.memmove(slot + offset, address, length)
            self._post(0)
            self._collect()
            if self._rank != src:
                for offset, address, length in pieces:
                    ctypes.memmove(address, slot + offset, length)

    def _slotfuls(self, tensors: Sequence[Tensor]) -> Iterator[list[tuple[int, int, int]]]:
        """The tensors' memory as one stream, cut into (offset in slot, address, length)."""
        pieces, used = [], 0
        for tensor in tensors:
            address, left = tensor.data_ptr(), tensor.nbytes
            while left:
                length = min(left, self._capacity - used)
                pieces.append((used, address, length))
                used, address, left = used + length, address + length, left - length
                if used == self._capacity:
                    yield pieces
                    pieces, used = [], 0
        if pieces:
            yield pieces

    def all_gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        received = [data.new_empty(size) for size in sizes]
        self._stream([(0, data.data_ptr(), len(data))], self._capacity, 0, received)
        return received

    def all_to_all(self, data: Tensor, sent: Sequence[int], due: Sequence[int]) -> list[Tensor]:
        received = [data.new_empty(size) for size in due]
        cell = padded(self._capacity // self._size - 15)
        starts = accumulate(sent, initial=data.data_ptr())
        outgoing = list(zip(range(0, cell * self._size, cell), starts, sent, strict=False))
        self._stream(outgoing, cell, cell * self._rank, received)
        return received

    def _stream(
        self, outgoing: list[tuple[int, int, int]], cell: int, mine: int, received: list[Tensor]
    ) -> None:
        """Send each (offset in slot, address, length), and read offset `mine` of every slot."""
        longest = max(length for _, _, length in outgoing)
        done, more = 0, True
        while more:
            side = self._next()
            for offset, address, length in outgoing:
                if length > done:
                    ctypes.memmove(
                        self._data(side) + offset, address + done, min(cell, length - done)
                    )
            self._post(_MORE if longest > done + cell else 0)
            more = self._collect()
            for rank, tensor in enumerate(received):
                if (left := tensor.nbytes - done) > 0:
                    source = self._data(side, rank) + mine
                    ctypes.memmove(tensor.data_ptr() + done, source, min(cell, left))
            done += cell

    def _next(self) -> int:
        """Which of the two slots the next step uses."""
        return 0 if self._stamp & _STEP else 1

    def _data(self, side: int, rank: int | None = None) -> int:
        return self._address + HEADER + int(self._slots[side][self._rank if rank is None else rank])

    def _rows(self, side: int, dtype: torch.dtype, first: int, count: int) -> list[Tensor]:
        """The same elements of every rank's slot."""
        key = (side, dtype, first, count)
        if key not in self._views:
            if len(self._views) == _CACHED_VIEWS:
                self._views.clear()
            start = HEADER + first * dtype.itemsize
            with torch.inference_mode(False):  # The views outlive the caller's mode.
                self._views[key] = [
                    torch.frombuffer(self._memory, dtype=dtype, count=count, offset=slot + start)
                    for slot in self._slots[side]
                ]
        return self._views[key]

    def _post(self, note: int) -> None:
        word = self._turns[self._next()][0]
        self._stamp += _STEP
        self._words[word] = self._stamp + note

    def _collect(self) -> bool:
        """Wait for the step last posted. Return whether any rank has more to send."""
        words, stamp = self._words, self._stamp
        word, _, peers = self._turns[1 if stamp & _STEP else 0]
        more = words[word]
        for _, word, _ in peers:
            if words[word] < stamp:
                self._wait(word, stamp)
            more |= words[word]
        return bool(more & _MORE)

    def _wait(self, word: int, stamp: int) -> None:
        words = self._words
        for _ in self._spins:
            if words[word] >= stamp:
                return
        began = time.monotonic()
        while words[word] < stamp:
            waited = time.monotonic() - began
            if waited < _YIELD_SECONDS:
                os.sched_yield()
            elif self._abort_token.make_error is None:
                time.sleep(min(waited / 16, _LONGEST_SLEEP))
            elif words[word] < stamp:  # A peer may finish this step and then fail.
                self._abort_token.check()
