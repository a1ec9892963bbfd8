"""A job's saves and loads: their order, and what it remembers from one to the next."""

from __future__ import annotations

import collections
import os
import weakref
from collections.abc import Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from runtime_manager import data
from runtime_manager.checkpoint import background, find, load, writer
from runtime_manager.checkpoint.background import BackgroundSave, Stager
from runtime_manager.checkpoint.call import (
    await_devices,
    explained,
    require_same_keys,
    without_autograd,
)
from runtime_manager.checkpoint.classes import HeldClasses
from runtime_manager.checkpoint.entries import Entry, entries_of
from runtime_manager.checkpoint.history import History
from runtime_manager.checkpoint.save import Save
from runtime_manager.checkpoint.snapshot import Snapshot, take_snapshot
from runtime_manager.checkpoint.storage import Location, locate
from runtime_manager.comm import Lockstep
from runtime_manager.comm.spans import span
from runtime_manager.compat import cpython
from runtime_manager.errors import CheckpointError, PeerError, require_count
from runtime_manager.gradients.accumulation import is_accumulating
from runtime_manager.job.groups import Groups
from runtime_manager.process.progress import progress

_T = TypeVar("_T")

_IN_ACCUMULATE = (
    "save_checkpoint was called inside a loop over accumulate. A resumed run would lose this step, "
    "since gradients are not saved. Save after optimizer.step(), and close the loop's iterator if "
    "you have kept it."
)


class Checkpointer:
    """It lasts until the shutdown. At most one save is under way at a time."""

    def __init__(self) -> None:
        self._histories: dict[str, History] = collections.defaultdict(History)
        self._classes = HeldClasses()
        self._modules: MutableMapping[str, nn.Module] = weakref.WeakValueDictionary()
        self._stager = Stager()
        self._pending: BackgroundSave | None = None
        self._has_finished = False

    @without_autograd()
    def save(
        self,
        groups: Groups,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        per_rank: Mapping[str, Any] | None,
        keep: int | None,
        blocking: bool,
    ) -> Path | str:
        call = Lockstep(groups.world, "save_checkpoint", error=CheckpointError)
        begun: list[Save] = []

        def work() -> Snapshot | None:
            run, entries = _locate(groups, path), self._entries(groups, state, per_rank)
            kept = None if keep is None else require_count("keep", keep)
            if is_accumulating():
                raise CheckpointError(_IN_ACCUMULATE)
            require_same_keys(call, entries, f"keep={kept}, blocking={bool(blocking)}")
            with explained():
                snapshot = take_snapshot(call, entries, self._classes)
                (history := self._history_of(run)).note_state(entries)
                begun.append(save := Save(call, run, history, kept))
                save.begin(call)
                if not blocking:
                    with span("copy in save_checkpoint", snapshot.contents):
                        staged = self._stager.stage(snapshot)
                    await_devices(call)
                    return staged
                await_devices(call)
                with span("write in save_checkpoint", snapshot.contents), writer.without_crc32():
                    written = save.write(snapshot)
                if shares := call.group.gather_object(written, key=call.title):
                    save.commit(shares)
                return None

        try:
            staged = self._after_pending(call, work)
        except BaseException:
            for save in begun:  # Outside the call, so that no other rank is still writing.
                save.discard()
            raise
        if staged is not None:
            cpython.before_threads_end(_await_all)
            _saving.add(self)
            self._pending = BackgroundSave(begun[0], staged, call.comm)
        else:
            progress.note_checkpoint(begun[0].claim.checkpoint.shown)
        return begun[0].claim.checkpoint.shown

    @without_autograd()
    def load(
        self,
        groups: Groups,
        path: str | os.PathLike[str],
        state: MutableMapping[str, Any],
        per_rank: MutableMapping[str, Any] | None,
        options: load.Options,
    ) -> Path | str | None:
        call = Lockstep(groups.world, "load_checkpoint", error=CheckpointError)

        def work() -> Path | str | None:
            given, entries = _locate(groups, path), self._entries(groups, state, per_rank)
            require_same_keys(call, entries, str(options))
            self._classes.note_load(entries, options.weights_only)
            listing, found = find.agree_on_checkpoint(call, given, options.missing_ok)
            note = None
            if listing is not None:
                with explained(f"cannot read {listing.run}"):
                    note = self._history_of(listing.run).plan_load(listing, found and found[0])
            is_look = found and load.load(call, *found, entries, dict(self._modules), options)
            if note is not None:
                note(entries if is_look else None)
            return found and found[0].shown

        return self._after_pending(call, work)

    def wait(self, groups: Groups) -> Path | str | None:
        call = Lockstep(groups.world, "wait_for_checkpoint", error=CheckpointError)
        path = self._pending.save.claim.checkpoint.shown if self._pending else None
        return self._after_pending(call, lambda: path)

    def await_own_part(self) -> None:
        """Wait for this rank's part of a save. It is no collective, as ranks may end far apart."""
        if self._pending is not None:
            self._pending.await_own_part()

    def finish(self, *, until_whole: bool = False) -> None:
        """At a shutdown: `await_own_part`, and raise this rank's error."""
        self.await_own_part()
        if self._pending is not None and until_whole:
            self._pending.await_commit()
        pending, self._pending = self._pending, None
        if pending is not None:
            self._has_finished = True
            pending.give_up(wait=False)
            try:
                pending.raise_error()
            except CheckpointError as error:
                rank = pending.save.rank
                raise CheckpointError(f"rank {rank}: {error}", [rank]) from error

    def forget_in_child(self) -> None:
        """After a fork, which has left the thread behind."""
        self._pending = None

    def explain(self, error: BaseException | None) -> BaseException | None:
        """A peer's error in `finish` fails the job, and should be a `CheckpointError` here too."""
        if not (self._has_finished and isinstance(error, PeerError)):
            return error
        is_of_save = background.FAILED in str(error).partition("\n")[0]
        return CheckpointError(str(error), error.ranks) if is_of_save else error

    def _after_pending(self, call: Lockstep, work: Callable[[], _T]) -> _T:
        if (pending := self._pending) is not None:
            try:
                call.run(lambda: pending.finish(call))
            except CheckpointError:
                self._pending = None
                pending.give_up(wait=True)
                raise
            self._pending = None
            progress.note_checkpoint(pending.save.claim.checkpoint.shown)
        return call.run(work)

    def _entries(self, groups: Groups, state: object, per_rank: object) -> list[Entry]:
        entries = entries_of(state, per_rank, groups.world.rank)
        data.note_checkpoint(entry.value for entry in entries)
        self._modules.update({e.name: e.value for e in entries if isinstance(e.value, nn.Module)})
        return entries

    def _history_of(self, run: Location) -> History:
        return self._histories[run.resolved().full_name]


_saving: weakref.WeakSet[Checkpointer] = weakref.WeakSet()


def _await_all() -> None:
    """By the time of a shutdown at exit, the executors that a bucket's client needs have ended."""
    for each in list(_saving):
        each.await_own_part()


def _locate(groups: Groups, path: str | os.PathLike[str]) -> Location:
    return locate(path, groups.config.timeout.total_seconds() / 2)
