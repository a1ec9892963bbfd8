"""The `Backend` over the native kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends.base import Backend
from runtime_manager.comm.backends.shm.segment import Segment


class SharedMemoryBackend(Backend):
    """`regions` holds each member's local rank, and which of its regions this group has."""

    in_shared_memory = True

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
        offsets = [segment.offset(*region) for region in regions]
        slot_size = segment.slot_size(regions[0][1])
        self._kernel = _kernel.Kernel(
            segment.descriptor, offsets, slot_size, rank, oversubscribed, abort_token.check
        )
        # The kernel's own methods, since one of ours around each would add a tenth to a barrier.
        vars(self).update(
            all_gather_bytes=self._kernel.all_gather_bytes,
            exchange=self._kernel.exchange,
            all_to_all=self._kernel.all_to_all,
            all_gather=self._kernel.gather,
        )

    def broadcast(self, sends: Sequence[Tensor] | None, recvs: Sequence[Tensor], src: int) -> None:
        for index, recv in enumerate(recvs):
            self._kernel.broadcast(sends[index] if sends else None, recv, src)

    def gather(self, send: Tensor | None, recv: Tensor | None, sizes: list[int], dst: int) -> None:
        self._kernel.gather(send, recv, sizes)

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        self._kernel.reduce_scatter(send, recv, sizes, self._reducers[op][send.dtype])

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        self._kernel.all_reduce(send, recv, self._reducers[op][send.dtype])

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        self._kernel.reduce(send, recv, self._reducers[op][send.dtype], dst)
