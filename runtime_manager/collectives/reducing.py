"""`all_reduce` and `reduce`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime_manager.collectives import graph
from runtime_manager.collectives.arithmetic import mean_scale, reduce_numbers, require_weight
from runtime_manager.collectives.channel import Channel
from runtime_manager.collectives.moving import EVERY_RANK, gather_value
from runtime_manager.collectives.reduction_plan import Bucket, Plan, plan_reduction
from runtime_manager.collectives.values import as_tensor, flatten, rebuild
from runtime_manager.transport import fold
from runtime_manager.transport.buffers import CPU, dense, fresh, from_bytes, is_dense, to_bytes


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
    leaves: list[Any] = []
    try:
        dst = None if dst is EVERY_RANK else channel.require_rank("dst", dst)
        structure = flatten(value, leaves, channel.describe)
        plan = plan_reduction(
            method, key, op, structure, weight is not None, dst, channel.inline_bytes
        )
        if weight is not None:
            weight = require_weight(weight, plan.op)
        if inplace:
            _require_writable(leaves, plan)
        numbers = [leaves[index] for index in plan.numbers]
        if plan.op in ("max", "min") and complex in map(type, numbers):
            raise TypeError(f"{plan.op} is not defined for complex numbers")
        recording = [index for index, leaf in enumerate(leaves) if graph.records(leaf)]
        inline = [to_bytes(_stage(channel, b, leaves)[0]) for b in plan.buckets if b.inline]
    except Exception as error:
        channel.refuse(method, error)

    with channel:
        heard = channel.tell(plan.call, (numbers, weight, recording, inline, bool(inplace)))
        all_numbers, weights, all_recording, all_inline, all_inplace = zip(*heard, strict=True)
        total = None if weight is None else math.fsum(weights)
        recorded = {index for indices in all_recording for index in indices}
        conflict = recorded and any(all_inplace)
        if total != 0 and not conflict:
            shares = None if total is None else [each / total for each in weights]
            rows = zip(*all_inline, strict=True)
            direct = inplace and len(leaves) == 1
            reduced = [
                _reduce_inline(bucket, plan.op, next(rows), shares)
                if bucket.inline
                else _reduce_bulk(channel, bucket, plan.op, leaves, shares, direct)
                for bucket in plan.buckets
            ]
    if total == 0:
        raise ValueError("the weights of all ranks are 0, so the mean is undefined")
    if conflict:
        channel.refuse(
            method, ValueError("inplace cannot record the graph that a peer's input does")
        )

    results: list[Any] = [None] * len(leaves)
    if numbers:
        values = reduce_numbers(all_numbers, plan.op, None if weight is None else weights)
        for index, number in zip(plan.numbers, values, strict=True):
            results[index] = number
    for bucket, tensor in zip(plan.buckets, reduced, strict=True):
        _unstage(bucket, tensor, leaves, results)
    if inplace:
        _write_back(leaves, results)
        return value
    if dst is not None and dst != channel.rank and not recorded:
        return None
    kept = dst is None or dst == channel.rank
    share = 1 / channel.size if total is None else weight / total
    for index in range(len(leaves)):
        if index in recorded:
            label = graph.backward_of(channel, method, index)
            results[index] = _link(
                channel, label, key, plan.op, share, leaves[index], results[index], kept
            )
        elif not kept:
            results[index] = None
    return rebuild(value, iter(results))


def _stage(channel: Channel, bucket: Bucket, leaves: list[Any]) -> tuple[Tensor, bool]:
    """The bucket as one dense tensor of the working dtype, and whether that is a copy."""
    device = channel.device if bucket.accelerated else CPU
    if len(bucket.indices) == 1:
        leaf = leaves[bucket.indices[0]]
        staged = dense(as_tensor(leaf), device, bucket.working)
        return staged, not isinstance(leaf, Tensor) or staged.data_ptr() != leaf.data_ptr()
    staged = torch.empty(bucket.shape, dtype=bucket.working, device=device)
    with torch.no_grad():
        for index, part in zip(bucket.indices, staged.split(bucket.lengths), strict=True):
            part.view(leaves[index].shape).copy_(as_tensor(leaves[index]))
    return staged, True


def _reduce_inline(
    bucket: Bucket, op: str, payloads: Sequence[bytes], shares: Sequence[float] | None
) -> Tensor:
    rows = [from_bytes(data, bucket.working, bucket.shape) for data in payloads]
    scale = 1.0
    if shares is not None:
        rows = [row.mul_(share) for row, share in zip(rows, shares, strict=True) if share]
    elif op == "mean" and (scale := mean_scale(bucket.result, len(rows))) != 1:
        rows = [row.mul_(scale) for row in rows]
    if len(rows) > 1:
        fold(rows, "sum" if op == "mean" else op, rows[0])
    return rows[0].div_(len(rows) * scale) if op == "mean" and shares is None else rows[0]


def _reduce_bulk(
    channel: Channel,
    bucket: Bucket,
    op: str,
    leaves: list[Any],
    shares: Sequence[float] | None,
    direct: bool,
) -> Tensor:
    source, is_copy = _stage(channel, bucket, leaves)
    out = source if is_copy or direct else torch.empty_like(source)
    scale = mean_scale(bucket.result, channel.size) if op == "mean" else 1.0
    factor = scale if shares is None else shares[channel.rank]
    if factor != 1:
        source = torch.mul(source, factor, out=out) if factor else out.zero_()
    if out.numel():
        transport = channel.accelerator if bucket.accelerated else channel.transport
        assert transport is not None
        flat = out if out.ndim == 1 else out.view(-1)
        transport.all_reduce(
            flat if source is out else source.view(-1), flat, "sum" if op == "mean" else op
        )
    return out.div_(channel.size * scale) if op == "mean" and shares is None else out


def _unstage(bucket: Bucket, reduced: Tensor, leaves: list[Any], results: list[Any]) -> None:
    alone = len(bucket.indices) == 1
    pieces = [reduced] if alone else reduced.split(bucket.lengths)
    for index, array, piece in zip(bucket.indices, bucket.arrays, pieces, strict=True):
        device = CPU if array.numpy else leaves[index].device
        if not alone:
            piece = fresh(piece.view(array.shape), device, bucket.result)
        elif piece.dtype is not bucket.result or piece.device != device:
            piece = piece.to(device, bucket.result)
        results[index] = piece.numpy() if array.numpy else piece


def require_overwritable(tensor: Tensor) -> None:
    if not tensor.is_contiguous() and any(
        stride == 0 and length > 1
        for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        raise ValueError("an expanded tensor cannot be overwritten: its elements share memory")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("an inference tensor can only be overwritten in inference mode")


def _require_writable(leaves: list[Any], plan: Plan) -> None:
    if plan.numbers:
        raise TypeError("inplace cannot overwrite a Python number; use the result instead")
    for leaf in leaves:
        if graph.records(leaf):
            raise ValueError(
                "inplace refuses a tensor that requires grad; detach it, or drop inplace"
            )
        if isinstance(leaf, Tensor):
            require_overwritable(leaf)
        elif not leaf.flags.writeable:
            raise ValueError("inplace cannot overwrite a read-only NumPy array")
    for bucket in plan.buckets:
        dtype = bucket.arrays[0].dtype
        if dtype is not bucket.result and (
            plan.op == "mean" or (dtype is torch.bool and plan.op == "sum")
        ):
            raise ValueError(f"inplace keeps the dtype, and {dtype} cannot hold a {plan.op}")


def _write_back(leaves: list[Any], results: list[Any]) -> None:
    for leaf, result in zip(leaves, results, strict=True):
        if result.dtype != leaf.dtype:
            wide, dtype = as_tensor(result), as_tensor(leaf).dtype
            if not torch.equal(wide.to(dtype).to(wide.dtype), wide):
                raise ValueError(f"inplace keeps the dtype, and the result overflows {dtype}")
    for leaf, result in zip(leaves, results, strict=True):
        if not isinstance(leaf, Tensor):
            np.copyto(leaf, result, casting="unsafe")
        elif result.data_ptr() != leaf.data_ptr() or not is_dense(leaf):
            leaf.detach().copy_(result)
        elif not leaf.is_inference():  # Written behind autograd's back.
            torch.autograd.graph.increment_version(leaf)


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
