"""Which part of a whole weight a rank holds under FSDP."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from runtime_manager.compat.torch_tensors import is_dtensor


def own_part(shard: Any, value: Tensor, unsharded: Any) -> Tensor:
    """A view of the part of `value` that belongs in `shard`, split as `torch.chunk` does.

    `value` is the local tensor of `unsharded`. If that is a DTensor, `value` is a part already, and
    the last placements of `shard` are those it has.
    """
    mesh = shard.device_mesh
    own_dims = mesh.ndim - (unsharded.device_mesh.ndim if is_dtensor(unsharded) else 0)
    for mesh_dim, placement in enumerate(shard.placements[:own_dims]):
        if (dim := getattr(placement, "dim", None)) is not None:
            length = value.shape[dim]
            step = -(-length // mesh.size(mesh_dim))
            start = min(mesh.get_local_rank(mesh_dim) * step, length)
            value = value.narrow(dim, start, min(step, length - start))
    return value
