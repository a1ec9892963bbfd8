"""Making a gloo group without being stuck there.

Nothing wakes gloo while it waits for a peer to dial in, so it waits in a thread that can be left.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from runtime_manager.watchdog import Watchdog

_T = TypeVar("_T")

_SLICE = 0.05
_GRACE = 0.3


def connect(
    make: Callable[[], _T], watchdog: Watchdog, undo: Callable[[], object] = lambda: None
) -> _T:
    """Return `make()`, or raise the job's failure. `undo` runs if it succeeds too late.

    `make` should be no closure: a traceback would keep that, and the store in it, alive.
    """
    made: list[_T] = []
    errors: list[BaseException] = []
    settled = threading.Lock()  # Taken by the result or by giving up, whichever is first.

    def run(make: Callable[[], _T]) -> None:
        try:
            made.append(make())
        except BaseException as error:
            errors.append(error)
        if not settled.acquire(False) and made:
            undo()

    thread = threading.Thread(target=run, args=[make], name="runtime-connect", daemon=True)
    thread.start()
    try:
        while thread.is_alive():
            watchdog.abort_token.check()
            thread.join(_SLICE)
    except BaseException:
        settled.acquire(False)
        thread.join(_GRACE)
        if thread.is_alive():  # One that returns from the store at exit aborts the process.
            watchdog.waits.wake_store_calls()
            thread.join(_GRACE)
        errors.clear()
        raise
    if errors:
        raise errors.pop()
    return made.pop()
