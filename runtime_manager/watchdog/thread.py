"""The thread that gives the failure detector its events, and acts on its decision."""

from __future__ import annotations

import contextlib
import logging
import math
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import torch_groups
from runtime_manager.rendezvous import Membership
from runtime_manager.watchdog.aborting import FINISH, Aborter
from runtime_manager.watchdog.detector import FailureDetector
from runtime_manager.watchdog.failure import Failure, lacks_descriptors, raised
from runtime_manager.watchdog.frames import may_outlast_the_run
from runtime_manager.watchdog.messages import Departure, Wait
from runtime_manager.watchdog.waits import Waits

logger = logging.getLogger("runtime_manager")

_TICK = 0.1
_EXPLANATION = 3.0  # For the cause of a broken connection to arrive.


class Watchdog:
    """Watches this rank and its neighbours from construction until `close`.

    Args:
        heartbeat_timeout: In seconds. With None it closes the links, and only enforces timeouts.
        ends_on_interrupt: Whether that many SIGINTs mean a KeyboardInterrupt.

    Attributes:
        waits: What this rank may wait in.
        failure: Why the job has failed, if it has.
        wakeup_fd: For `signal.set_wakeup_fd`. It is -1 for a single rank, which needs no thread.
    """

    def __init__(
        self,
        rank: int,
        membership: Membership,
        waits: Waits,
        heartbeat_timeout: float | None,
        ends_on_interrupt: Callable[[int], bool] = lambda count: False,
    ) -> None:
        links = self._links = membership.links
        while links and heartbeat_timeout is None:
            links.popitem()[1].close()
        self.abort_token = AbortToken()
        self.failure: Failure | None = None
        self.me = membership.infos[rank]
        self.wakeup_fd = -1
        self.waits = waits
        self._ends_on_interrupt = ends_on_interrupt
        self._detector = FailureDetector(
            rank,
            membership.infos,
            membership.tree,
            links,
            heartbeat_timeout or math.inf,
            lambda: (waits.progress(), waits.frames.stack()),
            lambda neighbour: links[neighbour].is_unacknowledged(),
        )
        self._lock = threading.RLock()  # Guards the detector and the links.
        self._aborter: Aborter | None = None
        self._current: Sequence[Wait] = []
        self._advanced = time.monotonic()
        self._over = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="runtime-watchdog", daemon=True)
        self._wakeup = socket.socketpair() if len(membership.infos) > 1 else ()
        if self._wakeup:
            self._wakeup[1].setblocking(False)
            self.wakeup_fd = self._wakeup[1].fileno()
            self._thread.start()

    def close(self) -> None:
        self._closing = True
        if self._wakeup:
            with contextlib.suppress(OSError):
                self._wakeup[1].send(b"\0")
            self._thread.join()
        deadline = time.monotonic() + FINISH
        for link in self._links.values():
            link.part(deadline)
        self.drop_sockets()

    def drop_sockets(self) -> None:
        """Also for a forked child, whose copies would hide its parent's death."""
        for connection in (*(link.socket for link in self._links.values()), *self._wakeup):
            connection.close()

    def explain(self, error: BaseException) -> Failure | None:
        """If `error` is torch's symptom of another rank's failure, return that failure."""
        chain = [error]
        while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
            chain.append(cause)
        symptom = next(filter(torch_groups.is_communication_error, chain), None)
        if symptom is not None and lacks_descriptors(symptom):
            self.report(raised(self.me, symptom))
        elif symptom is not None and self._links:
            if torch_groups.is_timeout(symptom):  # Torch's own limit was the shorter.
                with self._lock:
                    self._advance()  # After a pause, this thread may be the first to wake.
                    self._detector.expire(*self.waits.timed_out_in_torch(symptom))
                    self._act()
            else:
                self._detector.disconnect(self.waits.latest_in_torch())
            self._over.wait(_EXPLANATION)
        return self.failure if symptom is error else None

    def report(self, failure: Failure, *, log: bool = False) -> None:
        """Tell the peers of this rank's failure, unless the job has failed already."""
        with self._lock:
            self._detector.decide(failure)
            self._act(log)

    def cut(self) -> None:
        """If the job has failed, end all communication."""
        with self._lock:  # The token is set a moment before `_aborter` is.
            aborter = self._aborter
        if aborter is not None:
            aborter.cut(self._current)

    def finish(self) -> None:
        """Wait until every rank has finished or one has failed. Peers may still need this one."""
        said = None
        while self._links and not self._over.is_set():
            if not said and (final := not may_outlast_the_run()) != said:
                with self._lock:
                    self._detector.depart(Departure(self.me.rank, self.waits.progress(), final))
                    self._act()
                said = final
            self._over.wait(3 * _TICK)  # In slices, so that signals are handled.

    def _advance(self) -> None:
        now = time.monotonic()
        self._detector.advance(now - self._advanced)
        self._advanced = now

    def _act(self, log: bool = True) -> None:
        """Carry out what the detector has come to. The caller holds the lock."""
        detector, rank = self._detector, self.me.rank
        for neighbour, message in detector.take_messages():
            self._links[neighbour].send(message)
        if self._aborter is None and (failure := detector.failure):
            if log:  # At once, because a launcher may end this rank before it can raise.
                logger.error("[rank %d] %s", rank, failure.message.partition("\n")[0])
            self.failure = failure
            self._aborter = Aborter(rank, failure, self.abort_token, self.waits, detector.now)
        if detector.is_over:
            self._over.set()

    def _run(self) -> None:
        try:
            with selectors.DefaultSelector() as selector, contextlib.closing(self.waits.sampler):
                self._watch(selector)
        except Exception as error:
            logger.exception("the watchdog of rank %d failed", self.me.rank)
            self.report(raised(self.me, error, " in its watchdog"), log=True)
            self.cut()

    def _watch(self, selector: selectors.BaseSelector) -> None:
        assert self._wakeup
        signals, detector = self._wakeup[0], self._detector
        selector.register(signals, selectors.EVENT_READ)
        for rank, link in self._links.items():
            selector.register(link.socket, selectors.EVENT_READ, rank)
        ready = list(self._links)  # The rendezvous may have read ahead.
        sampled, interrupts = -_TICK, 0
        sampler, period = self.waits.sampler, min(_TICK, detector.beat)
        while not self._closing:
            sampler.sample()
            with self._lock:
                self._advance()
                for rank in ready:
                    link = self._links[rank]
                    while message := link.receive():
                        detector.receive(rank, message)
                    if link.ended:
                        detector.lose(rank)
                        selector.unregister(link.socket)
                self._act()
            # The sampler wakes this thread more often than a tick is worth, unless there is news.
            if detector.now - sampled >= max(_TICK / 2, 0 if ready else 0.8 * period):
                sampled = detector.now
                self._tick()
            ready = []
            for key, _ in selector.select(min(detector.beat, sampler.due - time.monotonic())):
                if key.data is not None:
                    ready.append(key.data)
                elif count := signals.recv(4096).count(signal.SIGINT):
                    interrupts += count
                    if self._ends_on_interrupt(interrupts):
                        detector.interrupt()

    def _tick(self) -> None:
        detector = self._detector
        sample = self.waits.sample(detector.now, detector.is_urgent)
        self._current = sample.waits
        with self._lock:
            for link in self._links.values():
                link.flush()
            detector.check(sample)
            self._act()
        if self._aborter is not None:
            self._aborter.free_or_exit(self._current, detector.now)
