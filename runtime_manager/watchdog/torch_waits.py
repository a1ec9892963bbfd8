"""What torch.distributed has been asked for, as waits and as progress that ranks can compare."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import torch.distributed as dist

from runtime_manager.compat import recorder, torch_groups
from runtime_manager.watchdog.messages import Progress, Wait
from runtime_manager.watchdog.raw_calls import (
    MONITORED_BARRIER,
    RECV,
    SEND,
    RawCall,
    RawCalls,
    Route,
)

NEW_GROUP = "new_group"

_LOOKS = 4  # A program that keeps making groups must not stop the heartbeats.
_ORIGIN = "(from DDP, FSDP or torch.distributed)"
# gloo's own count includes point-to-point calls, and the recorder's does not. So without the
# recorder, ranks compare a third count: of the collectives since the run began.
_GLOO_SINCE_START = "since start:gloo"


class TorchWaits:
    """Collectives come from the flight recorder, and other calls from `calls`.

    Args:
        limit_of: The seconds after which a wait in a group has timed out.

    Attributes:
        knows_all: Whether all the unfinished collectives are of groups that torch lists.
        device_waits: Whether the accelerator was in a collective, when `unfinished` last looked.
    """

    def __init__(self, limit_of: Callable[[dist.ProcessGroup], float]) -> None:
        self.calls = RawCalls(self._keep_progress)
        self.names = partial(torch_groups.common_names, {})
        self.knows_all = True
        self.device_waits = False
        self._limit_of = limit_of
        self._since_ns = time.time_ns()
        self._destroyed: Progress = {}  # In groups that are gone, which a peer may still be in.
        self._used_once: set[tuple[str, str]] = set()
        self._state: object = None
        self._changed = 0.0
        self._busy: dict[tuple[recorder.Source, str, str], float] = {}  # And since when.
        # By the counters, since destroying many groups asks once for each, and reading is slow.
        self._latest_on_gloo = lru_cache(1)(lambda *status: recorder.latest_on_gloo())
        self._read_for: object = None
        self._unfinished: list[Wait] = []

    def unfinished(self, now: float, stall: float, places: Sequence[object]) -> list[Wait]:
        """What torch has not finished, in groups where nothing has changed for `stall` seconds.

        `places` are those of the threads that may be waiting for a collective.
        """
        status = self._status()
        blind = bool(places) and recorder.recorded_nothing(status)
        groups = torch_groups.registered_groups()
        # A call that blocks inside NCCL, as the first may, moves only its group's own count.
        counted = groups if blind else filter(torch_groups.can_abort, groups)
        issued = list(map(torch_groups.collectives_issued, counted))
        if (state := (status, issued, blind and places)) != self._state:
            self._state, self._changed = state, now
            self.device_waits = recorder.device_is_in_collective(status)
            self._busy = {
                each: self._busy.get(each, now) for each in recorder.busy_counters(status)
            }
        stalled = {each[0]: since for each, since in self._busy.items() if now - since >= stall}
        # While another group is in use, as by a second thread, only the counters tell.
        all_still = now - self._changed >= stall
        if (reason := (stalled, all_still and self._changed)) != self._read_for:
            self._read_for, self._unfinished, self.knows_all = reason, [], True
            if all_still and blind:
                self._unfinished = self.latest(f"a collective of torch's own {_ORIGIN}")
            elif stalled or (all_still and issued and places):
                self._unfinished = list(self._read_recorder(stalled, all_still))
        return self._unfinished

    def latest(self, call: str) -> list[Wait]:
        """Each group's latest collective. Only a rank that has not entered it can be blamed."""
        waits = []
        for group, key, number in self._collectives():
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                waits.append(self._collective(group, key, number, call, ""))
        return [wait for wait in waits if wait.number]

    def of_call(self, call: RawCall, now: float, timed: bool) -> Wait | None:
        """The wait for a call to be matched. If `timed`, torch has been given a limit for it."""
        route, number, tag = call
        for group, name in self.names().items():
            if group.group_name != route.group_name:
                continue
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                ranks, me = dist.get_process_group_ranks(group), group.rank()
                limit = math.inf if timed else self._limit_of(group)
                text = f"torch.distributed.{route.operation}"
                if route.operation == MONITORED_BARRIER:
                    return Wait(_route_key(name, route), number, ranks, text, limit, now)
                mirror = route._replace(
                    operation=SEND if route.operation == RECV else RECV, peer=me
                )
                key = _route_key(name, mirror)
                text += f" with tag {tag}" * bool(tag)
                if route.peer is not None:
                    peer = ranks[route.peer : route.peer + 1]
                    return Wait(key, number, peer, text, limit, now, operation=route.operation)
                others = [peer for peer in range(len(ranks)) if peer != me]
                due = [1 + self.calls.counts.get(route._replace(peer=peer), 0) for peer in others]
                sources = [ranks[peer] for peer in others]
                return Wait(key, number, sources, f"{text} from any rank", limit, now, any_of=due)
        return None

    def progress(self) -> Progress:
        """Where a count is not exact it is too high, so that no rank is blamed by mistake."""
        names = {str(group.group_name): name for group, name in self.names().items()}
        counts = {key: number for _, key, number in self._collectives()}
        recorded = self._latest_on_gloo(*self._status())
        for group in torch_groups.registered_groups():
            if (name := group.group_name) in names and (count := torch_groups.gloo_count(group)):
                counts[_key(names[name], "gloo")] = recorded.get(
                    name, count - self.calls.skew[name]
                )
        routes = self.calls.counts.copy()
        for route in self.calls.unfinished_from_any():
            for group in torch_groups.registered_groups():
                for peer in range(group.size() * (group.group_name == route.group_name)):
                    matched = route._replace(peer=peer)
                    routes[matched] = routes.get(matched, 0) + 1
        for route, count in routes.items():
            if route.group_name in names:
                counts[_route_key(names[route.group_name], route)] = count
        counts |= dict([_made(name) for name in names if not name.isdigit()])
        counts |= dict([_made(str(torch_groups.groups_numbered() - 1))])
        return counts | {k: max(n, counts.get(k, 0)) for k, n in self._destroyed.items()}

    def groups_of(self, waits: Sequence[Wait]) -> list[dist.ProcessGroup]:
        """The process groups that these waits are in."""
        return [
            group
            for group, name in self.names().items()
            if any(wait.group.startswith(_key(name, "")) for wait in waits)
        ]

    def _status(self) -> list[bytes]:
        self._await_first_collectives()
        return recorder.recorder_status()

    def _await_first_collectives(self) -> None:
        """Call this before reading the recorder. torch counts a collective before it records it."""
        for _ in range(_LOOKS):
            used_once = {
                (str(group.group_name), backend)
                for group in torch_groups.registered_groups()
                for backend, number in self._counts(group)
                if number == 1
            }
            if used_once - self._used_once:
                recorder.announce_first_collective()
            self._used_once = used_once
            if not recorder.await_first_collectives():
                return

    def _keep_progress(self) -> None:
        self._destroyed = self.progress()

    def _collectives(self) -> Iterator[tuple[dist.ProcessGroup, str, int]]:
        for group, name in self.names().items():
            for backend, number in self._counts(group):
                yield group, _key(name, backend), number

    def _counts(self, group: dist.ProcessGroup) -> Iterator[tuple[str, int]]:
        """The number of collectives on each backend. For gloo, that is since the run began."""
        for backend, number in torch_groups.collectives_issued(group).items():
            if backend == "gloo":
                other = self.calls.at_start[group.group_name] + self.calls.skew[group.group_name]
                backend, number = _GLOO_SINCE_START, number - other
            yield backend, number

    def _collective(
        self, group: dist.ProcessGroup, key: str, number: int, call: str, operation: str
    ) -> Wait:
        ranks, limit = dist.get_process_group_ranks(group), self._limit_of(group)
        return Wait(key, number, ranks, call, limit, self._changed, operation=operation)

    def _read_recorder(
        self, stalled: Mapping[recorder.Source, float], all_still: bool
    ) -> Iterator[Wait]:
        common = self.names()
        groups = {str(group.group_name): group for group in common}
        self._await_first_collectives()
        for name, backend, number, title, source in recorder.unfinished_collectives(self._since_ns):
            self.knows_all &= name in groups
            if not (all_still or source in stalled):
                continue
            waits = list(self._latest_transfers(name)) if backend == recorder.TRANSFER else []
            if backend != recorder.TRANSFER:
                with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                    group, call = groups[name], f"torch's own {title} {_ORIGIN}"
                    key, operation = _key(common[group], backend), title.partition(":")[2]
                    waits.append(self._collective(group, key, number, call, operation))
            yield from (replace(wait, began=stalled.get(source, wait.began)) for wait in waits)

    def _latest_transfers(self, group_name: str) -> Iterator[Wait]:
        """On an accelerator no thread waits for a transfer, and torch keeps its time."""
        for route, number in self.calls.counts.copy().items():
            on_device = route.group_name == group_name and route.tag is None
            if on_device and (wait := self.of_call(RawCall(route, number), self._changed, True)):
                yield wait


def making(name: str, ranks: Sequence[int], now: float) -> Wait:
    """The wait for a new group's members. torch keeps its time."""
    key, number = _made(name)
    return Wait(
        key, number, ranks, "torch.distributed.new_group", math.inf, now, operation=NEW_GROUP
    )


def _key(common_name: str, backend: str) -> str:
    return f"torch:{common_name}:{backend}"


def _route_key(common_name: str, route: Route) -> str:
    backend = "device" if route.tag is None else "gloo"
    return _key(common_name, f"{route.operation} {route.peer} {route.tag}:{backend}")


def _made(name: str) -> tuple[str, int]:
    """The progress of a rank that has begun to make a group. Most are numbered, by all ranks."""
    if name.isdigit():
        return f"{NEW_GROUP}:gloo", int(name) + 1
    return f"{NEW_GROUP} {name}:gloo", 1
