"""What torch.distributed has been asked for, as waits and as progress that ranks can compare.

Each group counts its collectives. When a count stands still, the flight recorder tells whether one
is unfinished. Where it cannot, the group's latest collective stands in as a guess.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch.distributed as dist

from runtime_manager.compat import recorder, torch_groups
from runtime_manager.compat.recorder import Unfinished
from runtime_manager.watchdog.messages import Progress, Wait
from runtime_manager.watchdog.observe.errors import harmless
from runtime_manager.watchdog.observe.patches import (
    MONITORED_BARRIER,
    NEW_GROUP,
    RECV,
    SEND,
    Call,
    Channel,
    Patches,
)

_ORIGIN = "(from DDP, FSDP or torch.distributed)"
_REMEMBERED = 4096  # Counts of destroyed groups, in which a peer may still be waiting.
_GUESS = Unfinished("", 0)

_Counter = tuple[str, str] | Channel  # A group's name and backend, or transfers on a device.


class _Group(NamedTuple):
    common_name: str  # torch's own may differ between its members.
    ranks: Sequence[int]
    rank: int


class TorchGroups:
    """torch's process groups, as plain data. Any thread may ask.

    Args:
        timeout: The limit in seconds of a wait in one of the `timed` groups.

    Attributes:
        timed: The names of the groups whose waits the watchdog limits. torch limits the others.
    """

    def __init__(self, timeout: float) -> None:
        self.patches = Patches(self._before_destroy)
        self.timed: set[str] = set()
        self._timeout = timeout
        self._groups: dict[str, _Group] = {}
        self._common_names: dict[str, str] = {}
        # A group that is destroyed while we look at it must not be left for our thread to free.
        self._looking = threading.RLock()
        self._destroyed: list[weakref.ref[dist.ProcessGroup]] = []  # Which torch still lists.
        self._last_progress: Progress = {}  # In all groups that have been destroyed.
        self._counts: dict[_Counter, int] = {}
        self._moved: dict[_Counter, float] = {}  # When each count last changed.
        self._last_move = 0.0
        self._read_at = -math.inf
        self._read_for: tuple[dict[_Counter, int], bool] = {}, False
        self._unfinished: dict[_Counter, Unfinished] = {}
        since = time.time_ns()  # An earlier run's groups had the same names.
        self._entries = lru_cache(1)(lambda state: recorder.unfinished(since))
        self.gloo_callers = partial(recorder.gloo_callers, since)

    @property
    def use_a_device(self) -> bool:
        return any(counter[1] != "gloo" for counter in self._counts)

    def common_name(self, group: dist.ProcessGroup) -> str:
        self._count()
        return self._groups[group.group_name].common_name

    def unfinished(self, now: float, stall: float, in_torch: bool, urgent: bool) -> list[Wait]:
        """What torch has not finished, in groups whose count has stood for `stall` seconds.

        Args:
            in_torch: Whether a thread has stood still for that long in a wait of torch's.
            urgent: Whether the device's work matters now, although other groups are in use.
        """
        counts = self._count()
        counts |= {c: n for c, n in self.patches.counts.copy().items() if c.tag is None}
        if counts != self._counts:
            same = counts.items() & self._counts.items()
            self._moved = {c: self._moved[c] if (c, n) in same else now for c, n in counts.items()}
            self._counts, self._last_move = counts, now
        if not (in_torch or now - self._last_move >= stall or (urgent and self.use_a_device)):
            return []
        still = {c: n for c, n in counts.items() if now - self._moved[c] >= stall}
        is_known = any(each.title for each in self._unfinished.values())  # And may have ended.
        may_differ = is_known or (still, in_torch) != self._read_for
        if may_differ and now - self._read_at >= stall:
            self._read_at, self._read_for = now, (still, in_torch)
            self._unfinished = self._ask_recorder(still, in_torch) if still else {}
        waits = [
            self._wait_on(counter, still[counter], found, self._moved[counter])
            for counter, found in self._unfinished.items()
            if still.get(counter) == self._read_for[0][counter]
        ]
        return [wait for wait in waits if wait is not None]

    def has_unfinished_work(self) -> bool:
        """Whether the recorder knows of any, on gloo. Ask only of a rank that stands still."""
        found = self._ask_recorder(self._count(), in_torch=False).values()
        return any(each.title.startswith("gloo") for each in found)

    def latest(self) -> list[Wait]:
        """Each group's latest collective, whether or not it has finished."""
        waits = (self._wait_on(counter, n, _GUESS, 0.0) for counter, n in self._count().items())
        return [replace(wait, is_guess=False) for wait in waits if wait is not None]

    def wait_for(self, call: Call, began: float) -> Wait | None:
        """The wait for a call to be matched; None if torch does not list its group."""
        channel, number = call.channel, call.number
        text = f"torch.distributed.{channel.operation}" + f" with tag {call.tag}" * bool(call.tag)
        if channel.operation == NEW_GROUP:
            key, number = _made(channel.group_name)
            return Wait(key, number, call.new_members, text, math.inf, began, operation=NEW_GROUP)
        if (group := self._groups.get(channel.group_name)) is None:
            return None
        limit = self._limit(channel.group_name)
        if channel.operation == MONITORED_BARRIER:
            return Wait(_channel_key(group, channel), number, group.ranks, text, limit, began)
        answer = SEND if channel.operation == RECV else RECV
        key = _channel_key(group, channel._replace(operation=answer, peer=group.rank))
        if channel.peer is not None:
            peer = group.ranks[channel.peer : channel.peer + 1]
            return Wait(key, number, peer, text, limit, began, operation=channel.operation)
        others = [peer for peer in range(len(group.ranks)) if peer != group.rank]
        due = [1 + self.patches.counts.get(channel._replace(peer=peer), 0) for peer in others]
        sources, text = [group.ranks[peer] for peer in others], f"{text} from any rank"
        return Wait(key, number, sources, text, limit, began, operation=RECV, any_of=due)

    def progress(self) -> Progress:
        """Where a count is not exact it is too high, so that no rank is blamed by mistake."""
        with self._looking:
            progress = self._progress_in(self._count())
            calls = [each.call for each in self.patches.entered.copy().values() if each.call]
            making = [call.channel.group_name for call in calls if call.new_members]
            progress |= dict(map(_made, [*making, str(torch_groups.groups_numbered() - 1)]))
            return progress | {
                k: max(n, progress.get(k, 0)) for k, n in self._last_progress.items()
            }

    def names_of(self, waits: Sequence[Wait]) -> set[str]:
        """torch's names for the groups that these waits are in."""
        common = {wait.group.split(":")[1] for wait in waits if wait.group.startswith("torch:")}
        return {name for name, group in self._groups.items() if group.common_name in common}

    def _count(self) -> dict[_Counter, int]:
        """Learn of new groups, and return how many collectives each has issued in this run."""
        with self._looking:
            return dict(self._read_groups())

    def _read_groups(self) -> Iterator[tuple[_Counter, int]]:
        groups = {}
        for group in torch_groups.registered_groups(but=self._destroyed):
            name = str(group.group_name)
            if name in self._groups:
                groups[name] = self._groups[name]
            elif ranks := torch_groups.ranks_of(group):
                common_name = torch_groups.common_name(group, self._common_names)
                groups[name] = _Group(common_name, ranks, group.rank())
            gloo_offset = self.patches.gloo_offset[
                name
            ]  # First, so that a race makes the count too high.
            for backend, number in torch_groups.collectives_issued(group).items():
                if number := number - gloo_offset * (backend == "gloo"):
                    yield (name, backend), number
        self._groups = groups

    def _progress_in(self, counts: dict[_Counter, int], only: str | None = None) -> Progress:
        groups = {name: group for name, group in self._groups.items() if only in (None, name)}
        progress = dict(_made(name) for name in groups if not name.isdigit())
        for (name, backend, *_), number in counts.items():
            if name in groups:
                progress[_key(groups[name], backend)] = number
        for channel, number in self.patches.counts.copy().items():
            if (group := groups.get(channel.group_name)) is None:
                continue
            # Until its sender is known, a receive from any rank counts as one from each.
            from_any = channel.operation == RECV and channel.peer is None
            for peer in range(len(group.ranks)) if from_any else [channel.peer]:
                key = _channel_key(group, channel._replace(peer=peer))
                progress[key] = progress.get(key, 0) + number
        return progress

    def _before_destroy(self, group: dist.ProcessGroup) -> None:
        with harmless(), self._looking:
            counts = self._count()
            listed = [each for each in self._destroyed if torch_groups.name_of(each())]
            self._destroyed = [*listed, weakref.ref(group)]
            if name := torch_groups.name_of(group):
                kept = self._last_progress | self._progress_in(counts, name)
                self._last_progress = dict(list(kept.items())[-_REMEMBERED:])
                self._groups = {n: each for n, each in self._groups.items() if n != name}
                self.patches.forget(name)

    def _ask_recorder(
        self, still: dict[_Counter, int], in_torch: bool
    ) -> dict[_Counter, Unfinished]:
        on_gloo, on_device = counters = recorder.counters()
        is_busy = any(enqueued != completed for enqueued, _, completed in on_gloo + on_device)
        # The counters leave out a call that is blocked inside NCCL, and all calls of nccl2.
        if not (is_busy or in_torch or (self.use_a_device and not on_device)):
            return {}
        entries = self._entries(repr((counters, still)))
        keys = {c: (c[0], recorder.TRANSFER) if isinstance(c, Channel) else c for c in still}
        return {c: found for c, key in keys.items() if (found := entries.get(key, _GUESS))}

    def _wait_on(self, counter: _Counter, number: int, found: Unfinished, at: float) -> Wait | None:
        title, later = found
        if isinstance(counter, Channel):  # No thread waits for it, and torch keeps its time.
            wait = self.wait_for(Call(counter, number), at)
            return wait and replace(wait, limit=math.inf, is_guess=not title)
        name, backend = counter
        if (group := self._groups.get(name)) is None:
            return None
        return Wait(
            _key(group, backend),
            number - later,
            group.ranks,
            f"torch's own {title} {_ORIGIN}" if title else f"a collective of torch's own {_ORIGIN}",
            self._limit(name),
            at,
            operation=title.partition(":")[2],
            is_guess=not title,
        )

    def _limit(self, name: str) -> float:
        return self._timeout if name in self.timed else math.inf


def _key(group: _Group, backend: str) -> str:
    return f"torch:{group.common_name}:{backend}"


def _channel_key(group: _Group, channel: Channel) -> str:
    backend = "device" if channel.tag is None else "gloo"
    return _key(group, f"{channel.operation} {channel.peer} {channel.tag}:{backend}")


def _made(name: str) -> tuple[str, int]:
    """The progress of a rank that has begun to make a group. Most are numbered, by all ranks."""
    if name.isdigit():
        return f"{NEW_GROUP}:gloo", int(name) + 1
    return f"{NEW_GROUP} {name}:gloo", 1
