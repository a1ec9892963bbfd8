"""Freeing a rank's waits once the job has failed."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Sequence

from runtime_manager.comm.abort import AbortToken
from runtime_manager.compat import torch_groups
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.frames import any_in_collective
from runtime_manager.watchdog.messages import Wait
from runtime_manager.watchdog.torch_waits import NEW_GROUP
from runtime_manager.watchdog.waits import Waits

FINISH = 0.15  # For data in flight to land before connections are cut.
_ABORT = 1.0
_STUCK = 10.0


class Aborter:
    """Made at the moment `now` of a failure, when it sets the token.

    So the token is set before anything is aborted. It must be: an aborted NCCL collective raises
    nothing and leaves its output unwritten, and only the token tells the rank that it freed.
    """

    def __init__(
        self, rank: int, failure: Failure, token: AbortToken, waits: Waits, now: float
    ) -> None:
        self._last_words = f"[rank {rank}] cannot be woken, and exits: {failure.message}\n"
        self._waits = waits
        self._failed_at = now
        self._cut_from = time.monotonic() + FINISH
        self._aborted: set[str] = set()
        self._stuck: tuple[object, float] = (None, now)
        token.abort(failure.error)

    def cut(self, current: Sequence[Wait]) -> None:
        """Fail all communication, once peers have had time to finish a call that this rank has."""
        time.sleep(max(self._cut_from - time.monotonic(), 0.0))
        groups = self._waits.groups_to_abort(current)
        for gloo in [*self._waits.gloos, *filter(None, map(torch_groups.gloo_of, groups))]:
            torch_groups.abort_gloo(gloo)
        # All at once and in threads: one abort of NCCL may block until another's is done.
        threads = []
        for group in filter(torch_groups.can_abort, groups):
            if group.group_name not in self._aborted:
                self._aborted.add(group.group_name)
                threads.append(threading.Thread(None, group.abort, "runtime-abort", daemon=True))
                threads[-1].start()
        deadline = time.monotonic() + _ABORT
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def free_or_exit(self, current: Sequence[Wait], now: float) -> None:
        """To be called with each sample. A rank that stays blocked in one place is ended."""
        if now - self._failed_at < FINISH:
            return
        # Waking now and then misses, so it is repeated.
        if current or now - self._failed_at < 1.0:
            self.cut(current)
        ours = [(wait.group, wait.number) for wait in current if wait.ours]
        frames = self._waits.frames
        place: object
        if ours:
            place = ours if any_in_collective() else None
        elif all(wait.on_gloo for wait in current):
            place = frames.in_c10d()  # They have been cut, though a newer torch still lists them.
            if place is None and current and self._waits.is_idle:
                place = frames.in_native_wait()
        else:
            place = frames.in_torch()
        if now - self._failed_at > 0.5 and any(wait.operation == NEW_GROUP for wait in current):
            self._waits.wake_store_calls()
        if place is None or place != self._stuck[0]:
            self._stuck = place, now
        elif now - self._stuck[1] > _STUCK:
            os.write(2, self._last_words.encode(errors="replace"))
            os._exit(1)
        elif (ours or not current) and now - self._stuck[1] > 0.5:
            self._waits.wake_store_calls()
