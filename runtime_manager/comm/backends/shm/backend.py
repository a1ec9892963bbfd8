"""The `Backend` over the native kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends.base import Backend, Buffers
from runtime_manager.comm.backends.shm.segment import Segment

_SINGLE_COPY_FROM = 32 << 10  # Below it, two copies take less time than a system call.


class Transfer(NamedTuple):
    """A call of the native kernel, without its last argument."""

    method: Callable[..., bool]
    send: Any
    recv: Any
    options: tuple[Any, ...]


class SharedMemoryBackend(Backend):
    """`regions` holds each member's local rank, and which of its regions this group has."""

    in_shared_memory = True
    _transfers: list[Transfer] | None = None  # A list while it records, and has made at most one.

    def __init__(
        self,
        segment: Segment,
        regions: Sequence[tuple[int, int]],
        rank: int,
        abort_token: AbortToken,
        oversubscribed: bool,
    ) -> None:
        super().__init__(rank, len(regions))
        from runtime_manager.comm.backends.shm import _kernel  # A `Segment` proves that it exists.

        self._reducers: dict[str, dict[torch.dtype, int]] = {}
        for index, (op, dtype) in enumerate(map(str.split, _kernel.REDUCERS)):
            self._reducers.setdefault(op, {})[getattr(torch, dtype)] = index
        self.averages = frozenset(self._reducers["mean"])
        offsets = [segment.offset(*region) for region in regions]
        slot_size = segment.slot_size(regions[0][1])
        self._kernel = _kernel.Kernel(
            segment.descriptor,
            offsets,
            slot_size,
            _SINGLE_COPY_FROM,
            rank,
            oversubscribed,
            abort_token.check,
        )
        # The kernel's own methods, since one of ours around each would add a tenth to a barrier.
        vars(self).update(
            all_gather_bytes=self._kernel.all_gather_bytes, exchange=self._kernel.exchange
        )

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        self._move(self._kernel.all_to_all, sends, recvs)

    def broadcast(self, sends: Sequence[Tensor] | None, recvs: Sequence[Tensor], src: int) -> None:
        for index, recv in enumerate(recvs):
            self._move(self._kernel.broadcast, sends[index] if sends else None, recv, src)

    def all_gather(self, send: Tensor | None, recv: Tensor, sizes: list[int]) -> None:
        self._move(self._kernel.gather, send, recv, sizes)

    def gather(self, send: Tensor | None, recv: Tensor | None, sizes: list[int], dst: int) -> None:
        self._move(self._kernel.gather, send, recv, sizes)

    def scatter(self, sends: Buffers, recv: Tensor, src: int) -> None:
        self._move(self._kernel.scatter, sends if src == self.rank else None, recv, src)

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        self._move(self._kernel.reduce_scatter, send, recv, sizes, self._reducers[op][send.dtype])

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        self._move(self._kernel.all_reduce, send, recv, self._reducers[op][send.dtype])

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        self._move(self._kernel.reduce, send, recv, self._reducers[op][send.dtype], dst)

    def divide(self, recv: Tensor, divisor: Tensor) -> None:
        self._transfers = None
        super().divide(recv, divisor)

    def start_recording(self) -> None:
        self._transfers = []

    def stop_recording(self) -> Transfer | None:
        """The transfer since the start, if this backend has done nothing else."""
        transfers, self._transfers = self._transfers, None
        return transfers[0] if transfers else None

    def _move(self, method: Callable[..., bool], send: Any, recv: Any, *options: Any) -> None:
        method(send, recv, *options, 0)
        if self._transfers is not None:  # A second ends the record, which would hold its buffers.
            self._transfers = None if self._transfers else [Transfer(method, send, recv, options)]
