"""The write and the commit of a save in a thread, from copies of the state.

The ranks' threads tell the main rank's of their parts through small files. So they stay out of the
order of the job's collectives, and a save can still become whole after the job has failed.
"""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
import time
from collections.abc import Callable

import torch
from torch import Tensor

from runtime_manager.checkpoint import manifest
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.directory import Listing, receipt_of
from runtime_manager.checkpoint.index import Written
from runtime_manager.checkpoint.save import Save
from runtime_manager.checkpoint.snapshot import Snapshot
from runtime_manager.comm import Communicator, Lockstep
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.errors import CheckpointError
from runtime_manager.process.background import BackgroundCall

logger = logging.getLogger("runtime_manager")

FAILED = "a save in the background failed"
_TICK = 0.05
_LONGEST_PAUSE = 2.0  # Between two looks for the other ranks' parts.
_GRACE = 10.0  # Seconds that a failed job of several ranks still waits for its save.


class Stager:
    """Copies snapshots into tensors on the CPU that it keeps, since new memory is slow to touch.

    They are not pinned: torch rounds such memory up to a power of two, and never gives it back.
    """

    def __init__(self) -> None:
        self._kept: dict[object, list[Tensor]] = {}

    def stage(self, snapshot: Snapshot) -> Snapshot:
        tensors = {key: x for key, x in snapshot.contents.items() if isinstance(x, Tensor)}
        needed = collections.Counter((x.shape, x.dtype) for x in tensors.values())
        if any(len(self._kept.get(kind, ())) < count for kind, count in needed.items()):
            self._kept = {kind: self._kept.get(kind, [])[:count] for kind, count in needed.items()}
            for (shape, dtype), count in needed.items():
                while len(kept := self._kept[shape, dtype]) < count:
                    kept.append(torch.empty(shape, dtype=dtype, device="cpu"))
        free = {kind: iter(kept) for kind, kept in self._kept.items()}
        copies = {key: next(free[x.shape, x.dtype]).copy_(x) for key, x in tensors.items()}
        # Of a DTensor, only the layout is read from here on.
        plain = {key: x for key, x in copies.items() if not is_dtensor(snapshot.items[key])}
        return snapshot._replace(items=snapshot.items | plain, contents=snapshot.contents | copies)


class BackgroundSave:
    def __init__(self, save: Save, snapshot: Snapshot, comm: Communicator) -> None:
        self.save, self._comm = save, comm
        self._snapshot: Snapshot | None = snapshot
        # Parts pass between the threads as bytes. Before Python 3.12, an object that two threads
        # pickle at once can get two dicts over the same memory, and a later collection crashes.
        self._own: bytes | None = None
        self._error: CheckpointError | None = None
        self._shares: list[bytes] | None = None  # From a collective, in place of the files.
        self._is_written, self._is_told = threading.Event(), threading.Event()
        self._thread = BackgroundCall(self._run)

    def finish(self, call: Lockstep) -> None:
        """Wait for it, and raise its error. Collective."""
        self._await(self._is_written.wait)
        if self._own is None:
            self._join()
        assert self._own is not None
        self._shares = call.group.gather_object(self._own, key=call.title)
        self._is_told.set()
        self._join()

    def await_own_part(self) -> None:
        """Wait for this rank's part, with no collective, and not for long if the job has failed."""
        while not self._thread.ends_within(_TICK):
            if self._comm.has_failed and self.save.size > 1:
                self._thread.ends_within(_GRACE)
                return

    def await_commit(self) -> None:
        """After `await_own_part`, which on other ranks than the main one ends before that."""
        claim, pause = self.save.claim, _TICK
        with contextlib.suppress(Exception):  # The main rank reports a failed commit.
            while self.save.rank and not (self._error or self._comm.has_failed):
                if manifest.NAME in claim.checkpoint.names() or not claim.is_held():
                    return
                time.sleep(pause := min(1.3 * pause, _LONGEST_PAUSE))

    def raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def give_up(self, wait: bool) -> None:
        """Tell the main rank's thread that no more parts will come."""
        self._is_told.set()
        if wait:
            self.await_own_part()
            self.save.discard()

    def _await(self, has_ended: Callable[[float], bool]) -> None:
        while not has_ended(_TICK):
            self._comm.require_running()

    def _join(self) -> None:
        self._await(self._thread.ends_within)
        self.raise_error()

    def _run(self) -> None:
        save, began = self.save, time.monotonic()
        try:
            with explained(FAILED, always=True):
                own = self._write()
                if save.rank == 0 and (shares := self._collect(own, time.monotonic() - began)):
                    try:
                        save.commit(shares)
                    finally:
                        save.discard()
        except CheckpointError as error:
            logger.error("[rank %d] %s", save.rank, error)  # It may be long until a call raises it.
            self._error = error

    def _write(self) -> Written:
        save, snapshot, self._snapshot = self.save, self._snapshot, None
        assert snapshot is not None
        try:
            data = (own := save.write(snapshot)).to_bytes()
            if save.rank:
                with save.writing():
                    receipt = save.claim.checkpoint / receipt_of(save.rank)
                    receipt.create(data, durable=False)
            self._own = data
        finally:
            self._is_written.set()
        return own

    def _collect(self, own: Written, took: float) -> list[Written] | None:
        """All ranks' parts, or None if they will not come. This rank's `took` so many seconds."""
        claim, shares, pause, patience = self.save.claim, {0: own}, 0.005, 1 + took
        while len(shares) < self.save.size:
            if self._is_told.wait(pause):
                told = map(Written.from_bytes, (self._shares or [])[1:])
                shares = dict(enumerate([own, *filter(None, told)]))
                break
            present = set(claim.checkpoint.names())
            for rank in set(range(self.save.size)) - shares.keys():
                if (name := receipt_of(rank)) in present and (
                    share := Written.from_bytes((claim.checkpoint / name).read())
                ):
                    shares[rank] = share
            if not present:
                claim.require_undisturbed(Listing(claim.run))
            if (patience := patience - pause * self._comm.has_failed) < 0:
                break
            pause = _TICK if self._comm.has_failed else min(1.3 * pause, _LONGEST_PAUSE)
        return [shares[rank] for rank in sorted(shares)] if len(shares) == self.save.size else None
