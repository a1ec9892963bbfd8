"""The directory of a run's numbered checkpoints.

A checkpoint is written under a hidden name and then renamed, and is renamed again before it is
deleted. So one that has a visible name was whole, and is damaged if it is not whole now.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from pathlib import Path

from runtime_manager.checkpoint import manifest
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.errors import CheckpointError

SHARE_IT = "Pass the same path on all ranks, on a shared file system that all of them see."

_CHECKPOINT = re.compile(r"checkpoint_(\d{8,})")
_PARTIAL = re.compile(r"\.checkpoint_\d{8,}\.[0-9a-f]{16}\.partial")
_DELETED = re.compile(r"\.(checkpoint_\d{8,})\.deleted")
_OF_TORCH = re.compile(r"\.metadata(\.tmp)?|__\d+_\d+\.distcp")


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {path!r}.")
    if isinstance(path, str) and ("://" in path or not path.strip()):
        raise ValueError(f"path must name a directory of a mounted file system, not {path!r}.")
    return Path(path).expanduser()


def checkpoints(run: Path) -> dict[int, Path]:
    """The checkpoints in `run` by their numbers, whole or not, oldest first."""
    matches = map(_CHECKPOINT.fullmatch, os.listdir(run))
    return dict(sorted((int(match[1]), run / match[0]) for match in matches if match))


def is_checkpoint(path: Path) -> bool:
    """Whether this directory is one checkpoint, whole or not, rather than a run's."""
    if checkpoints(path):
        return False
    named = _CHECKPOINT.fullmatch(path.resolve().name)
    return bool(named) or any(map(_OF_TORCH.fullmatch, os.listdir(path)))


def newest(path: Path) -> Path | None:
    """The checkpoint that `path` is, or else the newest in it."""
    refresh(path)
    if not os.path.lexists(path):
        if _CHECKPOINT.fullmatch(path.name) and path.parent.is_dir() and checkpoints(path.parent):
            raise CheckpointError(f"{path} is missing. For the newest one, pass {path.parent}.")
        return None
    if path.is_file():
        raise CheckpointError(
            f"{path} is a file. Pass the directory that save_checkpoint wrote to. If torch.save "
            "wrote the file, read it with torch.load, and load it before you wrap the model."
        )
    return path if is_checkpoint(path) else next(reversed(checkpoints(path).values()), None)


def refresh(path: Path) -> None:
    """Make NFS look again for a path that it remembers as missing, by opening what is above it."""
    for parent in reversed(path.absolute().parents):
        with contextlib.suppress(OSError):
            os.close(os.open(parent, os.O_RDONLY))


def begin(run: Path) -> tuple[int, str]:
    """Make the hidden directory of a new checkpoint. Return its number, and a random id."""
    run.mkdir(parents=True, exist_ok=True)
    if is_checkpoint(run):
        raise CheckpointError(f"{run} is a checkpoint itself. Pass the directory that holds it.")
    for name in os.listdir(run):  # What killed saves have left.
        if _PARTIAL.fullmatch(name) or _DELETED.fullmatch(name):
            discard(run / name)
    number, token = max(checkpoints(run), default=0) + 1, secrets.token_hex(8)
    partial_path(run, number, token).mkdir()
    return number, token


def final_path(run: Path, number: int) -> Path:
    return run / f"checkpoint_{number:08}"


def partial_path(run: Path, number: int, token: str) -> Path:
    return run / f".checkpoint_{number:08}.{token}.partial"


def file_sizes(partial: Path, prefix: str = "") -> dict[str, int]:
    names = filter(_OF_TORCH.fullmatch, sorted(os.listdir(partial)))
    return {name: (partial / name).stat().st_size for name in names if name.startswith(prefix)}


def commit(partial: Path, final: Path) -> None:
    _sync(partial)
    partial.rename(final)
    _sync(final.parent)


def _sync(directory: Path) -> None:
    """Make a directory's entries outlast a power cut, on the file systems that can do that."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(directory, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        os.fsync(descriptor)


def prune(run: Path, keep: int) -> None:
    """Delete what is older than the `keep` newest whole checkpoints."""
    for checkpoint in reversed(checkpoints(run).values()):
        with contextlib.suppress(CheckpointError, NotADirectoryError):  # Damaged, or not ours.
            listed = Manifest.read(checkpoint)
            if keep:
                listed.require_whole(checkpoint)
                keep -= 1
            elif not checkpoint.is_symlink():
                _delete(checkpoint.rename(run / f".{checkpoint.name}.deleted"))


def discard(hidden: Path) -> None:
    """Delete a hidden checkpoint as far as possible. The next save tries the rest again."""
    with contextlib.suppress(OSError):
        _delete(hidden)


def _delete(hidden: Path) -> None:
    for name in os.listdir(hidden):
        if name == manifest.NAME or _OF_TORCH.fullmatch(name):
            (hidden / name).unlink()
    if os.listdir(hidden) and (match := _DELETED.fullmatch(hidden.name)):
        hidden.rename(hidden.with_name(match[1]))  # The user's own files stay where they were.
    else:
        hidden.rmdir()
