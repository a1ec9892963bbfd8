"""`full_state_dict`: a model's whole state on the main rank's CPU."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from runtime_manager.checkpoint import modules, per_rank
from runtime_manager.checkpoint.call import await_devices, without_autograd
from runtime_manager.checkpoint.entries import leaves_by_route, map_leaves
from runtime_manager.checkpoint.memory import is_stored_as_tensor, memory_of
from runtime_manager.comm import Communicator, Group, Lockstep, Signature
from runtime_manager.compat.torch_fsdp import fsdp_units
from runtime_manager.errors import DistributedRuntimeError, MismatchError, list_names
from runtime_manager.modules import stale
from runtime_manager.state import wrappers
from runtime_manager.state.leaves import Leaf
from runtime_manager.state.replicas import compare
from runtime_manager.step.models import require_sound

_GATHER = Signature("an export(the shards)")


@without_autograd()
def full_state_dict(world: Group, model: nn.Module) -> dict[str, Any] | None:
    if isinstance(model, nn.Module):
        stale.refuse(fsdp_units(model))
    call = Lockstep(world, "full_state_dict", error=DistributedRuntimeError)

    def export() -> dict[str, Any] | None:
        state = agreed_state(call, model)
        leaves = leaves_by_route(state).values()
        spread = {memory_of(each): each for each in leaves if isinstance(each, DTensor)}
        copies = {
            memory: torch.empty(each.shape, dtype=each.dtype, device="cpu")
            if world.is_main
            else None
            for memory, each in spread.items()
        }
        copy_to_main(call, [(each, each.dtype, copies[memory]) for memory, each in spread.items()])
        whole = map_leaves(lambda _, leaf: _copy(leaf, copies), state) if world.is_main else None
        await_devices(call)
        return whole

    return call.run(export)


def agreed_state(call: Lockstep, model: nn.Module) -> dict[str, Any]:
    """The state dict, once it is certain that the ranks' parts make one process's model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    state = modules.state_of(model)
    spread = [(r, x) for r, x in leaves_by_route(state).items() if isinstance(x, DTensor)]
    first = {memory_of(tensor): route for route, tensor in reversed(spread)}
    outline = modules.outline_of(state) | {
        ".".join(map(str, route)): f"{list(tensor.shape)}, DTensor {index}"
        for index, (route, tensor) in enumerate(spread)
        if first[memory_of(tensor)] == route
    }
    call.require_same_tensors(outline, 0, MismatchError)
    require_sound(call, model)
    _refuse_own_parameters(call, model)
    return state


def _refuse_own_parameters(call: Lockstep, model: nn.Module) -> None:
    ignored = set(per_rank.ignored_parameters([model]))
    named = wrappers.parameter_names(model).items()
    leaves = [Leaf(name, each, "parameter") for name, each in named if each in ignored]
    if not any(call.all_gather(bool(leaves))):
        return
    if found := (comparison := compare(leaves, call.comm.ranks, call.all_gather)).differences:
        error = MismatchError(
            f"{call.title} would give only the main rank's {list_names([x.name for x in found])}"
            ", which the wrapper ignores and each rank has its own of. Use save_checkpoint, which "
            "keeps all, or export the parts that the ranks share and gather the others yourself.",
            comparison.ranks,
        )
        raise call.comm.raised_by_all(error)


def copy_to_main(call: Lockstep, copies: Sequence[tuple[Tensor, torch.dtype, Any]]) -> None:
    """Bring each tensor, in that dtype, into the one beside it, which only the main rank has.

    They go one at a time, so that no device holds the whole model.
    """

    def gather(comm: Communicator) -> None:
        comm.exchange(_GATHER)  # torch's collectives follow, so an error from here fails the job.
        for each in copies:
            _copy_to_main(comm, *each)

    call.comm.run(call.title, gather)


def _copy_to_main(comm: Communicator, tensor: Any, dtype: torch.dtype, target: Any) -> None:
    if isinstance(tensor, DTensor):
        rows, holders = tensor.to_local(), _holders_of_rows(tensor, comm.size)
        if rows.is_cpu and holders:  # gloo's all-gather would make two copies on every rank.
            size = rows.numel() * dtype.itemsize * (comm.rank in holders)
            (sizes,) = comm.exchange(_GATHER, None, (size,))
            own = rows.to(dtype).contiguous() if size else None
            comm.backend(False).gather(own, target if any(sizes) else None, list(sizes), 0)
            return
        on_mesh: Any = tensor.to(tensor.device_mesh.device_type, dtype)  # FSDP may offload.
        tensor = on_mesh.full_tensor()
    if target is not None:
        target.copy_(tensor)


def _holders_of_rows(tensor: DTensor, world_size: int) -> list[int]:
    """The ranks whose shards, end to end, make the tensor, as under FSDP alone. Or else none."""
    mesh, cuts = tensor.device_mesh, [each for each in tensor.placements if not each.is_replicate()]
    if mesh.size() != world_size or list(map(type, cuts)) != [Shard] or not cuts[0].is_shard(0):
        return []
    line = tuple(0 if each.is_replicate() else slice(None) for each in tensor.placements)
    ranks: list[int] = mesh.mesh[line].tolist()
    return ranks if ranks == sorted(ranks) else []


def _copy(leaf: Any, copies: dict[Hashable, Tensor | None]) -> Any:
    if not is_stored_as_tensor(leaf):
        copied = copy.deepcopy(leaf)
        return copied.cpu() if isinstance(copied, Tensor) else copied
    if (memory := memory_of(leaf)) not in copies:
        # safetensors refuses a tensor that is not contiguous.
        copies[memory] = leaf.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copies[memory]
