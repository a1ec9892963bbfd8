"""`broadcast`, of any object into a new one, and of tensors into those that exist."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm import autograd, tree
from runtime_manager.comm.buckets import make_buckets, runs
from runtime_manager.comm.caches import cached
from runtime_manager.comm.communicator import Communicator
from runtime_manager.comm.ops.objects import FOR_ALL, deserialize, plan_objects, serialize
from runtime_manager.comm.ops.routing import transfer
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import CPU, TensorSpec, describe, require_writable
from runtime_manager.compat.torch_tensors import increment_version


def broadcast(comm: Communicator, key: object, obj: Any, src: int) -> Any:
    src = comm.require_rank("src", src)
    if comm.rank == src:
        data, tensors, specs, may_fail, leaves = serialize(obj, FOR_ALL, as_value=True)
    else:
        data, tensors, specs, may_fail, leaves = 0, [], (), False, tree.plain_leaves(obj)
    signature, sends = plan_objects(comm, "broadcast", src, specs, None, leaves is not None)
    leaves = leaves or []
    recording = []  # The positions of the leaves that record a graph.
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf.requires_grad and torch.is_grad_enabled():
            recording.append(index)

    mine = data, sends.manifest, may_fail, len(leaves), recording
    heard = comm.exchange(signature, key, mine, sends.buckets, tensors)
    pickles, manifests, risks, counts, recordings = heard
    received = transfer(comm, sends, tensors, manifests, src)
    (result,) = deserialize(comm, risks[src], [pickles[src]], [received[src]])
    count = counts[src]
    if not count or not any(recordings):
        return result

    # A rank's own leaves stand for the result's if they are as many. Else each stands for all.
    others = list(zip(counts, recordings, strict=True))
    recorded = {i for theirs, positions in others for i in positions if theirs == count}
    if any(positions and theirs != count for theirs, positions in others):
        recorded = set(range(count))
    results = tree.plain_leaves(result) or []
    for index in sorted(recorded):
        if autograd.is_differentiable(leaf := results[index]):
            own = [leaves[index]] if len(leaves) == count else leaves
            inputs = list(filter(autograd.records, own))
            (results[index],) = comm.link("broadcast", key, (src, inputs), inputs, [leaf], index)
    return tree.replace_plain_leaves(result, results)


@cached
class _Plan:
    def __init__(self, comm: Communicator, specs: tuple[TensorSpec, ...], src: int) -> None:
        # The device is left out: src may well hold on the CPU what the others hold on a GPU.
        value = ", ".join(spec.render(None) for spec in specs)
        self.signature = Signature(f"broadcast_parameters(src={src})", f"[{value}]")
        self.accelerated = any(spec.device.type == comm.accelerator_type for spec in specs)
        self.batches = {}  # By whether they travel on the accelerator.
        for accelerated in {False, comm.accelerator_type is not None}:
            wires = [comm.wire(spec.dtype, comm.device if accelerated else CPU) for spec in specs]
            buckets = make_buckets(specs, wires)
            self.batches[accelerated] = [buckets[run] for run in runs([b.nbytes for b in buckets])]


def broadcast_into(comm: Communicator, key: object, tensors: Sequence[Tensor], src: int) -> None:
    """Overwrite tensors with `src`'s, with at most a bucket's worth of them copied at a time."""
    src = comm.require_rank("src", src)
    plan = _Plan(comm, tuple(map(describe, tensors)), src)
    if comm.rank != src:
        require_writable(tensors)
    accelerated = any(comm.exchange(plan.signature, key, (plan.accelerated,))[0])
    for batch in plan.batches[accelerated] if comm.size > 1 else ():
        backend = comm.backend(accelerated)
        if comm.rank == src:
            buffers = [bucket.pack(tensors) for bucket in batch]
            backend.broadcast(buffers, buffers, src)
        else:
            buffers = [bucket.buffer(tensors) for bucket in batch]
            backend.broadcast(None, buffers, src)
            for bucket, buffer in zip(batch, buffers, strict=True):
                bucket.unpack(buffer, tensors)
    if comm.rank != src:
        increment_version(tensors)  # They were written behind autograd's back.
