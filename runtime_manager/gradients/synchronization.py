"""Over which ranks a model averages its gradients, and holding that back."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Communicator, Group
from runtime_manager.compat import torch_fsdp
from runtime_manager.errors import name_ranks
from runtime_manager.job.groups import Groups
from runtime_manager.modules import stale


def reraise(comm: Communicator, error: Exception) -> NoReturn:
    """The operation of a rank that cannot find its call's group. The world is its best guess."""
    raise error


def ddp_modules(model: object) -> list[DistributedDataParallel]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not a {type(model).__name__}.")
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


@contextlib.contextmanager
def no_sync(model: nn.Module, enabled: bool) -> Iterator[None]:
    wrappers = ddp_modules(model)
    with contextlib.ExitStack() as restore:
        if enabled:
            for ddp in wrappers:
                restore.enter_context(ddp.no_sync())
            restore.enter_context(torch_fsdp.fsdp_no_sync(model))
        yield


def averaging_group(groups: Groups, model: nn.Module) -> Group:
    """The ranks over which DDP or FSDP averages the gradients of `model`."""
    if groups.world.world_size == 1:
        return groups.world
    wrappers = ddp_modules(model)
    stale.refuse(model.modules())
    found = [groups.find(ddp.process_group) for ddp in wrappers]
    found += map(groups.of_mesh, torch_fsdp.fsdp_meshes(model))
    distinct = {frozenset(group.ranks): group for group in found if group is not None}
    if not distinct:
        raise ValueError(
            f"this {type(model).__name__} averages its gradients over no ranks, so each would "
            "train a model of its own. Pass what wrap_ddp or wrap_fsdp returned or, if you average "
            "the gradients yourself, name those ranks in group=."
        )
    if len(distinct) > 1:
        raise ValueError(
            f"the parts of this model average their gradients over different ranks "
            f"({'; '.join(map(name_ranks, distinct))}). Pass the data-parallel ones as group=."
        )
    return next(iter(distinct.values()))
