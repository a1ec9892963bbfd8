"""The gradient of each collective: that of the sum of all ranks' losses in one process.

A rule takes what its operation knew, then the results' gradients and the saved inputs. It runs as
one call, and is made of differentiable operations, so it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm.autograd import RULES
from runtime_manager.comm.buckets import Index
from runtime_manager.comm.communicator import EVERY_RANK, Communicator
from runtime_manager.comm.ops.all_gather import all_gather
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.ops.all_to_all import all_to_all_lists, regroup
from runtime_manager.comm.ops.broadcast import broadcast
from runtime_manager.comm.ops.reduce_scatter import reduce_scatter

_Tensors = Sequence[Tensor]


def of_all_reduce(
    comm: Communicator,
    key: object,
    op: str,
    dst: int | None,
    share: float,
    grads: _Tensors,
    saved: _Tensors,
) -> list[Tensor]:
    (grad,) = grads
    total = _reduce(comm, key, grad) if dst is None else broadcast(comm, key, grad, dst)
    return [_own_part(comm, key, op, share, total, saved)]


def of_reduce_scatter(
    comm: Communicator, key: object, op: str, axis: int, grads: _Tensors, saved: _Tensors
) -> list[Tensor]:
    return [_own_part(comm, key, op, 1 / comm.size, _gather(comm, key, grads[0], axis), saved)]


def _own_part(
    comm: Communicator, key: object, op: str, share: float, total: Tensor, saved: _Tensors
) -> Tensor:
    """What falls to this rank's term, of the gradient of a whole reduction."""
    if op == "mean" and share == 0:  # Not `* 0`, which would let a NaN through.
        return total.masked_fill(torch.ones_like(total, dtype=torch.bool), 0)
    if op in ("sum", "mean"):
        return total * share if op == "mean" else total
    total = total.to(saved[0].device)
    if op == "product":
        for rank, row in enumerate(_gather(comm, key, saved[0].unsqueeze(0), 0).unbind()):
            if rank != comm.rank:
                total = total * row.conj()
        return total
    wins = saved[0] == _reduce(comm, key, saved[0].detach(), op)
    return total * wins / _reduce(comm, key, wins)


def of_all_gather(
    comm: Communicator,
    key: object,
    dst: int | None,
    axis: int,
    windows: list[Index],
    shape: tuple[int, ...],
    grads: _Tensors,
    saved: _Tensors,
) -> list[Tensor]:
    if dst is None:
        spans: list[Any] = [window[axis] for window in windows]
        lengths = tuple(span.stop - span.start if type(span) is slice else 1 for span in spans)
        mine = reduce_scatter(comm, key, grads[0], "sum", axis, lengths)
        if mine.numel() != torch.Size(shape).numel():  # It was padded.
            mine = mine[tuple(map(slice, shape))]
    elif comm.rank == dst:
        (mine,) = all_to_all_lists(comm, key, [[grads[0][window]] for window in windows])[dst]
    else:
        (mine,) = all_to_all_lists(comm, key, _only_to(comm, {comm.rank}, grads))[dst]
    return [mine.reshape(shape)]


def of_broadcast(
    comm: Communicator, key: object, src: int, inputs: _Tensors, grads: _Tensors, saved: _Tensors
) -> list[Tensor]:
    total = _reduce(comm, key, grads[0], dst=src)
    if comm.rank == src:
        return [total] * len(inputs)
    return _zeros(inputs, grads[0] if total is None else total)


def of_scatter(
    comm: Communicator, key: object, src: int, inputs: _Tensors, grads: _Tensors, saved: _Tensors
) -> list[Tensor]:
    back = all_to_all_lists(comm, key, _only_to(comm, {src, comm.rank}, grads))
    if comm.rank == src:
        return [grad for theirs in back for grad in theirs]
    return _zeros(inputs, back[comm.rank][0])


def of_all_to_all(
    comm: Communicator, key: object, counts: list[int], grads: _Tensors, saved: _Tensors
) -> list[Tensor]:
    back = all_to_all_lists(comm, key, regroup(grads, counts))
    return [grad for each in back for grad in each]


def _only_to(comm: Communicator, ranks: set[int], grads: _Tensors) -> list[_Tensors]:
    """A rank sends itself what it has no other use for, so that it stays in the graph."""
    return [grads if rank in ranks else [] for rank in range(comm.size)]


def _zeros(inputs: _Tensors, grad: Tensor) -> list[Tensor]:
    """The gradients of arguments that were ignored. They stay in the graph of `grad`."""
    zero = grad.reshape(-1)[:0].real.sum()
    return [zero.to(leaf.dtype).expand(leaf.shape) for leaf in inputs]


def _reduce(
    comm: Communicator, key: object, tensor: Tensor, op: str = "sum", dst: int = EVERY_RANK
) -> Tensor:
    total: Tensor = all_reduce(comm, key, tensor, op, None, False, dst)
    return total


def _gather(comm: Communicator, key: object, tensor: Tensor, axis: int) -> Tensor:
    whole: Tensor = all_gather(comm, key, tensor, axis, None, EVERY_RANK)
    return whole


# The operations cannot import their rules, which import the operations.
RULES["all_reduce"] = RULES["reduce"] = of_all_reduce
RULES["all_gather"] = RULES["gather"] = of_all_gather
RULES["reduce_scatter"] = of_reduce_scatter
RULES["broadcast"] = of_broadcast
RULES["scatter"] = of_scatter
RULES["all_to_all"] = of_all_to_all
