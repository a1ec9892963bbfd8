"""The thread that gives the failure detector its events, and acts on its decision."""

from __future__ import annotations

import contextlib
import logging
import math
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

from runtime_manager.compat import torch_groups
from runtime_manager.errors import lacks_descriptors
from runtime_manager.process.progress import progress
from runtime_manager.rendezvous.membership import Membership
from runtime_manager.watchdog.aborting import FINISH, Aborter
from runtime_manager.watchdog.detector import FailureDetector
from runtime_manager.watchdog.failure import Failure, raised
from runtime_manager.watchdog.liveness import Liveness
from runtime_manager.watchdog.messages import Answer, Departure, Question
from runtime_manager.watchdog.observe.errors import harmless
from runtime_manager.watchdog.observe.observer import Observer
from runtime_manager.watchdog.status_server import StatusServer

logger = logging.getLogger("runtime_manager")

_TICK = 0.1
_EXPLANATION = 3.0  # For the cause of a broken connection to arrive.
_PATIENCE = 10.0  # Before a rank that waits in shutdown shows the exception that it is handling.


class Watchdog:
    """Watches this rank and its neighbours from construction until `close`.

    Args:
        timeout: The limit in seconds of a wait that has none of its own.
        heartbeat_timeout: In seconds. With None it closes the links, looks at no thread, and only
            enforces timeouts.
        ends_on_interrupt: Whether that many SIGINTs mean a KeyboardInterrupt.

    Attributes:
        liveness: Its owner has it `serve`, once it is sure to close the watchdog.
        wakeup_fd: For `signal.set_wakeup_fd`. It is -1 for a single rank, whose thread only wakes
            when it is asked for its status.
    """

    def __init__(
        self,
        rank: int,
        membership: Membership,
        timeout: float,
        heartbeat_timeout: float | None,
        ends_on_interrupt: Callable[[int], bool] = lambda count: False,
    ) -> None:
        links = self._links = membership.links
        while links and heartbeat_timeout is None:
            links.popitem()[1].close()
        self.me = membership.infos[rank]
        self.observer = Observer(timeout, sees_threads=bool(links))
        self.aborter = Aborter(rank, membership.store)
        self.wakeup_fd = -1
        self._ends_on_interrupt = ends_on_interrupt
        self.liveness = Liveness(links)
        self._detector = FailureDetector(
            rank,
            membership.infos,
            membership.tree,
            links,
            heartbeat_timeout or math.inf,
            self.liveness.port,
            self.observer.status,
            lambda neighbour: links[neighbour].is_unacknowledged(),
        )
        self._lock = threading.RLock()  # Guards the detector and the links.
        self._groups_in_use: set[str] = set()
        self._advanced = time.monotonic()
        self._sampled = -_TICK
        self._interrupts = 0
        self._over = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="runtime-watchdog", daemon=True)
        self._has_peers = len(membership.infos) > 1
        self._selector = selectors.DefaultSelector()
        self._server = StatusServer(rank, membership.infos, links, self._selector, self._answer)
        self._wakeup = socket.socketpair() if self._has_peers or self._server.listens else ()
        if self._wakeup:
            self._wakeup[1].setblocking(False)
            self.wakeup_fd = self._wakeup[1].fileno() if self._has_peers else -1
            self._act()  # The first heartbeat has the port, and must leave before the user runs.
            self._thread.start()

    @property
    def failure(self) -> Failure | None:
        """Why the job has failed, if it has."""
        return self.aborter.failure

    def close(self) -> None:
        self._closing = True
        if self._wakeup:
            with contextlib.suppress(OSError):
                self._wakeup[1].send(b"\0")
            self._thread.join()
        self._selector.close()
        deadline = time.monotonic() + FINISH
        for link in self._links.values():
            link.part(deadline)
        self.drop_sockets()
        self.liveness.close()

    def drop_sockets(self) -> None:
        """Also for a forked child, whose copies would hide its parent's death."""
        for connection in (*(link.socket for link in self._links.values()), *self._wakeup):
            connection.close()
        self._server.close()

    def explain(self, error: BaseException) -> Failure | None:
        """If `error` is torch's symptom of another rank's failure, return that failure."""
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        symptom = next(filter(torch_groups.is_communication_error, chain), None)
        if symptom is not None and lacks_descriptors(symptom):
            self.report(raised(self.me, symptom))
        elif symptom is not None and self._links:
            if torch_groups.is_timeout(symptom):  # torch's own limit was the shorter.
                with self._lock:
                    self._advance()  # After a pause, this thread may be the first to wake.
                    self._detector.expire(*self.observer.timed_out_in_torch(symptom))
                    self._act()
            else:
                self._detector.disconnect(self.observer.latest_in_torch())
            self._over.wait(_EXPLANATION)
        return self.failure if symptom is error else None

    def report(self, failure: Failure) -> None:
        """Tell the peers of this rank's failure, unless the job has failed already."""
        with self._lock:
            self._detector.decide(failure)
            self._act(log=False)

    def cut(self) -> None:
        """If the job has failed, end all communication."""
        if self.failure is not None and self._has_peers:
            self.aborter.cut(self._groups_in_use)

    def finish(self, handled: Failure | None = None) -> None:
        """Wait until every rank has finished or one has failed. Peers may still need this one.

        `handled` becomes the job's failure if a peer turns out to wait for this rank.
        """

        def depart(final: bool) -> None:
            with self._lock:
                self._detector.depart(
                    Departure(self.me.rank, self.observer.progress(final), handled)
                )
                self._act()

        if self._links and not self._over.is_set():
            depart(final := False)
            tell_at = time.monotonic() + _PATIENCE
            while not self._over.wait(_TICK):  # In slices, so that signals are handled.
                if not final and (final := not self.observer.may_call_torch_again()):
                    depart(final)
                if handled and time.monotonic() > tell_at:  # If it is a real error, do not hide it.
                    logger.warning("shutdown waits for the other ranks, after %s", handled.message)
                    tell_at = math.inf

    def _advance(self) -> None:
        now = time.monotonic()
        self._detector.advance(now - self._advanced)
        self._advanced = now

    def _act(self, log: bool = True) -> None:
        """Carry out what the detector has come to. The caller holds the lock."""
        detector = self._detector
        for neighbour, message in detector.take_messages():
            self._links[neighbour].send(message)
        if self.failure is None and (failure := detector.failure):
            with harmless():  # At once, because a launcher may end this rank before it can raise.
                if log:
                    logger.error("[rank %d] %s", self.me.rank, failure.message.partition("\n")[0])
            self.aborter.begin(failure, detector.now)
        if detector.is_over:
            self._over.set()

    def _run(self) -> None:
        assert self._wakeup
        if sys.platform != "win32":  # Else a signal that the script has blocked would come here.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV})
        sampler, period = self.observer.sampler, min(_TICK, self._detector.beat)
        self._selector.register(self._wakeup[0], selectors.EVENT_READ)
        for rank, link in self._links.items():
            self._selector.register(link.socket, selectors.EVENT_READ, rank)
        ready: list[int | None] = list(self._links)  # The rendezvous may have read ahead.
        is_called = False
        while not self._closing:
            if self._has_peers:
                self._watch(ready, period)
            if is_called or self._server.patience:
                with harmless(), self._lock:
                    self._server.serve()
            seconds = self._server.patience
            if self._has_peers:
                seconds = min(seconds or period, period, sampler.due - time.monotonic())
            found = [key.data for key, _ in self._selector.select(seconds)]
            is_called = self._server in found
            ready = [each for each in found if each is not self._server]

    def _watch(self, ready: list[int | None], period: float) -> None:
        with harmless():
            self.observer.sampler.sample()
        with harmless():
            self._read(ready)
            # The sampler wakes this thread more often than a tick is worth, without news.
            if self._detector.now - self._sampled >= max(_TICK / 2, 0.8 * period * (not ready)):
                self._tick()

    def _answer(self, question: Question) -> Answer:
        detector = self._detector
        return Answer(
            question.id,
            self.observer.brief_status(self.me.rank, detector.now),
            self.observer.whereabouts(),
            progress.step,
            progress.checkpoint,
            list(self._links),
            detector.unheard(),
            detector.has_departed,
            self.failure.message.partition("\n")[0] if self.failure else "",
        )

    def _read(self, ready: list[int | None]) -> None:
        """Take the messages of these neighbours, and for None the numbers of signals."""
        assert self._wakeup
        with self._lock:
            self._advance()
            if None in ready and (count := self._wakeup[0].recv(4096).count(signal.SIGINT)):
                self._interrupts += count
                if self._ends_on_interrupt(self._interrupts):
                    self._detector.interrupt()
            for rank in (rank for rank in ready if rank is not None):
                link = self._links[rank]
                while message := link.receive():
                    if isinstance(message, Question | Answer):
                        with harmless():
                            self._server.receive(link, message)
                    else:
                        self._detector.receive(rank, message)
                if link.ended:
                    self._selector.unregister(link.socket)
                    self._detector.lose(rank)
            self._act()

    def _tick(self) -> None:
        detector = self._detector
        self._sampled = detector.now
        sample = self.observer.sample(detector.now, detector.is_urgent)
        self._groups_in_use = self.observer.groups.names_of(sample.waits)
        with self._lock:
            for link in self._links.values():
                link.flush()
            for rank in self.liveness.ping(detector.overdue()):
                detector.note_answer(rank)
            detector.check(sample)
            self._act()
        self.aborter.free_or_exit(sample, self._groups_in_use, detector.now)
