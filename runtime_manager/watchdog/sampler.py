"""How long this rank waits for others.

The native kernel times its own long waits. All others are estimated from samples that the
watchdog's thread takes, so a call pays for no clock, and waits in torch's native code count too.
"""

from __future__ import annotations

import math
import os
import random
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from runtime_manager.comm import Communicator
from runtime_manager.comm.backends.shm.segment import seconds_waited
from runtime_manager.comm.tensors import CPU
from runtime_manager.compat import blocking
from runtime_manager.compat.cpython import innermost_frames, waits_for_a_thread
from runtime_manager.watchdog import raw_calls

# Seconds between samples. They are random, since a fixed rate would keep time with the step.
_OFTEN, _SELDOM = (0.01, 0.04), (0.08, 0.12)
_SETTLED = 1.0  # After this long without a change, fewer samples will do.
_LATE = 0.05  # A longer delay means that another thread held the GIL, and so was not waiting.
_THREADS = Path("/proc/self/task")


class Totals(NamedTuple):
    """Sums since the sampler was made. Each only grows, so two of them give a window's."""

    time: float
    waited: float
    squares: float  # Of the intervals, from which the estimate's variance follows.
    on_host: float  # The part of `waited` in which a thread waited, and not only the device.
    timed: float  # The part of both that was timed, and so has no variance.

    def since(self, earlier: Totals) -> Totals:
        return Totals(*(now - then for now, then in zip(self, earlier, strict=True)))


class WaitSampler:
    """It follows the thread that makes it, and any that `follow` adds.

    While those only wait for other threads, it follows all. Else a thread that listens for a
    message all the time would make its rank seem idle.

    Args:
        communicators: Returns those that this rank may wait in.
        device_waits: Returns whether the accelerator was in a collective, when last looked at.

    Attributes:
        due: When `sample` next has work to do, on the monotonic clock.
    """

    def __init__(
        self,
        communicators: Callable[[], Collection[Communicator]],
        device_waits: Callable[[], bool],
    ) -> None:
        self._communicators = communicators
        self._device_waits = device_waits
        self._followed = frozenset([threading.get_ident()])
        self._random = random.Random()  # The global one is the user's.
        self._waiting = self._on_host = False
        self._stat: tuple[int, int] | None = None  # A thread, and the open file with its state.
        self.due = time.monotonic()
        self._changed = -math.inf
        self._totals = Totals(self.due, 0.0, 0.0, 0.0, 0.0)  # Of the samples alone.
        self._start = self._now()
        self._marks: dict[object, Totals] = {}

    def restart(self) -> None:
        """Leave what has happened so far out of every window."""
        self._start, self._marks = self._now(), {}

    def follow(self) -> bool:
        """Follow the calling thread from now on. Return whether it was followed already."""
        before, self._followed = self._followed, self._followed | {threading.get_ident()}
        return before == self._followed

    def window(self, reader: object) -> Totals:
        """What has been added since this reader's latest call."""
        before, self._marks[reader] = self._marks.get(reader, self._start), self._now()
        return self._marks[reader].since(before)

    def sample(self) -> None:
        if (now := time.monotonic()) < self.due:
            return
        tops = self._followed_frames()
        on_host = self._waits_in_torch(tops)
        waiting = on_host or (self._device_waits() and not self._is_in_kernel(tops))
        then, waited, squares, by_host, _ = self._totals
        interval = min(now, self.due + _LATE) - then
        waited += interval * (waiting + self._waiting) / 2
        # The device is looked at less often than the host, so its samples are worth less.
        squares += interval * (max(interval, _SELDOM[1]) if waiting and not on_host else interval)
        by_host += interval * (on_host + self._on_host) / 2
        self._totals, self._on_host = Totals(now, waited, squares, by_host, 0.0), on_host
        if waiting != self._waiting:
            self._waiting, self._changed = waiting, now
        self.due = now + self._random.uniform(
            *(_SELDOM if now - self._changed > _SETTLED else _OFTEN)
        )

    def close(self) -> None:
        if self._stat is not None:
            os.close(self._stat[1])
            self._stat = None

    def _now(self) -> Totals:
        (_, waited, squares, on_host, _), timed = self._totals, seconds_waited()
        return Totals(time.monotonic(), waited + timed, squares, on_host + timed, timed)

    def _followed_frames(self) -> dict[int, FrameType]:
        tops = innermost_frames()
        del tops[threading.get_ident()]  # This frame would make a cycle.
        followed = {thread: top for thread, top in tops.items() if thread in self._followed}
        return tops if all(map(waits_for_a_thread, followed.values())) else followed

    def _is_in_kernel(self, tops: dict[int, FrameType]) -> bool:
        """Whether a wait that torch does not show is being timed already."""
        in_call = any(comm.call for comm in self._communicators())
        return in_call and not any(map(blocking.synchronizes, tops.values()))

    def _waits_in_torch(self, tops: dict[int, FrameType]) -> bool:
        """Our own calls on gloo wait there too."""
        for thread, top in tops.items():
            if raw_calls.is_wrapper(top) or blocking.waits_for_collective(top):
                return True
            # One native call both computes and waits, and only the thread's state tells which.
            # gloo's counters stay unequal once it has finished two collectives out of order.
            native = blocking.in_c10d(top) or (blocking.in_ddp(top) and self._is_on_cpu())
            if native and self._is_asleep(thread):
                return True
        return False

    def _is_on_cpu(self) -> bool:
        """On a device, the caller of backward sleeps while another thread computes."""
        return next((comm.device == CPU for comm in self._communicators()), True)

    def _is_asleep(self, thread: int) -> bool:
        try:
            if self._stat is None or self._stat[0] != thread:
                self.close()
                self._stat = thread, os.open(f"{_THREADS}/{_native_id(thread)}/stat", os.O_RDONLY)
            return b") S " in os.pread(self._stat[1], 64, 0)
        except OSError:  # There is no such file, or the thread has ended.
            self.close()
            return False


def sees_thread_states() -> bool:
    return _THREADS.is_dir()


def _native_id(thread: int) -> int | None:
    if thread == threading.main_thread().ident:  # After a fork, its `native_id` is the parent's.
        return os.getpid()
    return next((each.native_id for each in threading.enumerate() if each.ident == thread), None)
