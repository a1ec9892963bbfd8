"""Reducing one bucket of tensors: from the leaves, over the ranks, and back to results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm.arithmetic import mean_scale
from runtime_manager.comm.backends import COMBINE
from runtime_manager.comm.backends.buffers import CPU, dense, fresh
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.reduction_plan import Bucket
from runtime_manager.comm.values import as_tensor


def stage(channel: Channel, bucket: Bucket, leaves: list[Any]) -> tuple[Tensor, bool]:
    """The bucket as one dense tensor of the working dtype, and whether that is a copy."""
    _, device = channel.lane(bucket.accelerated)
    if len(bucket.indices) == 1:
        leaf = leaves[bucket.indices[0]]
        staged = dense(as_tensor(leaf), device, bucket.working)
        return staged, not isinstance(leaf, Tensor) or staged.data_ptr() != leaf.data_ptr()
    staged = torch.empty(bucket.shape, dtype=bucket.working, device=device)
    with torch.no_grad():
        for index, part in zip(bucket.indices, staged.split(bucket.lengths), strict=True):
            part.view(leaves[index].shape).copy_(as_tensor(leaves[index]))
    return staged, True


def reduce_inline(
    channel: Channel,
    bucket: Bucket,
    op: str,
    messages: Sequence[bytes],
    shares: Sequence[float] | None,
    out: Tensor | None = None,
) -> Tensor:
    """Reduce what rode with the agreement, in rank order, so that all get the same bits."""
    assert bucket.inline is not None
    rows = channel.scratch.rows(messages, *bucket.inline, bucket.form)
    scale = 1.0
    if shares is not None:
        rows = [row * share for row, share in zip(rows, shares, strict=True) if share]
    elif op == "mean" and (scale := mean_scale(bucket.result, len(rows))) != 1:
        rows = [row * scale for row in rows]
    combine, count = COMBINE["sum" if op == "mean" else op], len(rows)
    if out is not None:  # Only without weights, so there is a row from each of several ranks.
        result = combine(rows[0], rows[1], out=out)
    else:
        result = combine(rows[0], rows[1]) if count > 1 else rows[0].clone()
    for row in rows[2:]:
        combine(result, row, out=result)
    if op == "mean" and shares is None:
        result.div_(_divisor(count * scale, bucket.working))
    return result


@functools.lru_cache(maxsize=64)
def _divisor(number: float, dtype: torch.dtype) -> Tensor:
    """torch takes longer to wrap a Python number than to divide by it."""
    with torch.inference_mode(False):
        return torch.tensor(number, dtype=dtype, device=CPU)


def reduce_bulk(
    channel: Channel,
    bucket: Bucket,
    op: str,
    source: Tensor,
    reuse: bool,
    shares: Sequence[float] | None,
) -> Tensor:
    """Reduce a staged bucket through the transport: into `source` itself, if `reuse`."""
    out = source if reuse else torch.empty_like(source)
    scale = mean_scale(bucket.result, channel.size) if op == "mean" else 1.0
    factor = scale if shares is None else shares[channel.rank]
    if factor != 1:
        source = torch.mul(source, factor, out=out) if factor else out.zero_()
    if out.numel():
        transport, _ = channel.lane(bucket.accelerated)
        flat = out if out.ndim == 1 else out.view(-1)
        transport.all_reduce(
            flat if source is out else source.view(-1), flat, "sum" if op == "mean" else op
        )
    return out.div_(channel.size * scale) if op == "mean" and shares is None else out


def unstage(bucket: Bucket, reduced: Tensor, leaves: list[Any], results: list[Any]) -> None:
    alone = len(bucket.indices) == 1
    pieces = [reduced] if alone else reduced.split(bucket.lengths)
    for index, array, piece in zip(bucket.indices, bucket.arrays, pieces, strict=True):
        device = CPU if array.numpy else leaves[index].device
        if not alone:
            piece = fresh(piece.view(array.shape), device, bucket.result)
        elif piece.dtype is not bucket.result or piece.device != device:
            piece = piece.to(device, bucket.result)
        results[index] = piece.numpy() if array.numpy else piece
