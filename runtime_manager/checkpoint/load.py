"""A load. It checks all that it can before it changes anything."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager import data
from runtime_manager.checkpoint import directory, find, modules, optimizers, per_rank, random_state
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.directory import Listing
from runtime_manager.checkpoint.entries import (
    RESERVED,
    Entry,
    key_of,
    leaves_by_route,
    own_entry,
    random_route,
    rank_route,
    record_route,
)
from runtime_manager.checkpoint.holdings import held_by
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
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state import wrappers
from runtime_manager.state.leaves import has_state

logger = logging.getLogger("runtime_manager")

_PARTLY = "The state may be partly loaded."


class Options(NamedTuple):
    missing_ok: bool
    random_state: bool | None
    strict: bool
    weights_only: bool

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items())


def agree_on_checkpoint(
    call: Lockstep, given: Location, missing_ok: bool
) -> tuple[Listing | None, tuple[Location, Manifest] | None]:
    """The main rank chooses, since with many ranks their listings would swamp the file system.

    Returns:
        On the main rank, the run's directory; and on all, the checkpoint if there is one.
    """
    listing = found = None
    with explained(f"cannot read {given}"):
        if call.group.is_main:
            listing, found = find.find(given)
            if found is None:
                find.refuse_lookalikes(given)
            else:
                found[1].require_whole(found[0])
        name = found and ("" if found[0] is given else found[0].name)
        where, name = call.all_gather((given.full_name, name))[0]
        if not call.group.is_main:
            found = find.find(given)[1] if name is None else _as_chosen(given, name)
    seen = f"checkpoint {found[1].number}, with the id {found[1].id}" if found else "no checkpoint"
    advice = f"The ranks do not share it. {directory.SHARE_IT}"
    call.require_same(f"what is in {where}", seen, advice, CheckpointError)
    if found is None and not missing_ok:
        error = CheckpointError(
            f"there is no checkpoint in {where}. Pass missing_ok=True if the run may begin here."
        )
        raise call.comm.raised_by_all(error)
    return listing, found


def _as_chosen(given: Location, name: str) -> tuple[Location, Manifest] | None:
    (checkpoint := given / name if name else given).refresh()
    try:
        return checkpoint, Manifest.read(checkpoint)
    except CheckpointError:
        return None


def load(
    call: Lockstep,
    checkpoint: Location,
    manifest: Manifest,
    entries: Sequence[Entry],
    earlier: Mapping[str, nn.Module],
    options: Options,
) -> bool:
    """Return whether it has loaded weights alone. `earlier` has the job's modules, by name."""
    values = [entry.value for entry in entries]
    trust = Trust(functools.partial(held_by, values)) if options.weights_only else None
    with explained(f"cannot read {checkpoint}"):
        reader = Reader(checkpoint, manifest, call.comm.device, trust)
        loads, is_weights = _plan(call, reader, entries, earlier, options)
    call.barrier()  # No rank changes anything unless all can load.
    with explained(f"cannot read the tensors of {checkpoint}", _PARTLY, always=True):
        reader.fill_targets()
    call.barrier()  # A `load_state_dict` may communicate.
    for what, apply in loads.items():
        with explained(f"cannot load {what}", _PARTLY):
            apply()
    return is_weights


def _plan(
    call: Lockstep,
    reader: Reader,
    entries: Sequence[Entry],
    earlier: Mapping[str, nn.Module],
    options: Options,
) -> tuple[dict[str, Callable[[], object]], bool]:
    """Choose the reader's targets.

    Returns:
        What to call after them, by what errors say of it; and whether that loads weights alone.
    """
    checkpoint, manifest = reader.checkpoint, reader.manifest
    if any(entry.per_rank for entry in entries):
        _require_as_many_ranks(call, reader, "per_rank", "load it without per_rank")
    # A loader's position is in its dataset and its sampler, which may have states of their own.
    # Plain values come after the objects, with which they may share memory.
    entries = sorted(
        entries, key=lambda e: (isinstance(e.value, DistributedLoader), not has_state(e.value))
    )
    saved = []
    for entry in entries:
        with explained(f"cannot load {entry.name!r} from {checkpoint}"):
            saved.append(_read(call, reader, entry))
    _require_whole_containers(call, reader, entries, options.strict)
    pairs = list(zip(entries, saved, strict=True))
    planner, loads = _Planner(pairs, earlier, options.strict), {}
    for entry, own in pairs:
        with explained(f"cannot load {entry.name!r} from {checkpoint}"):
            loads[repr(key_of(entry.route))] = planner.plan(entry, own)
    if manifest.world_size == 1 < call.comm.size:
        _warn_of_shared_draws(call, entries)
    is_weights = all(call.all_gather(bool(entries) and all(map(_is_weights, entries, saved))))
    if options.random_state or (options.random_state is None and not is_weights):
        with explained(f"cannot load the random state from {checkpoint}"):
            loads["the random state"] = random_state.plan_load(
                call,
                lambda of: reader.read_object(random_route(of)),
                manifest.world_size,
                manifest.number,
            )
    return loads, is_weights


def _require_as_many_ranks(call: Lockstep, reader: Reader, what: str, fix: str) -> None:
    if (saved_by := reader.manifest.world_size) != call.comm.size:
        raise CheckpointError(
            f"{what} needs the same number of ranks, and {reader.checkpoint} was saved by "
            f"{saved_by}, not {call.comm.size}. Use as many, or {fix}."
        )


def _read(call: Lockstep, reader: Reader, entry: Entry) -> Saved:
    """The entry as it was saved, with what of it was saved for this rank."""
    own = own_entry(entry, call.comm.rank)
    what = f"{entry.name!r} is or holds something that each rank has saved for itself, so it"
    if key_of(record_route(entry)) in reader.keys:
        if not (names := (saved := Saved(reader, entry)).details.get("own")):
            return saved
        _require_as_many_ranks(call, reader, f"{what} ({list_names(names)})", "leave it out")
        held = saved.value["state"] if "class" in saved.details else saved.value
        mine = Saved(reader, own).value
        for name in {*names} - mine.keys():
            held.pop(name, None)
        held.update(mine)
        return saved
    if key_of(record_route(own_entry(entry, 0))) in reader.keys:
        _require_as_many_ranks(call, reader, what, "leave it out")
        return Saved(reader, own)
    saved_names = list_names(_names(reader, entry, call.comm.rank), 10)
    raise CheckpointError(
        f"{reader.checkpoint} has no {entry.name!r} in its "
        f"{'per_rank' if entry.per_rank else 'state'}. It has {saved_names or 'nothing there'}. "
        "Pass only keys that were saved."
    )


def _names(reader: Reader, like: Entry, rank: int) -> list[str]:
    """Those of the saved entries of `state`, or of `per_rank` if `like` is in that."""
    routes = [rank_route(rank)] if like.per_rank else [(), (*rank_route(0), RESERVED)]
    prefixes = [key_of((RESERVED, "records", *route, "")) for route in routes]
    names = {k.removeprefix(p) for p in prefixes for k in reader.keys if k.startswith(p)}
    return sorted(name for name in names if not name.startswith(RESERVED))


def _require_whole_containers(
    call: Lockstep, reader: Reader, entries: Sequence[Entry], strict: bool
) -> None:
    """A key in a dict asks for that item alone, as at the top. A place in a list cannot."""
    for is_per_rank in (False, True):
        asked = [entry for entry in entries if entry.per_rank == is_per_rank]
        routes = [entry.route[len(rank_route(0)) * is_per_rank :] for entry in asked]
        steps = {key_of(r[:at]): r[at] for r in routes for at in range(1, len(r))}
        saved = _names(reader, asked[0], call.comm.rank) if steps else []
        dropped: dict[bool, list[str]] = {}
        for name in sorted({*saved} - {entry.name for entry in asked}):
            parts = name.split(".")
            holders = [
                key for at in range(len(parts)) if (key := key_of(tuple(parts[:at]))) in steps
            ]
            if holders:
                dropped.setdefault(strict and isinstance(steps[holders[-1]], int), []).append(name)
        if True in dropped:
            raise CheckpointError(
                f"{reader.checkpoint} also has {list_names(dropped[True])}, for which the state "
                "has no place. Make the list as long as it was, or pass strict=False."
            )
        if dropped and (is_per_rank or call.group.is_main):
            logger.warning("load_checkpoint leaves out %s", list_names(dropped[False], 10))


def _is_weights(entry: Entry, saved: Saved) -> bool:
    if has_state(entry.value):
        return isinstance(entry.value, nn.Module)
    leaves = leaves_by_route(saved.value, StoredTensor).values()
    return bool(leaves) and all(isinstance(each, StoredTensor | Tensor) for each in leaves)


def _warn_of_shared_draws(call: Lockstep, entries: Sequence[Entry]) -> None:
    """One rank cannot tell at its save that a generator or a parameter is meant to be its own."""
    plain = (each for each in entries if not has_state(each.value))
    marks = call.all_gather({e.name: per_rank.mark_of(e.value, e.value, set()) for e in plain})
    names = [name for name in marks[0] if len({theirs.get(name) for theirs in marks}) > 1]
    own = (each for each in entries if isinstance(each.value, nn.Module))
    names += [
        e.name for e in own if {*per_rank.ignored_parameters([e.value])} & {*e.value.parameters()}
    ]
    if names and call.group.is_main:
        logger.warning(
            "One rank saved this checkpoint, so all ranks get the same %s, with the generators or "
            "the ignored parameters in it. If they should differ, leave that out of the load.",
            list_names(names),
        )


class _Planner:
    """Plans each entry's load, with what it needs to know of the others."""

    def __init__(
        self, pairs: Sequence[tuple[Entry, Saved]], earlier: Mapping[str, nn.Module], strict: bool
    ) -> None:
        self._values = [entry.value for entry, _ in pairs]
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
            return modules.plan_load(entry.name, present, saved, self._strict)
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
        return functools.partial(present.load_state_dict, state)

    @functools.cached_property
    def _sharing(self) -> Sharing:
        plain = (x for v in self._values if not has_state(v) for x in leaves_by_path(v).values())
        owners = [each for each in self._values if isinstance(each, nn.Module)]
        of_objects = functools.partial(_tensors_of, [*owners, *self._with_weights.values()])
        return Sharing([each for each in plain if isinstance(each, Tensor)], of_objects)


def _tensors_of(owners: Sequence[Any]) -> Iterator[Any]:
    for owner in owners:
        if isinstance(owner, nn.Module):
            yield from (*wrappers.parameter_names(owner).values(), *owner.buffers())
        else:
            yield from leaves_by_route(owner.state_dict()).values()
