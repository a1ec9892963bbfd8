"""Turning signals into a request to stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any


def in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class StopRequest:
    """Whether a stop signal has come, or `request_stop` was called. It lasts for the process."""

    def __init__(self) -> None:
        self.requested = False
        self._replaced: dict[signal.Signals, Any] = {}
        self._interrupted = False

    def request(self) -> None:
        self.requested = True

    def clear(self) -> None:
        self.requested = False

    @contextlib.contextmanager
    def listening(self, names: Sequence[str]) -> Iterator[None]:
        self._interrupted = False
        for number in map(signal.Signals.__getitem__, dict.fromkeys(names)):
            self._replaced[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            self.restore_handlers()

    def restore_handlers(self) -> None:
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._handle and in_main_thread():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        self._replaced = {}

    def ends_on_interrupt(self, count: int) -> bool:
        """Whether that many SIGINTs mean a KeyboardInterrupt, once Python gets to run."""
        handler = signal.getsignal(signal.SIGINT)
        if handler == self._handle and count > 1:
            self._interrupted = True  # Python calls a handler once for signals that piled up.
            return True
        return handler is signal.default_int_handler

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.requested = True
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True


@contextlib.contextmanager
def waking(wakeup_fd: int) -> Iterator[None]:
    """Have signals written to `wakeup_fd`, since Python runs no handler while gloo blocks."""
    if not in_main_thread():
        yield
        return
    previous = signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
    if previous != -1:  # An event loop needs it more.
        signal.set_wakeup_fd(previous)
    try:
        yield
    finally:
        stop_waking(wakeup_fd)


def stop_waking(wakeup_fd: int) -> None:
    if in_main_thread() and (current := signal.set_wakeup_fd(-1)) != wakeup_fd:
        signal.set_wakeup_fd(current)
