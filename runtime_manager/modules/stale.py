"""Wrapped models that outlive their process group.

torch would let such a model use the group's closed connections, and then wait or blame a peer. So
it gets a group that raises `NotStartedError`, just where torch would have communicated.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.compat import torch_ddp, torch_fsdp
from runtime_manager.compat.closed_group import ClosedGroup
from runtime_manager.errors import NotStartedError

_ENDED = (
    "this model was wrapped in a run that has been shut down, and it now needs another rank. Use "
    "it inside the `with` block. After a new start(), pass unwrap(model) to wrap_ddp again; under "
    "FSDP, wrap a new model and load a checkpoint."
)

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_disconnected: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_has_raised: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def track(*models: nn.Module) -> None:
    """Remember DDP modules and FSDP units, for `disconnect`."""
    _models.update(models)
    for model in _has_raised:  # Its module may be the one that has been wrapped again.
        if isinstance(model, DistributedDataParallel):
            torch_ddp.forget_backward(model)


def disconnect(doomed: Collection[dist.ProcessGroup] = ()) -> None:
    """Take from the models each group that has been destroyed, or is among the `doomed`."""
    for model in list(_models):
        is_ddp = isinstance(model, DistributedDataParallel)
        replace = torch_ddp.replace_group if is_ddp else torch_fsdp.replace_groups
        replace(model, functools.partial(_replacement, model, doomed))


def refuse(modules: Iterable[nn.Module]) -> None:
    """Raise if one has lost its peers. A new run may have given its group's name to another."""
    if _disconnected and any(module in _disconnected for module in modules):
        raise NotStartedError(_ENDED)


def _replacement(
    model: nn.Module, doomed: Collection[dist.ProcessGroup], group: dist.ProcessGroup
) -> dist.ProcessGroup:
    if isinstance(group, ClosedGroup) or not (group in doomed or _is_destroyed(group)):
        return group
    if group.size() > 1:
        _disconnected.add(model)
    reference = weakref.ref(model)

    def make_error() -> NotStartedError:
        # After a broken backward, DDP would blame unused parameters, and FSDP would not reduce.
        if (module := reference()) is not None and module not in _has_raised:
            _has_raised.add(module)
            module.register_forward_pre_hook(_refuse_training, prepend=True)
        return NotStartedError(_ENDED)

    return ClosedGroup(group.rank(), group.size(), make_error)


def _is_destroyed(group: dist.ProcessGroup) -> bool:
    try:
        dist.get_backend(group)
    except ValueError:
        return True
    return False


def _refuse_training(module: nn.Module, args: object) -> None:
    if torch.is_grad_enabled():
        raise NotStartedError(_ENDED)
