"""The first step of a save: reading the user's objects, and checking that the ranks agree."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runtime_manager.checkpoint import modules, optimizers, per_rank
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.classes import HeldClasses
from runtime_manager.checkpoint.entries import (
    Entry,
    Route,
    leaves_by_route,
    own_entry,
    random_route,
)
from runtime_manager.checkpoint.memory import Ties, is_among, memories
from runtime_manager.checkpoint.parameters import Modules, named_parameters, names_in
from runtime_manager.checkpoint.records import Items
from runtime_manager.checkpoint.shares import share_out
from runtime_manager.checkpoint.soundness import Parameters
from runtime_manager.comm import Lockstep
from runtime_manager.compat.torch_tensors import local_tensor
from runtime_manager.errors import CheckpointError
from runtime_manager.process.streams import streams
from runtime_manager.state import replicas, wrappers
from runtime_manager.state.leaves import Leaf, Unreadable, has_state, leaves_of

logger = logging.getLogger("runtime_manager")


class Snapshot(NamedTuple):
    """What one rank is to write. Until it is staged, its tensors are the user's own."""

    items: dict[str, Any]  # Tensors, DTensors and pickles, by key.
    contents: dict[str, Any]  # The same, with this rank's part in place of each DTensor.
    routes: dict[str, Route]
    parameters: dict[str, bool]  # By each one's key, whether it is only guessed to be one.
    is_sound: bool  # Unless one of them is not finite.


@dataclasses.dataclass
class _Read:
    """An entry's state.

    Attributes:
        is_own: Whether all of it is saved for each rank.
        own_names: Else the extra states and the parameters that are, or whose optimizer state is.
    """

    entry: Entry
    value: Any
    details: dict[str, Any]
    is_own: bool = False
    own_names: list[str] = dataclasses.field(default_factory=list)

    @property
    def is_common(self) -> bool:
        return not (self.entry.per_rank or self.is_own)


def take_snapshot(call: Lockstep, entries: Sequence[Entry], classes: HeldClasses) -> Snapshot:
    _await_own_device(call.comm.device)
    named = named_parameters({entry.name: entry.value for entry in entries})
    reads = [_read(entry, named) for entry in entries]
    _find_own_entries(call, reads)
    parameters = Parameters([(each.entry, each.value) for each in reads])
    leaves = _replicated(reads, parameters)
    comparison = replicas.compare(_as_saved(leaves), call.comm.ranks, call.all_gather)
    names = {each.name for each in comparison.differences}
    differing = [leaf for leaf in leaves if leaf.name in names]
    own = _find_own_parameters(call, reads, differing, named) if names else set()
    expected = {x.name for x in differing if memories([x.value, x.parameter]) & own}
    is_sound = parameters.are_loose_finite and not any(
        leaf.kind == "parameter" or leaf.value in parameters
        for leaf in differing
        if leaf.name not in expected
    )

    common, own_items = _items(call, reads, classes)
    _warn(call, comparison, expected)
    equal = memories(leaf.value for leaf in leaves if leaf.name not in names)
    items = own_items.values | share_out(call, common.values, equal)
    tensors = {key: local_tensor(x) for key, x in items.items() if isinstance(x, Tensor)}
    for device in {each.device for each in tensors.values()} - {call.comm.device}:
        _await_own_device(device)
    routes = {
        key: (common.routes if key in common.values else own_items.routes)[key] for key in items
    }
    return Snapshot(items, items | tensors, routes, parameters.are_guesses(tensors), is_sound)


def _await_own_device(device: torch.device) -> None:
    """On all its streams, since this thread's may not be the one on which training runs."""
    if device.type not in ("cpu", "meta"):
        torch.accelerator.synchronize(device)


def _read(entry: Entry, named: Modules) -> _Read:
    value = entry.value
    with explained(f"cannot save {entry.name!r}"):
        if isinstance(value, nn.Module):
            return _Read(entry, modules.state_of(value), {})
        if isinstance(value, Optimizer):
            return _Read(entry, *optimizers.state_of(value, named))
        if has_state(value):
            return _Read(entry, value.state_dict(), {})
        wrappers.refuse_whole_copies(leaves_by_route(value).values())
        return _Read(entry, value, {})


def _find_own_entries(call: Lockstep, reads: Sequence[_Read]) -> None:
    """Mark them, and the modules' extra states that are each rank's own."""
    of_loaders = per_rank.parts_of_loaders(each.entry.value for each in reads)
    common = {each.entry.name: each for each in reads if each.is_common}
    states = {name: (each.entry.value, each.value) for name, each in common.items()}
    for name, key in per_rank.own_entries(call, states, of_loaders):
        if key:
            common[name].own_names.append(key)
        else:
            common[name].is_own = True


def _replicated(reads: Sequence[_Read], parameters: Parameters) -> list[Leaf]:
    """What should be equal on all ranks. In what each saves for itself, the parameters should."""
    common: dict[str, object] = {}
    own: dict[str, object] = {}
    for read in (each for each in reads if not each.entry.per_rank):
        is_known = isinstance(owner := read.entry.value, nn.Module | Optimizer)
        (own if read.is_own else common)[read.entry.name] = owner if is_known else read.value
    leaves = leaves_of(common) + [leaf for leaf in leaves_of(own) if leaf.value in parameters]
    return [
        leaf
        for leaf in leaves
        if leaf.kind != "buffer" and not isinstance(leaf.value, Unreadable)
        if not (parameters.buffers and is_among(leaf.value, parameters.buffers))
    ]


def _as_saved(leaves: Sequence[Leaf]) -> list[Leaf]:
    """A plain tensor is saved as the main rank's, even as the state of a sharded parameter."""
    return [leaf if leaf.parameter is None else Leaf(*leaf[:3]) for leaf in leaves]


def _find_own_parameters(
    call: Lockstep, reads: Sequence[_Read], differing: Sequence[Leaf], named: Modules
) -> set[Hashable]:
    """Mark the parameters that differ because their wrapper ignores them. Return their memory."""
    ignored = per_rank.ignored_parameters([each.entry.value for each in reads])
    own = per_rank.differing_memory(differing, ignored)
    common = {each.entry.name: each for each in reads if each.is_common}
    mine = {}
    tensors: dict[Any, Any]
    for name, read in common.items() if own else ():
        if isinstance(value := read.entry.value, Optimizer):
            tensors = {key: p for p, key in names_in(value, named).items()}
        else:
            tensors = read.value if isinstance(value, nn.Module) else leaves_by_route(read.value)
        mine[name] = [str(key) for key, each in tensors.items() if is_among(each, own)]
    everyone = call.all_gather(mine)
    for name, read in common.items():
        keys = sorted({key for theirs in everyone for key in theirs.get(name, ())})
        if isinstance(read.entry.value, nn.Module | Optimizer):
            read.own_names += keys
        else:
            read.is_own = bool(keys)
    return own


def _warn(call: Lockstep, comparison: replicas.Comparison, expected: set[str]) -> None:
    others = [each for each in comparison.differences if each.name not in expected]
    if others and call.group.is_main:
        logger.warning(
            "save_checkpoint saves the main rank's values, but %s What is meant to differ belongs "
            "in per_rank.",
            comparison._replace(differences=others),
        )


def _items(call: Lockstep, reads: Sequence[_Read], classes: HeldClasses) -> tuple[Items, Items]:
    """Those of `state`, of which other ranks than the main one have only tensors; and its own."""
    trust = classes.trust_of_next_load([each.entry for each in reads])
    objects = [each for each in reads if has_state(each.entry.value)]
    ties = Ties(
        lambda: ((r.entry.name, x) for r in objects for x in leaves_by_route(r.value).values())
    )
    common, own = Items(trust, ties), Items(trust, ties)
    own.add(random_route(call.comm.rank), streams.state())
    outlines: dict[str, str] = {}  # What the ranks must agree on.
    for read in reads:
        entry, value, details = read.entry, read.value, read.details
        with explained(f"cannot save {entry.name!r}"):
            if not read.is_common:
                entry = entry if entry.per_rank else own_entry(entry, call.comm.rank)
                own.add_entry(entry, value, details, whole=True)
                continue
            if isinstance(entry.value, nn.Module):
                outline = modules.outline_of(value)
                outlines.update({f"{entry.name}.{key}": each for key, each in outline.items()})
            if read.own_names:
                details = {**details, "own": read.own_names}
                held = value["state"] if isinstance(entry.value, Optimizer) else value
                part = {name: held[name] for name in read.own_names if name in held}
                own.add_entry(own_entry(entry, call.comm.rank), part, {}, whole=True)
            common.add_entry(entry, value, details, whole=call.group.is_main)
    for key, item in common.values.items():
        if isinstance(item, DTensor):
            outlines[key] = f"{item.dtype} {list(item.shape)}, a DTensor"
    advice = "What differs by rank, such as a pipeline stage, belongs in per_rank."
    call.require_same_tensors(outlines, 0, CheckpointError, advice)
    if call.group.is_main:
        classes.warn_of(common.refused | own.refused)
    return common, own
