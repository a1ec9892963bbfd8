"""Seeing through the wrappers that DDP, FSDP and `torch.compile` put in and around a module."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.compat import torch_ddp, torch_fsdp, torch_modules


def unwrap(module: nn.Module) -> nn.Module:
    """Remove DDP and `torch.compile` wrappers, in any order and number."""
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return torch_modules.uncompiled(module)


def prefix_remover(model: nn.Module) -> Callable[[str], str]:
    """Return a function that gives a name or key of `model` as it would be with no wrappers.

    It goes by the wrappers' places, since a submodule of the user's may be called "module" too.
    """
    added = {
        (*_segments(path), name)
        for path, module in model.named_modules(remove_duplicate=False)
        if (inner := _wrapped(module)) is not None
        for name, child in module.named_children()
        if child is inner
    }

    def remove_prefixes(name: str) -> str:
        if not (added or torch_modules.CHECKPOINT_WRAPPED in name):
            return name
        segments = _segments(name)
        paths = itertools.accumulate((segment,) for segment in segments)
        return ".".join(path[-1] for path in paths if path not in added)

    return remove_prefixes


def _segments(name: str) -> list[str]:
    """Less activation checkpointing's prefix, which torch has in some names and not in others."""
    return [part for part in name.split(".") if name and part != torch_modules.CHECKPOINT_WRAPPED]


def parameter_names(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that an optimizer would have, under names without the wrappers' prefixes."""
    plain_name, shards = prefix_remover(model), torch_fsdp.fsdp_shards()
    return {plain_name(name): shards.get(each, each) for name, each in model.named_parameters()}


def refuse_unsupported(model: nn.Module) -> None:
    """Refuse wrappers that leave shards in plain tensors, which would pass for whole ones."""
    refuse_fsdp1(model)
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            for parameter in torch_ddp.ddp_parameters(module):
                refuse_hidden_shard(parameter)


def refuse_fsdp1(model: nn.Module) -> None:
    if any(map(torch_fsdp.is_fsdp1, model.modules())):
        raise TypeError(
            "this model is in torch's FullyShardedDataParallel, whose flat parameters do not tell "
            "where they belong. Use wrap_fsdp, which applies its successor, fully_shard."
        )


def refuse_whole_copies(values: Iterable[object]) -> None:
    """FSDP throws such a copy away, with whatever is written to it, and may have rounded it."""
    plain = [value for value in values if type(value) is nn.Parameter]
    if plain and not torch_fsdp.fsdp_shards().keys().isdisjoint(plain):
        raise ValueError(
            "it has the whole copy of a parameter that FSDP keeps after a forward with no "
            "backward. Call model.reshard() before you read the model's parameters"
        )


def refuse_hidden_shard(parameter: Tensor) -> None:
    if torch_ddp.hidden_layout(parameter) is not None:
        raise TypeError(
            "DDP over tensor parallelism turns shards into plain tensors, and takes them out of "
            'the module at the first forward. Use wrap_fsdp(model, mesh=mesh["dp"]) in its place.'
        )
