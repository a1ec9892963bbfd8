"""The thread that notices a failure, agrees on it with the other ranks, and wakes this one.

Suspicions travel up the tree, and the root's first becomes the job's failure, which travels down. A
rank that loses its parent decides for its own subtree.
"""

from __future__ import annotations

import contextlib
import logging
import os
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import torch_api
from runtime_manager.rendezvous import Membership
from runtime_manager.rendezvous.link import Message
from runtime_manager.watchdog import failure as failures
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.hangs import HangDetector
from runtime_manager.watchdog.waits import Wait, Waits

logger = logging.getLogger("runtime_manager")

_TICK = 0.1
_LONGEST_TICK = 0.3  # A longer gap means that this process was paused, which is no peer's fault.
_ANSWER = 1.0  # For the root to confirm a suspicion.
_EXPLANATION = 3.0  # For the cause of a broken connection to arrive.
_FINISH = 0.15  # For data in flight to land before connections are cut.
_STUCK = 10.0


class Watchdog:
    """Runs until `close`. With no `heartbeat_timeout`, it only enforces timeouts."""

    def __init__(
        self,
        rank: int,
        membership: Membership,
        waits: Waits,
        heartbeat_timeout: float | None,
        ends_on_interrupt: Callable[[int], bool] = lambda count: False,
    ) -> None:
        infos, tree, links = membership.infos, membership.tree, membership.links
        if heartbeat_timeout is None:
            heartbeat_timeout = float("inf")
            while links:
                links.popitem()[1].close()
        self.abort_token = AbortToken()
        self.failure: Failure | None = None
        self.me = infos[rank]
        self._ends_on_interrupt = ends_on_interrupt
        self._infos = infos
        self._parent = tree.parent(rank)
        self._links = links
        self._linked = bool(links)
        self._waits = waits
        self._patience = heartbeat_timeout
        self._beat = min(1.0, heartbeat_timeout / 8)
        self._hangs = HangDetector(self.me, infos, tree, waits, self._send_to, self._suspect)
        self._now = 0.0  # Seconds for which this thread has been running.
        self._heard = dict.fromkeys(links, 0.0)
        self._next_beat = 0.0
        self._current: list[Wait] = []
        self._departed: dict[int, dict[str, int]] = {}
        self._suspicion: tuple[Failure, float] | None = None
        self._decided_at = 0.0
        self._cut_from = 0.0  # On the monotonic clock.
        self._stuck: tuple[object, float] = (None, 0.0)
        self._interrupts = 0
        self._interrupted: float | None = None  # A wait that began by then has not heard SIGINT.
        self._over = threading.Event()  # There is a failure, or every rank has finished.
        self._lock = threading.RLock()
        self._closing = False
        self._thread: threading.Thread | None = None
        self._wakeup: tuple[socket.socket, ...] = ()
        self.wakeup_fd = -1  # For `signal.set_wakeup_fd`.
        if len(infos) > 1:
            self._wakeup = socket.socketpair()
            self._wakeup[1].setblocking(False)
            self.wakeup_fd = self._wakeup[1].fileno()
            self._thread = threading.Thread(target=self._run, name="runtime-watchdog", daemon=True)
            self._thread.start()

    def close(self) -> None:
        self._closing = True
        if self._thread is not None:
            with contextlib.suppress(OSError):
                self._wakeup[1].send(b"\0")
            self._thread.join()
        deadline = time.monotonic() + _FINISH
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
        symptom = next(filter(torch_api.is_communication_error, chain), None)
        if symptom is not None and self._linked:
            if torch_api.is_timeout(symptom):  # Torch's own limit was the shorter.
                with self._lock:
                    for wait in self._waits.timed_out_in_torch(symptom, self._now):
                        self._hangs.complain(wait, self._now, expired=True)
            self._over.wait(_EXPLANATION)
        return self.failure if symptom is error else None

    def report(self, failure: Failure) -> None:
        """Tell the peers of this rank's failure, unless the job has failed already."""
        with self._lock:
            self._settle(failure, quietly=True)

    def cut(self) -> None:
        """End all communication, once peers have had time to finish a call that this rank has."""
        time.sleep(max(self._cut_from - time.monotonic(), 0.0))
        self._waits.wake(self._current)

    def finish(self) -> None:
        """Wait until every rank has finished or one has failed. Peers may still need this one."""
        if self._linked:
            with self._lock:
                message = {"type": "left", "rank": self.me.rank, "progress": self._waits.progress()}
                self._on_departure(message, None)
            while not self._over.wait(_LONGEST_TICK):  # In slices, so that signals are handled.
                pass

    def _run(self) -> None:
        try:
            with selectors.DefaultSelector() as selector:
                selector.register(self._wakeup[0], selectors.EVENT_READ)
                for rank, link in self._links.items():
                    selector.register(link.socket, selectors.EVENT_READ, rank)
                self._watch(selector)
        except Exception as error:
            logger.exception("the watchdog of rank %d failed", self.me.rank)
            with self._lock:
                self._settle(failures.raised(self.me, error, " in its watcher"))
            self.cut()

    def _watch(self, selector: selectors.BaseSelector) -> None:
        last, ready = time.monotonic(), list(self._links)  # The rendezvous may have read ahead.
        sampled = -_TICK
        while not self._closing:
            with self._lock:
                now = time.monotonic()
                self._now, last = self._now + min(now - last, _LONGEST_TICK), now
                for rank in ready:
                    if not self._read(rank):
                        selector.unregister(self._links[rank].socket)
            if self._now - sampled >= _TICK / 2:
                sampled = self._now
                self._tick()
            ready = []
            for key, _ in selector.select(min(_TICK, self._beat)):
                if key.data is not None:
                    ready.append(key.data)
                elif count := self._wakeup[0].recv(4096).count(signal.SIGINT):
                    self._interrupts += count
                    if self._ends_on_interrupt(self._interrupts):
                        self._interrupted = sampled

    def _tick(self) -> None:
        just_interrupted = self._interrupted is not None and self._now - self._interrupted < 1.0
        urgent = just_interrupted or bool(self._departed) or self.failure is not None
        self._current = self._waits.sample(self._now, urgent)
        with self._lock:
            for link in self._links.values():
                link.flush()
            if not self._over.is_set():
                self._check_neighbours()
                self._check_waits()
        if self.failure is not None and self._now - self._decided_at >= _FINISH:
            self._free_or_exit(self.failure)

    def _read(self, rank: int) -> bool:
        link = self._links[rank]
        self._heard[rank] = self._now
        while message := link.receive():
            kind = message["type"]
            if kind == "failure":
                decide = self._settle if rank == self._parent else self._suspect
                decide(Failure(**message["failure"]))
            elif kind == "left":
                self._on_departure(message, rank)
            elif kind == "done":
                self._all_finished()
            elif kind != "beat":
                self._hangs.hear(message, self._current, self._now)
        if link.ended and not self._over.is_set():
            self._lose(rank, failures.died(self._infos[rank]))
        return not link.ended

    def _send_to(self, ranks: Iterable[int], message: Message) -> None:
        for rank in ranks:
            if rank in self._links:
                self._links[rank].send(message)

    def _check_neighbours(self) -> None:
        if self._now >= self._next_beat:
            self._next_beat = self._now + self._beat
            self._send_to(self._links, {"type": "beat"})
        # Silence began up to a beat after the last one heard: never blame before the limit.
        silent = [
            r for r, at in self._heard.items() if self._now - at > self._patience + self._beat
        ]
        if not silent:
            return
        addresses = {
            self._infos[rank].address for rank in silent if self._links[rank].is_unacknowledged()
        } - {self.me.address}
        if lost := [info for info in self._infos if info.address in addresses]:
            failure = failures.unreachable(lost, self._patience)
        else:
            failure = failures.frozen([self._infos[rank] for rank in silent], self._patience)
        self._lose(self._parent if self._parent in silent else silent[0], failure)

    def _check_waits(self) -> None:
        for wait in self._current:
            gone = [
                self._infos[rank]
                for rank, progress in sorted(self._departed.items())
                if progress.get(wait.group, 0) < wait.number and rank in wait.ranks
            ]
            if gone:
                self._suspect(failures.left_early(gone, self.me.rank, wait.call))
            elif self._keeps_from_interrupt(wait):
                self._suspect(failures.interrupted(self.me))
        self._hangs.tick(self._current, self._now, self._heard)
        if self._suspicion and self._now - self._suspicion[1] > _ANSWER:
            self._settle(self._suspicion[0])

    def _keeps_from_interrupt(self, wait: Wait) -> bool:
        """Whether the wait keeps Python from raising a KeyboardInterrupt that is due."""
        if self._interrupted is None or wait.began > self._interrupted:
            return False
        return wait.ours or self._waits.frames.in_torch() is not None

    def _on_departure(self, message: Message, source: int | None) -> None:
        self._departed[message["rank"]] = message["progress"]
        self._send_to(self._links.keys() - {source}, message)
        if self._parent is None and len(self._departed) == len(self._infos):
            self._all_finished()

    def _all_finished(self) -> None:
        if not self._over.is_set():
            self._send_to(self._links.keys() - {self._parent}, {"type": "done"})
            self._over.set()

    def _lose(self, rank: int | None, failure: Failure) -> None:
        (self._settle if rank == self._parent else self._suspect)(failure)

    def _suspect(self, failure: Failure) -> None:
        if self._parent is None or not self._linked:
            self._settle(failure)
        elif self._suspicion is None:
            self._suspicion = failure, self._now
            self._send_to([self._parent], {"type": "failure", "failure": asdict(failure)})

    def _settle(self, failure: Failure, quietly: bool = False) -> None:
        if self.failure is not None:
            return
        self._decided_at, self._cut_from = self._now, time.monotonic() + _FINISH
        self.failure = failure
        self._send_to(self._links, {"type": "failure", "failure": asdict(failure)})
        if not quietly:  # At once, because a launcher may end this rank before it can raise.
            logger.error("[rank %d] %s", self.me.rank, failure.message.partition("\n")[0])
        self.abort_token.abort(failure.error)
        self._over.set()

    def _free_or_exit(self, failure: Failure) -> None:
        # Waking now and then misses, so it is repeated.
        if self._current or self._now - self._decided_at < 1.0:
            self._waits.wake(self._current)
        ours = [(wait.group, wait.number) for wait in self._current if wait.ours]
        frames = self._waits.frames
        place: object
        if ours:
            place = ours if frames.any_in_collective() else None
        elif all(wait.on_gloo for wait in self._current):
            place = frames.in_c10d()  # They have been cut, though a newer torch still lists them.
        else:
            place = frames.in_torch()
        if place is None or place != self._stuck[0]:
            self._stuck = place, self._now
        elif self._now - self._stuck[1] > _STUCK:
            report = f"[rank {self.me.rank}] cannot be woken, and exits: {failure.message}\n"
            os.write(2, report.encode(errors="replace"))
            os._exit(1)
        elif (ours or not self._current) and self._now - self._stuck[1] > 0.5:
            self._waits.wake_store_calls()
