"""The collectives that take any picklable object: `broadcast`, `scatter` and the object gathers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm import graph, pickling
from runtime_manager.comm.backends.buffers import to_bytes
from runtime_manager.comm.calls import signature
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.moving import swap
from runtime_manager.comm.parcels import deliver, owned, spread
from runtime_manager.comm.reducing import reduce_value
from runtime_manager.comm.values import NUMBER_TYPES, Array, flatten, rebuild, require_plain

_ANY_ARRAY = Array(torch.uint8, (), False, False)
_SHORT_PICKLE = 256


def _value_leaves(obj: Any) -> list[Any] | None:
    """The leaves of `obj`, or None if it is not a value but some other object."""
    leaves: list[Any] = []
    try:
        flatten(obj, leaves, lambda leaf: _ANY_ARRAY)
    except (TypeError, RecursionError):
        return None
    return leaves


def _pickle_value(obj: Any) -> tuple[bytes, list[Tensor], list[Any] | None]:
    leaves = [obj] if type(obj) in NUMBER_TYPES else _value_leaves(obj)
    for leaf in leaves or ():
        if isinstance(leaf, Tensor):
            require_plain(leaf)
    return *pickling.dumps(obj), leaves


def _recording(leaves: Sequence[Any]) -> list[int]:
    return [index for index, leaf in enumerate(leaves) if graph.records(leaf)]


def _seal(data: bytes, tensors: list[Tensor]) -> tuple[bytes | None, list[Tensor]]:
    """A pickle for one rank: a note, which all hear, if short; else the first of its tensors."""
    if len(data) <= _SHORT_PICKLE:
        return data, tensors
    return None, [torch.frombuffer(bytearray(data), dtype=torch.uint8), *tensors]


def _unseal(note: bytes | None, tensors: Sequence[Tensor]) -> Any:
    if note is None:
        return pickling.loads(to_bytes(tensors[0]), tensors[1:])
    return pickling.loads(note, tensors)


def all_gather_object(channel: Channel, key: object, obj: Any) -> list[Any]:
    try:
        call = signature("all_gather_object", key)
        data, tensors = pickling.dumps(obj)
    except Exception as error:
        channel.refuse("all_gather_object", error, as_mismatch=True)
    pickles, received = spread(channel, call, data, tensors, accelerated=False)
    return list(map(pickling.loads, pickles, owned(channel, received)))


def gather_object(channel: Channel, key: object, obj: Any, dst: int) -> list[Any] | None:
    try:
        dst = channel.require_rank("dst", dst)
        call = signature("gather_object", key, f"dst={dst}")
    except Exception as error:
        channel.refuse("gather_object", error)
    try:
        data, tensors = pickling.dumps(obj)
    except Exception as error:
        channel.refuse("gather_object", error, as_mismatch=True)
    outgoing: list[list[Tensor]] = [[]] * channel.size
    note, outgoing[dst] = _seal(data, tensors)
    notes, received = deliver(channel, call, note, outgoing, accelerated=False)
    return list(map(_unseal, notes, owned(channel, received))) if channel.rank == dst else None


def broadcast(channel: Channel, key: object, obj: Any, src: int) -> Any:
    try:
        src = channel.require_rank("src", src)
        call = signature("broadcast", key, f"src={src}")
    except Exception as error:
        channel.refuse("broadcast", error)
    data: Any = None  # A pickle, or a number or None as itself.
    leaves = None
    tensors: list[Tensor] = []
    try:
        if type(obj) in NUMBER_TYPES or obj is None:
            data = obj
        elif channel.rank == src:
            data, tensors, leaves = _pickle_value(obj)
        else:
            leaves = _value_leaves(obj)
    except Exception as error:
        channel.refuse("broadcast", error, as_mismatch=True)
    note = data, len(leaves or ()), leaves and _recording(leaves)
    notes, received = spread(channel, call, note, tensors, accelerated=leaves is not None)
    data, count, _ = notes[src]
    if type(data) is not bytes:
        return data
    result = pickling.loads(data, owned(channel, received)[src])
    if not count or not any(recording for _, _, recording in notes):
        return result

    results = _value_leaves(result) or []
    paired = leaves is not None and len(leaves) == count
    recorded = {i for _, n, indices in notes for i in (indices if indices and n == count else ())}
    if any(indices and n != count for _, n, indices in notes):
        recorded = set(range(count))
    for index in sorted(recorded):
        if graph.is_differentiable(results[index]):
            own = [leaves[index]] if leaves and paired else leaves or []
            inputs = [leaf for leaf in own if graph.records(leaf)]
            label = graph.backward_of(channel, "broadcast", index)
            rule = _broadcast_rule(channel, label, key, src, inputs)
            (results[index],) = graph.link(inputs, [results[index]], rule)
    return rebuild(result, iter(results))


def _zeros(inputs: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of an argument that was ignored. It stays in the graph of `grads`."""
    nothing = grads[0].reshape(-1)[:0].real
    return [graph.zeros_from(nothing, leaf.shape).to(leaf.dtype) for leaf in inputs]


def _broadcast_rule(
    channel: Channel, label: str, key: object, src: int, inputs: Sequence[Tensor]
) -> graph.Rule:
    def rule(grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        total = reduce_value(channel, label, key, grads[0])
        return [total] * len(inputs) if channel.rank == src else _zeros(inputs, [total])

    return rule


def scatter(channel: Channel, key: object, items: Any, src: int) -> Any:
    try:
        src = channel.require_rank("src", src)
        call = signature("scatter", key, f"src={src}")
    except Exception as error:
        channel.refuse("scatter", error)
    outgoing: list[list[Tensor]] = [[]] * channel.size
    own: list[Any] = []
    short: list[bytes | None] = []
    values: list[bool] = []
    try:
        if channel.rank == src:
            for rank, item in enumerate(_one_for_each(items, channel.size)):
                data, tensors, leaves = _pickle_value(item)
                sealed, outgoing[rank] = _seal(data, tensors)
                short.append(sealed)
                own += leaves or ()
                values.append(leaves is not None)
        elif items is not None:
            own = _value_leaves(items) or []
    except Exception as error:
        channel.refuse("scatter", error, as_mismatch=True)
    inputs = [leaf for leaf in own if graph.is_differentiable(leaf)]
    note = any(map(graph.records, inputs)), values, short
    notes, received = deliver(channel, call, note, outgoing, accelerated=all(values))
    result = _unseal(notes[src][2][channel.rank], owned(channel, received)[src])
    if not any(recording for recording, _, _ in notes) or not notes[src][1][channel.rank]:
        return result

    results = _value_leaves(result) or []
    indices = [index for index, leaf in enumerate(results) if graph.is_differentiable(leaf)]
    label = graph.backward_of(channel, "scatter")

    def rule(grads: Sequence[Tensor], saved: Sequence[Tensor]) -> list[Tensor]:
        # A rank other than src also sends itself a copy, through which its zeros stay in the graph.
        returning = [list(grads) if r in (src, channel.rank) else [] for r in range(channel.size)]
        back = swap(channel, label, key, signature(label, key), returning)
        if channel.rank == src:
            return [grad for theirs in back for grad in theirs]
        return _zeros(inputs, back[channel.rank])

    if indices:
        linked = graph.link(inputs, [results[index] for index in indices], rule)
        for index, tensor in zip(indices, linked, strict=True):
            results[index] = tensor
    return rebuild(result, iter(results))


def _one_for_each(items: Any, size: int) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__getitem__"):
        raise TypeError(f"scatter needs a sequence of {size} items, not a {type(items).__name__}")
    if len(items) != size:
        raise ValueError(f"scatter needs {size} items, one for each rank, but got {len(items)}")
    return [items[rank] for rank in range(size)]
