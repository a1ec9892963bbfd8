"""The hooks by which Python tells the runtime of a fork, an uncaught exception and the exit."""

from __future__ import annotations

import atexit
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

from runtime_manager.compat import cpython


class ProcessHooks:
    """Calls `after_fork()` in a forked child, and `at_exit(error)` when the process ends.

    Nothing is registered before `install`, since constructing the runtime changes nothing.
    """

    def __init__(
        self, after_fork: Callable[[], None], at_exit: Callable[[BaseException | None], None]
    ) -> None:
        self._after_fork = after_fork
        self._at_exit = at_exit
        self._installed_in: int | None = None  # A pid: multiprocessing's children drop finalizers.
        self._exit_status: Callable[[], int | None] = lambda: None

    def install(self) -> None:
        if self._installed_in is None and hasattr(os, "register_at_fork"):  # Windows has no fork.
            os.register_at_fork(after_in_child=self._after_fork)
        if self._installed_in != os.getpid() and multiprocessing.parent_process() is not None:
            # Such a process skips sys.excepthook, and atexit too if it was forked.
            cpython.at_multiprocessing_exit(self._exit)
            self._exit_status = cpython.watch_exit_status()
        self._installed_in = os.getpid()
        atexit.unregister(self._exit)  # Registered anew, to run before libraries loaded since.
        atexit.register(self._exit)

    def _exit(self) -> None:
        status = self._exit_status()
        self._at_exit(sys.exc_info()[1] or (SystemExit(status) if status else None))


@contextmanager
def on_uncaught(handle: Callable[[BaseException], BaseException]) -> Iterator[None]:
    """Pass an uncaught exception to `handle`, and have Python print the one that it returns."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not hasattr(sys, "ps1"):  # A typo at the interactive prompt ends nothing.
            error = handle(error)
        previous(type(error), error, error.__traceback__)

    sys.excepthook = hook
    try:
        yield
    finally:
        if sys.excepthook is hook:
            sys.excepthook = previous
