"""The backend for data that came with the exchange, so that a small call is one round trip."""

from __future__ import annotations

import ctypes
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from runtime_manager.comm.backends.base import Backend, Buffers, fold, split
from runtime_manager.comm.buckets import Bucket
from runtime_manager.comm.tensors import to_bytes

# Each buffer with its destination, or None for all ranks. False if they are too large, and None
# from a rank that sends nothing.
Payload = list[tuple[int | None, bytes]] | bool | None


def pack_payload(
    sends: Sequence[tuple[int | None, Bucket]], tensors: Sequence[Tensor], limit: int
) -> Payload:
    on_host = [(dst, bucket) for dst, bucket in sends if not bucket.accelerated]
    if sum(bucket.nbytes for _, bucket in on_host) > limit:
        return False
    return [(dst, to_bytes(bucket.pack(tensors))) for dst, bucket in on_host] or None


class InlineBackend(Backend):
    """Each primitive takes its data from the ranks' payloads, in order, and sends nothing."""

    def __init__(self, payloads: Sequence[list[tuple[int | None, bytes]]], rank: int) -> None:
        super().__init__(rank, len(payloads))
        self._due = [deque(data for dst, data in sent if dst in (None, rank)) for sent in payloads]
        self._factors: Sequence[float] | None = None

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        for source, recv in enumerate(recvs):
            if recv is not None and recv.numel():
                ctypes.memmove(recv.data_ptr(), self._take(source, recv.nbytes), recv.nbytes)

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        rows = self._rows(send)
        if recv is not None:
            fold([split(row, sizes)[self.rank].view(recv.shape) for row in rows], op, recv)

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        fold(self._rows(send), op, recv if recv.ndim == 1 else recv.view(-1))

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        if recv is not None:
            self.all_reduce(send, recv, op)

    def premultiply(self, send: Tensor, factors: Sequence[float]) -> Tensor:
        self._factors = factors
        return send

    def _rows(self, like: Tensor) -> list[Tensor]:
        data = (bytearray(self._take(source, like.nbytes)) for source in range(self.size))
        rows = [torch.frombuffer(row, dtype=like.dtype) for row in data]
        factors, self._factors = self._factors, None
        for row, factor in zip(rows, factors or (), strict=False):
            row.mul_(factor) if factor else row.zero_()
        return rows

    def _take(self, source: int, nbytes: int) -> bytes:
        data = self._due[source].popleft() if self._due[source] else b""
        if len(data) != nbytes:
            raise ValueError(
                f"a peer sent {len(data)} bytes where {nbytes} were due; "
                "set check_collectives=True to see how the calls differ"
            )
        return data
