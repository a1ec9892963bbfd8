"""`all_reduce` and `reduce`.

A number, a flat dict of numbers and a lone tensor are most calls, so they skip the general walk
over nested values. They send the same message, since a peer's equal value may not qualify.
"""

from __future__ import annotations

import marshal
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from runtime_manager.comm import graph
from runtime_manager.comm.arithmetic import reduce_numbers, require_weight
from runtime_manager.comm.backends.buffers import MEMORY, to_bytes
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.inplace import require_writable, write_back
from runtime_manager.comm.moving import EVERY_RANK, gather_value
from runtime_manager.comm.reduction_buckets import reduce_bulk, reduce_inline, stage, unstage
from runtime_manager.comm.reduction_plan import Plan, plan_dict, plan_reduction, plan_tensor
from runtime_manager.comm.values import NUMBER, NUMBER_TYPES, flatten, rebuild
from runtime_manager.compat.torch_api import in_forward_mode

# A message is the inline buckets, one of these, and then numbers, weight and what records a graph.
_PLAIN, _INPLACE, _RECORDS = b"p", b"i", b"r"
_RECORDS_CODE = _RECORDS[0]
_PLAIN_ENDING = _PLAIN + marshal.dumps(([], None, []))
_INPLACE_ENDING = _INPLACE + _PLAIN_ENDING[1:]


def reduce_value(
    channel: Channel,
    method: str,
    key: object,
    value: Any,
    op: str = "sum",
    weight: Any = None,
    inplace: bool = False,
    dst: Any = EVERY_RANK,
) -> Any:
    kind, weighted, order = type(value), weight is not None, None
    if kind is Tensor and not weighted and dst is EVERY_RANK:
        reduced = _reduce_tensor(channel, method, key, value, op, inplace)
        if reduced is not None:
            return reduced
    try:
        dst = None if dst is EVERY_RANK else channel.require_rank("dst", dst)
        if kind in NUMBER_TYPES:
            plan, leaves = plan_reduction(method, key, op, NUMBER, weighted, dst, 0), [value]
        elif kind is dict and NUMBER_TYPES.issuperset(map(type, value.values())):
            plan, order = plan_dict(method, key, op, tuple(value), weighted, dst)
            leaves = list(map(value.__getitem__, order))
        else:
            leaves = []
            structure = flatten(value, leaves, channel.describe)
            plan = plan_reduction(method, key, op, structure, weighted, dst, channel.inline_bytes)
        if weighted:
            weight = require_weight(weight, plan.op)
        if inplace:
            require_writable(leaves, plan)
        if plan.numbers and plan.op in ("max", "min") and complex in map(type, leaves):
            raise TypeError(f"{plan.op} is not defined for complex numbers")
        message = _message(channel, plan, leaves, weight, inplace) if plan.buckets else b""
    except Exception as error:
        channel.refuse(method, error)

    if plan.buckets:
        with channel:
            messages = channel.agree(plan.call, message)
            heard = _hear_and_reduce(channel, plan, leaves, messages, inplace)
        results = _finish(channel, method, key, plan, leaves, heard, inplace, dst)
    else:
        with channel:
            rows = channel.tell(plan.call, [*leaves, weight] if weighted else leaves)
        weights = _require_total([row.pop() for row in rows]) if weighted else None
        results = reduce_numbers(rows, plan.op, weights) if dst in (None, channel.rank) else None
    if results is None:
        return None
    if kind in NUMBER_TYPES:
        return results[0]
    if order is not None:
        result = value.copy()
        result.update(zip(order, results, strict=True))
        return result
    return value if inplace else rebuild(value, iter(results))


def _require_total(weights: list[float]) -> list[float]:
    if not any(weights):
        raise ValueError("the weights of all ranks are 0, so the mean is undefined")
    return weights


def _message(
    channel: Channel, plan: Plan, leaves: list[Any], weight: float | None, inplace: bool
) -> bytes:
    inline = [to_bytes(stage(channel, b, leaves)[0]) for b in plan.buckets if b.inline]
    recording = [index for index, leaf in enumerate(leaves) if graph.records(leaf)]
    mode = _RECORDS if recording else _INPLACE if inplace else _PLAIN
    note = [leaves[index] for index in plan.numbers], weight, recording
    return b"".join([*inline, mode, marshal.dumps(note)])


def _reduce_tensor(
    channel: Channel, method: str, key: object, tensor: Tensor, op: str, inplace: bool
) -> Tensor | None:
    """Return None, having sent nothing, unless the tensor's memory can be reduced as it is.

    Each call of a helper would add a twentieth to a small reduction, so there are few.
    """
    if (
        not (tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous())
        or (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
        or (inplace and tensor.is_inference())
        or in_forward_mode()
    ):
        return None
    try:
        plan = plan_tensor(method, key, op, tensor.dtype, tensor.shape, channel.inline_bytes)
        start = tensor.data_ptr() - 1
    except Exception:
        return None  # The general path refuses it, together with the peers.
    if plan is None or start < 0:
        return None
    (bucket,), at = plan.buckets, plan.inline_bytes
    ending = _INPLACE_ENDING if inplace else _PLAIN_ENDING
    with channel:
        messages = channel.agree(plan.call, MEMORY[start : start + at].tobytes() + ending)
        for message in messages:
            if message[at] == _RECORDS_CODE:
                break
        else:
            if not at:
                result = reduce_bulk(channel, bucket, plan.op, tensor, inplace, None)
                if inplace:
                    increment_version(tensor)  # Written behind autograd's back.
                return result
            if op == "sum" and channel.size == 2 and not inplace:
                return torch.add(*channel.scratch.rows(messages, 0, at, bucket.form))
            out = tensor if inplace else None
            return reduce_inline(channel, bucket, plan.op, messages, None, out)
        heard = _hear_and_reduce(channel, plan, [tensor], messages, inplace)
    linked = _finish(channel, method, key, plan, [tensor], heard, inplace, None)
    return cast(list[Tensor], linked)[0]


class _Heard(NamedTuple):
    notes: list[Any]
    weights: list[float] | None
    shares: list[float] | None
    conflict: bool
    reduced: list[Tensor]


def _hear_and_reduce(
    channel: Channel, plan: Plan, leaves: list[Any], messages: list[bytes], inplace: bool
) -> _Heard:
    """The part that belongs in the channel's turn. It raises nothing that the user can cause."""
    at = plan.inline_bytes
    modes = bytes([message[at] for message in messages])
    conflict = _RECORDS in modes and _INPLACE in modes
    notes = [marshal.loads(message[at + 1 :]) for message in messages]
    weights = None if notes[0][1] is None else [weight for _, weight, _ in notes]
    total = 1.0 if weights is None else math.fsum(weights)
    shares = weights and [weight / (total or 1.0) for weight in weights]
    reduced = []
    for bucket in plan.buckets if total and not conflict else ():
        if bucket.inline:
            reduced.append(reduce_inline(channel, bucket, plan.op, messages, shares))
        else:
            source, is_copy = stage(channel, bucket, leaves)
            # Several leaves may overlap, so they are written only once all are reduced.
            reuse = is_copy or (inplace and len(leaves) == 1)
            reduced.append(reduce_bulk(channel, bucket, plan.op, source, reuse, shares))
    return _Heard(notes, weights, shares, conflict, reduced)


def _finish(
    channel: Channel,
    method: str,
    key: object,
    plan: Plan,
    leaves: list[Any],
    heard: _Heard,
    inplace: bool,
    dst: int | None,
) -> Sequence[Any] | None:
    notes, weights, shares, conflict, reduced = heard
    if conflict:
        problem = "inplace on one rank cannot record the graph that another rank's input does"
        channel.refuse(method, ValueError(problem), as_mismatch=True)
    if weights is not None:
        _require_total(weights)

    results: list[Any] = [None] * len(leaves)
    numbers = reduce_numbers([numbers for numbers, _, _ in notes], plan.op, weights)
    for index, number in zip(plan.numbers, numbers, strict=True):
        results[index] = number
    for bucket, tensor in zip(plan.buckets, reduced, strict=True):
        unstage(bucket, tensor, leaves, results)
    if inplace:
        write_back(leaves, results)
    recorded = {index for _, _, indices in notes for index in indices}
    kept = dst in (None, channel.rank)
    share = shares[channel.rank] if shares else 1 / channel.size
    for index, leaf in enumerate(leaves):
        if index in recorded:
            label = graph.backward_of(channel, method, index)
            results[index] = _link(channel, label, key, plan.op, share, leaf, results[index], kept)
        elif not kept:
            results[index] = None
    return results if kept or recorded else None


def _link(
    channel: Channel,
    label: str,
    key: object,
    op: str,
    share: float,
    leaf: Tensor,
    result: Tensor,
    kept: bool,
) -> Tensor:
    shape = leaf.shape
    with torch.inference_mode(False):
        wins = leaf.detach() == result if op in ("max", "min") else None

    def rule(grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        grad = grads[0] if kept else graph.zeros_from(grads[0], shape)
        if wins is not None:
            total, winners = reduce_value(channel, label, key, (grad, wins))
            return [total * wins / winners]
        total = reduce_value(channel, label, key, grad)
        if op == "mean" and share == 0:  # Not `* 0`, which would let a NaN through.
            return [total.masked_fill(torch.ones_like(total, dtype=torch.bool), 0)]
        if op == "product":
            rows = gather_value(channel, label, key, saved[0].unsqueeze(0), 0).unbind()
            for rank, row in enumerate(rows):
                if rank != channel.rank:
                    total = total * row.conj()
        return [total * share if op == "mean" else total]

    output = result if kept else graph.nothing_like(result)
    return graph.link([leaf], [output], rule, save=op == "product")[0]
