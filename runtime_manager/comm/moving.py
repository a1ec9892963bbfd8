"""The collectives that rearrange tensors: the gathers, `all_to_all` and `reduce_scatter`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm import graph
from runtime_manager.comm.arithmetic import dtypes_for, mean_scale, require_op
from runtime_manager.comm.calls import Call, signature
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.parcels import Spec, deliver, owned, spec_of, spread
from runtime_manager.comm.values import (
    NUMBER,
    NUMBER_TYPES,
    Array,
    Nest,
    Structure,
    as_tensor,
    flatten,
    rebuild,
    render,
    require_plain,
)

EVERY_RANK: Any = object()

_ALONG_ROWS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "product": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
}


def swap(
    channel: Channel,
    method: str,
    key: object,
    call: Call,
    outgoing: Sequence[Sequence[Tensor]],
    expected: Sequence[Sequence[Spec]] | None = None,
) -> list[list[Tensor]]:
    """`deliver`, differentiable: the gradients travel the same ways back."""
    inputs = [tensor for tensors in outgoing for tensor in tensors]
    notes, received = deliver(channel, call, any(map(graph.records, inputs)), outgoing, expected)
    if expected is None:  # Those that know what to expect go on to reduce it.
        received = owned(channel, received)
    if not any(notes):
        return received
    label = graph.backward_of(channel, method)
    counts = [len(tensors) for tensors in received]
    sent = [[spec_of(channel, tensor) for tensor in tensors] for tensors in outgoing]

    def rule(grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        returning = regroup(grads, counts)
        back = swap(channel, label, key, signature(label, key), returning, expected and sent)
        return [grad for grads in back for grad in grads]

    return regroup(graph.link(inputs, [t for tensors in received for t in tensors], rule), counts)


def regroup(tensors: Sequence[Tensor], counts: Sequence[int]) -> list[list[Tensor]]:
    remaining = iter(tensors)
    return [[next(remaining) for _ in range(count)] for count in counts]


def _require_dim(dim: Any, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise ValueError(f"dim={dim} is out of range for a tensor of {ndim} dimensions")
    return operator.index(dim) % ndim


def _refuse_lists_of_numbers(structure: Structure) -> None:
    if isinstance(structure, Nest):
        if structure.brackets == "[]" and set(structure.children) == {NUMBER}:
            raise TypeError(
                "a list of bare numbers could mean one value or many: use all_gather_object for "
                "a list from each rank, or make it a tensor to concatenate"
            )
        for child in structure.children:
            _refuse_lists_of_numbers(child)


def gather_value(
    channel: Channel, method: str, key: object, value: Any, dim: int, dst: Any = EVERY_RANK
) -> Any:
    def describe(leaf: Any) -> Array:
        array = channel.describe(leaf)
        if not array.shape:
            return array
        axis = _require_dim(dim, len(array.shape))
        return array._replace(shape=(*array.shape[:axis], -1, *array.shape[axis + 1 :]))

    leaves: list[Any] = []
    try:
        dst = None if dst is EVERY_RANK else channel.require_rank("dst", dst)
        structure = flatten(value, leaves, describe)
        _refuse_lists_of_numbers(structure)
        call = signature(method, key, "" if dst is None else f"dst={dst}", structure)
    except Exception as error:
        channel.refuse(method, error)

    if structure is NUMBER:
        with channel:
            everyone = channel.tell(call, leaves[0])
        return everyone if dst in (None, channel.rank) else None
    numbers = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) in NUMBER_TYPES}
    tensors = {i: as_tensor(leaf) for i, leaf in enumerate(leaves) if i not in numbers}
    note = numbers, [index for index, tensor in tensors.items() if graph.records(tensor)]
    notes: Sequence[Any]
    received: Sequence[list[Tensor]]
    if dst is None:
        notes, received = spread(channel, call, note, list(tensors.values()))
    else:
        outgoing = [list(tensors.values()) if rank == dst else [] for rank in range(channel.size)]
        notes, received = deliver(channel, call, note, outgoing)
    recorded = {index for _, indices in notes for index in indices}
    kept = dst is None or dst == channel.rank
    if not kept and not recorded:
        return None

    results: list[Any] = [None] * len(leaves)
    for index in numbers if kept else ():
        results[index] = [theirs[index] for theirs, _ in notes]
    for position, (index, tensor) in enumerate(tensors.items()):
        axis = dim % tensor.ndim if tensor.ndim else 0
        lengths = None
        if kept:
            pieces = [torch.atleast_1d(theirs[position]).to(tensor.device) for theirs in received]
            lengths = [piece.shape[axis] for piece in pieces]
            joined = torch.cat(pieces, axis, out=pieces[0].new_empty(0))  # Autocast skips `out`.
            results[index] = joined if isinstance(leaves[index], Tensor) else joined.numpy()
        if index in recorded:
            label = graph.backward_of(channel, method, index)
            output = results[index] if kept else graph.nothing_like(tensor)
            rule = _gather_rule(channel, label, key, spec_of(channel, tensor), axis, lengths, dst)
            (results[index],) = graph.link([tensor], [output], rule)
    return rebuild(value, iter(results))


def _gather_rule(
    channel: Channel,
    label: str,
    key: object,
    own: Spec,
    axis: int,
    lengths: list[int] | None,
    dst: int | None,
) -> graph.Rule:
    def rule(grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        outgoing: list[list[Tensor]]
        if lengths is None:  # The empty gradient goes to the rank itself, to stay in the graph.
            outgoing = [[grads[0]] if rank == channel.rank else [] for rank in range(channel.size)]
        else:
            outgoing = [[part] for part in grads[0].split(lengths, axis)]
        spec = (own[0], own[1] or (1,), *own[2:])
        expected = [[spec]] * channel.size if dst is None else None
        back = swap(channel, label, key, signature(label, key), outgoing, expected)
        parts = [part for parts in (back if dst is None else [back[dst]]) for part in parts]
        return [functools.reduce(torch.add, parts).reshape(own[1])]

    return rule


def all_to_all(channel: Channel, key: object, tensors: Any) -> list[Tensor]:
    try:
        if not isinstance(tensors, list | tuple) or not all(isinstance(t, Tensor) for t in tensors):
            raise TypeError("all_to_all takes a list of tensors, one for each rank")
        if len(tensors) != channel.size:
            raise ValueError(f"all_to_all needs {channel.size} tensors, but got {len(tensors)}")
        kinds = {render(channel.describe(t)._replace(shape=(-1,))) for t in tensors}
        call = signature("all_to_all", key, "", ", ".join(sorted(kinds)))
    except Exception as error:
        channel.refuse("all_to_all", error)
    received = swap(channel, "all_to_all", key, call, [[tensor] for tensor in tensors])
    return [theirs.to(mine.device) for (theirs,), mine in zip(received, tensors, strict=True)]


def reduce_scatter(channel: Channel, key: object, tensor: Any, op: str, dim: int) -> Tensor:
    try:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"reduce_scatter takes a tensor, not a {type(tensor).__name__}")
        require_plain(tensor)
        op, axis = require_op(op), _require_dim(dim, tensor.ndim)
        working, result = dtypes_for(tensor.dtype, op, accelerated=False)
        call = signature("reduce_scatter", key, f"{op}, dim={axis}", channel.describe(tensor))
    except Exception as error:
        channel.refuse("reduce_scatter", error)
    parts = tensor.tensor_split(channel.size, axis)
    expected = [[spec_of(channel, parts[channel.rank])]] * channel.size
    received = swap(channel, "reduce_scatter", key, call, [[part] for part in parts], expected)
    # Ordinary operations finish the job, and bring their own gradients.
    with (
        torch.inference_mode(received[0][0].is_inference()),
        torch.set_grad_enabled(received[0][0].requires_grad),
        torch.autocast(tensor.device.type, enabled=False),
    ):
        rows = torch.stack([row.to(tensor.device, working) for (row,) in received])
        if op == "mean":
            scale = mean_scale(result, channel.size)
            return ((rows * scale if scale != 1 else rows).sum(0) / (len(rows) * scale)).to(result)
        return _ALONG_ROWS[op](rows, 0).to(result)
