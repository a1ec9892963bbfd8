"""Looking into long waits.

A rank that has waited long complains to the root. The root asks every rank what it is doing, once
for all complaints. It then logs who is awaited or, past the limit, fails the job.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.messages import Message
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import blame, deadlocks
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.messages import Complaint, Departure, Poll, Status, Wait

logger = logging.getLogger("runtime_manager")

# The seconds of a wait after which its rank complains.
_CERTAIN_DEADLOCK = 2.0
_POSSIBLE_DEADLOCK = 10.0
_EARLIEST_NOTICE, _LATEST_NOTICE = 0.25, 60.0  # Of the first. Later ones come at doubling times.

_POLL = 1.0  # For every rank to answer.
_SILENCE = 2.0  # Two heartbeats.
_UNANSWERED = 5  # Seconds past the limit, for the root's decision.


class HangDetector:
    """The part of the `FailureDetector` that deals with ranks which are alive, but late."""

    def __init__(
        self,
        rank: int,
        infos: Sequence[RankInfo],
        tree: Tree,
        departed: Mapping[int, Departure],
        status: Callable[[int, int, float], Status],
        send: Callable[[Iterable[int], Message], None],
        suspect: Callable[[Failure], None],
    ) -> None:
        self._departed = departed
        self._ended: Sequence[Wait] = ()
        self._rank = rank
        self._infos = infos
        self._tree = tree
        self._parent = tree.parent(rank)
        self._status = status
        self._send = send
        self._suspect = suspect
        self._waited: dict[object, float] = {}  # The seconds of each wait, at the latest check.
        self._passed_on: dict[object, float] = {}  # When each recent complaint was.
        self._overdue: tuple[Complaint, float] | None = None  # Passed on past its limit, and when.
        # Only the root uses the rest.
        self._complaints: list[Complaint] = []
        self._statuses: dict[int, Status] = {}
        self._poll = 0
        self._poll_began: float | None = None
        self._reported: set[object] = set()  # The waits of the latest deadlock that was logged.

    def check(self, waits: Sequence[Wait], now: float, heard: Mapping[int, float]) -> None:
        """`heard` says when each neighbour last spoke. With no neighbours, nobody can be asked."""
        earlier, self._waited = self._waited, {}
        for wait in waits:
            key = wait.group, wait.number, wait.began, bool(wait.thread)
            before, waited = earlier.get(key, -1.0), now - wait.began
            self._waited[key] = waited
            if waited >= wait.limit + (_UNANSWERED if heard else 0) and not wait.is_guess:
                self._give_up(Complaint(self._rank, wait, waited), [])
            elif heard and waited >= min(wait.limit / 4, _CERTAIN_DEADLOCK):
                notable = any(before < time <= waited for time in _notice_times(wait))
                if notable or any(before < time <= waited for time in _other_times(wait)):
                    self.pass_on(Complaint(self._rank, wait, waited, notable), now)
        if self._parent is None:
            self._advance_poll(now)
        elif self._overdue is not None:
            # Only a silent rank's own children can tell it from a rank that waits for the root.
            complaint, sent = self._overdue
            if heard[self._parent] > sent:
                self._overdue = None
            elif now - sent > _SILENCE:
                self._give_up(complaint, [self._parent] * (self._parent in complaint.wait.ranks))

    def note_ended(self, waits: Sequence[Wait]) -> None:
        """torch has ended one of these with an error. Whoever held it up still takes the blame."""
        self._ended = waits

    def receive(self, message: Message, now: float) -> None:
        match message:
            case Complaint():
                self.pass_on(message, now)
            case Poll():
                self._send(self._tree.children(self._rank), message)
                status = self._status(message.number, self._rank, now)
                self.receive(replace(status, waits=[*status.waits, *self._ended]), now)
            case Status() if self._parent is not None:
                self._send([self._parent], message)
            case Status() if message.poll == self._poll:
                self._statuses[message.rank] = message

    def pass_on(self, complaint: Complaint, now: float) -> None:
        """Send a complaint towards the root."""
        # All the ranks of a group complain at about the same time, and one is enough.
        self._passed_on = {key: at for key, at in self._passed_on.items() if now - at < _POLL / 2}
        key = complaint.wait.group, complaint.wait.number, complaint.expired, complaint.is_notable
        if key in self._passed_on:
            return
        self._passed_on[key] = now
        if self._parent is None:
            self._complaints.append(complaint)
            return
        self._send([self._parent], complaint)
        if complaint.expired and not complaint.wait.is_guess and self._overdue is None:
            self._overdue = complaint, now

    def _give_up(self, complaint: Complaint, silent: list[int]) -> None:
        self._suspect(blame.timed_out(complaint, silent, {}, self._infos, {}))

    def _advance_poll(self, now: float) -> None:
        if self._poll_began is None:
            if self._complaints:
                self._poll += 1
                self._statuses, self._poll_began = {}, now
                self.receive(Poll(self._poll), now)
        elif len(self._statuses) == len(self._infos) or now - self._poll_began > _POLL:
            complaints, self._complaints, self._poll_began = self._complaints, [], None
            arrivals = deadlocks.Arrivals(self._statuses)
            if certain := deadlocks.find_certain(arrivals, self._departed):
                self._suspect(blame.stuck(certain, self._departed, self._statuses, self._infos))
                return
            # Until a wait expires, the script may yet recover from an error of torch's.
            with_failed = arrivals.with_failed_waits()
            for complaint in complaints:
                self._conclude(complaint, with_failed if complaint.expired else arrivals)

    def _conclude(self, complaint: Complaint, arrivals: deadlocks.Arrivals) -> None:
        # A little less than the time of the complaint, which may have stood in for a later one.
        seconds = min(_POSSIBLE_DEADLOCK - 2 * _POLL, complaint.wait.limit / 3)
        deadlock = deadlocks.find(arrivals, self._departed, 0.0 if complaint.expired else seconds)
        statuses = arrivals.statuses
        # A rank below a silent one in the tree was never asked.
        silent = {x for rank in statuses for x in self._tree.children(rank)} - statuses.keys()
        complaint, laggards = blame.find_laggards(complaint, arrivals, silent, deadlock)
        # With no laggards, they have arrived since, or the transfer itself is slow.
        if laggards and complaint.expired:
            self._suspect(blame.timed_out(complaint, laggards, statuses, self._infos, deadlock))
        elif deadlock and not complaint.expired:
            waits = {(rank, wait.group, wait.number) for rank, (wait, _) in deadlock.items()}
            if self._reported.isdisjoint(waits):
                logger.warning("%s", blame.suspected(deadlock))
            self._reported = {*waits}
        elif laggards and complaint.is_notable:
            logger.warning("%s", blame.notice(complaint, laggards, statuses))


def _notice_times(wait: Wait) -> list[float]:
    first = min(wait.limit / 4, _LATEST_NOTICE)
    times = (first * 2**doublings for doublings in range(20))
    return [time for time in times if _EARLIEST_NOTICE <= time < wait.limit]


def _other_times(wait: Wait) -> list[float]:
    expired = [wait.limit + seconds for seconds in range(_UNANSWERED)]
    return [_POSSIBLE_DEADLOCK, *expired, *[_CERTAIN_DEADLOCK] * wait.blocks_only_caller]
