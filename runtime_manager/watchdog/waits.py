"""What this rank is waiting for, seen from the watchdog's thread, and how to wake it.

Waits are sampled, so a collective pays for no clock and no lock of the watchdog's.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, Protocol

import torch.distributed as dist

from runtime_manager.compat import torch_api
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.store import address_of
from runtime_manager.watchdog.frames import Frames

_STALL = 1.0  # Reading torch's recorder in full is slow, so it must stand still this long first.
_URGENT_STALL = 0.2
_TRANSFER_STALL = 0.6  # For the last data of a partner that has finished to land.
_ABORT = 1.0
_MILLISECONDS = re.compile(r"(\d+) ?ms")
_ORIGIN = "(from DDP, FSDP or torch.distributed)"
_TRANSFER = "send or recv"  # In place of a group: no rank reports progress in it.


class Waiter(Protocol):
    """One group's channel. `call` is None between collectives."""

    label: str
    ranks: tuple[int, ...]
    calls: int
    call: Any
    timeout: float | None


@dataclass
class Wait:
    group: str
    number: int
    ranks: Sequence[int]
    call: str
    limit: float
    began: float
    ours: bool
    next_report: float = 0.0

    @property
    def on_gloo(self) -> bool:
        return self.group.endswith(":gloo")


class Waits:
    """The communicators and groups that this rank may wait in.

    Args:
        timeout: The limit in seconds of a wait that has none of its own.
        store: The job's store, whose calls may have to be woken too.
    """

    def __init__(self, timeout: float, store: dist.Store | None = None) -> None:
        self.frames = Frames()
        self.waiters: dict[str, Waiter] = {}
        self.gloos: list[Any] = []  # The runtime's private gloo groups.
        self.timed_groups: set[str] = set()  # Torch groups that `timeout` applies to.
        self.made_groups: set[str] = set()
        self.owns_all_groups = False
        self._store_address = None if store is None else address_of(store)
        self._timeout = timeout
        self._since_ns = time.time_ns()
        self._current: dict[tuple[str, int], Wait] = {}
        self._recorder: object = None
        self._recorder_changed = 0.0
        self._torch_waits: list[Wait] | None = []
        self._aborted: set[str] = set()
        self._transfer: tuple[FrameType, Wait] | None = None

    def add_waiter(self, name: str, waiter: Waiter) -> None:
        """Watch a communicator. All its members must give it the same `name`."""
        self.waiters[name] = waiter

    def add_gloo(self, gloo: Any) -> None:
        """Abort this private gloo group, which torch does not list, when the job fails."""
        self.gloos.append(gloo)

    def release_gloos(self) -> None:
        """Let go of the private gloo groups, which close with their last reference."""
        self.gloos.clear()

    def time_group(self, group: dist.ProcessGroup) -> None:
        """Apply `timeout` to torch's own collectives in this group."""
        self.timed_groups.add(group.group_name)

    def own_group(self, group: dist.ProcessGroup) -> None:
        """Time a group that the runtime made, and abort it when the job fails."""
        self.time_group(group)
        self.made_groups.add(group.group_name)

    def own_all_groups(self) -> None:
        """The runtime made the default group, so no group outlives the run."""
        self.owns_all_groups = True

    def sample(self, now: float, urgent: bool) -> list[Wait]:
        """The present waits. One that was in the last sample is the same object again."""
        found = {}
        for name, channel in list(self.waiters.items()):
            number, call, limit = channel.calls, channel.call, channel.timeout
            if call is not None and channel.calls == number:
                found[name, number] = self._current.get((name, number)) or Wait(
                    name,
                    number,
                    channel.ranks,
                    f"{call} (collective {number}{channel.label})",
                    self._timeout if limit is None else limit,
                    now,
                    ours=True,
                )
        self._current = found
        return [*found.values(), *self._sample_torch(now, urgent), *self._sample_transfer(now)]

    def _sample_transfer(self, now: float) -> list[Wait]:
        """Torch's recorder leaves out gloo's point-to-point calls."""
        if (found := self.frames.transfer()) is None:
            self._transfer = None
            return []
        frame, partner = found
        if self._transfer is None or self._transfer[0] is not frame:
            call = f"torch.distributed.{frame.f_code.co_name}"
            limit = self._timeout if self.owns_all_groups else float("inf")
            self._transfer = frame, Wait(_TRANSFER, 1, [partner], call, limit, now, ours=False)
        wait = self._transfer[1]
        return [wait] if now - wait.began >= _TRANSFER_STALL else []

    def _sample_torch(self, now: float, urgent: bool) -> list[Wait]:
        status = torch_api.recorder_status()
        blind = torch_api.recorded_nothing(status)
        groups = torch_api.registered_groups()
        place = self.frames.in_torch() if blind and not self.frames.transfer() else None
        # A call that blocks inside NCCL, as the first may, moves only its group's own count.
        counted = groups if place else filter(torch_api.can_abort, groups)
        issued = list(map(torch_api.collectives_issued, counted))
        if (state := (status, issued, place)) != self._recorder:
            self._recorder, self._recorder_changed, self._torch_waits = state, now, None
        stall = _URGENT_STALL if urgent else min(_STALL, self._timeout / 2)
        if self._torch_waits is None and now - self._recorder_changed >= stall:
            if place:
                self._torch_waits = self._presume(f"a collective of torch's own {_ORIGIN}")
            elif torch_api.all_completed(status) and not (issued and self.frames.in_torch()):
                self._torch_waits = []
            else:
                self._torch_waits = list(self._read_recorder())
        return self._torch_waits or []

    def _limit(self, group_name: str) -> float:
        return self._timeout if group_name in self.timed_groups else float("inf")

    def _presume(self, call: str) -> list[Wait]:
        """Each group's latest collective. Only a rank that has not entered it can be blamed."""
        waits = []
        for group, key, number in _torch_progress():
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                ranks, limit = dist.get_process_group_ranks(group), self._limit(group.group_name)
                waits.append(Wait(key, number, ranks, call, limit, self._recorder_changed, False))
        return [wait for wait in waits if wait.number]

    def _read_recorder(self) -> Iterator[Wait]:
        common = torch_api.common_names()
        groups = {str(group.group_name): group for group in common}
        for name, backend, number, operation in torch_api.unfinished_collectives(self._since_ns):
            with contextlib.suppress(KeyError, ValueError):  # Destroyed since.
                yield Wait(
                    _key(common[groups[name]], backend),
                    number,
                    dist.get_process_group_ranks(groups[name]),
                    f"torch's own {operation} {_ORIGIN}",
                    self._limit(name),
                    self._recorder_changed,
                    ours=False,
                )

    def timed_out_in_torch(self, error: BaseException, now: float) -> list[Wait]:
        """The waits of which one has met torch's own limit: each group's latest collective."""
        limit = int(found[1]) / 1000 if (found := _MILLISECONDS.search(str(error))) else 0.0
        call = "a collective of torch's own, at the timeout of its process group"
        return [replace(wait, limit=limit, began=now - limit) for wait in self._presume(call)]

    def progress(self) -> dict[str, int]:
        """How many collectives this rank has entered, in each group."""
        counts = {name: channel.calls for name, channel in list(self.waiters.items())}
        return counts | {key: number for _, key, number in _torch_progress()}

    def wake(self, waits: Sequence[Wait]) -> None:
        """Fail all communication. Groups of the user's making are spared unless one blocks."""
        keys = {wait.group for wait in waits}
        blocking = {group for group, key, _ in _torch_progress() if key in keys}
        everything = self.owns_all_groups or _TRANSFER in keys
        groups = [
            group
            for group in torch_api.registered_groups()
            if everything or group in blocking or group.group_name in self.made_groups
        ]
        for gloo in [*self.gloos, *filter(None, map(torch_api.gloo_of, groups))]:
            torch_api.abort_gloo(gloo)
        self._abort(groups)

    def wake_store_calls(self) -> None:
        if self._store_address is not None:
            network.cut_connections_to(self._store_address[1])

    def _abort(self, groups: Sequence[dist.ProcessGroup]) -> None:
        """All at once and in threads: one abort of NCCL may block until another's is done."""
        threads = []
        for group in filter(torch_api.can_abort, groups):
            if group.group_name not in self._aborted:
                self._aborted.add(group.group_name)
                threads.append(threading.Thread(None, group.abort, "runtime-abort", daemon=True))
                threads[-1].start()
        deadline = time.monotonic() + _ABORT
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _key(common_name: str, backend: str) -> str:
    return f"torch:{common_name}:{backend}"


def _torch_progress() -> Iterator[tuple[dist.ProcessGroup, str, int]]:
    for group, name in torch_api.common_names().items():
        for backend, number in torch_api.collectives_issued(group).items():
            yield group, _key(name, backend), number
