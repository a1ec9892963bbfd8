"""The backends over torch.distributed: gloo for the CPU, and the job's own for an accelerator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm.backends.base import Backend, Buffers, copy, split
from runtime_manager.comm.buckets import ALONE_BYTES, staging_like
from runtime_manager.comm.tensors import byte_view, flat_view
from runtime_manager.compat import torch_groups

FOREVER = timedelta(days=365)  # The watchdog ends waits; a gloo timeout could name no rank.

# For all ranks together. So what one sends inline is less than a tensor that travels alone, and
# is divided into buckets in the same way whatever the exchange then tells.
_INLINE_BYTES = ALONE_BYTES
_BULK_TAG = 1 << 30  # Above those of the exchanges.
_INTEGERS = frozenset((torch.int64, torch.int32, torch.int8, torch.uint8))
_FLOATS = frozenset((torch.float64, torch.float32, torch.float16, torch.bfloat16))


@functools.cache
def _options(kind: Any, op: str | None = None, root: int | None = None) -> Any:
    options = kind()
    options.asyncOp = False  # NCCL then queues on the current stream, with no events between two.
    if op is not None:
        options.reduceOp = getattr(dist.ReduceOp, op.upper())
    if root is not None:
        options.rootRank = root
    return options


def _wait(work: Any) -> None:
    if work is not None:
        work.wait()


def _reduces_natively(dtype: torch.dtype, op: str) -> bool:
    """gloo's and NCCL's max and min may drop a NaN, and they have no complex product."""
    if dtype in _FLOATS:
        return op in ("sum", "product")
    return dtype in _INTEGERS or (dtype.is_complex and op == "sum")


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _movable(tensor: Tensor) -> Tensor:
    """As bytes, if its dtype is one that a backend may lack."""
    return tensor if tensor.dtype in _FLOATS or tensor.dtype in _INTEGERS else byte_view(tensor)


class _C10dBackend(Backend):
    """What gloo and NCCL do alike."""

    _group: Any

    def broadcast(self, sends: Sequence[Tensor] | None, recvs: Sequence[Tensor], src: int) -> None:
        for send, recv in zip(sends or (), recvs, strict=False):
            copy(send, recv)
        options = _options(dist.BroadcastOptions, root=src)
        for work in [self._group.broadcast([_movable(recv)], options) for recv in recvs]:
            _wait(work)

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        if not _reduces_natively(send.dtype, op):
            return super().all_reduce(send, recv, op)
        copy(send, recv)
        _wait(self._group.allreduce([_real(recv)], _options(dist.AllreduceOptions, op)))

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        if not _reduces_natively(send.dtype, op):
            return super().reduce(send, recv, op, dst)
        copy(send, recv)
        if recv is None:  # gloo leaves partial sums in every rank's tensor.
            recv = staging_like(send).copy_(send) if send.is_cpu else send
        _wait(self._group.reduce([_real(recv)], _options(dist.ReduceOptions, op, dst)))


class GlooBackend(_C10dBackend):
    """On a gloo group of the runtime's own. `connect` makes it when large data first needs it.

    gloo's gathers and reduce-scatter stage the whole result once more, so `all_to_all` does those.
    """

    def __init__(
        self,
        rank: int,
        size: int,
        connect: Callable[[], Any],
        all_gather_bytes: Callable[[bytes], list[bytes]],
    ) -> None:
        super().__init__(rank, size)
        self.inline_bytes = _INLINE_BYTES // size
        self._connect = functools.cache(connect)
        self._all_gather_bytes = all_gather_bytes

    @property
    def _group(self) -> Any:
        return self._connect()

    def all_gather_bytes(self, message: bytes) -> list[bytes] | None:
        messages = self._all_gather_bytes(message)
        return None if messages.count(message) == self.size else messages

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        gloo, works = self._group, []
        # Each rank begins with its neighbour, so that not all address one at once.
        for distance in range(1, self.size):
            source, target = self.rank - distance, (self.rank + distance) % self.size
            if (recv := recvs[source]) is not None and recv.numel():
                works.append(gloo.recv([recv], source % self.size, _BULK_TAG))
            if (send := sends[target]) is not None and send.numel():
                works.append(gloo.send([send], target, _BULK_TAG))
        copy(sends[self.rank], recvs[self.rank])
        for work in works:
            work.wait(FOREVER)


class DeviceBackend(_C10dBackend):
    """On the process group that DDP, FSDP and the user call too, as a rule NCCL's.

    Each call is queued on the current stream, and does not block the host.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        super().__init__(group.rank(), group.size())
        self.sequence_number = torch_groups.collective_counter(group, device)
        self._group = group
        self._device = device

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        inputs = [self._or_empty(send, torch.uint8) for send in sends]
        outputs = [self._or_empty(recv, torch.uint8) for recv in recvs]
        options = _options(dist.AllToAllOptions)
        _wait(self._group.alltoall([*map(_movable, outputs)], [*map(_movable, inputs)], options))

    def all_gather(self, send: Tensor | None, recv: Tensor, sizes: list[int]) -> None:
        send, recv = _movable(self._or_empty(send, recv.dtype)), _movable(recv)
        options = _options(torch_groups.AllgatherOptions)
        if sizes.count(sizes[0]) == self.size:
            _wait(torch_groups.all_gather_flat(self._group, recv, send, options))
        else:
            _wait(self._group.allgather([split(recv, sizes)], [flat_view(send)], options))

    def gather(self, send: Tensor | None, recv: Tensor | None, sizes: list[int], dst: int) -> None:
        if send is None or sizes.count(sizes[0]) != self.size:
            return super().gather(send, recv, sizes, dst)
        outputs = [] if recv is None else [split(_movable(recv), sizes)]
        options = _options(dist.GatherOptions, root=dst)
        _wait(self._group.gather(outputs, [flat_view(_movable(send))], options))

    def scatter(self, sends: Buffers, recv: Tensor, src: int) -> None:
        inputs = [flat_view(_movable(send)) for send in sends if send is not None]
        options = _options(dist.ScatterOptions, root=src)
        outputs = [flat_view(_movable(recv))]
        _wait(self._group.scatter(outputs, [inputs] if inputs else [], options))

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        if not _reduces_natively(send.dtype, op):
            return super().reduce_scatter(send, recv, sizes, op)
        send, recv = _real(send), _real(self._or_empty(recv, send.dtype))
        options = _options(dist.ReduceScatterOptions, op)
        if sizes.count(sizes[0]) == self.size:
            _wait(torch_groups.reduce_scatter_flat(self._group, recv, send, options))
        else:
            _wait(self._group.reduce_scatter([flat_view(recv)], [split(send, sizes)], options))

    def _or_empty(self, buffer: Tensor | None, dtype: torch.dtype) -> Tensor:
        return torch.empty(0, dtype=dtype, device=self._device) if buffer is None else buffer
