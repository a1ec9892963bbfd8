"""Sending tensors that only their sender knows the specs of. It tells them in a manifest."""

from __future__ import annotations

import itertools
import marshal
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from runtime_manager.comm.buckets import Bucket, Wire, make_buckets
from runtime_manager.comm.caches import cached
from runtime_manager.comm.communicator import Communicator
from runtime_manager.comm.tensors import CPU, TensorSpec, decode_spec, encode_spec, require_eager
from runtime_manager.compat import torch_autograd


class _Manifest(NamedTuple):
    specs: list[Any]
    accelerated: list[bool]
    whole: list[bool]
    counts: tuple[int, ...]
    sharers: int
    rounds: list[int]  # On the CPU, and on the accelerator.
    nbytes: int
    even: bool


_NOTHING = _Manifest([], [], [], (0,), 1, [0, 0], 0, False)


def _lane(buckets: Sequence[Bucket], accelerated: bool) -> list[Bucket]:
    return [bucket for bucket in buckets if bucket.accelerated == accelerated]


class _Round(list[Any]):
    """A bucket or None for each rank, or one for all."""

    def __init__(self, buckets: Sequence[Bucket | None], size: int) -> None:
        super().__init__(buckets)
        self.staged = [rank for rank, bucket in enumerate(buckets) if bucket and not bucket.direct]
        self._repeats = size // len(buckets)
        # As when a call has one whole tensor for each rank: then the tensors are the buffers.
        self._as_they_are = [b and b.position for b in buckets] == list(range(size))

    def pack(self, tensors: Sequence[Tensor]) -> Any:
        if self._as_they_are:
            return tensors[: len(self)]
        return [bucket and bucket.pack(tensors) for bucket in self] * self._repeats

    def buffers(self, tensors: Sequence[Tensor]) -> Any:
        if self._as_they_are:
            return tensors[: len(self)]
        return [bucket and bucket.buffer(tensors) for bucket in self]


@cached
class Sends:
    """What one rank sends.

    Args:
        specs: The tensors, for one destination after another.
        counts: How many are for each rank. A single count says that all are for every rank.
        accelerated: Whether they may travel on the accelerator.
        sharers: How many ranks' buckets exist at once.
    """

    def __init__(
        self,
        comm: Communicator,
        specs: tuple[TensorSpec, ...],
        counts: tuple[int, ...],
        accelerated: bool,
        sharers: int,
    ) -> None:
        wires = [comm.wire(spec.dtype, spec.device if accelerated else CPU) for spec in specs]
        # These need no staging at either end, and only a large buffer gets huge pages.
        whole = [spec.dense and spec.device == CPU for spec in specs]
        ends = itertools.accumulate(counts, initial=0)
        self.by_dst = [
            make_buckets(specs[own], wires[own], first=own.start, sharers=sharers, whole=whole[own])
            for own in itertools.starmap(slice, itertools.pairwise(ends))
        ]
        self.buckets = [
            (dst if len(counts) > 1 else None, bucket)
            for dst, buckets in enumerate(self.by_dst)
            for bucket in buckets
        ]
        manifest = _Manifest(
            [encode_spec(spec, None) for spec in specs],
            [wire.device != CPU for wire in wires],
            whole,
            counts,
            sharers,
            [max(len(_lane(buckets, lane)) for buckets in self.by_dst) for lane in (False, True)],
            sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in specs),
            counts == (1,) * comm.size and len({spec[:3] for spec in specs}) == 1,
        )
        self.requires_grad = any(spec.requires_grad for spec in specs)
        self.manifest = marshal.dumps(manifest[:], 2) if specs else b""


@cached
class Receives:
    """What one rank receives, given every rank's manifest, and the rounds of the transfer.

    A tensor lands on the CPU if it was sent from there, else on this rank's device.
    """

    def __init__(self, comm: Communicator, sends: Sends, manifests: tuple[bytes, ...]) -> None:
        self.allocators: list[Callable[[], Tensor]] = []
        self.spans: list[slice] = []
        self.nbytes = 0
        by_src, rounds = [], [0, 0]
        everyone = [_Manifest(*marshal.loads(data)) if data else _NOTHING for data in manifests]
        senders = [rank for rank, sent in enumerate(everyone) if sent.nbytes]
        # The rank that alone sends, if it sends every rank the like of one tensor.
        self.scatterer = senders[0] if len(senders) == 1 and everyone[senders[0]].even else None
        for sent in everyone:
            place = comm.rank if len(sent.counts) > 1 else 0
            mine = slice(start := sum(sent.counts[:place]), start + sent.counts[place])
            specs = [decode_spec(spec, comm.device, landed=True) for spec in sent.specs[mine]]
            wires = [
                Wire(spec.dtype, comm.device if accelerated else CPU)
                for spec, accelerated in zip(specs, sent.accelerated[mine], strict=True)
            ]
            first, sharers, whole = len(self.allocators), sent.sharers, sent.whole[mine]
            by_src.append(make_buckets(specs, wires, first=first, sharers=sharers, whole=whole))
            self.spans.append(slice(first, first + len(specs)))
            self.allocators += [spec.allocator() for spec in specs]
            self.nbytes += sent.nbytes
            rounds = list(map(max, rounds, sent.rounds))

        def column(rows: list[list[Bucket]], lane: bool) -> Any:
            """Round by round, a bucket or None from each row."""
            padded = (itertools.chain(_lane(row, lane), itertools.repeat(None)) for row in rows)
            return itertools.islice(zip(*padded, strict=False), rounds[lane])

        self.steps = [
            (lane, _Round(sources, comm.size), _Round(targets, comm.size))
            for lane in (True, False)
            for sources, targets in zip(
                column(sends.by_dst, lane), column(by_src, lane), strict=True
            )
        ]


def transfer(
    comm: Communicator,
    sends: Sends,
    tensors: Sequence[Tensor],
    manifests: tuple[bytes, ...],
    src: int | None = None,
) -> list[list[Tensor]]:
    """Move the tensors, and return new ones from each rank. With `src`, it is a broadcast."""
    if not any(manifests):
        return [[]] * comm.size
    if not tensors and torch_autograd.may_be_intercepted():  # Else describing them has checked.
        require_eager()
    plan = Receives(comm, sends, manifests)
    results = comm.allocate(plan.allocators, plan.nbytes)
    for accelerated, sources, targets in plan.steps:
        backend = comm.backend(accelerated)
        if src is not None:
            source, target = sources[0], targets[src]
            recv = target.buffer(results)
            backend.broadcast(source and [source.pack(tensors)], [recv], src)
            if not target.direct:
                target.unpack(recv, results)
            continue
        outgoing, incoming = sources.pack(tensors), targets.buffers(results)
        if plan.scatterer is None:
            backend.all_to_all(outgoing, incoming)
        else:
            backend.scatter(outgoing, incoming[plan.scatterer], plan.scatterer)
        for rank in targets.staged:
            targets[rank].unpack(incoming[rank], results)
    return list(map(results.__getitem__, plan.spans))
