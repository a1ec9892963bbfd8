"""Taking calls on a port that anyone can reach, so that strangers can neither join nor hinder."""

from __future__ import annotations

import contextlib
import selectors
import socket
from collections.abc import Collection, Iterator

from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.messages import LONGEST_HELLO, Hello, Message, Retry

_MOST_STRANGERS = 64


class Listener:
    """Accepts connections, and drops each whose first message is not a `Hello` with `token`.

    It waits for no single caller. So that silent ones cannot use up the descriptors, it keeps only
    `_MOST_STRANGERS` more than the `expected` ranks, and drops the oldest. Each caller is sent
    `greeting` first.
    """

    def __init__(
        self, port: socket.socket, token: str, expected: int, greeting: Message | None = None
    ) -> None:
        self.socket = port
        self._token = token
        self._capacity = expected + _MOST_STRANGERS
        self._greeting = greeting
        self._unknown: dict[Link, None] = {}  # Those that have yet to say hello, oldest first.
        self._selector = selectors.DefaultSelector()
        self._selector.register(port, selectors.EVENT_READ)
        port.setblocking(False)

    def poll(self, seconds: float) -> Iterator[tuple[Link, RankInfo | None]]:
        """Yield each new rank's link with its info, and each known, readable link with None."""
        for key, _ in self._selector.select(seconds):
            link = key.data or self._accept()
            if link in self._unknown:
                if info := self._identify(link):
                    yield link, info
            elif link and link.socket.fileno() >= 0:
                yield link, None

    def release(self, link: Link) -> None:
        """Stop watching a link, which is then the caller's to close."""
        self._unknown.pop(link, None)
        self._selector.unregister(link.socket)

    def dismiss(self, link: Link, farewell: Message | None = None) -> None:
        if farewell:
            link.send(farewell)
        self.release(link)
        link.close()

    def close(self, keep: Collection[Link] = ()) -> None:
        """Close the links that are not in `keep`. The port stays open."""
        for link in {key.data for key in self._selector.get_map().values()} - {None, *keep}:
            link.close()
        self._selector.close()

    def _accept(self) -> Link | None:
        with contextlib.suppress(OSError):
            link = Link(self.socket.accept()[0])
            self._selector.register(link.socket, selectors.EVENT_READ, link)
            self._unknown[link] = None
            if len(self._unknown) > self._capacity:
                self.dismiss(next(iter(self._unknown)), Retry())  # It may be a slow rank.
            if self._greeting:
                link.send(self._greeting)
            return link
        return None

    def _identify(self, link: Link) -> RankInfo | None:
        hello = link.receive(limit=LONGEST_HELLO)
        info = hello.info if isinstance(hello, Hello) and hello.token == self._token else None
        if info and 0 <= info.rank < info.world_size:
            del self._unknown[link]
            return info
        if hello or link.ended:
            self.dismiss(link)
        return None
