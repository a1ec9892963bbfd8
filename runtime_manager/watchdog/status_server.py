"""A rank's part in `runtime-manager status`. It runs in the watchdog's thread, and never blocks.

The command puts one question to every rank on its host. Each passes it on to its neighbours in the
watchdogs' tree, and answers go back along the way by which the question first came. So a rank that
is stopped hides only the ranks on other hosts that lie behind it.
"""

from __future__ import annotations

import contextlib
import hashlib
import selectors
import socket
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.link import Link
from runtime_manager.watchdog.local_sockets import Address, peer_of
from runtime_manager.watchdog.messages import Answer, Processes, Question

_LONGEST_QUESTION = 256  # Bytes.
_MOST_CLIENTS, _MOST_ROUTES = 16, 256
_CLIENT_SECONDS = 5.0
_REST = 0.02  # After taking calls, so that no flood of them can keep the GIL from the training.


class StatusServer:
    """Without Linux, or if its socket cannot be made, it only answers its neighbours.

    Args:
        selector: The thread's. Keys whose data is this object mean that `serve` has work.
        answer: Gives this rank's answer to a question.
    """

    def __init__(
        self,
        rank: int,
        infos: Sequence[RankInfo],
        links: Mapping[int, Link],
        selector: selectors.BaseSelector,
        answer: Callable[[Question], Answer],
    ) -> None:
        self._infos, self._links, self._selector, self._answer = infos, links, selector, answer
        self._clients: dict[Link, float] = {}  # With the time at which each is dropped.
        self._unheard: set[Link] = set()  # Those that have yet to ask.
        self._routes: dict[int, Link] = {}  # By a question's id, where it first came from.
        self._rests_until = 0.0
        has_sockets = sys.platform == "linux" and hasattr(socket, "AF_UNIX")
        self._listener = _listen(rank, infos) if has_sockets else None
        self.listens = self._listener is not None
        if self._listener:
            selector.register(self._listener, selectors.EVENT_READ, self)

    @property
    def patience(self) -> float | None:
        """The seconds after which `serve` has work in any case."""
        return _REST if self._clients or self._rests_until else None

    def serve(self) -> None:
        assert self._listener
        now = time.monotonic()
        if not self._rests_until:
            if self._accept(self._listener, now + _CLIENT_SECONDS):
                self._selector.unregister(self._listener)
                self._rests_until = now + _REST
        elif now >= self._rests_until:
            self._selector.register(self._listener, selectors.EVENT_READ, self)
            self._rests_until = 0.0
        for client, deadline in list(self._clients.items()):
            message = client.receive(limit=_LONGEST_QUESTION)
            is_asking = isinstance(message, Question) and client in self._unheard
            if client.ended or now > deadline or (message and not is_asking):
                self._drop(client)
            elif isinstance(message, Question):
                self._unheard.remove(client)
                client.send(Processes([x.host for x in self._infos], [x.pid for x in self._infos]))
                self._ask(client, message)
            else:
                client.flush()

    def receive(self, source: Link, message: Question | Answer) -> None:
        """Take a neighbour's message."""
        if isinstance(message, Answer):
            if link := self._routes.get(message.question):
                link.send(message)
        elif message.id not in self._routes:
            self._ask(source, message)

    def close(self) -> None:
        """It leaves the selector alone, which a forked child shares with its parent."""
        for each in filter(None, (self._listener, *self._clients)):
            each.close()

    def _ask(self, source: Link, question: Question) -> None:
        answer = self._answer(question)
        source.send(answer)
        if question.id not in self._routes:
            self._routes[question.id] = source
            if len(self._routes) > _MOST_ROUTES:
                del self._routes[next(iter(self._routes))]
            for rank, link in self._links.items():
                if link is not source and rank not in answer.overdue:
                    link.send(question)

    def _accept(self, listener: socket.socket, deadline: float) -> bool:
        """Return whether there was a call, even if it could not be taken."""
        for count in range(_MOST_CLIENTS):
            try:
                connection = listener.accept()[0]
            except OSError as error:  # As when the process has no descriptor left.
                return bool(count) or not isinstance(error, BlockingIOError)
            try:
                peer_of(connection)
            except OSError:
                connection.close()
                continue
            self._clients[client := Link(connection)] = deadline
            self._unheard.add(client)
            if len(self._clients) > _MOST_CLIENTS:
                self._drop(next(iter(self._clients)))
        return True

    def _drop(self, client: Link) -> None:
        del self._clients[client]
        self._unheard.discard(client)
        client.close()


def _listen(rank: int, infos: Sequence[RankInfo]) -> socket.socket | None:
    processes = repr([(each.host, each.pid) for each in infos]).encode()
    job = hashlib.blake2b(processes, digest_size=8).hexdigest()
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(Address(job, len(infos), rank, infos[rank].pid).name)
        listener.listen(2 * _MOST_CLIENTS)
        listener.setblocking(False)
        stack.pop_all()
        return listener
    return None
