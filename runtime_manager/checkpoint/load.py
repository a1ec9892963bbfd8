"""`load_checkpoint`. It checks all that it can before it changes anything."""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Callable, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager import data
from runtime_manager.checkpoint import directory, modules, optimizers, random_state
from runtime_manager.checkpoint.call import explained, require_same_keys, without_autograd
from runtime_manager.checkpoint.entries import (
    RESERVED,
    Entry,
    entries_of,
    key_of,
    leaves_by_route,
    random_route,
    rank_route,
    record_route,
)
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.checkpoint.records import Saved, StoredTensor
from runtime_manager.checkpoint.storage import Reader
from runtime_manager.comm import Group, Lockstep
from runtime_manager.data import DistributedLoader
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state import wrappers
from runtime_manager.state.leaves import has_state

_PARTLY = "The state may be partly loaded."


@without_autograd()
def load_checkpoint(
    world: Group,
    path: str | os.PathLike[str],
    state: MutableMapping[str, Any],
    per_rank: MutableMapping[str, Any] | None,
    missing_ok: bool,
    restore_random: bool,
) -> Path | None:
    call = Lockstep(world, "load_checkpoint", error=CheckpointError)

    def load() -> Path | None:
        given, entries = directory.as_path(path), entries_of(state, per_rank, world.rank)
        data.note_checkpoint(entry.value for entry in entries)
        arguments = f"missing_ok={bool(missing_ok)}, random_state={bool(restore_random)}"
        require_same_keys(call, entries, arguments)
        if (found := _agree_on_checkpoint(call, given, missing_ok)) is None:
            return None
        checkpoint, manifest = found
        with explained():
            reader = Reader(checkpoint, call.comm.device)
            loads = _plan(call, reader, manifest, entries, restore_random)
        call.barrier()  # No rank changes anything unless all can load.
        with explained(f"cannot read the tensors of {checkpoint}, which may be damaged", _PARTLY):
            reader.read_into(reader.targets)
        call.barrier()  # A `load_state_dict` may communicate.
        for what, apply in loads.items():
            with explained(f"cannot load {what}", _PARTLY):
                apply()
        return checkpoint

    return call.run(load)


def _agree_on_checkpoint(
    call: Lockstep, given: Path, missing_ok: bool
) -> tuple[Path, Manifest] | None:
    found = None
    with explained(f"cannot read {given}"):
        if (checkpoint := directory.newest(given)) is not None:
            found = checkpoint, (manifest := Manifest.read(checkpoint))
            # With many ranks, each asking for every file's size would swamp the file system.
            manifest.require_whole(checkpoint, sizes=call.group.is_main)
    where = call.all_gather(str(given.absolute()))[0]
    seen = f"checkpoint {found[1].number}, with the id {found[1].id}" if found else "no checkpoint"
    advice = f"The ranks do not share it. {directory.SHARE_IT}"
    call.require_same(f"what is in {where}", seen, advice, CheckpointError)
    if found is None and not missing_ok:
        error = CheckpointError(
            f"there is no checkpoint in {where}. Pass missing_ok=True if the run may begin here."
        )
        raise call.comm.raised_by_all(error)
    return found


def _plan(
    call: Lockstep,
    reader: Reader,
    manifest: Manifest,
    entries: Sequence[Entry],
    restore_random: bool,
) -> dict[str, Callable[[], object]]:
    """Choose the reader's targets. Return what to call after them, by what errors say of it."""
    rank, size, checkpoint = call.comm.rank, call.comm.size, reader.checkpoint
    if manifest.world_size != size and any(entry.per_rank for entry in entries):
        raise CheckpointError(
            f"per_rank needs the same number of ranks, and {checkpoint} was saved by "
            f"{manifest.world_size}, not {size}. Use as many, or load it without per_rank."
        )
    loads = {}
    named = optimizers.named_parameters(entries)
    # A loader's position is in its dataset and its sampler, which may have states of their own.
    values = [entry.value for entry in entries]
    for entry in sorted(entries, key=lambda each: isinstance(each.value, DistributedLoader)):
        _require_entry(reader, checkpoint, entry, rank)
        with explained(f"cannot load {entry.name!r} from {checkpoint}"):
            loads[repr(key_of(entry.route))] = _plan_entry(
                entry, named, values, Saved(reader, entry)
            )
    if restore_random:
        with explained(f"cannot load the random state from {checkpoint}"):
            loads["the random state"] = random_state.plan_load(
                call,
                lambda of: reader.read_object(random_route(of)),
                manifest.world_size,
                manifest.number,
            )
    return loads


def _require_entry(reader: Reader, checkpoint: Path, entry: Entry, rank: int) -> None:
    if key_of(record_route(entry)) in reader.keys:
        return
    prefix = key_of((RESERVED, "records", *(rank_route(rank) if entry.per_rank else ()), ""))
    names = (key.removeprefix(prefix) for key in reader.keys if key.startswith(prefix))
    saved = list_names(sorted(name for name in names if not name.startswith(RESERVED)), 10)
    raise CheckpointError(
        f"{checkpoint} has no {entry.name!r} in its {'per_rank' if entry.per_rank else 'state'}. "
        f"It has {saved or 'nothing there'}. Pass only keys that were saved."
    )


def _plan_entry(
    entry: Entry, named: optimizers.Modules, values: list[Any], saved: Saved
) -> Callable[[], object]:
    present = entry.value
    if isinstance(present, nn.Module):
        return modules.plan_load(entry.name, present, saved)
    if isinstance(present, Optimizer):
        return optimizers.plan_load(entry.name, present, named, saved)
    if has_state(present):
        if "class" in saved.details:
            raise TypeError(
                f"it was saved from an optimizer, and is a {type(present).__name__} here"
            )
        state = saved.copy_for(saved.value, present.state_dict())
        if isinstance(present, DistributedLoader):
            return data.plan_load(present, state, filter(has_state, values))
        return functools.partial(present.load_state_dict, state)

    models = leaves_by_route(present)
    wrappers.refuse_whole_copies(models.values())

    def target(route: Any, stored: StoredTensor) -> Tensor:
        # An optimizer holds a tensor that trains, and would not notice a new one in its place.
        own = models.get(route)
        trains = isinstance(own, nn.Parameter) or (
            isinstance(own, Tensor) and own.is_leaf and own.requires_grad
        )
        return own if trains else saved.new_tensor(stored, own)  # type: ignore[return-value]

    value = saved.fill(saved.value, target)
    if value is present:
        return lambda: None
    if not hasattr(entry.holder, "__setitem__"):
        raise TypeError(f"it is in a {type(entry.holder).__name__}, which cannot take a new value")
    return functools.partial(operator.setitem, entry.holder, entry.slot, value)
