"""The leader's side of the rendezvous."""

from __future__ import annotations

import contextlib
import functools
import math
import selectors
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from runtime_manager.cluster import RankInfo
from runtime_manager.errors import StartupError
from runtime_manager.rendezvous import membership, messages, network
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.messages import Message
from runtime_manager.rendezvous.tree import Tree

LINKING_TIME = 5.0  # The least that ranks get to reach their parents, however late they came.
# After a fault, ranks that are a little late must hear of it, or they would blame the leader.
_LINGER = 3.0
_HEARING = 1.5  # After a conflict, for more ranks to come and show which side is the odd one.
_SEND_TIMEOUT = 10.0


class RendezvousServer:
    """Takes every rank's call, so that it can name who is missing, repeated or different."""

    def __init__(
        self, me: RankInfo, listener: socket.socket, token: str, place: str, deadline: float
    ) -> None:
        self._me = replace(me, address=network.LOOPBACK)
        self._listener = listener
        self._token = token
        self._place = place
        self._selector = selectors.DefaultSelector()
        self._present: dict[Link, RankInfo] = {}
        self._told: list[RankInfo] = []
        self._ranks = {me.rank}
        self._largest_world = me.world_size
        self._in_conflict = False
        self._unlinked: set[Link] | None = None  # Once all are there: yet to reach their parents.
        self._error: StartupError | None = None
        self._deadline = deadline

    def gather(self, timeout: float) -> tuple[list[RankInfo], dict[int, Link]]:
        """Return every rank's info and the links to the others, or tell all why not."""
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        kept: dict[int, Link] = {}
        try:
            self._await(self._someone_is_due, timeout)
            infos = self._announce()
            self._await_tree(Tree(len(infos), self._me.rank))
            kept = {info.rank: link for link, info in self._present.items()}
            return infos, kept
        finally:
            links = {key.data for key in self._selector.get_map().values() if key.data}
            for link in links - set(kept.values()):
                link.close()
            self._selector.close()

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
        deadline = self._deadline
        while due() and (left := min(deadline, self._deadline) - time.monotonic()) > 0:
            for key, _ in self._selector.select(min(left, 1.0)):
                if key.data is None:
                    self._accept()
                elif key.data.socket.fileno() >= 0:
                    self._hear(key.data)
            self._check_descriptors()
            if self._in_conflict:
                deadline = min(deadline, time.monotonic() + hearing)

    def _infos(self) -> list[RankInfo]:
        return [self._me, *self._present.values()]

    def _someone_is_due(self) -> bool:
        return 1 + len(self._present) + len(self._told) < self._largest_world

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            link = Link(self._listener.accept()[0])
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            link.send(messages.Hello(self._token[:16]))

    def _check_descriptors(self) -> None:
        """Without any, the store turns ranks away in silence, and they would seem missing."""
        try:
            self._listener.dup().close()
        except OSError as error:
            me = self._me
            text = (
                f"rank {me.rank} ({me.process}) cannot take another connection: {error}. It needs "
                f"a few descriptors for each of the {me.world_size} ranks: raise `ulimit -n`."
            )
            self._fail(StartupError(text, [me.rank]))
            self._deadline = 0.0

    def _hear(self, link: Link) -> None:
        while link.socket.fileno() >= 0 and (message := link.receive()):
            if link not in self._present:
                if isinstance(message, messages.Hello) and message.token == self._token:
                    assert message.info is not None
                    self._admit(link, message.info)
            elif isinstance(message, messages.Overdue):
                if message.linking == (self._unlinked is not None):  # Else it has its answer.
                    self._give_up(message.waited)
            elif isinstance(message, messages.Refusal):
                self._fail(StartupError(message.text, message.ranks))
            elif self._unlinked:
                self._unlinked.discard(link)
        if link.ended and link.socket.fileno() >= 0:
            if link in self._present:
                self._fail(self._conflict() or membership.lost_error(self._present[link]))
            else:
                self._dismiss(link, None)

    def _admit(self, link: Link, info: RankInfo) -> None:
        if self._unlinked is not None:  # The job is complete, and it will find that out.
            self._dismiss(link, messages.Retry())
        elif self._error is None:
            self._present[link] = info
            self._largest_world = max(self._largest_world, info.world_size)
            # Against one rank only, or a large job would take N² steps.
            if info.rank in self._ranks or membership.find_conflict([self._me, info]):
                self._in_conflict = True
            self._ranks.add(info.rank)
        elif any((info.process, info.rank) == (old.process, old.rank) for old in self._told):
            self._dismiss(link, messages.Retry())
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
            self._fail(membership.missing_error(self._infos(), waited, self._place))
            self._deadline = 0.0  # The late have had their time.

    def _fail(self, error: StartupError) -> None:
        self._error = self._error or error
        while self._present:
            self._tell(*self._present.popitem(), self._error)

    def _tell(self, link: Link, info: RankInfo, error: StartupError) -> None:
        self._told.append(info)
        self._dismiss(link, messages.Refusal(str(error), error.ranks))

    def _dismiss(self, link: Link, farewell: Message | None) -> None:
        if farewell:
            link.send(farewell)
        self._selector.unregister(link.socket)
        link.close()

    def _announce(self) -> list[RankInfo]:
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
        self._tell_all(messages.Members(infos))
        return infos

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
