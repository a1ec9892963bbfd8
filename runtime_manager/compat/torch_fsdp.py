"""The private API of torch's FSDP."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# What FSDP calls its collectives in a profile.
_COLLECTIVES = {"FSDP::all_gather": "all-gather", "FSDP::post_backward_reduce": "reduce-scatter"}


def fsdp_units(module: nn.Module) -> list[Any]:
    """The submodules that `fully_shard` was applied to, found without importing it."""
    package = sys.modules.get("torch.distributed.fsdp")
    return [m for m in module.modules() if isinstance(m, package.FSDPModule)] if package else []


def is_fsdp1(module: nn.Module) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and isinstance(module, package.FullyShardedDataParallel)


def fsdp_shards() -> dict[Tensor, Tensor]:
    """For each whole copy of a parameter that FSDP has made in this process, the real parameter."""
    package = sys.modules.get("torch.distributed._composable_state")
    known = list(package._module_state_mapping) if package else []
    return {
        stand_in: parameter.sharded_param
        for group in _groups_of(unit for unit in known if hasattr(type(unit), "_get_fsdp_state"))
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(parameter, name, None)) is not None
    }


def _groups_of(units: Iterable[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (unit._get_fsdp_state() for unit in units):
        several = getattr(state, "_fsdp_param_groups", None)  # An older torch has one or None.
        groups += [state._fsdp_param_group] if several is None else several
    return list(dict.fromkeys(filter(None, groups)))


def fsdp_meshes(module: nn.Module) -> list[Any]:
    """The meshes over which FSDP averages the module's gradients."""
    meshes = (group.mesh_info.mesh for group in _groups_of(fsdp_units(module)))
    return list({id(mesh): mesh for mesh in meshes}.values())


def replace_groups(unit: nn.Module, replacement: Callable[[Any], Any]) -> None:
    """Put `replacement(process_group)` wherever this unit keeps a process group."""
    for group in _groups_of([unit]):
        for info in filter(None, (group.mesh_info, group.post_forward_mesh_info)):
            for name, value in list(vars(info).items()):
                if name.endswith("_process_group") and value is not None:
                    setattr(info, name, replacement(value))


@contextlib.contextmanager
def fsdp_no_sync(module: nn.Module) -> Iterator[None]:
    """`set_requires_gradient_sync(False)` for a block. FSDP has no way to read that setting."""
    with contextlib.ExitStack() as restore:
        for group in _groups_of(fsdp_units(module)):
            for name in ("reduce_grads", "all_reduce_grads"):
                restore.callback(setattr, group, name, getattr(group, name))
                setattr(group, name, False)
        yield


def before_fsdp_collectives(
    module: nn.Module, over: object, callback: Callable[[str], None]
) -> None:
    """Call `callback(name)` before a model's all-gathers and reduce-scatters over a process group.

    FSDP makes a label for the profiler just before each, and that method is replaced. Its public
    `set_custom_all_gather` refuses a unit whose parameters are on several meshes.
    """

    def announce(group: Any, label: str) -> Any:
        # After forward, `reshard_after_forward` may have left the shards on a smaller group.
        communicates = label in _COLLECTIVES and not group.is_sharded_post_forward
        if communicates and not torch.compiler.is_compiling():
            callback(_COLLECTIVES[label])
        return type(group)._with_fqn(group, label)

    for group in _groups_of(fsdp_units(module)):
        if getattr(group.mesh_info, "shard_process_group", None) is over:
            group._with_fqn = functools.partial(announce, group)
