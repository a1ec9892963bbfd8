"""What this rank is waiting for, seen from the watchdog's thread.

Waits are sampled, so a collective pays for no clock and no lock of the watchdog's.
"""

from __future__ import annotations

import math
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from runtime_manager.comm import Communicator
from runtime_manager.compat import blocking, torch_groups
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.store import address_of
from runtime_manager.watchdog import frames, raw_calls, torch_waits
from runtime_manager.watchdog.messages import Progress, Sample, Wait
from runtime_manager.watchdog.sampler import WaitSampler

_STALL = 1.0  # Reading torch's recorder in full is slow, so it must stand still this long first.
_URGENT_STALL = 0.2
_IDLE = 0.05  # The share of a core below which a process is not computing or moving data.
_MILLISECONDS = re.compile(r"(\d+) ?ms")


class _Thread(NamedTuple):
    """What one thread may be blocked in. If `certain`, only the end of one of these frees it."""

    waits: Sequence[Wait] = ()
    certain: bool = False
    held: Sequence[str] = ()


class Waits:
    """The communicators and groups that this rank may wait in.

    Args:
        timeout: The limit in seconds of a wait that has none of its own.
        store: The job's store, whose calls may have to be woken too.

    Attributes:
        is_idle: Whether the rank's threads have lately used next to no CPU.
        sampler: Estimates how long the rank waits.
    """

    def __init__(self, timeout: float, store: dist.Store | None = None) -> None:
        self.frames = frames.Frames()
        self.gloos: list[Any] = []  # The runtime's private gloo groups.
        self._torch = torch_waits.TorchWaits(self._limit_of)
        self.watching = self._torch.calls.watching
        self.common_names = self._torch.names
        self._waiters: dict[str, Communicator] = {}
        waiters, torch_side = self._waiters, self._torch
        self.sampler = WaitSampler(lambda: list(waiters.values()), lambda: torch_side.device_waits)
        self._timed_groups: set[str] = set()  # Torch groups that `timeout` applies to.
        self._made_groups: set[str] = set()
        self._owns_all_groups = False
        self._store_address = None if store is None else address_of(store)
        self._timeout = timeout
        self._ours: dict[tuple[str, int], Wait] = {}
        self._calls: dict[object, Wait] = {}  # The raw calls that threads are in.
        self._latest_calls: list[Wait] = []
        self._main: tuple[frames.Position | None, float] = None, 0.0  # Its place, and since when.
        self._cpu = 0.0, 0.0  # The time, and the other threads' CPU time then.
        self.is_idle = False

    def add_waiter(self, name: str, waiter: Communicator) -> None:
        """Watch a communicator. All its members must give it the same `name`."""
        self._waiters[name] = waiter

    def add_gloo(self, gloo: Any) -> None:
        """Abort this private gloo group, which torch does not list, when the job fails."""
        self.gloos.append(gloo)

    def release_gloos(self) -> None:
        """Let go of the private gloo groups, which close with their last reference."""
        self.gloos.clear()

    def time_group(self, group: dist.ProcessGroup, *, despite_its_own: bool = False) -> None:
        """Apply `timeout` to torch's own calls in this group, unless it was given a timeout."""
        if despite_its_own or not torch_groups.has_own_timeout(group):
            self._timed_groups.add(group.group_name)

    def own_group(self, group: dist.ProcessGroup) -> None:
        """Time a group that the runtime made, and abort it when the job fails."""
        self.time_group(group, despite_its_own=True)
        self._made_groups.add(group.group_name)

    def own_all_groups(self) -> None:
        """The runtime made the default group, so no group outlives the run."""
        self._owns_all_groups = True

    def sample(self, now: float, urgent: bool) -> Sample:
        """The present waits. If `urgent`, torch's are looked for sooner."""
        ours, tops = self._sample_ours(now), frames.other_threads()
        calls = self._sample_calls(now, tops)
        self._sample_cpu(now)
        # By the time that a wait expires, those of torch's that hold it up must be known.
        shortest = min([self._timeout, *(wait.limit for wait in ours)])
        stall = min(_URGENT_STALL if urgent else _STALL, shortest / 2)
        followed = self.frames.in_torch()
        places = [
            frames.position(top)
            for thread, top in tops.items()
            if thread not in calls
            and (
                raw_calls.waits_for_work(top)
                or (frames.position(top) == followed and blocking.may_wait(top))
            )
        ]
        unfinished = self._torch.unfinished(now, stall, places)
        waits = [*ours, *unfinished, *self._calls.values()]
        threads = {
            thread: calls.get(thread) or self._blocked_in(thread, top, unfinished)
            for thread, top in (tops.items() if waits else ())
        }
        main = threading.main_thread().ident or 0
        in_main = self._holding_main(now, tops.get(main), threads.get(main), unfinished)
        blocked = [each for each in threads.values() if each.certain and each.waits]
        others = (thread for thread, each in threads.items() if not (each.certain and each.waits))
        blocked_in = [wait for each in blocked for wait in each.waits]
        optional = [
            wait
            for thread in (calls.keys() & frames.expendable(tops) if calls else ())
            for wait in calls[thread].waits
            if wait.operation == raw_calls.RECV
        ]
        needed = any(wait not in optional for wait in blocked_in)
        if not needed or not all(frames.is_passive(thread, tops[thread]) for thread in others):
            return Sample(waits, in_main, optional=optional)
        return Sample(
            waits, in_main, blocked_in, [n for each in blocked for n in each.held], optional
        )

    def _sample_ours(self, now: float) -> list[Wait]:
        found = {}
        for name, waiter in list(self._waiters.items()):
            number, call, limit = waiter.calls, waiter.call, waiter.timeout
            if call is None or waiter.calls != number:
                continue
            if (wait := self._ours.get((name, number))) is None:
                text = f"{call} (collective {number}{waiter.label})"
                wait = Wait(name, number, waiter.ranks, text, self._timeout, now, ours=True)
            # Its own limit may be set a moment after `call`, and cleared a moment before.
            found[name, number] = wait if limit is None else replace(wait, limit=limit)
        self._ours = found
        return list(found.values())

    def _sample_calls(self, now: float, tops: dict[int, FrameType]) -> dict[int, _Thread]:
        """The threads that are in a call which the recorder does not list."""
        before, self._calls, threads = self._calls, {}, {}
        for thread, top in tops.items():
            key: object
            timed = raw_calls.has_timeout(top)
            if call := self._torch.calls.call_in(top):
                key, wait = call, self._torch.of_call(call, now, timed)
            elif made := blocking.group_being_made(
                top.f_back if raw_calls.is_wrapper(top) else top
            ):
                key, wait = made[0], torch_waits.making(*made, now)
            else:
                continue
            if wait is not None:
                self._calls[key] = wait = replace(wait, began=before.get(key, wait).began)
                threads[thread] = _Thread([wait], not timed)
        self._latest_calls = list(self._calls.values()) or self._latest_calls
        return threads

    def _sample_cpu(self, now: float) -> None:
        then, used = self._cpu
        if now - then >= _STALL / 2:
            self._cpu = now, time.process_time() - time.thread_time()
            self.is_idle = self._cpu[1] - used < _IDLE * (now - then)

    def _blocked_in(self, thread: int, top: FrameType, unfinished: list[Wait]) -> _Thread:
        ours = [wait for wait in self._ours.values() if self._waiters[wait.group].thread == thread]
        if blocking.synchronizes(top):  # A barrier does that before its exchange.
            on_device = [wait for wait in unfinished if not wait.on_gloo]
            return _Thread(on_device or ours, bool(on_device), [wait.group for wait in ours])
        if ours:
            return _Thread(ours, True)
        if not frames.in_torch(top):
            return _Thread()
        # Which collective it waits for cannot be seen, nor whether it computes, but for its CPU.
        on_gloo = all(wait.on_gloo for wait in unfinished)
        if not self._torch.knows_all:
            return _Thread(unfinished)
        if raw_calls.waits_for_work(top):
            return _Thread(
                unfinished, (self.is_idle or not on_gloo) and not raw_calls.has_timeout(top)
            )
        native = (
            raw_calls.is_wrapper(top) or blocking.in_ddp(top) or blocking.waits_for_collective(top)
        )
        return _Thread(unfinished, native and on_gloo and self.is_idle)

    def _holding_main(
        self, now: float, top: FrameType | None, main: _Thread | None, unfinished: list[Wait]
    ) -> Sequence[Wait]:
        """The waits that keep the main thread from running Python, and so from hearing Ctrl-C."""
        if (place := top and frames.position(top)) != self._main[0]:
            self._main = place, now
        if main is None or main.waits:
            return main.waits if main else ()
        # Any line may wait for the device, as `loss.item()` does.
        since = self._main[1]
        return [replace(w, began=max(w.began, since)) for w in unfinished if not w.on_gloo]

    def _limit_of(self, group: dist.ProcessGroup) -> float:
        return self._timeout if group.group_name in self._timed_groups else math.inf

    def latest_in_torch(self) -> list[Wait]:
        """The waits of which one has just ended with an error of torch's."""
        return [*self._latest_calls, *self._torch.latest("a collective of torch's own")]

    def timed_out_in_torch(self, error: BaseException) -> tuple[float, list[Wait]]:
        """The limit of torch's own that has been met, and the waits of which one has met it."""
        limit = int(found[1]) / 1000 if (found := _MILLISECONDS.search(str(error))) else 0.0
        why = ", at the timeout of its process group"
        return limit, [replace(w, call=w.call + why, limit=limit) for w in self.latest_in_torch()]

    def progress(self) -> Progress:
        counts = {name: waiter.calls for name, waiter in list(self._waiters.items())}
        making = [w for w in list(self._calls.values()) if w.operation == torch_waits.NEW_GROUP]
        return {wait.group: wait.number for wait in making} | counts | self._torch.progress()

    def groups_to_abort(self, waits: Sequence[Wait]) -> list[dist.ProcessGroup]:
        """Groups of the user's making are spared unless one blocks."""
        in_use = self._torch.groups_of(waits)
        return [
            group
            for group in torch_groups.registered_groups()
            if self._owns_all_groups or group in in_use or group.group_name in self._made_groups
        ]

    def wake_store_calls(self) -> None:
        """Fail the calls that wait for the store."""
        if self._store_address is not None:
            network.cut_connections_to(self._store_address)
