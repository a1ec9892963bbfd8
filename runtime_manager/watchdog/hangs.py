"""Looking into long waits.

A rank that has waited long complains to the root. The root asks every rank what it is doing, once
for all complaints, and then logs who is awaited or, past the limit, fails the job.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence

from runtime_manager.rendezvous.link import Message
from runtime_manager.rendezvous.membership import RankInfo
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import blame
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.waits import Wait, Waits

logger = logging.getLogger("runtime_manager")

_FIRST_NOTICE = 60.0
_POLL = 1.0  # For every rank to answer.
_SILENCE = 2.0  # Two heartbeats.
_UNANSWERED = 5.0  # Past the limit, for the root's decision.


def _describe(wait: Wait) -> Message:
    return {"group": wait.group, "number": wait.number, "ranks": wait.ranks, "call": wait.call}


class HangDetector:
    def __init__(
        self,
        me: RankInfo,
        infos: Sequence[RankInfo],
        tree: Tree,
        waits: Waits,
        send_to: Callable[[Iterable[int], Message], None],
        suspect: Callable[[Failure], None],
    ) -> None:
        self._rank = me.rank
        self._infos = infos
        self._tree = tree
        self._parent = tree.parent(me.rank)
        self._children = tree.children(me.rank)
        self._waits = waits
        self._send_to = send_to
        self._suspect = suspect
        self._passed_on: dict[tuple[str, int, bool], float] = {}
        self._overdue: tuple[Message, float] | None = None  # Passed on past its limit, and when.
        # The root's open poll.
        self._complaints: list[Message] = []
        self._statuses: dict[int, Message] = {}
        self._poll = 0
        self._poll_began: float | None = None

    def tick(self, current: Sequence[Wait], now: float, heard: Mapping[int, float]) -> None:
        """`heard` says when each neighbour last spoke. With no neighbours, nobody can be asked."""
        for wait in current:
            waited = now - wait.began
            if waited >= wait.limit + (_UNANSWERED if heard else 0):
                self._give_up({"rank": self._rank, "waited": waited, "call": wait.call}, [])
            elif heard and waited >= max(wait.next_report, min(wait.limit / 4, _FIRST_NOTICE)):
                expired = waited >= wait.limit
                wait.next_report = waited + _POLL if expired else min(2 * waited, wait.limit)
                if expired or waited >= 0.25:
                    self.complain(wait, now, expired)
        if self._parent is None:
            self._advance(current, now)
        elif self._overdue is not None:
            # Only a silent rank's own children can tell it from a rank that waits for the root.
            complaint, sent = self._overdue
            if heard[self._parent] > sent:
                self._overdue = None
            elif now - sent > _SILENCE:
                self._give_up(complaint, [self._parent] * (self._parent in complaint["ranks"]))

    def complain(self, wait: Wait, now: float, expired: bool) -> None:
        complaint = {"type": "slow", "rank": self._rank, "waited": now - wait.began}
        self._take({**complaint, **_describe(wait), "expired": expired}, now)

    def hear(self, message: Message, current: Sequence[Wait], now: float) -> None:
        if message["type"] == "slow":
            self._take(message, now)
        elif message["type"] == "poll":
            self._answer(message, current, now)
        elif message["type"] == "notice":
            self._publish(message)
        elif self._parent is not None:
            self._send_to([self._parent], message)
        elif message["poll"] == self._poll:
            self._statuses[message["rank"]] = message

    def _give_up(self, complaint: Message, silent: list[int]) -> None:
        self._suspect(blame.timed_out(complaint, silent, {}, self._infos))

    def _take(self, complaint: Message, now: float) -> None:
        # All the ranks of a group complain at about the same time, and one is enough.
        self._passed_on = {key: at for key, at in self._passed_on.items() if now - at < _POLL / 2}
        key = (complaint["group"], complaint["number"], complaint["expired"])
        if key not in self._passed_on:
            self._passed_on[key] = now
            if self._parent is None:
                self._complaints.append(complaint)
            else:
                self._send_to([self._parent], complaint)
                if complaint["expired"] and self._overdue is None:
                    self._overdue = complaint, now

    def _answer(self, poll: Message, current: Sequence[Wait], now: float) -> None:
        self._send_to(self._children, poll)
        status = {
            "type": "status",
            "poll": poll["poll"],
            "rank": self._rank,
            "progress": self._waits.progress(),
            "waits": [_describe(wait) for wait in current],
            "stack": self._waits.frames.stack(),
        }
        self.hear(status, current, now)

    def _publish(self, notice: Message) -> None:
        self._send_to(self._children, notice)
        if notice["rank"] == self._rank:
            logger.warning("%s", notice["text"])

    def _advance(self, current: Sequence[Wait], now: float) -> None:
        if self._poll_began is None:
            if self._complaints:
                self._poll += 1
                self._statuses, self._poll_began = {}, now
                self._answer({"type": "poll", "poll": self._poll}, current, now)
        elif len(self._statuses) == len(self._infos) or now - self._poll_began > _POLL:
            complaints, self._complaints, self._poll_began = self._complaints, [], None
            for complaint in complaints:
                self._conclude(complaint)

    def _conclude(self, complaint: Message) -> None:
        complaint, laggards = blame.find_laggards(complaint, self._statuses, self._tree)
        if not laggards:  # They have arrived since, or the transfer itself is slow.
            return
        if complaint["expired"]:
            self._suspect(blame.timed_out(complaint, laggards, self._statuses, self._infos))
        else:
            text = blame.notice(complaint, laggards, self._statuses)
            self._publish({"type": "notice", "rank": complaint["rank"], "text": text})
