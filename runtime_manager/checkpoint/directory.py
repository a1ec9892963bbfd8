"""The directory of a run's numbered checkpoints, and the protocol by which jobs change it.

A checkpoint exists once its manifest does. While one is being written or deleted, a hidden marker
file stands beside it. So one with no manifest is unfinished if it has a marker, and else damaged.
A save that cannot delete its marker cancels it with a second one.

A job cannot tell a killed save from another job's live one. So whoever deletes one first makes its
marker and then looks for the manifest, and whoever saves first writes the manifest and then looks
for that marker. At least one of the two sees the other.
"""

from __future__ import annotations

import contextlib
import re
import secrets
import time
from collections.abc import Iterator

from runtime_manager.checkpoint import manifest
from runtime_manager.checkpoint.manifest import Manifest, UnfinishedError
from runtime_manager.checkpoint.storage import Location
from runtime_manager.errors import CheckpointError

SHARE_IT = "Pass the same path on all ranks, on a shared file system that all of them see."

CHECKPOINT = re.compile(r"checkpoint_(\d{8,})")
OF_TORCH = re.compile(r"\.metadata|__\d+_\d+\.distcp")
_MARKER = re.compile(r"\.checkpoint_(\d{8,})\.(writing|saved|deleting)")
_RECEIPT = re.compile(r"\.rank_\d+")
# Seconds after which an unfinished save is deleted to make room. With none, two jobs that try again
# and again would undo each other's saves for ever.
_STALE = 30


def name_of(number: int) -> str:
    return f"checkpoint_{number:08}"


def is_named_as_ours(path: Location) -> bool:
    """No run has ten million checkpoints, so a name such as `checkpoint_20300101` is the user's."""
    return bool(CHECKPOINT.fullmatch(path.name)) and path.name.startswith("checkpoint_0")


def receipt_of(rank: int) -> str:
    """The file by which a rank tells the main one of its part of a background save."""
    return f".rank_{rank}"


def _marker(number: int, kind: str) -> str:
    return f".{name_of(number)}.{kind}"


class Listing:
    """What a run's directory held at one moment.

    Attributes:
        numbers: Those of its checkpoints, whole or not, newest first.
        marked: Those that a marker says may be unfinished.
    """

    def __init__(self, run: Location) -> None:
        self.run, self.names = run, run.names()
        found = filter(None, map(CHECKPOINT.fullmatch, self.names))
        self.numbers = sorted(
            (int(m[1]) for m in found if m[0] == name_of(int(m[1]))), reverse=True
        )
        markers = {(int(m[1]), m[2]) for m in map(_MARKER.fullmatch, self.names) if m}
        self.marked = {
            n for n, kind in markers if kind == "deleting" or (n, "saved") not in markers
        }

    @property
    def is_checkpoint(self) -> bool:
        """Whether the directory is one checkpoint, whole or not, rather than a run's."""
        if self.numbers:
            return False
        is_named = is_named_as_ours(self.run.resolved())
        return is_named or any(map(OF_TORCH.fullmatch, self.names))

    def newest(self) -> tuple[Location, Manifest] | None:
        """It passes over unfinished checkpoints, and raises for a damaged one."""
        for number in self.numbers:
            checkpoint = self.run / name_of(number)
            if number not in self.marked:
                return checkpoint, Manifest.read(checkpoint)
            if listed := _committed(checkpoint):
                return checkpoint, listed
        return None

    def manifests(self) -> Iterator[tuple[int, Manifest]]:
        """Those that this release can read, newest first."""
        for number in self.numbers:
            with contextlib.suppress(CheckpointError, PermissionError):
                yield number, Manifest.read(self.run / name_of(number))


def _committed(checkpoint: Location) -> Manifest | None:
    try:
        return Manifest.read(checkpoint)
    except UnfinishedError:
        return None


class Claim:
    """A save's hold on a number. The marker `writing` has its id, and the time when it began."""

    def __init__(self, run: Location, number: int, id: str) -> None:
        self.run, self.number, self.id = run, number, id
        self.checkpoint = run / name_of(number)

    @classmethod
    def make(cls, listing: Listing) -> Claim:
        (run := listing.run).make()
        number = max([0, *listing.numbers, *listing.marked])
        while True:
            claim = cls(run, number := number + 1, secrets.token_hex(8))
            marker = _marker(number, "writing")
            try:
                (run / marker).create(f"{claim.id} {time.time():.0f}\n".encode(), durable=False)
            except FileExistsError:
                continue
            # Another job may have saved under this number since the listing.
            if not claim.checkpoint.names():
                claim.checkpoint.make()
                return claim
            run.remove([marker])

    def is_held(self) -> bool:
        return _read_claim(self.run, self.number)[0] == self.id

    def require_undisturbed(self, listing: Listing) -> None:
        if _marker(self.number, "deleting") in listing.names or not self.is_held():
            raise CheckpointError(
                f"{self.checkpoint} was deleted while it was being written, by hand or by another "
                f"job that saves into {self.run}. End one of the jobs, or give each its own path."
            )

    def commit(self, written: Manifest) -> None:
        for directory in (self.checkpoint, self.run):
            directory.sync()
        written.write(self.checkpoint)
        self.checkpoint.sync()
        if _marker(self.number, "deleting") in (listing := Listing(self.run)).names:
            self.require_undisturbed(listing)
        written.require_whole(self.checkpoint)

    def release(self) -> None:
        """After the commit."""
        try:
            self.checkpoint.remove(list(filter(_RECEIPT.fullmatch, self.checkpoint.names())))
            self.run.remove([_marker(self.number, "writing")])
        except Exception:
            (self.run / _marker(self.number, "saved")).create(b"")
            raise

    def discard(self) -> None:
        """After a failure, delete what can be deleted. A later save tries the rest again."""
        with contextlib.suppress(Exception):
            listed = _committed(self.checkpoint)
            ids = {_read_claim(self.run, self.number)[0], listed.id if listed else ""}
            # In a bucket, an upload that was given up may still arrive, and then needs the marker.
            if ids <= {self.id, ""} and _empty(self.checkpoint) and self.run.store.is_local:
                self.run.remove([_marker(self.number, "writing")])


def _read_claim(run: Location, number: int) -> tuple[str, float]:
    try:
        id, began = (run / _marker(number, "writing")).read().split()
        return id.decode(), float(began)
    except (FileNotFoundError, ValueError):
        return "", 0.0


def make_room(listing: Listing) -> None:
    """Delete the files of killed saves. Their markers stay until there is a newer checkpoint."""
    for number in listing.marked.intersection(listing.numbers):
        if time.time() - _read_claim(listing.run, number)[1] > _STALE:
            with contextlib.suppress(OSError, CheckpointError):
                _empty_unless_committed(listing.run, number)


def tidy(listing: Listing, newest: int) -> None:
    """Delete all that is unfinished and older than the checkpoint `newest`."""
    for number in (each for each in listing.marked if each < newest):
        with contextlib.suppress(CheckpointError):
            _empty_unless_committed(listing.run, number)
            _unmark(listing.run, number)


def delete(run: Location, number: int) -> None:
    """Delete a checkpoint that has been committed, and is not the newest."""
    _mark_as_deleting(run, number)
    _empty(run / name_of(number))
    _unmark(run, number)


def _empty_unless_committed(run: Location, number: int) -> None:
    if not _committed(checkpoint := run / name_of(number)):
        _mark_as_deleting(run, number)
        if not _committed(checkpoint):
            _empty(checkpoint)


def _mark_as_deleting(run: Location, number: int) -> None:
    with contextlib.suppress(FileExistsError):
        (run / _marker(number, "deleting")).create(b"", durable=False)


def _unmark(run: Location, number: int) -> None:
    run.remove([_marker(number, kind) for kind in ("writing", "saved", "deleting")])


def _empty(checkpoint: Location) -> bool:
    """Delete our files, the manifest first. Return whether there are no others."""
    names = checkpoint.names()
    ours = [name for name in names if OF_TORCH.fullmatch(name) or _RECEIPT.fullmatch(name)]
    checkpoint.remove([manifest.NAME] * (manifest.NAME in names) + ours)
    return checkpoint.remove_if_empty()
