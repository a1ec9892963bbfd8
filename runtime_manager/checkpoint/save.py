"""A save, in three steps with plain data between them: snapshot, write and commit.

Only the snapshot looks at the user's objects, and only the commit makes anything visible. The last
two need no collective, so a background save runs them in a thread.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence

from runtime_manager.checkpoint import directory, index, retention, writer
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.directory import Claim, Listing
from runtime_manager.checkpoint.history import History
from runtime_manager.checkpoint.index import Written
from runtime_manager.checkpoint.manifest import FORMAT_VERSION, Manifest, checksum
from runtime_manager.checkpoint.snapshot import Snapshot
from runtime_manager.checkpoint.storage import Location
from runtime_manager.comm import Lockstep
from runtime_manager.errors import CheckpointError
from runtime_manager.process.progress import progress

logger = logging.getLogger("runtime_manager")


class Save:
    """One rank's part in writing a new checkpoint into `run`."""

    def __init__(self, call: Lockstep, run: Location, history: History, keep: int | None) -> None:
        self.rank, self.size = call.comm.rank, call.comm.size
        self._run, self._history, self._keep = run, history, keep
        self._to_discard: Claim | None = None

    def begin(self, call: Lockstep) -> None:
        """Claim the next number, and check that all ranks see that. Collective."""
        run, claimed = self._run, None
        if self.rank == 0:
            with explained(f"cannot write into {run}"):
                claim = self._to_discard = self._claim_next()
            claimed = claim.number, claim.id, run.full_name
        number, id, on_main = call.all_gather(claimed)[0]
        self.claim = Claim(run, number, id)
        self.claim.checkpoint.refresh()
        with explained(f"cannot read {run}"):
            if self.rank and not self.claim.is_held():
                raise CheckpointError(
                    f"{run.full_name} is not the directory {on_main} of the main rank: the ranks "
                    f"do not share it. {directory.SHARE_IT}"
                )

    def _claim_next(self) -> Claim:
        listing = Listing(self._run)
        if not listing.names:
            self._run.require_reachable()
        if listing.is_checkpoint:
            raise CheckpointError(
                f"{self._run} is a checkpoint itself. Pass the directory that holds it."
            )
        self._history.require_not_overtaken(listing)
        directory.make_room(listing)
        claim = Claim.make(listing)
        self._history.note_claim(claim.id)
        return claim

    def write(self, snapshot: Snapshot) -> Written:
        with self.writing():
            return writer.write(snapshot, self.claim.checkpoint / index.file_of(self.rank))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Say what was tried, and whether a file is missing because another job has deleted it."""
        with explained(f"cannot write into {self._run}"):
            try:
                yield
            except (FileNotFoundError, CheckpointError):
                self.claim.require_undisturbed(Listing(self._run))
                raise

    def commit(self, shares: Sequence[Written]) -> None:
        """On the main rank alone, make the checkpoint whole, and then delete older ones."""
        claim, data = self.claim, index.build(shares)
        sizes = {index.file_of(rank): share.size for rank, share in enumerate(shares)}
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            number=claim.number,
            id=claim.id,
            world_size=len(shares),
            files={index.NAME: len(data), **sizes},
            index_checksum=checksum(data).hexdigest(),
            is_sound=all(share.is_sound for share in shares),
            parent=self._history.parent,
        )
        with self.writing():
            self._history.require_not_overtaken(listing := Listing(self._run))
            claim.require_undisturbed(listing)
            (claim.checkpoint / index.NAME).create(data)
            claim.commit(manifest)
        self._to_discard = None
        progress.note_checkpoint(claim.checkpoint.shown)
        self._history.note_save(listing, claim.number, claim.id)
        try:
            claim.release()
            directory.tidy(listing, claim.number)
            if self._keep is not None:
                retention.prune(Listing(self._run), claim.number, self._keep)
        except Exception as error:  # The save has succeeded, so the run can go on.
            logger.warning(
                "save_checkpoint has saved %s, but could not delete what is no longer needed: %s",
                claim.checkpoint,
                error,
            )

    def discard(self) -> None:
        """Delete what has been written, unless it has been committed."""
        claim, self._to_discard = self._to_discard, None
        if claim is not None:
            claim.discard()
