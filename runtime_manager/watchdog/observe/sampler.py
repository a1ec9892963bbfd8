"""How long this rank waits for others.

The native kernel times its own long waits. All others are estimated from samples that the
watchdog's thread takes, so a call pays for no clock, and waits in torch's native code count too.
"""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from runtime_manager.comm import Communicator
from runtime_manager.comm.backends.shm.segment import seconds_waited
from runtime_manager.compat import frames, recorder, torch_groups
from runtime_manager.watchdog.observe import threads

# Seconds between samples. They are random, since a fixed rate would keep time with the step.
_OFTEN, _SELDOM = (0.01, 0.04), (0.08, 0.12)
_SETTLED = 1.0  # After this long without a change, fewer samples will do.
_LATE = 0.05  # A longer delay means that another thread held the GIL, and so was not waiting.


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
    """It follows the thread that makes it, and any that asks for a `window`.

    While those only wait for other threads, it follows all. Else a thread that listens for a
    message all the time would make its rank seem idle.

    Args:
        communicators: Those that this rank may wait in.
        entered: Has the threads that are in a wrapper of one of torch's waits.
        is_on: Whether it may look at threads. If not, it has only the native kernel's times.

    Attributes:
        due: When `sample` next has work to do, on the monotonic clock.
    """

    def __init__(
        self, communicators: Mapping[str, Communicator], entered: Mapping[int, object], is_on: bool
    ) -> None:
        self._communicators = communicators
        self._entered = entered
        self._is_on = is_on
        self._followed = frozenset([threading.get_ident()])
        self._random = random.Random()  # The global one is the user's.
        self._waiting = self._on_host = False
        self._device_due = math.inf  # Reading torch's recorder has a risk, so only on request.
        self._device_waits: bool | None = None
        self.due = time.monotonic() if is_on else math.inf
        self._changed = -math.inf
        self._totals = Totals(time.monotonic(), 0.0, 0.0, 0.0, 0.0)  # Of the samples alone.
        self._start = self._now()
        self._marks: dict[object, Totals] = {}

    def restart(self) -> None:
        """Leave what has happened so far out of every window."""
        self._start, self._marks = self._now(), {}

    def window(self, comm: Communicator) -> tuple[Totals, str]:
        """What has been added since the latest call for `comm`, and what that may have missed.

        From here on the calling thread is followed, and so is the device.
        """
        before, self._marks[comm] = self._marks.get(comm, self._start), self._now()
        unseen = self._unseen(comm.device.type != "cpu") if comm.size > 1 else ""
        self._followed |= {threading.get_ident()}
        if comm.device.type != "cpu":
            self._device_due = 0.0
        return self._marks[comm].since(before), unseen

    def sample(self) -> None:
        if (now := time.monotonic()) < self.due:
            return
        self.due, due = now + _SELDOM[1], self.due  # So that an error below cannot cause a spin.
        if now >= self._device_due:
            self._device_due = now + _SELDOM[0]
            self._device_waits = recorder.device_is_in_collective()
        places = self._followed_places()
        on_host = any(self._waits_in_torch(*each) for each in places.items())
        waiting = on_host or bool(self._device_waits and not self._is_in_kernel(places))
        then, waited, squares, by_host, _ = self._totals
        interval = min(now, due + _LATE) - then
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

    def _now(self) -> Totals:
        (_, waited, squares, on_host, _), timed = self._totals, seconds_waited()
        return Totals(time.monotonic(), waited + timed, squares, on_host + timed, timed)

    def _unseen(self, on_device: bool) -> str:
        if not self._is_on:
            return "The watchdog is off, so only waits in shared memory were seen"
        if threading.get_ident() not in self._followed:
            return "This thread did not start the runtime, so its waits count only from now"
        if not on_device:
            no_proc = "This system has no /proc, so DDP's waits in gloo were not seen"
            return "" if threads.has_activities() else no_proc
        if not any(map(torch_groups.can_abort, torch_groups.registered_groups())):
            return "With tensors on an accelerator, DDP's waits in gloo were not seen"
        if self._device_due == math.inf:
            return "Waits on the accelerator count from the first report on, so ask for another"
        if recorder.device_is_in_collective() is None:
            return (
                "torch's flight recorder is off, so waits on an accelerator could not be seen. Set "
                "TORCH_FR_BUFFER_SIZE=2000"
            )
        lag = "NCCL's counters lag by up to 0.1 s, which can hide a slow rank in short steps"
        if recorder.sees_kernels_start():
            return lag
        return (
            f"{lag}. A slow GPU, unlike a late host, is seen only with TORCH_NCCL_ENABLE_TIMING=1"
        )

    def _followed_places(self) -> dict[int, frames.Place]:
        places = frames.innermost_places()
        followed = {thread: place for thread, place in places.items() if thread in self._followed}
        return places if all(map(frames.waits_for_a_thread, followed.values())) else followed

    def _is_in_kernel(self, places: dict[int, frames.Place]) -> bool:
        """Whether a wait that torch does not show is being timed already."""
        in_call = any(comm.call for comm in list(self._communicators.values()))
        return in_call and not any(map(frames.synchronizes, places.values()))

    def _waits_in_torch(self, thread: int, place: frames.Place) -> bool:
        """Our own calls on gloo wait there too."""
        if thread in self._entered:
            return True
        # On a device, the caller of backward sleeps while another thread computes.
        on_cpu = all(comm.device.type == "cpu" for comm in list(self._communicators.values())[:1])
        # One native call both computes and waits, and only the thread's state tells which.
        native = frames.may_wait(place) if on_cpu else frames.in_c10d(place)
        return bool(native and (activity := threads.activity(thread)) and activity.is_asleep)
