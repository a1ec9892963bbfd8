"""Reading what other threads change, in one native call during which CPython keeps the GIL."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from itertools import starmap
from typing import Any


def lazily(function: Callable[[], Any]) -> Iterator[Any]:
    """Yields the result of one call, which is made only when it is asked for."""
    return starmap(function, [()])


def at_once(items: Iterator[Any]) -> list[Any]:
    """`list(items)`, with no garbage collection in between, whose finalizers may release the GIL.

    The collector is off only within one native call, so no other thread can see or undo that.
    """
    # One `next` takes four steps: see that the collector is on, turn it off, list, turn it on.
    # If it is off already, the first yields nothing, and `zip` takes none of the rest.
    if_enabled = filter(None, lazily(gc.isenabled))
    steps = zip(if_enabled, lazily(gc.disable), map(list, [items]), lazily(gc.enable))  # noqa: B905
    done = next(steps, None)
    return list(items) if done is None else done[2]
