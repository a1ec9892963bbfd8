"""Which checkpoint a path means, and whether there is truly none."""

from __future__ import annotations

import collections
import contextlib
import re

from runtime_manager.checkpoint.directory import OF_TORCH, Listing, is_named_as_ours, name_of
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.checkpoint.storage import Location
from runtime_manager.errors import CheckpointError

# By name alone, since a file of tensors may as well be data, or a tokenizer's.
_TENSORS = r"\.(pt|pth|bin|pkl|safetensors|tar|tar\.gz|tgz|zip|pth\.tar)"
_WORDS = (
    r"model|weights?|checkpoint|ckpt|optim(izer)?|snapshot|epoch|step|iter|best|last|latest|final"
)
_LOOKALIKE = re.compile(
    rf"""
    \.?checkpoint_\d{{8,}}(?!.*\.(writing|deleting|partial|deleted|log|json|txt|ya?ml|csv)$).*
    | (checkpoint|ckpt|global_step)[-_]?\d+
    | .*\.(ckpt|distcp)
    | (?!tokenizer|.*(config|args)\.)(.*[^a-z])?({_WORDS})([^a-z].*)?{_TENSORS}
    | (state|state_dict){_TENSORS}
    """,
    re.VERBOSE | re.IGNORECASE,
)
_DEPTH, _DIRECTORIES = 3, 200  # How far the search for one goes.


def find(given: Location) -> tuple[Listing, tuple[Location, Manifest] | None]:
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


def refuse_lookalikes(run: Location) -> None:
    """Raise if a directory with no checkpoint holds what the user may take for one."""
    if found := _lookalike(run):
        raise CheckpointError(
            f"there is no checkpoint in {run}, but {found} looks like one. To load a checkpoint "
            "that save_checkpoint wrote, pass its directory. Load any other with the library that "
            "wrote it. To start from nothing, pass a new directory."
        )


def _lookalike(run: Location) -> Location | None:
    pending = collections.deque([(run, 1)])
    for _ in range(_DIRECTORIES):
        if not pending:
            break
        folder, depth = pending.popleft()
        with contextlib.suppress(PermissionError):  # As for `lost+found`.
            listing, details = Listing(folder), folder.details()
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
