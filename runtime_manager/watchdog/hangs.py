"""Looking into long waits.

A rank that has waited long complains to the root. The root asks every rank what it is doing, once
for all complaints, and then logs who is awaited or, past the limit, fails the job. It asks too when
the ranks' stalls look like a deadlock, since a report may be out of date.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from runtime_manager.cluster import RankInfo
from runtime_manager.rendezvous.messages import Message
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import blame, deadlocks
from runtime_manager.watchdog.failure import Failure, left_early
from runtime_manager.watchdog.messages import (
    Complaint,
    Notice,
    Poll,
    Progress,
    Sample,
    Stall,
    Status,
    Wait,
)

logger = logging.getLogger("runtime_manager")

_FIRST_NOTICE = 60.0
_EARLIEST_NOTICE = 0.25
_STALLED = 1.0  # Before that is reported.
_POLL = 1.0  # For every rank to answer.
_SILENCE = 2.0  # Two heartbeats.
_UNANSWERED = 5.0  # Past the limit, for the root's decision.


class HangDetector:
    """The part of the `FailureDetector` that deals with ranks which are alive, but late."""

    def __init__(
        self,
        rank: int,
        infos: Sequence[RankInfo],
        tree: Tree,
        inspect: Callable[[], tuple[Progress, str]],
        send: Callable[[Iterable[int], Message], None],
        suspect: Callable[[Failure], None],
    ) -> None:
        self._rank = rank
        self._infos = infos
        self._tree = tree
        self._parent = tree.parent(rank)
        self._inspect = inspect
        self._send = send
        self._suspect = suspect
        self._waits: Sequence[Wait] = ()
        self._ended: Sequence[Wait] = ()
        self._next_complaint: dict[tuple[str, int, float], float] = {}  # In seconds waited.
        self._passed_on: dict[tuple[str, int, bool], float] = {}
        self._overdue: tuple[Complaint, float] | None = None  # Passed on past its limit, and when.
        self._blocking: tuple[Sequence[Wait], float] = (), 0.0  # And since when.
        self._is_stalled = False
        # What the root knows of the ranks that can do nothing more, for now or for good.
        self._stalls: dict[int, Stall] = {}
        self._departed: dict[int, Progress] = {}
        self._has_news = False
        # The root's open poll.
        self._suspects: dict[int, Stall] = {}
        self._complaints: list[Complaint] = []
        self._statuses: dict[int, Status] = {}
        self._poll = 0
        self._poll_began: float | None = None

    def check(self, sample: Sample, now: float, heard: Mapping[int, float]) -> None:
        """`heard` says when each neighbour last spoke. With no neighbours, nobody can be asked."""
        if heard:
            self._report_stall(sample, now)
        self._waits, planned, self._next_complaint = sample.waits, self._next_complaint, {}
        for wait in sample.waits:
            key, waited = (wait.group, wait.number, wait.began), now - wait.began
            due = planned.get(key, 0.0)
            if waited >= wait.limit + (_UNANSWERED if heard else 0):
                self._give_up(Complaint(self._rank, wait, waited), [])
            elif heard and waited >= max(due, min(wait.limit / 4, _FIRST_NOTICE)):
                due = waited + _POLL if waited >= wait.limit else min(2 * waited, wait.limit)
                if waited >= min(wait.limit, _EARLIEST_NOTICE):
                    self.complain(wait, waited, now)
            self._next_complaint[key] = due
        if self._parent is None:
            self._advance_poll(now)
        elif self._overdue is not None:
            # Only a silent rank's own children can tell it from a rank that waits for the root.
            complaint, sent = self._overdue
            if heard[self._parent] > sent:
                self._overdue = None
            elif now - sent > _SILENCE:
                self._give_up(complaint, [self._parent] * (self._parent in complaint.wait.ranks))

    def complain(self, wait: Wait, waited: float, now: float) -> None:
        self._pass_on(Complaint(self._rank, wait, waited), now)

    def end(self, waits: Sequence[Wait]) -> None:
        """Torch has ended one of these with an error. Whoever held it up still takes the blame."""
        self._ended = waits

    def depart(self, rank: int, progress: Progress) -> None:
        """That rank will make no more calls."""
        self._departed[rank], self._has_news = progress, True

    def receive(self, message: Message, now: float) -> None:
        match message:
            case Complaint():
                self._pass_on(message, now)
            case Poll():
                self._send(self._tree.children(self._rank), message)
                waits = [*self._waits, *self._ended]
                self.receive(Status(message.number, self._rank, waits, *self._inspect()), now)
            case Status() | Stall() if self._parent is not None:
                self._send([self._parent], message)
            case Status() if message.poll == self._poll:
                self._statuses[message.rank] = message
            case Stall() if message.waits:
                self._stalls[message.rank], self._has_news = message, True
            case Stall():
                self._stalls.pop(message.rank, None)
            case Notice():
                self._send(self._tree.children(self._rank), message)
                if message.rank == self._rank:
                    logger.warning("%s", message.text)

    def _report_stall(self, sample: Sample, now: float) -> None:
        if list(sample.blocking) != list(self._blocking[0]):
            self._blocking = sample.blocking, now
            if self._is_stalled:
                self._is_stalled = False
                self.receive(Stall(self._rank, [], [], {}), now)
        elif sample.blocking and not self._is_stalled and now - self._blocking[1] >= _STALLED:
            self._is_stalled = True
            self.receive(Stall(self._rank, sample.blocking, sample.held, self._inspect()[0]), now)

    def _give_up(self, complaint: Complaint, silent: list[int]) -> None:
        self._suspect(blame.timed_out(complaint, silent, {}, self._infos))

    def _pass_on(self, complaint: Complaint, now: float) -> None:
        # All the ranks of a group complain at about the same time, and one is enough.
        self._passed_on = {key: at for key, at in self._passed_on.items() if now - at < _POLL / 2}
        key = (complaint.wait.group, complaint.wait.number, complaint.expired)
        if key not in self._passed_on:
            self._passed_on[key] = now
            if self._parent is None:
                self._complaints.append(complaint)
            else:
                self._send([self._parent], complaint)
                if complaint.expired and self._overdue is None:
                    self._overdue = complaint, now

    def _advance_poll(self, now: float) -> None:
        if self._poll_began is None:
            if self._has_news:
                found = deadlocks.find(self._stalls, self._departed)
                self._suspects, self._has_news = dict(self._stalls) if found else {}, False
            if self._complaints or self._suspects:
                self._poll += 1
                self._statuses, self._poll_began = {}, now
                self.receive(Poll(self._poll), now)
        elif len(self._statuses) == len(self._infos) or now - self._poll_began > _POLL:
            complaints, self._complaints, self._poll_began = self._complaints, [], None
            self._confirm_deadlock()
            for complaint in complaints:
                self._conclude(complaint, now)

    def _confirm_deadlock(self) -> None:
        """A rank that has entered nothing since its report was blocked when the poll began."""
        suspects, self._suspects = self._suspects, {}
        confirmed = {
            rank: stall
            for rank, stall in suspects.items()
            if self._stalls.get(rank) is stall
            and rank in self._statuses
            and self._statuses[rank].progress == stall.progress
        }
        if found := deadlocks.find(confirmed, self._departed):
            self._suspect(self._left_early(found) or deadlocks.failure(found, self._statuses))
        elif suspects.keys() - self._statuses.keys():  # Some were slow to answer.
            self._has_news = True

    def _left_early(self, deadlock: deadlocks.Deadlock) -> Failure | None:
        """A receive from any rank can join a deadlock only because its sender has gone."""
        for rank, (wait, awaited) in deadlock.items():
            if gone := [self._infos[other] for other in awaited if other in self._departed]:
                return left_early(gone, rank, wait.call)
        return None

    def _conclude(self, complaint: Complaint, now: float) -> None:
        complaint, laggards = blame.find_laggards(complaint, self._statuses, self._tree)
        if not laggards:  # They have arrived since, or the transfer itself is slow.
            return
        if complaint.expired:
            self._suspect(blame.timed_out(complaint, laggards, self._statuses, self._infos))
        else:
            self.receive(blame.notice(complaint, laggards, self._statuses), now)
