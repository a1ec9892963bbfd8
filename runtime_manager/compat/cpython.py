"""All that is private to CPython. Each use has a test."""

from __future__ import annotations

import ctypes
import linecache
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# os.environ's own dict compares in a microsecond; through the mapping it takes a hundred.
RAW_ENVIRON: dict[Any, Any] = getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]

# The source that tracebacks show, by file name. A notebook's cells are only here.
SOURCE_CACHE: dict[str, Any] = linecache.cache


def disabled_log_level() -> int:
    """What `logging.disable` was last given. It has no getter."""
    return logging.root.manager.disable


def at_multiprocessing_exit(callback: Callable[[], None]) -> None:
    """Call `callback` when this process of multiprocessing ends, before its pools and queues do."""
    from multiprocessing.util import Finalize  # Late, since its import registers an exit handler.

    Finalize(None, callback, exitpriority=100)  # The user's hooks may still need those.


def inherited_by_children() -> dict[str, Any]:
    """The one dict, the environment aside, that multiprocessing gives a spawned child."""
    return multiprocessing.current_process()._config  # type: ignore[attr-defined,no-any-return]


def leak(value: object) -> None:
    """Keep `value` alive for good, so that no destructor of it runs, even at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def watch_exit_status() -> Callable[[], int | None]:
    """In a process of multiprocessing, return a function that gives its exit status, if any.

    Newer Pythons drop the exception before exit hooks run, and only a local variable tells of it.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_bootstrap":
        frame = frame.f_back
    return lambda: frame.f_locals.get("exitcode") if frame else None


def top_frames() -> dict[int, FrameType]:
    """The innermost Python frame of every thread, by the thread's identifier."""
    return sys._current_frames()


def waits_for_a_thread(frame: FrameType) -> bool:
    """Whether a thread whose innermost frame this is can only be woken by another thread."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "threading" and name in ("wait", "join", "_wait_for_tstate_lock"):
        return frame.f_locals.get("timeout") in (None, -1)
    return module == "concurrent.futures.thread" and name == "_worker"  # A pool's idle worker.


def owner_of(lock: threading.RLock) -> int:
    """The identifier of the thread that holds a reentrant lock, or 0. Only its repr tells."""
    return int(repr(lock).partition("owner=")[2].split()[0])
