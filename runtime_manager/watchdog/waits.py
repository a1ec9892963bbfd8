"""What this rank is waiting for, seen from the watchdog's thread.

Waits are sampled, so a collective pays for no clock and no lock of the watchdog's.
"""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

import torch.distributed as dist

from runtime_manager.comm import Communicator
from runtime_manager.compat import torch_api
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.store import address_of
from runtime_manager.watchdog.frames import Frames
from runtime_manager.watchdog.messages import Progress, Wait

_STALL = 1.0  # Reading torch's recorder in full is slow, so it must stand still this long first.
_URGENT_STALL = 0.2
_TRANSFER_STALL = 0.6  # For the last data of a partner that has finished to land.
_MILLISECONDS = re.compile(r"(\d+) ?ms")
_ORIGIN = "(from DDP, FSDP or torch.distributed)"
_TRANSFER = "send or recv"  # In place of a group: no rank reports progress in it.


class Waits:
    """The communicators and groups that this rank may wait in.

    Args:
        timeout: The limit in seconds of a wait that has none of its own.
        store: The job's store, whose calls may have to be woken too.
    """

    def __init__(self, timeout: float, store: dist.Store | None = None) -> None:
        self.frames = Frames()
        self._waiters: dict[str, Communicator] = {}
        self.gloos: list[Any] = []  # The runtime's private gloo groups.
        self._timed_groups: set[str] = set()  # Torch groups that `timeout` applies to.
        self._made_groups: set[str] = set()
        self._owns_all_groups = False
        self._store_address = None if store is None else address_of(store)
        self._timeout = timeout
        self._since_ns = time.time_ns()
        self._ours: dict[tuple[str, int], Wait] = {}
        self._recorder: object = None
        self._recorder_changed = 0.0
        self._torch_waits: list[Wait] | None = []
        self._transfer: tuple[FrameType, Wait] | None = None

    def add_waiter(self, name: str, waiter: Communicator) -> None:
        """Watch a communicator. All its members must give it the same `name`."""
        self._waiters[name] = waiter

    def add_gloo(self, gloo: Any) -> None:
        """Abort this private gloo group, which torch does not list, when the job fails."""
        self.gloos.append(gloo)

    def release_gloos(self) -> None:
        """Let go of the private gloo groups, which close with their last reference."""
        self.gloos.clear()

    def time_group(self, group: dist.ProcessGroup) -> None:
        """Apply `timeout` to torch's own collectives in this group."""
        self._timed_groups.add(group.group_name)

    def own_group(self, group: dist.ProcessGroup) -> None:
        """Time a group that the runtime made, and abort it when the job fails."""
        self.time_group(group)
        self._made_groups.add(group.group_name)

    def own_all_groups(self) -> None:
        """The runtime made the default group, so no group outlives the run."""
        self._owns_all_groups = True

    def sample(self, now: float, urgent: bool) -> list[Wait]:
        """The present waits. If `urgent`, torch's are looked for sooner."""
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
        # By the time that a wait expires, those of torch's that hold it up must be known.
        shortest = min([self._timeout, *(wait.limit for wait in found.values())])
        stall = min(_URGENT_STALL if urgent else _STALL, shortest / 2)
        return [*found.values(), *self._sample_torch(now, stall), *self._sample_transfer(now)]

    def _sample_transfer(self, now: float) -> list[Wait]:
        """Torch's recorder leaves out gloo's point-to-point calls."""
        if (found := self.frames.transfer()) is None:
            self._transfer = None
            return []
        frame, partner = found
        if self._transfer is None or self._transfer[0] is not frame:
            call = f"torch.distributed.{frame.f_code.co_name}"
            limit = self._timeout if self._owns_all_groups else math.inf
            self._transfer = frame, Wait(_TRANSFER, 1, [partner], call, limit, now)
        wait = self._transfer[1]
        return [wait] if now - wait.began >= _TRANSFER_STALL else []

    def _sample_torch(self, now: float, stall: float) -> list[Wait]:
        status = torch_api.recorder_status()
        blind = torch_api.recorded_nothing(status)
        groups = torch_api.registered_groups()
        place = self.frames.in_torch() if blind and not self.frames.transfer() else None
        # A call that blocks inside NCCL, as the first may, moves only its group's own count.
        counted = groups if place else filter(torch_api.can_abort, groups)
        issued = list(map(torch_api.collectives_issued, counted))
        if (state := (status, issued, place)) != self._recorder:
            self._recorder, self._recorder_changed, self._torch_waits = state, now, None
        if self._torch_waits is None and now - self._recorder_changed >= stall:
            if place:
                self._torch_waits = self._presume(f"a collective of torch's own {_ORIGIN}")
            elif torch_api.all_completed(status) and not (issued and self.frames.in_torch()):
                self._torch_waits = []
            else:
                self._torch_waits = list(self._read_recorder())
        return self._torch_waits or []

    def _torch_wait(self, group: dist.ProcessGroup, key: str, number: int, call: str) -> Wait:
        limit = self._timeout if group.group_name in self._timed_groups else math.inf
        ranks = dist.get_process_group_ranks(group)
        return Wait(key, number, ranks, call, limit, self._recorder_changed)

    def _presume(self, call: str) -> list[Wait]:
        """Each group's latest collective. Only a rank that has not entered it can be blamed."""
        waits = []
        for group, key, number in _torch_progress():
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                waits.append(self._torch_wait(group, key, number, call))
        return [wait for wait in waits if wait.number]

    def _read_recorder(self) -> Iterator[Wait]:
        common = torch_api.common_names()
        groups = {str(group.group_name): group for group in common}
        for name, backend, number, operation in torch_api.unfinished_collectives(self._since_ns):
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                group, call = groups[name], f"torch's own {operation} {_ORIGIN}"
                yield self._torch_wait(group, _key(common[group], backend), number, call)

    def timed_out_in_torch(self, error: BaseException) -> list[Wait]:
        """The waits of which one has met torch's own limit: each group's latest collective."""
        limit = int(found[1]) / 1000 if (found := _MILLISECONDS.search(str(error))) else 0.0
        call = "a collective of torch's own, at the timeout of its process group"
        return [replace(wait, limit=limit) for wait in self._presume(call)]

    def progress(self) -> Progress:
        counts = {name: waiter.calls for name, waiter in list(self._waiters.items())}
        return counts | {key: number for _, key, number in _torch_progress()}

    def groups_to_abort(self, waits: Sequence[Wait]) -> list[dist.ProcessGroup]:
        """Groups of the user's making are spared unless one blocks."""
        keys = {wait.group for wait in waits}
        blocking = {group for group, key, _ in _torch_progress() if key in keys}
        everything = self._owns_all_groups or _TRANSFER in keys
        return [
            group
            for group in torch_api.registered_groups()
            if everything or group in blocking or group.group_name in self._made_groups
        ]

    def wake_store_calls(self) -> None:
        """Fail the calls that wait for the store."""
        if self._store_address is not None:
            network.cut_connections_to(self._store_address)


def _key(common_name: str, backend: str) -> str:
    return f"torch:{common_name}:{backend}"


def _torch_progress() -> Iterator[tuple[dist.ProcessGroup, str, int]]:
    for group, name in torch_api.common_names().items():
        for backend, number in torch_api.collectives_issued(group).items():
            yield group, _key(name, backend), number
