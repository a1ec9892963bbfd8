"""The caller's handle on the ranks of one job."""

from __future__ import annotations

import math
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO

from typing_extensions import Self

from runtime_manager.errors import StartupError
from runtime_manager.spawn import wire
from runtime_manager.spawn.outcome import Outcome
from runtime_manager.spawn.output import Output

_FORK_SECONDS = 120.0
_KILL_SECONDS = 30.0
_STACK_SECONDS = 1.0


@dataclass
class RankState:
    inbox: wire.Inbox
    stacks: IO[bytes]
    report: wire.Report | None = None
    exit_code: int | None = None
    exited_at: float = 0.0
    unfinished: bool = False

    @property
    def alive(self) -> bool:
        return self.exit_code is None


class Job:
    """Running ranks. Leaving its `with` block, or `end`, kills them and all that they started.

    The ranks share a process group of their own, whose id is `pids[0]`.
    """

    def __init__(self, control: socket.socket, spec: wire.JobSpec, resources: ExitStack) -> None:
        self.pids: list[int] = []
        self.ranks: list[RankState] = []
        self._resources = resources
        self._ended = False
        self._outputs = [Output(sys.stdout), Output(sys.stderr)]
        for output in self._outputs:
            resources.callback(output.close)
        link, their_link = wire.socket_pair()
        self._supervisor = wire.Inbox(resources.enter_context(link))
        try:
            with their_link, wire.nameless_file() as file:
                pickle.dump(spec, file, pickle.HIGHEST_PROTOCOL)
                file.seek(0)
                streams = [output.fd for output in self._outputs]
                socket.send_fds(control, [b"j"], [their_link.fileno(), file.fileno(), *streams])
            for _ in spec.environments:
                ours, theirs = wire.socket_pair()
                stacks = resources.enter_context(wire.nameless_file())
                self.ranks.append(RankState(wire.Inbox(resources.enter_context(ours)), stacks))
                with theirs:
                    socket.send_fds(link, [b"r"], [theirs.fileno(), stacks.fileno()])
            self.wait_until(lambda: bool(self.pids) or self._supervisor.ended, _FORK_SECONDS)
            if not self.pids:
                raise ChildProcessError("their supervisor did not answer")
        except BaseException as error:
            self.end()
            if isinstance(error, OSError):
                raise StartupError(
                    f"could not start {len(spec.environments)} local ranks: {error}. "
                    "Check the limits on memory, processes and open files."
                ) from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def signal(self, number: int, ranks: Iterable[int] | None = None) -> None:
        """Send a signal to those of `ranks`, by default all, that are alive."""
        for rank in range(len(self.pids)) if ranks is None else ranks:
            if self.ranks[rank].alive:
                with suppress(ProcessLookupError):
                    os.kill(self.pids[rank], number)

    def wait(self, timeout: float | None = None, ranks: Iterable[int] | None = None) -> bool:
        """Wait until `ranks`, by default all, have exited. Return whether they have."""
        awaited = self.ranks if ranks is None else [self.ranks[rank] for rank in ranks]
        return self.wait_until(lambda: not any(rank.alive for rank in awaited), timeout)

    def wait_until(self, done: Callable[[], bool], timeout: float | None) -> bool:
        """Take in the ranks' output, reports and exits until `done()`. Return whether it held."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._pump(0)
        while not done():
            left = deadline - time.monotonic()
            if left <= 0 or self._ended:
                return False
            self._pump(min(left, 0.05))
        return True

    def collect_stacks(self) -> None:
        """Have each living rank write down where it is, for `Outcome.stack`."""
        self.signal(wire.STACK_SIGNAL)
        self.wait_until(
            lambda: all("<module>" in wire.read_text(r.stacks) for r in self.ranks if r.alive),
            _STACK_SECONDS,
        )

    def finish(self) -> list[Outcome]:
        """End what still runs, and return each rank's outcome."""
        stacks = [_tidy(wire.read_text(rank.stacks)) for rank in self.ranks]
        self.end()
        return [self._outcome(rank, stack) for rank, stack in enumerate(stacks)]

    def end(self) -> None:
        if self._ended:
            return
        try:
            self._pump(0)
            for rank in self.ranks:
                rank.unfinished = rank.alive
            with suppress(OSError):
                self._supervisor.channel.shutdown(socket.SHUT_WR)
            # It closes its end by exiting, which it does when it has no descendant left.
            self.wait_until(lambda: self._supervisor.ended, _KILL_SECONDS)
        finally:
            self._ended = True
            self._resources.close()

    def _pump(self, seconds: float) -> None:
        if self._ended:
            return
        inboxes = [self._supervisor, *(rank.inbox for rank in self.ranks)]
        sockets = [inbox.channel.fileno() for inbox in inboxes if not inbox.ended]
        pipes = [output.source for output in self._outputs if output.source is not None]
        wire.readable(sockets + pipes, seconds)
        # Exits first: whatever a rank sent before it exited is then already in its inbox.
        self._read_exits()
        for rank in self.ranks:
            for report in rank.inbox.read():
                if not rank.unfinished:  # Else it only saw a peer being ended before it.
                    rank.report = report
        for output in self._outputs:
            output.copy()

    def _read_exits(self) -> None:
        for message in self._supervisor.read():
            if isinstance(message, list):
                self.pids = message
            else:
                rank = self.ranks[message[0]]
                rank.exit_code, rank.exited_at = message[1:]
        if self._supervisor.ended and (lost := [rank for rank in self.ranks if rank.alive]):
            if self.pids and not all(rank.unfinished for rank in lost):
                with suppress(OSError):  # The supervisor itself was killed.
                    os.killpg(self.pids[0], signal.SIGKILL)
            for rank in lost:
                rank.exit_code, rank.exited_at = -signal.SIGKILL, time.monotonic()

    def _outcome(self, index: int, stack: str) -> Outcome:
        rank = self.ranks[index]
        report = rank.report or wire.Report(rank.exited_at, final=False)
        raised, summary, text = report.raised, report.summary, report.traceback
        value = None
        try:
            value = None if report.payload is None else pickle.loads(report.payload)
        except Exception as error:
            if not raised:
                raised = True
                summary = text = f"TypeError: its result cannot be unpickled here ({error!r})"
        if raised and not isinstance(value, BaseException):
            value = RuntimeError(summary)
        return Outcome(
            rank=index,
            pid=self.pids[index],
            exit_code=rank.exit_code,
            returned=report.final and not raised,
            value=None if raised else value,
            error=value if raised else None,
            summary=summary,
            traceback=text,
            stack=stack,
            unfinished=rank.unfinished,
            left_function=rank.report is not None,
            at=report.at if raised else rank.exited_at,
        )


def _tidy(stack: str) -> str:
    """Drop the frames that lead from the server to the user's function."""
    ours = (os.path.dirname(__file__), '"<string>", line 1 in <module>')
    return "\n".join(line for line in stack.splitlines() if not any(s in line for s in ours))
