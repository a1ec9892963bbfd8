"""Which checkpoint a path means, and whether there is truly none."""

from __future__ import annotations

import collections
import contextlib
import re

from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.directory import (
    OF_TORCH,
    SHARE_IT,
    Listing,
    is_named_as_ours,
    name_of,
)
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.checkpoint.storage import Location
from runtime_manager.comm import Lockstep
from runtime_manager.errors import CheckpointError

# By name alone, since a file of tensors may as well be data, or a tokenizer's.
_TENSORS = r"\.(pt|pth|bin|pkl|safetensors|tar|tar\.gz|tgz|zip|pth\.tar)"
_WORDS = (
    r"model|weights?|checkpoint|ckpt|optim(izer)?|snapshot|epoch|step|iter|best|last|latest|final"
)
_LOOKALIKE = re.compile(
    rf"""
    \.?checkpoint_\d{{8,}}(?!.*\.(writing|saved|deleting|partial|deleted|log|json|txt|ya?ml|csv)$).*
    | (checkpoint|ckpt|global_step)[-_]?\d+
    | .*\.(ckpt|distcp)
    | (?!tokenizer|.*(config|args)\.)(.*[^a-z])?({_WORDS})([^a-z].*)?{_TENSORS}
    | (state|state_dict){_TENSORS}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DEPTH, _DIRECTORIES = 3, 200  # How far the search for one goes.


def agree_on_checkpoint(
    call: Lockstep, given: Location, missing_ok: bool
) -> tuple[Listing | None, tuple[Location, Manifest] | None]:
    """The main rank chooses, since with many ranks their listings would swamp the file system.

    Returns:
        On the main rank, the run's directory; and on all, the checkpoint if there is one.
    """
    where, listing, found = _look(call, given)
    has_found = call.all_gather(found is not None)
    if any(has_found) and not has_found[0]:  # Another job may have saved it just now.
        where, listing, found = _look(call, given)
    seen = f"checkpoint {found[1].number}, with the id {found[1].id}" if found else "no checkpoint"
    advice = f"The ranks do not share it. {SHARE_IT}"
    call.require_same(f"what is in {where}", seen, advice, CheckpointError)
    if found is None and not missing_ok:
        error = CheckpointError(
            f"there is no checkpoint in {where}. Pass missing_ok=True if the run may begin here."
        )
        raise call.comm.raised_by_all(error)
    return listing, found


def _look(
    call: Lockstep, given: Location
) -> tuple[str, Listing | None, tuple[Location, Manifest] | None]:
    """With the main rank's name for the directory."""
    listing = found = None
    with explained(f"cannot read {given}"):
        if call.group.is_main:
            listing, found = _find(given)
            if found is None:
                _refuse_lookalikes(listing)
            else:
                found[1].require_whole(found[0])
        name = found and ("" if found[0] is given else found[0].name)
        where, name = call.all_gather((given.full_name, name))[0]
        if not call.group.is_main:
            found = _find(given)[1] if name is None else _as_chosen(given, name)
    return where, listing, found


def _as_chosen(given: Location, name: str) -> tuple[Location, Manifest] | None:
    (checkpoint := given / name if name else given).refresh()
    try:
        return checkpoint, Manifest.read(checkpoint)
    except CheckpointError:
        return None


def _find(given: Location) -> tuple[Listing, tuple[Location, Manifest] | None]:
    """Return the run's directory, and the checkpoint that `given` is, or else the newest in it."""
    given.refresh()
    listing = Listing(given)
    if not listing.names:
        given.require_reachable()
        if given.is_file():
            raise CheckpointError(
                f"{given} is a file. Pass the directory that save_checkpoint wrote to. If "
                "torch.save wrote the file, read it with torch.load, and load it before you wrap "
                "the model."
            )
        if is_named_as_ours(given):
            raise CheckpointError(f"{given} is missing. For the newest one, pass {given.parent}.")
    if not listing.is_checkpoint:
        return listing, listing.newest()
    run, found = given.resolved().parent, (given, Manifest.read(given))
    try:
        return Listing(run), found
    except PermissionError:  # It may be shared alone.
        return listing, found


def _refuse_lookalikes(listing: Listing) -> None:
    """Raise if a directory with no checkpoint holds what the user may take for one."""
    run = listing.run
    if found := _lookalike(listing):
        raise CheckpointError(
            f"there is no checkpoint in {run}, but {found} looks like one. To load a checkpoint "
            "that save_checkpoint wrote, pass its directory. Load any other with the library that "
            "wrote it. To start from nothing, pass a new directory."
        )


def _lookalike(first: Listing) -> Location | None:
    """It goes by the `first` listing, since another job may have saved there since."""
    pending = collections.deque([(first.run, 1)])
    for _ in range(_DIRECTORIES):
        if not pending:
            break
        folder, depth = pending.popleft()
        with contextlib.suppress(PermissionError):  # As for `lost+found`.
            listing, details = first if depth == 1 else Listing(folder), folder.details()
            for name in sorted({*listing.names} - {*map(name_of, listing.marked)}):
                if OF_TORCH.fullmatch(name):
                    return folder
                if _LOOKALIKE.fullmatch(name):
                    return folder / name
                if depth == 1 and (folder / name).is_link():
                    (folder / name).require_reachable()
                is_folder = details.get(name, {}).get("type") == "directory"
                if is_folder and depth < _DEPTH and not name.startswith("."):
                    pending.append((folder / name, depth + 1))
            if depth > 1 and listing.marked and (newest := listing.newest()):
                return newest[0]
    return None
