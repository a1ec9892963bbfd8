"""All that is private to CPython. Each use has a test."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import linecache
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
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


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Before 3.12, reading a frame may collect garbage half way, and so run a finalizer.

    If that releases the GIL and the frame's own thread returns from it, the process crashes.
    """
    if pause := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if pause:
            gc.enable()


def top_frames() -> dict[int, FrameType]:
    """The innermost Python frame of every thread, by the thread's identifier."""
    with _no_collection():
        return _walked(sys._current_frames())


def innermost_frames() -> dict[int, FrameType]:
    """`top_frames`, at a third of the cost, for a caller that never looks at a frame's caller."""
    with _no_collection():
        return sys._current_frames()


def _walked(tops: dict[int, FrameType]) -> dict[int, FrameType]:
    """The first walk up a stack makes its frame objects. Later ones then allocate nothing."""
    for top in tops.values():
        frame = top.f_back
        while frame is not None:
            frame = frame.f_back
    return tops


def variables(frame: FrameType) -> Mapping[str, Any]:
    """The local variables of another thread's frame."""
    with _no_collection():
        return frame.f_locals


def waits_for_a_thread(frame: FrameType) -> bool:
    """Whether a thread whose innermost frame this is can only be woken by another thread."""
    module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "threading" and name in ("wait", "join", "_wait_for_tstate_lock"):
        return variables(frame).get("timeout") in (None, -1)
    return module == "concurrent.futures.thread" and name == "_worker"  # A pool's idle worker.


def owner_of(lock: threading.RLock) -> int:
    """The identifier of the thread that holds a reentrant lock, or 0. Only its repr tells."""
    return int(repr(lock).partition("owner=")[2].split()[0])


def store_variables(frame: FrameType) -> None:
    """Make a function see what a debugger has assigned. From Python 3.13 it does so by itself."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
