"""`save_checkpoint`, in three steps with plain data between them: snapshot, write and commit.

Only the snapshot looks at the user's objects, and only the commit makes anything visible.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from runtime_manager import data
from runtime_manager.checkpoint import directory, storage
from runtime_manager.checkpoint.call import (
    await_devices,
    explained,
    require_same_keys,
    without_autograd,
)
from runtime_manager.checkpoint.entries import entries_of
from runtime_manager.checkpoint.manifest import FORMAT_VERSION, Manifest
from runtime_manager.checkpoint.snapshot import Snapshot, take_snapshot
from runtime_manager.comm import Group, Lockstep
from runtime_manager.errors import CheckpointError, require_count

logger = logging.getLogger("runtime_manager")


@without_autograd()
def save_checkpoint(
    world: Group,
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    per_rank: Mapping[str, Any] | None,
    keep: int | None,
) -> Path:
    call = Lockstep(world, "save_checkpoint", error=CheckpointError)

    def save() -> Path:
        run, entries = directory.as_path(path), entries_of(state, per_rank, world.rank)
        data.note_checkpoint(entry.value for entry in entries)
        kept = None if keep is None else require_count("keep", keep)
        require_same_keys(call, entries, f"keep={kept}")
        with explained():
            snapshot = take_snapshot(call, entries)
            manifest = _write(call, run, snapshot, cleanup)
            if world.is_main:
                _commit(run, manifest, kept)
        return directory.final_path(run, manifest.number)

    # Outside the call, so that after an error nothing is deleted while other ranks still write.
    with ExitStack() as cleanup:
        return call.run(save)


def _write(call: Lockstep, run: Path, snapshot: Snapshot, cleanup: ExitStack) -> Manifest:
    """Write into a new hidden directory, which `cleanup` deletes unless it has been committed.

    Returns:
        The manifest, with the sizes of the files as the ranks that wrote them see them.
    """
    begun = None
    if call.group.is_main:
        with explained(f"cannot write into {run}"):
            number, token = directory.begin(run)
        cleanup.callback(directory.discard, directory.partial_path(run, number, token))
        begun = number, token, str(run.absolute())
    number, token, on_main = call.all_gather(begun)[0]
    partial = directory.partial_path(run, number, token)
    directory.refresh(partial)
    if not partial.is_dir():
        raise CheckpointError(
            f"{run.absolute()} is not the directory {on_main} of the main rank: the "
            f"ranks do not share it. {directory.SHARE_IT}"
        )
    storage.write(call, partial, *snapshot)
    own = directory.file_sizes(partial, ".") if call.group.is_main else {}
    sizes = call.all_gather(own | directory.file_sizes(partial, f"__{call.comm.rank}_"))
    await_devices(call)
    files = {name: size for theirs in sizes for name, size in theirs.items()}
    return Manifest(
        format_version=FORMAT_VERSION, number=number, id=token, world_size=len(sizes), files=files
    )


def _commit(run: Path, manifest: Manifest, keep: int | None) -> None:
    """On the main rank alone, make the checkpoint visible, and then delete older ones."""
    partial = directory.partial_path(run, manifest.number, manifest.id)
    with explained(f"cannot write into {run}"):
        manifest.require_whole(partial)
        manifest.write(partial)
        directory.commit(partial, directory.final_path(run, manifest.number))
    try:
        if keep is not None:
            directory.prune(run, keep)
    except OSError as error:  # The save has succeeded, so the run can go on.
        logger.warning("save_checkpoint could not delete an older checkpoint: %s", error)
