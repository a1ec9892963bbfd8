"""`save_checkpoint`."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runtime_manager.checkpoint import directory, modules, optimizers, random_state, storage
from runtime_manager.checkpoint.call import CheckpointCall, explained
from runtime_manager.checkpoint.entries import Entry, entries_of, leaves_by_route, random_route
from runtime_manager.checkpoint.manifest import FORMAT_VERSION, Manifest
from runtime_manager.checkpoint.records import Items, is_stored_as_tensor, memory_of
from runtime_manager.comm import Group
from runtime_manager.compat import torch_tensors
from runtime_manager.errors import CheckpointError, require_count
from runtime_manager.state import replicas, wrappers
from runtime_manager.state.leaves import Unreadable, has_state, leaves_of

logger = logging.getLogger("runtime_manager")


class _Collected(NamedTuple):
    common: Items  # Of `state`. The main rank has all of it, and the others have its tensors.
    own: Items  # Of `per_rank`, and the random state.
    outline: dict[str, str]  # What the ranks must agree on.
    replicas: dict[str, object]  # What should be equal on all ranks.


def save_checkpoint(
    world: Group,
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    per_rank: Mapping[str, Any] | None,
    keep: int | None,
) -> Path:
    call = CheckpointCall(world, "save_checkpoint")

    def save() -> Path:
        run, entries = directory.as_path(path), entries_of(state, per_rank, world.rank)
        kept = None if keep is None else require_count("keep", keep)
        names = sorted(entry.name for entry in entries if not entry.per_rank)
        call.require_same(
            "the arguments",
            call.all_gather(f"state with the keys {names}, keep={kept}"),
            "Every rank must pass the same keys. What only some ranks have belongs in per_rank.",
        )
        collected = call.on_all(_collect, entries, world, call.comm.device)
        advice = "What differs by rank, such as a pipeline stage, belongs in per_rank."
        call.require_same_tensors(collected.outline, 0, CheckpointError, advice)
        final = _write(call, run, collected)
        if kept is not None and world.is_main:
            _prune(run, kept)
        return final

    return call.run(save)


def _collect(entries: Sequence[Entry], world: Group, device: torch.device) -> _Collected:
    collected = _Collected(Items(), Items(), {}, {})
    collected.own.add(random_route(world.rank), random_state.capture(device))
    named = optimizers.named_parameters(entries)
    for entry in entries:
        with explained(f"cannot save {entry.name!r}"):
            value = replica = entry.value
            details: dict[str, Any] = {}
            outline: dict[str, str] = {}
            if isinstance(value, nn.Module):
                outline = modules.outline_of(value := modules.state_of(value))
                details = {"ties": modules.ties_of(value)}
            elif isinstance(value, Optimizer):
                value, details = optimizers.state_of(value, named)
            elif has_state(value):
                value = replica = value.state_dict()
            else:
                wrappers.refuse_whole_copies(leaves_by_route(value).values())
            if entry.per_rank:
                collected.own.add_entry(entry, value, details, whole=True)
                continue
            collected.common.add_entry(entry, value, details, whole=world.is_main)
            collected.outline.update({f"{entry.name}.{key}": each for key, each in outline.items()})
            collected.replicas[entry.name] = replica
    for key, item in collected.common.values.items():
        if isinstance(item, DTensor):
            collected.outline[key] = f"{item.dtype} {list(item.shape)}, a DTensor"
    return collected


def _write(call: CheckpointCall, run: Path, collected: _Collected) -> Path:
    items, balance = _share_out(call, collected)
    number, token = call.all_gather(call.on_main(_begin, run))[0]
    partial, final = directory.partial_path(run, number, token), directory.final_path(run, number)
    try:
        call.on_all(_require_shared, partial, call.all_gather(str(run.absolute()))[0])
        routes = collected.common.routes | collected.own.routes
        storage.write(call, partial, items, routes, balance)
        written = call.all_gather(
            call.on_all(directory.file_sizes, partial, f"__{call.comm.rank}_")
        )
        call.await_devices()
        call.on_main(_commit, partial, final, number, token, written)
    except BaseException:
        if call.group.is_main:
            directory.discard(partial)
        raise
    return final


def _share_out(call: CheckpointCall, collected: _Collected) -> tuple[dict[str, Any], bool]:
    """The items that this rank offers to write, and whether any rank that offers one may write it.

    What is not sharded must be the main rank's. Where the replicas are equal, that holds whoever
    writes them, so the ranks can share the work.
    """
    leaves = call.on_all(leaves_of, collected.replicas)
    leaves = [x for x in leaves if x.kind != "buffer" and not isinstance(x.value, Unreadable)]
    # A plain tensor is saved as the main rank's, even if it is the state of a sharded parameter.
    leaves = [leaf._replace(parameter=None) for leaf in leaves]
    comparison = replicas.compare(leaves, call.comm.ranks, call.all_gather)
    if comparison.differences and call.group.is_main:
        logger.warning(
            "save_checkpoint saves the main rank's values, but %s What is meant to differ belongs "
            "in per_rank.",
            comparison,
        )
    checked = {memory_of(leaf.value) for leaf in leaves if is_stored_as_tensor(leaf.value)}
    equal = set() if comparison.differences else checked
    offered, balance = dict(collected.own.values), True
    for key, item in sorted(collected.common.values.items()):
        is_equal = isinstance(item, Tensor) and memory_of(item) in equal
        if isinstance(item, DTensor):
            offered[key], balance = torch_tensors.summed(item), balance and is_equal
        elif call.group.is_main or is_equal:
            offered[key] = item
    return offered, balance


def _begin(run: Path) -> tuple[int, str]:
    with explained(f"cannot write into {run}"):
        return directory.begin(run)


def _require_shared(partial: Path, on_main: str) -> None:
    directory.refresh(partial)
    if not partial.is_dir():
        raise CheckpointError(
            f"{partial.parent.absolute()} is not the directory {on_main} of the main rank: the "
            f"ranks do not share it. {directory.SHARE_IT}"
        )


def _commit(
    partial: Path, final: Path, number: int, token: str, written: list[dict[str, int]]
) -> None:
    with explained(f"cannot write into {final.parent}"):
        files = directory.file_sizes(partial, ".")
        files |= {name: size for theirs in written for name, size in theirs.items()}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            number=number,
            id=token,
            world_size=len(written),
            files=files,
        )
        manifest.require_whole(partial)
        manifest.write(partial)
        directory.commit(partial, final)


def _prune(run: Path, keep: int) -> None:
    try:
        directory.prune(run, keep)
    except OSError as error:  # The save has succeeded, so the run can go on.
        logger.warning("save_checkpoint could not delete an older checkpoint: %s", error)
