"""A load. It checks all that it can before it changes anything."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager import data
from runtime_manager.checkpoint import lookup, modules, optimizers, per_rank, random_state, ties
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.classes import held_by
from runtime_manager.checkpoint.entries import (
    Entry,
    key_of,
    leaves_by_route,
    random_route,
)
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.checkpoint.parameters import named_parameters
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.records import Saved, StoredTensor
from runtime_manager.checkpoint.sharing import Sharing
from runtime_manager.checkpoint.storage import Location
from runtime_manager.checkpoint.trust import Trust
from runtime_manager.checkpoint.values import ValueLoad, leaves_by_path
from runtime_manager.comm import Lockstep
from runtime_manager.data import DistributedLoader
from runtime_manager.state import wrappers
from runtime_manager.state.leaves import has_state

_PARTLY = "The state may be partly loaded."


class Options(NamedTuple):
    missing_ok: bool
    random_state: bool | None
    strict: bool
    weights_only: bool

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


def load(
    call: Lockstep,
    checkpoint: Location,
    manifest: Manifest,
    entries: Sequence[Entry],
    earlier: Mapping[str, nn.Module],
    options: Options,
) -> bool:
    """Return whether that may be only a look at the checkpoint, and not a return to it.

    `earlier` has the job's modules, by name.
    """
    values = [entry.value for entry in entries]
    trust = Trust(functools.partial(held_by, values)) if options.weights_only else None
    with explained(f"cannot read {checkpoint}"):
        reader = Reader(checkpoint, manifest, call.comm.device, trust)
        loads, is_look = _plan(call, reader, entries, earlier, options)
    call.barrier()  # No rank changes anything unless all can load.
    with explained(f"cannot read the tensors of {checkpoint}", _PARTLY, always=True):
        ties.fill_targets(reader, call.group.is_main)
    call.barrier()  # A `load_state_dict` may communicate.
    for what, apply in loads.items():
        with explained(f"cannot load {what}", _PARTLY):
            apply()
    return is_look


def _plan(
    call: Lockstep,
    reader: Reader,
    entries: Sequence[Entry],
    earlier: Mapping[str, nn.Module],
    options: Options,
) -> tuple[dict[str, Callable[[], object]], bool]:
    """Choose the reader's targets.

    Returns:
        What to call after them, by what errors say of it; and what `load` returns.
    """
    checkpoint, manifest = reader.checkpoint, reader.manifest
    if any(entry.per_rank for entry in entries):
        lookup.require_as_many_ranks(call, reader, "per_rank", "load it without per_rank")
    # A loader's position is in its dataset and its sampler, which may have states of their own.
    # Plain values come after the objects, with which they may share memory.
    entries = sorted(
        entries,
        key=lambda e: (isinstance(e.value, DistributedLoader), not has_state(e.value), e.per_rank),
    )
    saved = []
    for entry in entries:
        with explained(f"cannot load {entry.name!r} from {checkpoint}"):
            saved.append(lookup.read(call, reader, entry))
    lookup.require_whole_containers(call, reader, entries, options.strict)
    pairs = list(zip(entries, saved, strict=True))
    planner, loads = _Planner(pairs, earlier, options.strict), {}
    for entry, own in pairs:
        with explained(f"cannot load {entry.name!r} from {checkpoint}"):
            loads[repr(key_of(entry.route))] = planner.plan(entry, own)
    if manifest.world_size == 1 < call.comm.size:
        with explained(f"cannot load {checkpoint}"):
            lookup.refuse_own_values(call, pairs)
    is_weights = all(call.all_gather(bool(entries) and all(map(_is_weights, entries, saved))))
    if options.random_state or (options.random_state is None and not is_weights):
        with explained(f"cannot load the random state from {checkpoint}"):
            loads["the random state"] = random_state.plan_load(
                call,
                lambda of: reader.read_object(random_route(of)),
                manifest.world_size,
                manifest.number,
            )
    others = ((entry, own) for entry, own in pairs if not isinstance(entry.value, nn.Module))
    are_numbers = not any(has_state(entry.value) or own.tensors for entry, own in others)
    return loads, is_weights or (are_numbers and reader.has_tensors)


def _is_weights(entry: Entry, saved: Saved) -> bool:
    if has_state(entry.value):
        return isinstance(entry.value, nn.Module)
    leaves = leaves_by_route(saved.value, StoredTensor).values()
    return bool(leaves) and all(isinstance(each, StoredTensor | Tensor) for each in leaves)


class _Planner:
    """Plans each entry's load, with what it needs to know of the others."""

    def __init__(
        self, pairs: Sequence[tuple[Entry, Saved]], earlier: Mapping[str, nn.Module], strict: bool
    ) -> None:
        self._pairs, self._values = pairs, [entry.value for entry, _ in pairs]
        self._strict, self._earlier = strict, earlier
        self._named = named_parameters({entry.name: entry.value for entry, _ in pairs})
        # Only these are asked for their present state, since that makes some loaders start anew.
        self._with_weights = {
            id(entry.value): entry.value
            for entry, saved in pairs
            if has_state(entry.value) and not per_rank.is_iterable(entry.value)
            if any(each.accelerated or each.dtype.is_floating_point for each in saved.tensors)
        }

    def plan(self, entry: Entry, saved: Saved) -> Callable[[], object]:
        present = entry.value
        if isinstance(present, nn.Module):
            # Another object's `load_state_dict` may overwrite it with the main rank's values first.
            apart = entry.per_rank and any(
                not (other.per_rank or isinstance(other.value, nn.Module | Optimizer))
                for other, _ in self._pairs
                if id(other.value) in self._with_weights
            )
            return modules.plan_load(entry.name, present, saved, self._strict, apart)
        if isinstance(present, Optimizer):
            return optimizers.plan_load(entry.name, present, self._named, self._earlier, saved)
        if not has_state(present):
            return ValueLoad(entry, saved, self._sharing, self._strict)
        if "class" in saved.details:
            raise TypeError(
                f"it was saved from an optimizer, and is a {type(present).__name__} here"
            )
        like = present.state_dict() if id(present) in self._with_weights else None
        state = saved.copy_for(saved.value, like)
        if isinstance(present, DistributedLoader):
            return data.plan_load(present, state, filter(has_state, self._values))
        return functools.partial(ties.load_object, present, like, state)

    @functools.cached_property
    def _sharing(self) -> Sharing:
        plain, owners = [], {}
        for entry, saved in self._pairs:
            if isinstance(entry.value, nn.Module) or id(entry.value) in self._with_weights:
                owners[entry.name] = entry.value
            elif not has_state(entry.value) and (present := leaves_by_path(entry.value)):
                stored = leaves_by_path(saved.value)
                for path, own in present.items():
                    if isinstance(other := stored.get(path), StoredTensor):
                        plain.append((saved.tie_of(other).storage, own))
                    else:
                        plain.append((f"{entry.name}{path}", own))
        return Sharing(plain, lambda: ((n, x) for n, o in owners.items() for x in _tensors_of(o)))


def _tensors_of(owner: Any) -> Iterable[Any]:
    if isinstance(owner, nn.Module):
        return *wrappers.parameter_names(owner).values(), *owner.buffers()
    return leaves_by_route(owner.state_dict()).values()
