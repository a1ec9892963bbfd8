"""Moving lists of tensors of any size between ranks. Small ones ride with the agreement.

What arrives is borrowed. It passes through `owned`, or is copied anyway, before a user sees it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime_manager.comm.backends import Transport
from runtime_manager.comm.backends.buffers import (
    CPU,
    dense,
    fresh,
    from_bytes,
    pack,
    padded,
    parts,
    to_bytes,
)
from runtime_manager.comm.calls import Call
from runtime_manager.comm.channel import Channel

# dtype, shape, whether it travels on the accelerator, whether it was sent from the CPU.
Spec = tuple[str, tuple[int, ...], bool, bool]

_PIECE_COST = 16  # Keeps a great many empty pieces from riding along.


def spec_of(channel: Channel, tensor: Tensor, accelerated: bool = True) -> Spec:
    accelerated = accelerated and tensor.device.type == channel.accelerator_type
    return str(tensor.dtype)[len("torch.") :], tuple(tensor.shape), accelerated, tensor.is_cpu


def _nbytes(spec: Spec) -> int:
    return math.prod(spec[1]) * int(getattr(torch, spec[0]).itemsize)


class _Parcel(NamedTuple):
    """The tensors that one rank has for one destination, or for all."""

    specs: list[Spec]
    on_cpu: list[Tensor]
    on_device: list[Tensor]
    cost: int

    def inline(self) -> list[bytes]:
        return [to_bytes(tensor) for tensor in self.on_cpu]


_NOTHING = _Parcel([], [], [], 0)
_NO_PARCELS: tuple[object, object, bool] = {}, {}, False


def _parcel(channel: Channel, tensors: Sequence[Tensor], accelerated: bool) -> _Parcel:
    specs = [spec_of(channel, tensor, accelerated) for tensor in tensors]
    pairs = list(zip(tensors, specs, strict=True))
    on_cpu = [dense(tensor, CPU) for tensor, spec in pairs if not spec[2]]
    on_device = [dense(tensor, channel.device) for tensor, spec in pairs if spec[2]]
    return _Parcel(specs, on_cpu, on_device, sum(t.nbytes + _PIECE_COST for t in on_cpu))


def _lane(specs: Sequence[Spec], accelerated: bool) -> list[Spec]:
    return [spec for spec in specs if spec[2] == accelerated]


def _packed_size(specs: Sequence[Spec]) -> int:
    return sum(padded(_nbytes(spec)) for spec in specs)


def _empty(spec: Spec, device: torch.device) -> Tensor:
    return torch.empty(spec[1], dtype=getattr(torch, spec[0]), device=device)


def _unpack(buffer: Tensor, specs: Sequence[Spec]) -> list[Tensor]:
    views = zip(parts(buffer, list(map(_nbytes, specs))), specs, strict=True)
    return [
        part.view(getattr(torch, spec[0])).view(spec[1]) if len(part) else _empty(spec, part.device)
        for part, spec in views
    ]


def _from_inline(pieces: Sequence[bytes], specs: Sequence[Spec]) -> list[Tensor]:
    pairs = zip(pieces, _lane(specs, False), strict=True)
    return [from_bytes(data, getattr(torch, spec[0]), spec[1]) for data, spec in pairs]


def _land(
    channel: Channel, specs: Sequence[Spec], on_cpu: list[Tensor], on_device: list[Tensor]
) -> list[Tensor]:
    lanes: tuple[Iterator[Tensor], ...] = iter(on_cpu), iter(on_device)
    return [next(lanes[spec[2]]).to(CPU if spec[3] else channel.device) for spec in specs]


def owned(channel: Channel, received: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    """Copy what is only borrowed: this rank's own inputs, and views of a larger buffer."""
    if not any(received):
        return list(received)
    return [
        [
            fresh(tensor, tensor.device)
            if rank == channel.rank or tensor.untyped_storage().nbytes() != tensor.nbytes
            else tensor
            for tensor in tensors
        ]
        for rank, tensors in enumerate(received)
    ]


def spread(
    channel: Channel, call: Call, note: Any, tensors: Sequence[Tensor], accelerated: bool = True
) -> tuple[Sequence[Any], Sequence[list[Tensor]]]:
    """Give every rank each rank's note and tensors."""
    mine = _NOTHING
    inline: list[bytes] | None = []
    if tensors:
        mine = _parcel(channel, tensors, accelerated)
        inline = mine.inline() if mine.cost <= channel.inline_bytes else None
    with channel:
        heard = channel.tell(call, (note, mine.specs, inline))
        notes, all_specs, _ = zip(*heard)  # noqa: B905 (the keyword costs 0.4 µs)
        if not any(all_specs):
            return notes, all_specs
        due = [_lane(specs, False) if pieces is None else [] for _, specs, pieces in heard]
        on_cpu = _spread_lane(channel, False, mine.on_cpu, due)
        due = [_lane(specs, True) for _, specs, _ in heard]
        on_device = _spread_lane(channel, True, mine.on_device, due)
    received = []
    for rank, (_, specs, pieces) in enumerate(heard):
        if rank == channel.rank:
            received.append([tensor.detach() for tensor in tensors])
        else:
            arrived = on_cpu[rank] if pieces is None else _from_inline(pieces, specs)
            received.append(_land(channel, specs, arrived, on_device[rank]))
    return notes, received


def _spread_lane(
    channel: Channel,
    accelerated: bool,
    mine: list[Tensor],
    due: list[list[Spec]],
) -> list[list[Tensor]]:
    senders = [rank for rank, specs in enumerate(due) if specs]
    received: list[list[Tensor]] = [[] for _ in due]
    if not senders:
        return received
    transport, device = channel.lane(accelerated)
    if len(senders) == 1:
        (src,) = senders
        received[src] = mine if src == channel.rank else [_empty(s, device) for s in due[src]]
        transport.broadcast(received[src], src)
        return received
    data = pack(mine if due[channel.rank] else [], device)
    buffers = transport.all_gather(data, [_packed_size(specs) for specs in due])
    for rank in senders:
        if rank != channel.rank:
            received[rank] = _unpack(buffers[rank], due[rank])
    return received


def deliver(
    channel: Channel,
    call: Call,
    note: Any,
    outgoing: Sequence[Sequence[Tensor]],
    expected: Sequence[Sequence[Spec]] | None = None,
    accelerated: bool = True,
) -> tuple[Sequence[Any], list[list[Tensor]]]:
    """Give rank r the tensors `outgoing[r]` of each rank, and everyone every note.

    `expected` says what each rank has for this one, where the call's signature settles that.
    Otherwise all ranks hear of all tensors, which is N² descriptions if all send to all.
    """
    me = channel.rank
    parcels = {}
    for rank, tensors in enumerate(outgoing):
        if tensors and rank != me:
            parcels[rank] = _parcel(channel, tensors, accelerated)
    manifest = _manifest(channel, parcels, described=not expected) if parcels else _NO_PARCELS
    inline = manifest[1]
    with channel:
        heard = channel.tell(call, (note, *manifest))
        notes, all_specs, _, _ = zip(*heard)  # noqa: B905 (the keyword costs 0.4 µs)
        if not (expected or outgoing[me] or any(all_specs)):
            return notes, [[]] * channel.size
        due = [
            () if rank == me else expected[rank] if expected else entry[1].get(me, ())
            for rank, entry in enumerate(heard)
        ]
        on_cpu: list[list[Tensor]] = [[] for _ in due]
        on_device = on_cpu
        if any(entry[2] is None for entry in heard):
            sends = {rank: p.on_cpu for rank, p in parcels.items()} if inline is None else {}
            lane = [_lane(due[r], False) if heard[r][2] is None else [] for r in range(len(due))]
            on_cpu = _deliver_lane(*channel.lane(False), sends, lane)
        if any(entry[3] for entry in heard):
            sends = {rank: parcel.on_device for rank, parcel in parcels.items()}
            lane = [_lane(specs, True) for specs in due]
            on_device = _deliver_lane(*channel.lane(True), sends, lane)
    received = []
    for rank, (_, _, pieces, _) in enumerate(heard):
        if rank == me:
            received.append([tensor.detach() for tensor in outgoing[me]])
        else:
            small = pieces is not None
            arrived = _from_inline(pieces.get(me, ()), due[rank]) if small else on_cpu[rank]
            received.append(_land(channel, due[rank], arrived, on_device[rank]))
    return notes, received


def _manifest(
    channel: Channel, parcels: dict[int, _Parcel], described: bool
) -> tuple[object, object, bool]:
    """The parcels' descriptions, their bytes if few, and whether any is on the accelerator."""
    specs = {rank: parcel.specs for rank, parcel in parcels.items()} if described else None
    inline = None
    if sum(parcel.cost for parcel in parcels.values()) <= channel.inline_bytes:
        inline = {rank: parcel.inline() for rank, parcel in parcels.items() if parcel.on_cpu}
    return specs, inline, any(parcel.on_device for parcel in parcels.values())


def _deliver_lane(
    transport: Transport,
    device: torch.device,
    sends: dict[int, list[Tensor]],
    due: list[list[Spec]],
) -> list[list[Tensor]]:
    ordered = [sends.get(rank, []) for rank in range(len(due))]
    buffers = transport.all_to_all(
        pack([tensor for tensors in ordered for tensor in tensors], device),
        [sum(padded(tensor.nbytes) for tensor in tensors) for tensors in ordered],
        [_packed_size(specs) for specs in due],
    )
    return [_unpack(buffer, specs) for buffer, specs in zip(buffers, due, strict=True)]
