"""How a rank ended, and which of several failures came first."""

from __future__ import annotations

import pickle
import signal
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from runtime_manager.errors import (
    CollectiveTimeoutError,
    DistributedRuntimeError,
    PeerError,
    StartupError,
    group_ranks,
    name_ranks,
)
from runtime_manager.spawn.protocol import Report

# A dying process closes its sockets before it is reaped, so its peers can fail before it is seen.
_DEATH_HEAD_START = 0.25


@dataclass
class Outcome:
    """What the caller knows of one rank. Its job fills this in as the events come."""

    rank: int
    pid: int = 0
    exit_code: int | None = None  # Negative for a signal; `None` while the process lives.
    returned: bool = False
    value: Any = None
    error: BaseException | None = None  # A `RuntimeError` stands in for one that cannot travel.
    summary: str = ""  # The error in one line.
    traceback: str = ""
    stack: str = field(default="", repr=False)  # Where it was, if it crashed or ran out of time.
    unfinished: bool = False  # It was still running, and the caller ended it.
    left_function: bool = False  # Its function had returned or raised.
    at: float = 0.0  # When it first raised, else when it exited, on the monotonic clock.

    @property
    def alive(self) -> bool:
        return self.exit_code is None

    @property
    def failed(self) -> bool:
        """Whether it went wrong by itself, as opposed to being ended by the caller."""
        ended_badly = not self.alive and (self.exit_code != 0 or not self.returned)
        return self.error is not None or (ended_badly and not self.unfinished)

    def record_fork(self, pid: int) -> None:
        self.pid = pid

    def record_report(self, report: Report, at: float) -> None:
        self.at = at if self.error is None else self.at
        self.left_function, self.summary, self.traceback = True, report.summary, report.traceback
        value = None
        try:
            value = None if report.payload is None else pickle.loads(report.payload)
        except Exception as error:
            if not self.summary:
                self.summary = f"TypeError: its result cannot be unpickled here ({error!r})"
                self.traceback = self.summary
        if self.summary:
            self.error = value if isinstance(value, BaseException) else RuntimeError(self.summary)
        else:
            self.value, self.returned = value, report.final

    def record_exit(self, code: int, at: float) -> None:
        self.exit_code, self.at = code, at if self.error is None else self.at

    def record_end(self, stack: str) -> None:
        """The caller is about to end the job."""
        self.stack, self.unfinished = stack, self.alive

    def headline(self) -> str:
        if self.error is not None:
            return f"rank {self.rank} raised {self.summary}"
        code = self.exit_code or 0
        if code >= 0:
            what = f"exited with code {code}"
        elif -code in set(signal.Signals):
            what = f"was killed by {signal.Signals(-code).name}"
        else:
            what = f"was killed by signal {-code}"
        when = "after" if self.left_function else "before"
        hint = ". If nobody killed it, look for a lack of memory" if code == -signal.SIGKILL else ""
        return f"rank {self.rank} (pid {self.pid}) {what} {when} its function returned{hint}"


def first_cause(outcomes: Sequence[Outcome]) -> Outcome | None:
    """Return the failure that started it, and not one that merely followed from another's."""

    def moment(outcome: Outcome) -> float:
        # gloo aborts innocent ranks, so an abort gets no head start.
        died = outcome.error is None and outcome.exit_code != -signal.SIGABRT
        return outcome.at - _DEATH_HEAD_START * died

    failures = {outcome.rank: outcome for outcome in outcomes if outcome.failed}
    suspects = list(failures.values())
    cause = None
    while suspects:
        cause = failures.pop(min(suspects, key=moment).rank)
        blamed = cause.error.ranks if isinstance(cause.error, PeerError | StartupError) else ()
        suspects = [failures[rank] for rank in blamed if rank in failures]
    return cause


def failure_error(cause: Outcome, outcomes: Sequence[Outcome]) -> PeerError:
    parts = [cause.headline(), cause.traceback or cause.stack]
    others = [
        other.headline()
        for other in outcomes
        if other.failed and other is not cause and not isinstance(other.error, PeerError)
    ]
    if others:
        parts.append("\n  ".join(["Also:", *others[:8]]))
    # A rank that timed out on a frozen one knows better than we do who is at fault.
    blamed = cause.error.ranks if isinstance(cause.error, DistributedRuntimeError) else ()
    error = PeerError("\n\n".join(filter(None, parts)), blamed or [cause.rank])
    error.__cause__ = cause.error
    return error


def timeout_error(seconds: float, outcomes: Sequence[Outcome]) -> CollectiveTimeoutError:
    running = [outcome for outcome in outcomes if outcome.unfinished]
    # A rank whose function has returned only waits for the others.
    late = [outcome for outcome in running if not outcome.left_function] or running
    ranks = [outcome.rank for outcome in late]
    missing = "no stack: it is stopped, or has no Python code left to run"
    by_stack = group_ranks((outcome.rank, outcome.stack or missing) for outcome in late)
    parts = [
        f"{name_ranks(ranks)} did not finish in {seconds:g} s, so all ranks were ended. "
        "Raise `timeout` if the work is only slow.",
        *(f"{name_ranks(group)}: {stack}" for stack, group in by_stack.items()),
    ]
    return CollectiveTimeoutError("\n\n".join(parts), ranks)
