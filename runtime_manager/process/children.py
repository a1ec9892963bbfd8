"""What a rank's child processes inherit: its identity, and a shield from its stop signals."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from torch.utils.data import get_worker_info

from runtime_manager.cluster import Topology
from runtime_manager.compat import cpython, torch_groups
from runtime_manager.errors import NotStartedError

_KEY = "runtime_manager"

_lingering: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass
class InheritedState:
    """What a child has from its rank. `lifeline` becomes readable when the rank's run is over."""

    topology: Topology
    stop_signals: tuple[str, ...]
    lifeline: Connection

    def __getstate__(self) -> dict[str, Any]:
        if self.stop_signals and os.name == "posix":  # A new process is about to be started.
            cpython.preload_in_fork_server("runtime_manager.process.fork_server")
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.shield_if_worker()

    def shield_if_worker(self) -> None:
        if self.stop_signals:
            torch_groups.after_worker_handlers(self.shield)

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


def refusal(rank: int) -> NotStartedError:
    """The error for a child that tries to start, or to join a collective."""
    kind = "a forked child" if get_worker_info() is None else "a DataLoader worker"
    return NotStartedError(
        f"this process is {kind} of rank {rank}, and cannot start or join collectives. "
        "Make the call in the rank's own process.",
        [rank],
    )


def note_lingering(groups: Iterable[object]) -> None:
    """A model or a traceback may keep these torch groups alive after their run."""
    _lingering.update(groups)


def abandon(*state: object) -> None:
    """In a forked child, where destructors would wait for threads that the fork did not copy.

    The store outlives a run, and one rank may have a group without one, so this is for any state.
    """
    cpython.leak((state, torch_groups.registered_groups(), list(_lingering)))


def inherited() -> InheritedState | None:
    return cpython.inherited_by_children().get(_KEY)


@contextlib.contextmanager
def export_to_children(topology: Topology, stop_signals: tuple[str, ...]) -> Iterator[Connection]:
    """Give new children this rank's state. Yield the lifeline's end that only the rank may hold."""
    lifeline, held = multiprocessing.Pipe(duplex=False)
    cpython.inherited_by_children()[_KEY] = InheritedState(topology, stop_signals, lifeline)
    try:
        with held:
            yield held
    finally:
        cpython.inherited_by_children().pop(_KEY, None)
