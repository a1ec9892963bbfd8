"""`scatter`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runtime_manager.comm import autograd, tree
from runtime_manager.comm.communicator import Communicator, PayloadError
from runtime_manager.comm.ops.objects import FOR_ONE, deserialize, plan_objects, serialize
from runtime_manager.comm.ops.routing import transfer
from runtime_manager.comm.tensors import TensorSpec


def scatter(comm: Communicator, key: object, items: Any, src: int) -> Any:
    src = comm.require_rank("src", src)
    tensors: list[Tensor] = []
    specs: tuple[TensorSpec, ...] = ()
    own: list[Any] = []
    pickles, counts, values, may_fail = [], [], [], False
    if comm.rank == src:
        for item in _one_for_each(items, comm.size):
            data, lifted, described, risk, leaves = serialize(item, FOR_ONE, as_value=True)
            pickles.append(data)
            counts.append(len(lifted))
            values.append(leaves is not None)  # Only a value can carry a graph.
            tensors, specs, may_fail = tensors + lifted, specs + described, may_fail or risk
            own += leaves or ()
    else:
        own = tree.plain_leaves(items) or []
    signature, sends = plan_objects(comm, "scatter", src, specs, (*counts,) or None, all(values))

    mine = pickles, sends.manifest, may_fail, values, any(map(autograd.records, own))
    sent, manifests, risks, are_values, records = comm.exchange(
        signature, key, mine, sends.buckets, tensors
    )
    received = transfer(comm, sends, tensors, manifests)
    (result,) = deserialize(comm, risks[src], [sent[src][comm.rank]], [received[src]])
    if not any(records) or not are_values[src][comm.rank]:
        return result

    results = tree.plain_leaves(result) or []
    if indices := [index for index, leaf in enumerate(results) if autograd.is_differentiable(leaf)]:
        inputs = list(filter(autograd.is_differentiable, own))
        linked = comm.link("scatter", key, (src, inputs), inputs, [results[i] for i in indices])
        for index, tensor in zip(indices, linked, strict=True):
            results[index] = tensor
    return tree.replace_plain_leaves(result, results)


def _one_for_each(items: Any, size: int) -> list[Any]:
    if isinstance(items, str | bytes | Mapping) or not hasattr(items, "__getitem__"):
        problem = f"scatter needs a sequence of {size} items, not a {type(items).__name__}"
        raise PayloadError from TypeError(problem)
    if len(items) != size:
        problem = f"scatter needs {size} items, one for each rank, but got {len(items)}"
        raise PayloadError from ValueError(problem)
    return [items[rank] for rank in range(size)]
