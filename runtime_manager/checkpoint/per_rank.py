"""What in `state` is each rank's own by its nature, and so is saved as if it were in `per_rank`."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from runtime_manager import data, nested
from runtime_manager.checkpoint.entries import attributes_of, contents_of
from runtime_manager.checkpoint.memory import memories
from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_ddp, torch_fsdp, torch_modules
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.data import DistributedLoader
from runtime_manager.process import generators
from runtime_manager.state import wrappers
from runtime_manager.state.fingerprints import describe_values, digest
from runtime_manager.state.inventory import ignored_by_ddp
from runtime_manager.state.leaves import Leaf, has_state, leaves_of
from runtime_manager.step.models import running

_ALWAYS = "always"
_FEW = 1024  # A longer container is data, and is not searched for generators.
_LOADER = re.compile(r"loader|stream|iterator|pipeline", re.IGNORECASE)


def is_iterable(value: object) -> bool:
    """Whether this may be a loader. Some start anew if they are asked for their state first."""
    kind = type(value)
    is_iterated = hasattr(kind, "__iter__") or hasattr(kind, "__next__")
    is_container = hasattr(kind, "__getitem__") and not isinstance(value, IterableDataset)
    return is_iterated and not (is_container or isinstance(value, nn.Module | Optimizer))


def parts_of_loaders(values: Iterable[object]) -> set[int]:
    """The ids of our loaders among these, and of their datasets and samplers."""
    loaders = [each for each in values if isinstance(each, DistributedLoader)]
    return set(map(id, loaders)).union(*map(data.ids_of_parts, loaders))


def own_entries(
    call: Lockstep, states: Mapping[str, tuple[Any, Any]], of_loaders: set[int]
) -> list[tuple[str, str]]:
    """Other people's loaders, and what holds a generator that differs by rank.

    Args:
        states: By name, each entry's value with its state, which for a module is not used.

    Returns:
        The name of each. After it comes the key of a module's extra state, or else nothing.
    """
    mine = {}
    for name, (value, state) in states.items():
        parts = _extra_states(value) if isinstance(value, nn.Module) else {"": (value, state)}
        for key, (owner, part) in parts.items():
            mine[name, key] = _fingerprints(owner, part, of_loaders)
    everyone = call.all_gather({place: each for place, each in mine.items() if each})

    def differs(seen: set[tuple[str, ...]]) -> bool:
        is_lacking = len(set(map(len, seen))) > 1
        return is_lacking or all(len({*x}) > 1 or _ALWAYS in x for x in zip(*seen, strict=True))

    places = sorted(set().union(*everyone))
    return [each for each in places if differs({theirs.get(each, ()) for theirs in everyone})]


def generators_in(state: Any) -> list[Any]:
    return [each for each in nested.parts([state], contents_of) if generators.is_generator(each)]


def generators_of(owner: object) -> list[Any]:
    """Those among an object's attributes. Its state dict may have their states in any form."""
    held = attributes_of(owner) if has_state(owner) else None
    return list(filter(generators.is_generator, nested.parts(held[2], _few_items))) if held else []


def _few_items(value: Any) -> nested.Children | None:
    return (
        nested.children(value) if type(value) in (dict, list, tuple) and len(value) < _FEW else None
    )


def _extra_states(module: nn.Module) -> dict[str, tuple[nn.Module, Any]]:
    """By its key, each extra state of a layer that holds a generator, after that layer."""
    plain_name, key = wrappers.prefix_remover(module), torch_modules.EXTRA_STATE_KEY
    return {
        plain_name(f"{path}.{key}".lstrip(".")): (layer, layer.get_extra_state())
        for path, layer in module.named_modules()
        if torch_modules.overrides(layer, "get_extra_state") and generators_of(layer)
    }


def _fingerprints(owner: Any, state: Any, of_loaders: set[int]) -> tuple[str, ...]:
    """The entry is each rank's own if there are any, and each is `_ALWAYS` or differs by rank."""

    def of_state() -> str:
        return digest(describe_values([leaf.value for leaf in leaves_of({"": state})]))

    if isinstance(owner, Optimizer) or id(owner) in of_loaders:
        return ()
    if has_state(owner) and is_iterable(owner) and not _wraps_our_loader(owner):
        kind = type(owner)
        is_split = any(hasattr(owner, name) for name in ("num_replicas", "rank", "world_size"))
        is_named = _LOADER.search(kind.__name__) or kind.__module__.startswith("torchdata.nodes")
        is_loader = is_split or is_named or isinstance(owner, DataLoader | IterableDataset)
        return (_ALWAYS if is_loader else of_state(),)
    if found := generators_in(state):
        return (digest(list(map(generators.state_of, found))),)
    if found := generators_of(owner):
        return digest(list(map(generators.state_of, found))), of_state()
    return ()


def _wraps_our_loader(owner: object) -> bool:
    held = attributes_of(owner)
    return held is not None and any(isinstance(each, DistributedLoader) for each in held[2])


def ignored_parameters(values: Sequence[object]) -> list[Tensor]:
    """Those that DDP or FSDP leave to each rank, in these modules or in any that we wrapped."""
    found = [
        parameter
        for model in running()
        if model.ignored
        for name, parameter in model.parameters().items()
        if name in model.ignored
    ]
    found += (each.tensor for each in ignored_by_ddp(values) if each.kind == "parameter")
    for module in (each for each in values if isinstance(each, nn.Module)):
        whole = torch_fsdp.fsdp_shards()
        held = (p for unit in torch_fsdp.fsdp_units(module) for p in unit.parameters())
        found += [each for each in held if not (is_dtensor(each) or each in whole)]
        found += filter(torch_ddp.is_marked_as_ignored, module.parameters())
    return found


def differing_memory(leaves: Sequence[Leaf], ignored: Iterable[Tensor]) -> set[Hashable]:
    """That of the `ignored` parameters which these leaves are, or are the optimizer state of."""
    known = memories(ignored)
    return known & memories(x for leaf in leaves for x in (leaf.value, leaf.parameter))
