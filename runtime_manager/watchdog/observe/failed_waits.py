"""The waits that torch has ended with an error, for as long as their thread handles that error."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from runtime_manager.compat import frames, torch_groups
from runtime_manager.watchdog.messages import Wait

_UNWINDING = 1.0  # Seconds from the end of a wait until its error has reached a handler.


class _Seen(NamedTuple):
    wait: Wait
    last: float
    errors: int  # How many its thread was handling already, since a handler may wait too.


class FailedWaits:
    """torch does not say how a wait has ended, so a new error in its thread is the evidence.

    Attributes:
        waits: Those that had failed at the latest sample.
    """

    def __init__(self) -> None:
        self.waits: list[Wait] = []
        self._seen: dict[tuple[str, int, int], _Seen] = {}

    def sample(self, present: Iterable[Wait], now: float) -> None:
        earlier, self._seen, self.waits = self._seen, {}, []
        for wait in present:
            if wait.thread and not (wait.ours or wait.is_optional):
                before = earlier.pop(key := (wait.group, wait.number, wait.thread), None)
                self._seen[key] = _Seen(wait, now, before.errors if before else _errors(wait))
        for key, seen in earlier.items():
            if has_failed := _errors(seen.wait) > seen.errors:
                call = f"{seen.wait.call}, which has ended with an error"
                self.waits.append(replace(seen.wait, call=call))
            if has_failed or now - seen.last < _UNWINDING:
                self._seen[key] = seen


def _errors(wait: Wait) -> int:
    return sum(map(torch_groups.is_communication_error, frames.handled_errors(wait.thread)))
