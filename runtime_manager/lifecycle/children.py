"""What a rank's child processes inherit: its identity, and a shield from its stop signals."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from runtime_manager.cluster import Topology
from runtime_manager.compat import torch_api
from runtime_manager.rendezvous import store

_KEY = "runtime_manager"

_lingering: weakref.WeakSet[Any] = weakref.WeakSet()


def _handed_down() -> dict[str, Any]:
    """The one thing, the environment aside, that multiprocessing gives a spawned child."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


@dataclass
class Legacy:
    """`lifeline` becomes readable when the rank's run is over."""

    topology: Topology
    stop_signals: tuple[str, ...]
    lifeline: Connection

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.shield_if_worker()

    def shield_if_worker(self) -> None:
        if self.stop_signals:
            torch_api.after_worker_handlers(self.shield)

    def shield(self) -> None:
        """Outlive a signal to the whole process group, so that the rank can finish its step."""
        for name in self.stop_signals:
            signal.signal(signal.Signals[name], self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        # At exit, multiprocessing ends workers with SIGTERM and waits for them.
        if self.lifeline.poll():
            os._exit(0)


def shield_before_run(stop_signals: Iterable[str]) -> None:
    """For a worker that is older than its rank's run, and so has no lifeline."""

    def exit_when_the_rank_says(rank: int) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != rank:
            pass
        os._exit(0)

    for name in stop_signals:
        if name != "SIGTERM":
            signal.signal(signal.Signals[name], lambda *_: None)
        elif hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            threading.Thread(
                None, exit_when_the_rank_says, None, [os.getppid()], daemon=True
            ).start()


def watch_own_exit() -> Callable[[], SystemExit | None]:
    """In a process of multiprocessing, newer Pythons drop the exception before exit hooks run."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back

    def failure() -> SystemExit | None:
        status = frame.f_locals.get("exitcode") if frame else None
        return SystemExit(status) if status else None

    return failure


def note_lingering(groups: Iterable[object]) -> None:
    """A model or a traceback may keep these torch groups alive after their run."""
    _lingering.update(groups)


def abandon(session: object) -> None:
    """In a forked child, where destructors would wait for threads that the fork did not copy.

    The store outlives a run, and one rank may have a group without one, so `session` may be None.
    """
    kept = session, store.server(), torch_api.registered_groups(), list(_lingering)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
    store.stop_serving()


def inherited() -> Legacy | None:
    return _handed_down().get(_KEY)


@contextlib.contextmanager
def bequeath(topology: Topology, stop_signals: tuple[str, ...]) -> Iterator[Connection]:
    """Yield the end of the lifeline that only the rank itself may hold."""
    lifeline, held = multiprocessing.Pipe(duplex=False)
    _handed_down()[_KEY] = Legacy(topology, stop_signals, lifeline)
    try:
        with held:
            yield held
    finally:
        _handed_down().pop(_KEY, None)
