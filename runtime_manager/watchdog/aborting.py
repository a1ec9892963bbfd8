"""Freeing a rank's waits once the job has failed."""

from __future__ import annotations

import os
import time
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import torch_groups
from runtime_manager.process.background import BackgroundCall
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.store import address_of
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.messages import Sample
from runtime_manager.watchdog.observe.patches import NEW_GROUP

FINISH = 0.15  # For data in flight to land before connections are cut.
_ABORT = 1.0
_STUCK = 10.0


class Aborter:
    """Knows what a rank may be blocked in, and ends it when the job fails.

    Attributes:
        token: Ends the waits of our own.
        gloos: The runtime's private gloo groups, which torch does not list.
        own_groups: The names of the groups that the runtime made. The user's are spared unless a
            thread waits in them, since they may outlive the run.
    """

    def __init__(self, rank: int, store: dist.Store) -> None:
        self.token = AbortToken()
        self.gloos: list[Any] = []
        self.own_groups: set[str] = set()
        self.failure: Failure | None = None
        self._rank = rank
        self._store_address = address_of(store)
        self._owns_all_groups = False
        self._failed_at = self._cut_from = 0.0
        self._aborted: set[str] = set()

    def own_all_groups(self) -> None:
        """The runtime made the default group, so no group outlives the run."""
        self._owns_all_groups = True

    def begin(self, failure: Failure, now: float) -> None:
        """Set the token, which must come before anything is aborted.

        An aborted NCCL collective raises nothing and leaves its output unwritten, so only the token
        tells the rank that it freed.
        """
        self._failed_at, self._cut_from = now, time.monotonic() + FINISH
        self.failure = failure
        self.token.abort(failure.error)

    def cut(self, in_use: Collection[str]) -> None:
        """Fail all communication, once peers have had time to finish a call that this rank has."""
        time.sleep(max(self._cut_from - time.monotonic(), 0.0))
        groups = [
            group
            for group in torch_groups.registered_groups()
            if self._owns_all_groups or group.group_name in (*in_use, *self.own_groups)
        ]
        for gloo in [*self.gloos, *filter(None, map(torch_groups.gloo_of, groups))]:
            torch_groups.abort_gloo(gloo)
        # All at once and in threads: one abort of NCCL may block until another's is done.
        aborts = []
        for group in filter(torch_groups.can_abort, groups):
            if group.group_name not in self._aborted:
                self._aborted.add(group.group_name)
                aborts.append(BackgroundCall(group.abort))
        deadline = time.monotonic() + _ABORT
        for abort in aborts:
            abort.ends_within(max(deadline - time.monotonic(), 0))

    def free_or_exit(self, sample: Sample, in_use: Collection[str], now: float) -> None:
        """To be called with each sample. A rank that stays blocked in one place is ended."""
        if self.failure is None or now - self._failed_at < FINISH:
            return
        # A call that begins just after a cut can still block, so the cut is repeated.
        if sample.waits or now - self._failed_at < 1.0:
            self.cut(in_use)
        stuck = now - max(sample.stuck_since, self._failed_at)
        if stuck > _STUCK:
            last_words = f"[rank {self._rank}] cannot be woken, and exits: {self.failure.message}\n"
            os.write(2, last_words.encode(errors="replace"))
            os._exit(1)
        makes_a_group = any(wait.operation == NEW_GROUP for wait in sample.waits)
        if stuck > 0.5 or (makes_a_group and now - self._failed_at > 0.5):
            self.wake_store_calls()

    def wake_store_calls(self) -> None:
        """Fail the calls that wait for the job's store."""
        if self._store_address is not None:
            network.cut_connections_to(self._store_address)
