"""All that is private to CPython. Each use has a test."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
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


@functools.cache
def before_threads_end(callback: Callable[[], None]) -> None:
    """Call `callback` once at exit, while executors still take work. `atexit` comes after that."""
    import concurrent.futures.thread  # noqa: F401  It registers its own, and the latest runs first.

    with contextlib.suppress(RuntimeError):  # The exit has begun.
        threading._register_atexit(callback)  # type: ignore[attr-defined]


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


def will_be_raised_again(error: BaseException) -> bool:
    """Whether the code that handles `error` runs straight on to a `raise`, as `finally` does."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame  # The outermost that it has reached, which handles it.
    for step in dis.get_instructions(frame.f_code):
        ends = step.opname in ("RERAISE", "RAISE_VARARGS", "POP_EXCEPT") or "JUMP" in step.opname
        if ends and step.offset > frame.f_lasti:
            return step.opname in ("RERAISE", "RAISE_VARARGS")
    return False


def fail_at_exit() -> None:
    """Make the exit that is under way end with status 1, once all else in it has run.

    An exit handler has no way to set the status, and `os._exit` would skip the handlers after it.
    """
    exit_now = (
        os._exit
    )  # A forked process of multiprocessing ends with this, and not with C's exit.
    os._exit = lambda status: exit_now(status or 1)
    if os.name == "posix":
        libc = ctypes.CDLL(None)
        for function, argument in ((libc._exit, 1), (libc.fflush, 0)):  # The latest runs first.
            libc["__cxa_atexit"](function, ctypes.c_void_p(argument), None)


def preload_in_fork_server(module: str) -> None:
    """Have multiprocessing's fork server import one more module, if it has yet to start."""
    from multiprocessing import forkserver

    if module not in (modules := forkserver._forkserver._preload_modules):  # type: ignore[attr-defined]
        forkserver.set_forkserver_preload([*modules, module])


def store_variables(frame: FrameType) -> None:
    """Make a function see what a debugger has assigned. From Python 3.13 it does so by itself."""
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
