"""What `wrap_fsdp` does for a module that tensor parallelism has split into DTensors."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from runtime_manager.comm import Lockstep
from runtime_manager.compat.torch_fsdp import fsdp_units
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.errors import PlacementError
from runtime_manager.modules.state import copying_state, overwrite
from runtime_manager.state.inventory import ModuleTensor, describe, registered, survey

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor


def mesh_of(module: object, data_parallel: DeviceMesh) -> DeviceMesh | None:
    """The tensor-parallel mesh, if the module has one that lies across `data_parallel`."""
    entries = registered(module) if isinstance(module, nn.Module) else []
    meshes = {cast("DTensor", e.tensor).device_mesh for e in entries if is_dtensor(e.tensor)}
    across = [mesh for mesh in meshes if _lies_across(mesh, data_parallel)]
    return max(across, key=lambda mesh: mesh.mesh.flatten().tolist(), default=None)


def refuse_other_meshes(module: nn.Module, data_parallel: DeviceMesh) -> None:
    """Refuse DTensors that FSDP has made, or that are spread over the ranks it is to shard over."""
    has_fsdp = bool(fsdp_units(module))
    expected = mesh_of(module, data_parallel)
    for entry in registered(module):
        if not is_dtensor(entry.tensor):
            continue
        mesh = cast("DTensor", entry.tensor).device_mesh
        if has_fsdp:
            raise PlacementError(
                f"{entry.name!r} is a DTensor, in a module that FSDP has sharded already. "
                "Call wrap_fsdp once, on the whole model, and name its parts in blocks=."
            )
        if not _lies_across(mesh, data_parallel):
            raise PlacementError(
                f"{entry.name!r} is a DTensor over ranks that FSDP would shard over too. Make one "
                'mesh, as in device_mesh(dp=-1, tp=2), split over mesh["tp"], and pass '
                'mesh=mesh["dp"] here.'
            )
        if mesh != expected:
            raise PlacementError(
                f"{entry.name!r} is a DTensor on another mesh than the module's other DTensors. "
                "Apply torch's fully_shard to each part yourself."
            )


def replicated_names(call: Lockstep, module: nn.Module) -> set[str]:
    """Check that the tensor-parallel ranks have one model, and name what each holds whole."""
    entries = survey(module)
    call.require_same_tensors(describe(entry for entry in entries if entry.is_registered), 0)
    # As in `place_module`, a plain attribute is each rank's own unless it is on meta.
    filled = [e for e in entries if e.is_registered or e.tensor.is_meta]
    names = [entry.name for entry in filled if _is_replicated(entry)]
    return {name for theirs in call.all_gather(names) for name in theirs}


def copy_replicated(call: Lockstep, module: nn.Module, names: Collection[str]) -> None:
    """Give all tensor-parallel ranks the first one's copy of what each holds whole.

    Each has had a source of its own, and their weights may come from different seeds.
    """
    entries = [entry for entry in survey(module) if entry.name in names]
    with torch.no_grad(), copying_state(call, module, entries, 0):
        overwrite(call, entries, 0)


def _is_replicated(entry: ModuleTensor) -> bool:
    placements = cast("DTensor", entry.tensor).placements if is_dtensor(entry.tensor) else ()
    return all(placement.is_replicate() for placement in placements)


def _lies_across(first: DeviceMesh, second: DeviceMesh) -> bool:
    """Whether this rank is the only one in both meshes."""
    return len(set(first.mesh.flatten().tolist()) & set(second.mesh.flatten().tolist())) == 1
