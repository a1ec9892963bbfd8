"""The leader's side of the rendezvous."""

from __future__ import annotations

import functools
import math
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from runtime_manager.errors import StartupError
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous import membership, messages, network, users
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.listener import Listener
from runtime_manager.rendezvous.messages import Message
from runtime_manager.rendezvous.tree import Tree

LINKING_TIME = 5.0  # The least that ranks get to reach their parents, however late they came.
# After a fault, ranks that are a little late must hear of it, or they would blame the leader.
_LINGER = 3.0
_HEARING = 1.5  # After a conflict, for more ranks to come and show which side is the odd one.
_SEND_TIMEOUT = 10.0
_TICK = 1.0  # Between checks of the descriptors.


class RendezvousServer:
    """Takes every rank's call, so that it can name who is missing, repeated or different.

    On loopback it takes only this user's processes. A port that other hosts can reach is open to
    anyone in any case, and there a rank's call may arrive through another user's proxy.

    Args:
        place: Where the ranks are awaited, in words for an error.
    """

    def __init__(
        self, me: RankInfo, port: socket.socket, token: str, place: str, deadline: float
    ) -> None:
        self._me = replace(me, address=network.LOOPBACK)
        self._listener = Listener(port, token, me.world_size, messages.Hello(token[:16]))
        self._own_user_only = port.getsockname()[0] == network.LOOPBACK
        self._other_users: dict[int, StartupError] = {}  # By the rank that each claimed.
        self._place = place
        self._present: dict[Link, RankInfo] = {}
        self._told: list[RankInfo] = []
        self._ranks = {me.rank}
        self._largest_world = me.world_size
        self._in_conflict = False
        self._unlinked: set[Link] | None = None  # Once all are there: yet to reach their parents.
        self._error: StartupError | None = None
        self._deadline = deadline

    def gather(self, timeout: float) -> tuple[messages.Members, dict[int, Link]]:
        """Return the members and the links to the others, or tell them all why the job failed."""
        kept: dict[int, Link] = {}
        try:
            self._await(self._someone_is_due, timeout)
            members = self._announce()
            self._await_tree(Tree(len(members.infos), self._me.rank))
            kept = {info.rank: link for link, info in self._present.items()}
            return members, kept
        finally:
            self._listener.close(kept.values())

    def _await(self, due: Callable[[], bool], timeout: float) -> None:
        """Listen until nobody is `due`, or raise the fault once all who can be told have been."""
        self._listen_while(lambda: self._error is None and due(), _HEARING)
        if self._error is None:
            self._give_up(timeout)
        if self._error is not None:
            self._deadline = min(self._deadline, time.monotonic() + _LINGER)
            self._listen_while(self._someone_is_due)
            raise self._error

    def _listen_while(self, due: Callable[[], bool], hearing: float = math.inf) -> None:
        """Take calls while anyone is `due`, but for at most `hearing` seconds after a conflict."""
        deadline = self._deadline
        while due() and (left := min(deadline, self._deadline) - time.monotonic()) > 0:
            for link, info in self._listener.poll(min(left, _TICK)):
                if info and self._has_right_user(link, info):
                    self._admit(link, info)
                self._hear(link)
            self._check_descriptors()
            if self._in_conflict:
                deadline = min(deadline, time.monotonic() + hearing)

    def _infos(self) -> list[RankInfo]:
        return [self._me, *self._present.values()]

    def _someone_is_due(self) -> bool:
        return 1 + len(self._present) + len(self._told) < self._largest_world

    def _has_right_user(self, link: Link, info: RankInfo) -> bool:
        """Else dismiss it. The job waits on, since a stranger must not be able to fail it."""
        try:
            ids = users.other_user(link.socket) if self._own_user_only else None
        except OSError:
            self._listener.dismiss(link)
            return False
        if ids:
            error = membership.other_user_error(info, self._me, *ids)
            if info.rank < self._me.world_size:
                self._other_users[info.rank] = error
            self._listener.dismiss(link, messages.Refusal(str(error), error.ranks))
        return not ids

    def _check_descriptors(self) -> None:
        """With no descriptor left, the store turns ranks away in silence, as if missing."""
        try:
            self._listener.socket.dup().close()
        except OSError as error:
            me = self._me
            text = (
                f"rank {me.rank} ({me.process}) cannot take another connection: {error}. It needs "
                f"a few descriptors for each of the {me.world_size} ranks: raise `ulimit -n`."
            )
            self._fail(StartupError(text, [me.rank]))
            self._deadline = 0.0

    def _hear(self, link: Link) -> None:
        while link in self._present and (message := link.receive()):
            if isinstance(message, messages.Overdue):
                # If it is of the other phase, its answer is on the way.
                if message.linking == (self._unlinked is not None):
                    self._give_up(message.waited)
            elif isinstance(message, messages.Refusal):
                self._fail(StartupError(message.text, message.ranks))
            elif self._unlinked:
                self._unlinked.discard(link)
        if link.ended and link in self._present:
            self._fail(self._conflict() or membership.lost_error(self._present[link]))

    def _admit(self, link: Link, info: RankInfo) -> None:
        if self._unlinked is not None:  # The job is complete, as the caller will read in the store.
            self._listener.dismiss(link, messages.Retry())
        elif self._error is None:
            self._present[link] = info
            self._largest_world = max(self._largest_world, info.world_size)
            # Against one rank only, or a large job would take N² steps.
            if info.rank in self._ranks or membership.find_conflict([self._me, info]):
                self._in_conflict = True
            self._ranks.add(info.rank)
        elif any((info.process, info.rank) == (old.process, old.rank) for old in self._told):
            self._listener.dismiss(link, messages.Retry())
        else:
            self._tell(link, info, self._error)

    def _conflict(self) -> StartupError | None:
        return membership.find_conflict(self._infos())

    def _give_up(self, waited: float) -> None:
        if self._unlinked:
            self._fail(membership.silent_error(self._present[link] for link in self._unlinked))
        elif conflict := self._conflict():
            self._fail(conflict)
        elif self._someone_is_due():
            error = membership.missing_error(self._infos(), waited, self._place)
            if refused := self._other_users.keys() & error.ranks:
                error = StartupError(f"{self._other_users[min(refused)]}\nSo {error}", error.ranks)
            self._fail(error)
            self._deadline = 0.0  # The late have had their time.

    def _fail(self, error: StartupError) -> None:
        self._error = self._error or error
        while self._present:
            self._tell(*self._present.popitem(), self._error)

    def _tell(self, link: Link, info: RankInfo, error: StartupError) -> None:
        self._told.append(info)
        self._listener.dismiss(link, messages.Refusal(str(error), error.ranks))

    def _announce(self) -> messages.Members:
        own_addresses = functools.cache(network.own_addresses)

        def is_here(info: RankInfo) -> bool:
            return network.is_loopback(info.address) or info.address in own_addresses()

        # The leader's host is known by the address that the ranks of other hosts dialled.
        remote = [link for link, info in self._present.items() if not is_here(info)]
        dialled = {network.plain_address(link.socket.getsockname()[0]) for link in remote}
        here = min(dialled, default=network.LOOPBACK)
        # Every rank gets every info, so the terms, which are all the same, stay here.
        infos = [
            replace(info, terms={}, address=here if is_here(info) else info.address)
            for info in sorted(self._infos(), key=lambda info: info.rank)
        ]
        members = messages.Members(infos, secrets.token_hex(16))
        self._tell_all(members)
        return members

    def _await_tree(self, tree: Tree) -> None:
        """Until every rank has a parent, only the leader can tell all who is at fault."""
        self._unlinked = {
            link for link, info in self._present.items() if tree.parent(info.rank) != tree.root
        }
        if self._unlinked:
            self._deadline = max(self._deadline, time.monotonic() + LINKING_TIME)
            self._await(lambda: bool(self._unlinked), 0.0)
            self._tell_all(messages.Linked())

    def _tell_all(self, message: Message) -> None:
        for link in self._present:
            link.send(message)
        deadline = time.monotonic() + _SEND_TIMEOUT
        for link in self._present:
            link.flush(deadline)
