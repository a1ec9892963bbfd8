"""The transport over torch.distributed: gloo for the CPU, the job's backend for an accelerator."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm.backends.base import fold
from runtime_manager.comm.backends.buffers import CPU, buckets, byte_view, pack, parts

_FOREVER = timedelta(days=365)  # The watcher ends waits; a gloo timeout could name no rank.
_FIRST_PART = 320 << 10
_LENGTH = 8
_ALONE = 256 << 10  # From here, packing a tensor with others costs more than a message.

_NATIVE_OPS = {"sum": "SUM", "product": "PRODUCT", "max": "MAX", "min": "MIN"}
_NATIVE_INTEGERS = (torch.int64, torch.int32, torch.int8, torch.uint8)
_NATIVE_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Courier:
    """Exchanges messages among some ranks of a gloo group, in log2(N) rounds (Bruck's algorithm).

    gloo's own all-gather is a ring of N rounds, and aborts the process if lengths differ.
    """

    def __init__(self, gloo: Any, peers: Sequence[int], tag: int) -> None:
        self._gloo = gloo
        self._peers = peers
        self._rank = gloo.rank()
        self._index = peers.index(self._rank)
        self._tag = tag

    @cached_property
    def _inbox(self) -> tuple[memoryview, Tensor]:
        memory = bytearray(_FIRST_PART)
        return memoryview(memory), torch.frombuffer(memory, dtype=torch.uint8)

    def exchange(self, message: bytes) -> list[bytes]:
        peers, index, size = self._peers, self._index, len(self._peers)
        held = [message]  # Those of this rank and the ones after it, in a ring.
        while (count := len(held)) < size:
            outgoing = marshal.dumps(held[: size - count])
            held += self._pass_on(outgoing, peers[index - count], peers[(index + count) % size])
        return held[size - index :] + held[: size - index]

    def _pass_on(self, data: bytes, to: int, source: int) -> list[bytes]:
        gloo, tag = self._gloo, self._tag
        memory, inbox = self._inbox
        framed = bytearray(len(data).to_bytes(_LENGTH, "little"))
        framed += data
        outbox = torch.frombuffer(framed, dtype=torch.uint8)
        # gloo accepts a message shorter than the buffer, so one that fits needs no announcement.
        receiving = gloo.recv([inbox], source, tag)
        pieces = [outbox] if len(framed) <= _FIRST_PART else outbox.tensor_split([_FIRST_PART])
        # Two ranks take turns: gloo stalls for a time slice when messages cross on a busy host.
        answers = to == source and to < self._rank
        if answers:
            receiving.wait(_FOREVER)
        sending = [gloo.send([piece], to, tag) for piece in pieces]
        if not answers:
            receiving.wait(_FOREVER)
        end = _LENGTH + int.from_bytes(memory[:_LENGTH], "little")
        if end > _FIRST_PART:
            whole = bytearray(end)
            whole[:_FIRST_PART] = memory
            rest = torch.frombuffer(whole, dtype=torch.uint8, offset=_FIRST_PART)
            gloo.recv([rest], source, tag).wait(_FOREVER)
            memory = memoryview(whole)
        for work in sending:
            work.wait(_FOREVER)
        messages: list[bytes] = marshal.loads(memory[_LENGTH:end])
        return messages


class TorchTransport:
    """`connect` gives the process group or gloo backend, and is called when first needed.

    On an accelerator, `wait` orders the current stream and does not block the host.
    """

    def __init__(
        self,
        connect: Callable[[], Any],
        exchange: Callable[[bytes], list[bytes]],
        device: torch.device = CPU,
    ) -> None:
        self._connect = connect
        self._exchange = exchange
        self._device = device

    @cached_property
    def _group(self) -> Any:
        return self._connect()

    def exchange(self, message: bytes) -> list[bytes]:
        return self._exchange(message)

    def all_reduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if source.is_complex() and op == "sum":
            real_out = torch.view_as_real(out).view(-1)
            real_source = real_out if out is source else torch.view_as_real(source).view(-1)
            self.all_reduce(real_source, real_out, op)
        elif source.dtype in _NATIVE_INTEGERS or (
            source.dtype in _NATIVE_FLOATS and op in ("sum", "product")
        ):
            if out is not source:
                out.copy_(source)
            options = dist.AllreduceOptions()
            options.reduceOp = getattr(dist.ReduceOp, _NATIVE_OPS[op])
            self._group.allreduce([out], options).wait()
        else:
            self._reduce_by_parts(source, out, op)

    def _reduce_by_parts(self, source: Tensor, out: Tensor, op: str) -> None:
        """For what the backends lack, and for their max and min, which drop a NaN."""
        targets = out.tensor_split(self._group.size())
        sizes = [target.nbytes for target in targets]
        mine = torch.empty_like(targets[self._group.rank()])
        rows = self.all_to_all(byte_view(source), sizes, [mine.nbytes] * len(sizes))
        fold([row.view(source.dtype) for row in rows], op, mine)
        for target, part in zip(targets, self.all_gather(byte_view(mine), sizes), strict=True):
            byte_view(target).copy_(part)

    def broadcast(self, tensors: Sequence[Tensor], src: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = src
        large = [byte_view(tensor) for tensor in tensors if tensor.nbytes >= _ALONE]
        small = [tensor for tensor in tensors if 0 < tensor.nbytes < _ALONE]
        for work in [self._group.broadcast([data], options) for data in large]:
            work.wait()
        for run in buckets([tensor.nbytes for tensor in small]):
            bucket = small[run.start : run.stop]
            buffer = byte_view(bucket[0]) if len(bucket) == 1 else pack(bucket, self._device)
            self._group.broadcast([buffer], options).wait()
            if len(bucket) > 1 and self._group.rank() != src:
                received = parts(buffer, [tensor.nbytes for tensor in bucket])
                for tensor, part in zip(bucket, received, strict=True):
                    byte_view(tensor).copy_(part)

    def all_gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        longest = max(sizes)
        rows = data.new_empty(len(sizes), longest).unbind()
        if len(data) < longest:
            short, data = data, data.new_empty(longest)
            data[: len(short)] = short
        if longest:
            self._group.allgather([list(rows)], [data]).wait()
        return [row[:size] for row, size in zip(rows, sizes, strict=True)]

    def all_to_all(self, data: Tensor, sent: Sequence[int], due: Sequence[int]) -> list[Tensor]:
        out = data.new_empty(sum(due))
        self._group.alltoall_base(out, data, list(due), list(sent), dist.AllToAllOptions()).wait()
        return list(out.split(list(due)))
