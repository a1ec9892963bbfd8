"""A stream's steps: each rank reads its own slots, and all agree on how far the lanes have come."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from runtime_manager.comm import Communicator, Signature
from runtime_manager.data import lane_workers
from runtime_manager.data.fingerprint import Fields
from runtime_manager.data.lane_workers import Failure, Part, Share
from runtime_manager.data.lanes import Cursor, Progress, Reading
from runtime_manager.errors import (
    DistributedRuntimeError,
    MismatchError,
    group_ranks,
    name_ranks,
    outliers,
)

_NAME = "next(loader)"


class Turn(NamedTuple):
    """One step of all lanes, or else the error that every rank is to raise in its place."""

    samples: dict[int, list[Any]]  # This rank's, as in a `Part`.
    total: int  # Over all ranks.
    after: Progress
    error: Exception | None = None


class _Report(NamedTuple):
    samples: int
    cursors: dict[int, Cursor]
    fields: dict[int, Fields]
    failure: str | None


class _TracebackError(Exception):
    """The cause of an error in `read`, as text, since it may come from a worker."""


class Feed:
    """It keeps its shards open from one loop to the next. Its methods are collective.

    The ranks meet once for several turns, so that one need not wait whenever another opens a shard.
    """

    def __init__(
        self, comm: Communicator, reading: Reading, share: Share, options: Mapping[str, Any]
    ) -> None:
        self._comm, self._reading, self._progress = comm, reading, reading.start
        self._parts = lane_workers.read(reading, share, options)
        self._turns: collections.deque[Turn] = collections.deque()
        self._signature = Signature(_NAME, f"from turn {reading.start.turn}")
        self._agreed = reading.start  # After the last turn that has been read.
        self._has_failed = False

    def goes_on(self, reading: Reading) -> bool:
        """Whether its next turn is the first of `reading`."""
        return not self._has_failed and reading == self._reading._replace(start=self._progress)

    def peek(self) -> Turn:
        """The next turn that has samples, unless the lanes end or fail first."""
        last = self._reading.last_epoch
        while True:
            if not self._turns:
                self._read()
            turn = self._turns[0]
            if turn.total or turn.error or (last is not None and turn.after.epoch > last):
                self._has_failed = turn.error is not None
                return turn
            self._turns.popleft()

    def take(self) -> Turn:
        turn = self.peek()
        self._progress = self._turns.popleft().after
        return turn

    def _read(self) -> None:
        self._has_failed = True  # Unless this returns.
        try:
            parts = next(self._parts)
            for first in (each for part in parts for each in part.opened):
                self._reading.stream.require_as_before(*first)
        except Exception as error:  # As when a worker dies, or cannot pickle a sample.
            text = f"cannot read the stream: {type(error).__name__}: {error}"
            parts = [Part({}, {}, {}, [], Failure.of(error, text))]
        mine = [
            (sum(map(len, p.samples.values())), p.cursors, p.fields, p.failure and p.failure.text)
            for p in parts
        ]
        opened = [(tuple(shard), fields) for part in parts for shard, fields in part.opened]
        exchange = Communicator.exchange, self._signature, None, (mine, opened)
        everyone, all_opened = self._comm.run(_NAME, *exchange)
        self._reading.stream.first_samples.remember(itertools.chain(*all_opened))
        for part, *reports in zip(parts, *everyone, strict=False):
            turn = self._agree(self._agreed, part, [_Report(*each) for each in reports])
            self._turns.append(turn)
            if turn.error:
                break
            self._agreed = turn.after

    def _agree(self, before: Progress, part: Part, reports: Sequence[_Report]) -> Turn:
        if any(each.failure is not None for each in reports):
            return Turn({}, 0, before, self._read_error(reports, part.failure))
        cursors: dict[int, Cursor] = {}
        fields: dict[int, Fields] = {}
        for report in reports:
            for lane, cursor in report.cursors.items():
                own = report.fields.get(lane)
                if cursors.setdefault(lane, cursor) != cursor or (
                    own is not None
                    and self._reading.stream.differ(fields.setdefault(lane, own), own)
                ):
                    return Turn({}, 0, before, self._mismatch(reports, lane))
        after = tuple(map(cursors.__getitem__, range(len(before.cursors))))
        progress = Progress(after, before.first_epoch, before.turn + 1, before.shuffle_buffer)
        return Turn(part.samples, sum(each.samples for each in reports), progress)

    def _read_error(self, reports: Sequence[_Report], own: Failure | None) -> Exception:
        pairs = zip(self._comm.ranks, reports, strict=True)
        texts = {rank: each.failure for rank, each in pairs if each.failure}
        if not texts:
            return ValueError("no shard of this stream has a sample, so it has no step.")
        lines = (f"on {name_ranks(ranks)}, {x}" for x, ranks in group_ranks(texts.items()).items())
        advice = "The loader has not moved, so a checkpoint resumes once that is mended."
        error = DistributedRuntimeError("\n".join([*lines, advice]), texts)
        error.__cause__ = own and _TracebackError(f"\n{own.traceback}")
        return error

    def _mismatch(self, reports: Sequence[_Report], lane: int) -> MismatchError:
        pairs = zip(self._comm.ranks, reports, strict=True)
        seen = {
            rank: (x.cursors[lane], x.fields.get(lane)) for rank, x in pairs if lane in x.cursors
        }
        sides = group_ranks((rank, repr(each)) for rank, each in seen.items())
        return MismatchError(
            f"{name_ranks(seen)} have read the same shard, and got different samples. data_loader "
            "divides a stream itself, so every rank must pass the whole of it: leave out any split "
            "by rank, sort lists of files, and seed generators of your own. If only the values of "
            "the samples differ, and they are meant to, pass check_dataset=False.",
            outliers(sides.values()),
        )
