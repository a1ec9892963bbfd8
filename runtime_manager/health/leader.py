"""The leader's side of the roll call."""

from __future__ import annotations

import contextlib
import selectors
import socket
import time
from dataclasses import asdict, replace

from runtime_manager.errors import StartupError
from runtime_manager.health import network
from runtime_manager.health.link import Link, Message
from runtime_manager.health.roster import Entry, find_conflict, lost_error, missing_error

# After a fault, ranks that are a little late must hear of it, or they would blame the leader.
_LINGER = 3.0
_SEND_TIMEOUT = 10.0


class Leader:
    def __init__(self, me: Entry, listener: socket.socket, token: str) -> None:
        self._me = replace(me, address=network.LOOPBACK)
        self._listener = listener
        self._token = token
        self._selector = selectors.DefaultSelector()
        self._present: dict[Link, Entry] = {}
        self._told: list[Entry] = []
        self._error: StartupError | None = None
        self._deadline = 0.0

    def gather(self, deadline: float) -> tuple[list[Entry], dict[int, Link]]:
        """Return every rank's entry and the links to the others, or tell all why not."""
        began, self._deadline = time.monotonic(), deadline
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ)
        kept: dict[int, Link] = {}
        try:
            while self._someone_is_due() and (left := self._deadline - time.monotonic()) > 0:
                for key, _ in self._selector.select(min(left, 60.0)):
                    if key.data is None:
                        self._accept()
                    elif key.data.socket.fileno() >= 0:
                        self._hear(key.data)
            if self._error is None and self._someone_is_due():
                self._fail(missing_error(self._entries(), deadline - began), linger=0)
            if self._error is not None:
                raise self._error
            entries = self._announce()
            kept = {entry.rank: link for link, entry in self._present.items()}
            return entries, kept
        finally:
            links = {key.data for key in self._selector.get_map().values() if key.data}
            for link in links - set(kept.values()):
                link.close()
            self._selector.close()

    def _entries(self) -> list[Entry]:
        return [self._me, *self._present.values(), *self._told]

    def _someone_is_due(self) -> bool:
        entries = self._entries()
        return len(entries) < max(entry.world_size for entry in entries)

    def _accept(self) -> None:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            link = Link(self._listener.accept()[0])
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            link.send({"token": self._token[:16]})  # The other half proves the caller.

    def _hear(self, link: Link) -> None:
        while link.socket.fileno() >= 0 and (message := link.receive()):
            if link in self._present:
                self._fail(missing_error(self._entries(), message["waited"]), linger=0)
            elif message.get("token") == self._token:
                self._admit(link, Entry(**message["entry"]))
        if link.ended and link.socket.fileno() >= 0:
            if link in self._present:
                self._fail(lost_error(self._present[link]))
            else:
                self._dismiss(link, None)

    def _admit(self, link: Link, entry: Entry) -> None:
        if self._error is None:
            self._present[link] = entry
            if conflict := find_conflict(self._entries()):
                self._fail(conflict)
        elif any((entry.process, entry.rank) == (old.process, old.rank) for old in self._told):
            self._dismiss(link, {"retry": True})
        else:
            self._tell(link, entry, self._error)

    def _fail(self, error: StartupError, linger: float = _LINGER) -> None:
        self._error = error
        self._deadline = min(self._deadline, time.monotonic() + linger)
        while self._present:
            self._tell(*self._present.popitem(), error)

    def _tell(self, link: Link, entry: Entry, error: StartupError) -> None:
        self._told.append(entry)
        self._dismiss(link, {"error": str(error), "ranks": error.ranks})

    def _dismiss(self, link: Link, farewell: Message | None) -> None:
        if farewell:
            link.send(farewell)
        self._selector.unregister(link.socket)
        link.close()

    def _announce(self) -> list[Entry]:
        entries = sorted(self._entries(), key=lambda entry: entry.rank)
        # The leader's host is known by the address that the ranks of other hosts dialled.
        dialled = {network.plain_address(link.socket.getsockname()[0]) for link in self._present}
        outside = min((a for a in dialled if not network.is_loopback(a)), default=network.LOOPBACK)
        for entry in entries:
            if network.is_loopback(entry.address):
                entry.address = outside
        table = {"entries": [asdict(entry) for entry in entries]}
        for link in self._present:
            link.send(table)
        deadline = time.monotonic() + _SEND_TIMEOUT
        for link in self._present:
            link.drain(deadline)
        return entries
