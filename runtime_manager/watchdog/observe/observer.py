"""What this rank is waiting for, seen from the watchdog's thread.

Waits are sampled, so a collective pays for no clock and no lock of the watchdog's.
"""

from __future__ import annotations

import math
import re
import threading
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist

from runtime_manager.comm import Communicator
from runtime_manager.comm.communicator import TWIN
from runtime_manager.compat import frames, torch_groups
from runtime_manager.compat.torch_autograd import EagerHook
from runtime_manager.watchdog.messages import UNKNOWN, Progress, Sample, Status, Wait, Whereabouts
from runtime_manager.watchdog.observe import threads
from runtime_manager.watchdog.observe.errors import harmless
from runtime_manager.watchdog.observe.failed_waits import FailedWaits
from runtime_manager.watchdog.observe.groups import TorchGroups
from runtime_manager.watchdog.observe.patches import RECV, Entered
from runtime_manager.watchdog.observe.sampler import WaitSampler

_STALL, _URGENT_STALL = 1.0, 0.2  # For how long a rank must stand still before torch is asked why.
_MILLISECONDS = re.compile(r"(\d+) ?ms")


class _Thread(NamedTuple):
    """A thread at one sample. It has stood still for as long as its `mark` has been the same."""

    place: frames.Place
    mark: object
    since: float
    in_torch: bool  # Whether it is blocked in a wait of torch's.


class Observer:
    """Turns the communicators, torch's groups and the threads into a `Sample` or a `Status`.

    Args:
        timeout: The limit in seconds of a wait that has none of its own.
        sees_threads: Whether it may look at threads.

    Attributes:
        sampler: Estimates how long the rank waits.
    """

    def __init__(self, timeout: float, sees_threads: bool) -> None:
        self.groups = TorchGroups(timeout)
        self.sees_threads = sees_threads
        self._timeout = timeout
        self._communicators: dict[str, Communicator] = {}
        self.sampler = WaitSampler(self._communicators, self.groups.patches.entered, sees_threads)
        self._starter = threading.get_ident()
        self._forward_threads: set[int] = set()
        self._model_threads: set[int] = set()
        self._model_groups: set[str] = set()
        self._threads: dict[int, _Thread] = {}
        self._ours: dict[tuple[str, int], Wait] = {}
        self._waits: list[Wait] = []
        self._latest_calls: list[Wait] = []
        self._failed = FailedWaits()

    def watch(self, name: str, comm: Communicator) -> None:
        """All the communicator's members must give it the same `name`."""
        self._communicators[name] = comm

    def watch_model(self, model: torch.nn.Module, groups: Iterable[dist.ProcessGroup]) -> None:
        """Note which threads run a wrapped model, which communicates in `groups`."""
        if self.sees_threads:
            callers = self._forward_threads
            callers.add(threading.get_ident())
            model.register_forward_pre_hook(
                EagerHook(lambda *_: callers.add(threading.get_ident()))
            )
            self._model_groups |= {group.group_name for group in groups}

    def time_group(self, group: dist.ProcessGroup, *, override: bool = False) -> None:
        """Apply `timeout` to torch's own calls in this group, unless it has one to keep."""
        if override or not torch_groups.has_own_timeout(group):
            self.groups.timed.add(group.group_name)

    def sample(self, now: float, urgent: bool) -> Sample:
        """The present waits. If `urgent`, torch's are looked for sooner."""
        waits = self._sample_ours(now)
        with harmless():
            if self.sees_threads:
                self._threads = dict(self._sample_threads(now))
            waits = self._add_torch_waits(waits, now, urgent)
            self._failed.sample(waits, now)
        self._waits = waits
        main = self._waiting_since(threads.main_thread())
        return Sample(waits, main, self._stuck_since())

    def status(self, poll: int, rank: int, now: float) -> Status:
        """All that the root needs in order to explain a long wait, as of the latest sample."""
        status = self.brief_status(rank, now)
        with harmless():
            return replace(
                status,
                poll=poll,
                waits=[replace(w, line=threads.describe_user_line(w.thread)) for w in status.waits],
                stack=threads.describe_stack(self._user_thread()),
                line=threads.describe_user_line(self._user_thread()),
                in_model=self._waits_in_model(),
                has_one_caller=self._has_one_caller(),
                failed_waits=self._failed.waits,
            )
        return replace(status, poll=poll)

    def brief_status(self, rank: int, now: float) -> Status:
        """Only its waits and progress. That is safe however often it is asked for."""
        progress = self.progress()
        for wait in self._waits:
            # A barrier counts its call, and then waits for the device before it arrives.
            if wait.ours and not wait.thread and progress.get(wait.group) == wait.number:
                progress[wait.group] -= 1
        return Status(0, rank, now, self._waits, progress, "", "")

    def whereabouts(self) -> Whereabouts:
        is_alive = self._starter in threads.started_by_python()
        return threads.whereabouts(self._starter if is_alive else threads.main_thread())

    def progress(self, final: bool = True) -> Progress:
        """How far this rank has come. Unless that is `final`, torch's part is marked unknown."""
        ours = {name: comm.calls for name, comm in self._communicators.copy().items()}
        with harmless():
            if final:
                return ours | self.groups.progress()
        return ours | {UNKNOWN: 1}

    def may_call_torch_again(self) -> bool:
        """For a rank that is leaving: whether a thread or a callback may yet make raw calls."""
        with harmless():
            daemons = threads.daemons()
            for thread, place in frames.innermost_places().items():
                if thread == threading.get_ident():
                    continue
                if thread not in daemons and not frames.waits_for_a_thread(place):
                    return True
                if thread in daemons and any(map(frames.in_torch, frames.stack_of(thread))):
                    return True
            # An unfinished collective may have a callback, whose thread Python does not know yet.
            return self.groups.has_unfinished_work()
        return True

    def latest_in_torch(self) -> list[Wait]:
        """The waits of which one has just ended with an error of torch's."""
        with harmless():
            return [*self._latest_calls, *self.groups.latest()]
        return []

    def timed_out_in_torch(self, error: BaseException) -> tuple[float, list[Wait]]:
        """The limit of torch's own that has been met, and the waits of which one has met it."""
        limit = int(found[1]) / 1000 if (found := _MILLISECONDS.search(str(error))) else 0.0
        why = ", at the timeout of its process group"
        return limit, [replace(w, call=w.call + why, limit=limit) for w in self.latest_in_torch()]

    def _sample_ours(self, now: float) -> list[Wait]:
        found = {}
        for name, comm in self._communicators.copy().items():
            number, call, limit = comm.calls, comm.call, comm.timeout
            if call is None or comm.calls != number:
                continue
            if (wait := self._ours.get((name, number))) is None:
                text = f"{call} (collective {number}{comm.label})"
                wait = Wait(name, number, comm.ranks, text, self._timeout, now, True, comm.thread)
            # Its own limit may be set a moment after `call`, and cleared a moment before.
            found[name, number] = wait if limit is None else replace(wait, limit=limit)
        self._ours = found
        return list(found.values())

    def _sample_threads(self, now: float) -> Iterable[tuple[int, _Thread]]:
        for thread, place in frames.innermost_places().items():
            mark: object = self.groups.patches.entered.get(thread)
            in_torch = mark is not None or frames.synchronizes(place)
            if mark is None and frames.may_wait(place):
                # One native call both computes and waits, and only the system can tell which.
                activity = threads.activity(thread)
                mark, in_torch = (place, activity and activity.ticks), not activity or activity[0]
            if frames.in_model(place) and thread in threads.started_by_python():
                self._model_threads.add(thread)  # The hook misses backward, and a bare `forward`.
            before, mark = self._threads.get(thread), mark or place
            since = before.since if before and before.mark == mark else now
            yield thread, _Thread(place, mark, since, in_torch)

    def _add_torch_waits(self, ours: list[Wait], now: float, urgent: bool) -> list[Wait]:
        # By the time that a wait expires, those of torch's that hold it up must be known.
        shortest = min([self._timeout, *(wait.limit for wait in ours)])
        stall = min(_URGENT_STALL if urgent else _STALL, shortest / 2)
        syncing = {t for t, each in self._threads.items() if frames.synchronizes(each.place)}
        ours = [replace(wait, thread=0) if wait.thread in syncing else wait for wait in ours]
        still = {
            thread: each
            for thread, each in self._threads.items()
            if now - each.since >= stall
            and not (isinstance(each.mark, Entered) and each.mark.call)
            and all(wait.thread != thread for wait in ours)
        }
        blocked = [thread for thread, each in still.items() if each.in_torch]
        waits = []
        for wait in self.groups.unfinished(now, stall, bool(blocked), urgent):
            # Which collective a thread waits for cannot be seen. Any line may wait for a device.
            suspects = [t for t in blocked if t not in syncing] if wait.on_gloo else still
            followed = [thread for thread in suspects if thread == self._user_thread()]
            thread = next(iter(followed or [t for t in suspects if t in blocked]), 0)
            if thread or not wait.is_guess:
                began = max(wait.began, still[thread].since) if wait.is_guess else wait.began
                waits.append(replace(wait, thread=thread, began=began))
        sole = self._only_caller()
        waits = [replace(w, blocks_only_caller=bool(sole and w.thread)) for w in ours + waits]
        return waits + self._sample_calls()

    def _sample_calls(self) -> list[Wait]:
        """The waits in point-to-point calls, monitored barriers and the making of groups."""
        waits = []
        for thread, (_, mark, since, _) in self._threads.items():
            if not (isinstance(mark, Entered) and mark.call):
                continue
            if wait := self.groups.wait_for(mark.call, since):
                limit = math.inf if mark.may_end_alone else wait.limit
                optional = wait.operation == RECV and self._is_background_listener(thread)
                waits.append(replace(wait, limit=limit, thread=thread, is_optional=optional))
        self._latest_calls = waits or self._latest_calls
        return waits

    def _is_background_listener(self, thread: int) -> bool:
        main = self._threads.get(threads.main_thread())
        return thread in threads.daemons() and not (main and frames.waits_for_a_thread(main.place))

    def _user_thread(self) -> int:
        """The thread that started the run, or the main thread if that one has ended."""
        return self._starter if self._starter in self._threads else threads.main_thread()

    def _only_caller(self) -> int:
        """The thread that has made all our calls and run all wrapped models, or 0."""
        callers = self._forward_threads.copy()
        if callers:
            callers.update(
                self._model_threads, *(comm.callers for comm in self._communicators.copy().values())
            )
        return callers.pop() if len(callers) == 1 else 0

    def _has_one_caller(self) -> bool:
        """`_only_caller`, checked against the recorder while the rank waits in a call of ours."""
        if not (caller := self._only_caller()):
            return False
        has_others = len(threads.started_by_python()) > 2  # Than the caller and the watchdog.
        if has_others and any(wait.ours for wait in self._waits):
            return self.groups.gloo_callers(self._model_groups) <= {caller}
        return True

    def _waits_in_model(self) -> bool:
        """Whether the sole caller cannot go on before the collectives of a wrapped model end."""
        caller = self._only_caller()
        if not (seen := self._threads.get(caller)):
            return False
        in_model = any(map(frames.in_model, frames.stack_of(caller)))
        ours = [wait.group for wait in self._waits if wait.ours and wait.thread]
        if any(in_model or name.startswith(TWIN) for name in ours):
            return True
        # On a device, backward returns at once, and the wait for it comes with the next barrier.
        can_tell = seen.in_torch and (in_model or frames.synchronizes(seen.place))
        may_end_alone = isinstance(seen.mark, Entered) and seen.mark.may_end_alone
        waits = [w for w in self._waits if w.blocks_only_caller and w.thread == caller]
        on_model = not self._model_groups.isdisjoint(self.groups.names_of(waits))
        return can_tell and on_model and not may_end_alone

    def _waiting_since(self, thread: int) -> float:
        """Since when a thread has been kept from running Python by a wait; inf if it is not."""
        seen = self._threads.get(thread, _Thread(frames.Place("", 0, ""), None, 0.0, False))
        times = [
            wait.began if wait.ours else max(wait.began, seen.since)
            for wait in self._waits
            if wait.thread == thread and (seen.in_torch or not wait.is_guess)
        ]
        return min(times, default=math.inf)

    def _stuck_since(self) -> float:
        """Since when this rank has been in a wait from which an abort should free it."""
        # A communicator may seem busy though no thread is in it: Ctrl-C can cut its exit short.
        for wait in self._ours.values():
            if not (seen := self._threads.get(wait.thread)) or threads.in_library(seen.place):
                return wait.began
        seen = self._threads.get(self._user_thread())
        if seen and seen.in_torch and (self._waits or frames.in_c10d(seen.place)):
            return seen.since
        return math.inf
