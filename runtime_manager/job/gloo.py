"""Making a gloo group: where it listens, and how not to be stuck while it connects."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TypeVar

from runtime_manager.environ import variables
from runtime_manager.process.background import BackgroundCall
from runtime_manager.rendezvous.network import gloo_interface
from runtime_manager.watchdog.aborting import Aborter

_T = TypeVar("_T")

_SLICE = 0.05
_GRACE = 0.3


def gloo_settings(address: str) -> AbstractContextManager[None]:
    """For while a gloo group is made, by a rank that the others reach at `address`.

    A variable is torch's only way to say where gloo listens.
    """
    interface = gloo_interface(address)
    unset = interface is not None and not os.environ.get("GLOO_SOCKET_IFNAME")
    return variables({"GLOO_SOCKET_IFNAME": interface} if unset else {})


def connect_abortably(
    make: Callable[[], _T], aborter: Aborter, undo: Callable[[], object] = lambda: None
) -> _T:
    """Return `make()`, or raise the job's failure. `undo` runs if it succeeds too late.

    Nothing wakes gloo while it waits for a peer to dial in, so it waits in a thread that can be
    left. `make` should be no closure: a traceback would keep that, and the store in it, alive.
    """
    given_up = threading.Event()
    call = BackgroundCall(partial(_attempt, make, given_up, undo))
    try:
        while not call.ends_within(_SLICE):
            aborter.token.check()
    except BaseException:
        given_up.set()
        if not call.ends_within(_GRACE):  # One that returns from the store at exit would abort.
            aborter.wake_store_calls()
            call.ends_within(_GRACE)
        raise
    return call.result()


def _attempt(make: Callable[[], _T], given_up: threading.Event, undo: Callable[[], object]) -> _T:
    made = make()
    if given_up.is_set():
        undo()
    return made
