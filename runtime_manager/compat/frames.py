"""Where other threads are, as plain data, and what such places mean in torch and in CPython.

A frame that one thread holds while its own thread returns from it keeps all its variables alive,
and frees them in the holder. So no line of Python here ever has a frame: each read is a chain of
native iterators that runs in one native call, during which the GIL cannot change hands.
"""

from __future__ import annotations

import concurrent.futures.thread
import linecache
import os
import sys
import threading
from itertools import accumulate, chain, repeat, takewhile
from operator import attrgetter, itemgetter, methodcaller
from typing import NamedTuple

import torch
import torch.distributed as dist

from runtime_manager.compat.atomic import at_once, lazily

_TORCH = os.path.dirname(torch.__file__)
_C10D = dist.distributed_c10d.__file__
_DDP = os.path.join(_TORCH, "nn", "parallel", "distributed.py")
_DISTRIBUTED = os.path.join(_TORCH, "distributed", "")
_MODELS = _DDP, f"{_DISTRIBUTED}fsdp", os.path.join(_DISTRIBUTED, "algorithms", "join.py")
_OPERATORS = os.path.join(_TORCH, "_ops.py")  # Functional collectives, as of DTensor, wait here.
_DEVICES = torch.cuda.__file__, torch.accelerator.__file__
_BACKWARD = "_engine_run_backward"

_FIELDS = attrgetter("f_code.co_filename", "f_lineno", "f_code.co_name")
_LONGEST_CHAIN = 100  # Of errors. A script can make a cycle of them.


class Place(NamedTuple):
    file: str
    line: int | None
    function: str


def innermost_places() -> dict[int, Place]:
    """The place of every thread that runs Python, by the thread's identifier."""
    threads = chain.from_iterable(lazily(sys._current_frames))
    frames = chain.from_iterable(map(dict.values, lazily(sys._current_frames)))
    # `strict` runs both to their ends, at which they let go of the frames.
    pairs = at_once(zip(threads, map(_FIELDS, frames), strict=True))
    return {thread: Place(*fields) for thread, fields in pairs}


def stack_of(thread: int) -> list[Place]:
    """A thread's calls, the innermost last. Empty if it has ended."""
    innermost = map(methodcaller("get", thread), lazily(sys._current_frames))
    outwards = takewhile(bool, accumulate(chain(innermost, repeat("f_back")), getattr))
    return [Place(*fields) for fields in reversed(at_once(map(_FIELDS, outwards)))]


def handled_errors(thread: int) -> list[RuntimeError]:
    """Copies of the errors of torch's types that a thread is handling, or that led to that one.

    A thread handles an error in an `except` block, and while it cleans up as the error passes. A
    copy has only plain text, since printing any other argument would run the user's code.
    """
    handled = map(methodcaller("get", thread), lazily(sys._current_exceptions))
    if sys.version_info < (3, 12):  # Each is a triple like that of `sys.exc_info`.
        handled = map(itemgetter(1), filter(None, handled))
    contexts = accumulate(chain(handled, repeat("__context__", _LONGEST_CHAIN)), getattr)
    errors = takewhile(BaseException.__instancecheck__, contexts)
    fields = map(attrgetter("__class__", "args"), filter(RuntimeError.__instancecheck__, errors))
    return [
        (kind if kind is RuntimeError else dist.DistError)(*(x for x in args if type(x) is str))
        for kind, args in at_once(fields)
        if kind is RuntimeError or issubclass(kind, dist.DistError)
    ]


def in_torch(place: Place) -> bool:
    """Whether this is any code of torch's that leads to collectives."""
    return place.file.startswith(_DISTRIBUTED) or may_wait(place)


def in_c10d(place: Place) -> bool:
    """Whether this is one of torch.distributed's functions, which do nothing else for long."""
    return place.file == _C10D


def may_wait(place: Place) -> bool:
    """Whether the native code below this place may wait for peers. Most of it also computes."""
    return place.file in (_C10D, _DDP, _OPERATORS) or place.function == _BACKWARD


def in_model(place: Place) -> bool:
    """Whether this is part of a backward pass, of the forward of DDP or FSDP, or of a `Join`."""
    return place.function == _BACKWARD or place.file.startswith(_MODELS)


def synchronizes(place: Place) -> bool:
    """Whether this waits for all the work of a device, and not only for one stream or event."""
    return place.function == "synchronize" and place.file in _DEVICES


def waits_for_a_thread(place: Place) -> bool:
    """Whether a thread at this place joins another, or can only be woken by another."""
    if place.file == threading.__file__ and place.function == "wait":
        # A wait with a timeout, such as a timer's, is on another line.
        return linecache.getline(place.file, place.line or 0).strip() == "waiter.acquire()"
    if place.file == threading.__file__:
        return place.function in ("join", "_wait_for_tstate_lock")
    return place.file == concurrent.futures.thread.__file__ and place.function == "_worker"
