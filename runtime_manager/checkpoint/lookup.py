"""Looking up a load's entries in a checkpoint, and refusing those that these ranks cannot have."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from runtime_manager.checkpoint import per_rank
from runtime_manager.checkpoint.entries import (
    RESERVED,
    Entry,
    Route,
    key_of,
    leaves_by_route,
    own_entry,
    rank_route,
    record_route,
)
from runtime_manager.checkpoint.memory import is_among, memories
from runtime_manager.checkpoint.parameters import parameters_of
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.records import Saved
from runtime_manager.comm import Lockstep
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state import wrappers
from runtime_manager.state.fingerprints import describe_values
from runtime_manager.state.leaves import has_state

logger = logging.getLogger("runtime_manager")


def require_as_many_ranks(call: Lockstep, reader: Reader, what: str, fix: str) -> None:
    if (saved_by := reader.manifest.world_size) != call.comm.size:
        raise CheckpointError(
            f"{what} needs the same number of ranks, and {reader.checkpoint} was saved by "
            f"{saved_by}, not {call.comm.size}. Use as many, or {fix}."
        )


def read(call: Lockstep, reader: Reader, entry: Entry) -> Saved:
    """The entry as it was saved, with what of it was saved for this rank."""
    own = own_entry(entry, call.comm.rank)
    what = f"{entry.name!r} is or holds something that each rank has saved for itself, so it"
    if key_of(record_route(entry)) in reader.keys:
        if not (names := (saved := Saved(reader, entry)).details.get("own")):
            return saved
        require_as_many_ranks(call, reader, f"{what} ({list_names(names)})", "leave it out")
        held = saved.value["state"] if "class" in saved.details else saved.value
        mine = Saved(reader, own).value
        for name in {*names} - mine.keys():
            held.pop(name, None)
        held.update(mine)
        return saved
    if key_of(record_route(own_entry(entry, 0))) in reader.keys:
        require_as_many_ranks(call, reader, what, "leave it out")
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


def require_whole_containers(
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


def refuse_own_values(call: Lockstep, pairs: Sequence[tuple[Entry, Saved]]) -> None:
    """For a checkpoint of one rank, which could not tell at its save what is a rank's own."""
    values = [entry.value for entry, _ in pairs]
    ignored = memories(per_rank.ignored_parameters(values))
    of_loaders = per_rank.parts_of_loaders(values)
    states, own = dict[str, tuple[Any, Any]](), dict[str, Any]()
    for entry, saved in pairs:
        if id(value := entry.value) in of_loaders:
            continue
        if isinstance(value, nn.Module):
            states[entry.name] = value, None
        elif (
            per_rank.is_iterable(value)
            or per_rank.generators_of(value)
            or per_rank.generators_in(saved.value)
        ):
            states[entry.name] = value, _state_of(value)
        if ignored and saved.tensors:
            own |= {n: x for n, x in _tensors_in(entry).items() if is_among(x, ignored)}
    everyone = call.all_gather(dict(zip(own, describe_values([*own.values()]), strict=True)))
    parameters = [name for name in everyone[0] if len({each.get(name) for each in everyone}) > 1]
    places = per_rank.own_entries(call, states, of_loaders)
    for names, cause in (
        ([".".join(filter(None, each)) for each in places], "generator or data loader there"),
        (parameters, "values there, in parameters that the wrapper ignores"),
    ):
        if names:
            error = CheckpointError(
                f"one rank saved this checkpoint, so all would get the same {list_names(names)}. "
                f"But each rank has its own {cause}. Leave that out of the load, or load on one "
                "rank. If the ranks should be equal in it, make them so before the load."
            )
            raise call.comm.raised_by_all(error)


def _state_of(value: Any) -> Any:
    return value.state_dict() if has_state(value) else value


def _tensors_in(entry: Entry) -> dict[str, Any]:
    if isinstance(value := entry.value, nn.Module):
        found: dict[Route, Any] = {(n,): x for n, x in wrappers.parameter_names(value).items()}
    elif isinstance(value, Optimizer):
        found = {(index,): each for index, each in enumerate(parameters_of(value))}
    else:
        found = leaves_by_route(_state_of(value))
    return {key_of((entry.name, *route)): each for route, each in found.items()}
