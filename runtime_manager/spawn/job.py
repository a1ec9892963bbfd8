"""The caller's handle on the ranks of one job."""

from __future__ import annotations

import math
import mmap
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from typing import IO

from runtime_manager.errors import StartupError
from runtime_manager.spawn import protocol
from runtime_manager.spawn.outcome import Outcome
from runtime_manager.spawn.output import Output

_FORK_SECONDS = 120.0
_KILL_SECONDS = 30.0
_STACK_SECONDS = 1.0


class Job(AbstractContextManager["Job"]):
    """Running ranks. Leaving its `with` block, or `finish`, kills them and all that they started.

    The ranks share a process group of their own, whose id is rank 0's pid.
    """

    def __init__(
        self, control: socket.socket, spec: protocol.JobSpec, resources: ExitStack
    ) -> None:
        self.ranks = [Outcome(rank) for rank in range(len(spec.environments))]
        self._resources = resources
        self._ended = self._supervisor_ended = False
        self._files: list[list[IO[bytes]]] = []  # Each rank's reports and stacks.
        streams = sys.stdout, sys.stderr
        self._outputs = [resources.enter_context(closing(Output(each))) for each in streams]
        self._events, events = os.pipe()
        for fd in (self._events, events):
            resources.callback(os.close, fd)
        # The supervisor never writes to this. Either side closes it to end the job.
        self._link, their_link = protocol.socket_pair()
        resources.enter_context(self._link)
        try:
            with their_link, protocol.nameless_file() as file:
                pickle.dump(spec, file, pickle.HIGHEST_PROTOCOL)
                file.seek(0)
                fds = [their_link.fileno(), file.fileno(), events]
                socket.send_fds(control, [b"j"], fds + [output.fd for output in self._outputs])
            for _ in self.ranks:
                files = [resources.enter_context(protocol.nameless_file()) for _ in range(2)]
                self._files.append(files)
                socket.send_fds(self._link, [b"r"], [file.fileno() for file in files])
            self.wait_until(lambda: self.ranks[-1].pid > 0 or self._supervisor_ended, _FORK_SECONDS)
            if not self.ranks[-1].pid:
                raise ChildProcessError("their supervisor did not answer")
        except BaseException as error:
            self.finish()
            if isinstance(error, OSError):
                raise StartupError(
                    f"could not start {len(spec.environments)} local ranks: {error}. "
                    "Check the limits on memory, processes and open files."
                ) from error
            raise

    def __exit__(self, *_: object) -> None:
        self.finish()

    def signal(self, number: int) -> None:
        """Send a signal to the ranks that are alive."""
        for rank in self.ranks:
            if rank.alive:
                with suppress(ProcessLookupError):
                    os.kill(rank.pid, number)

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
        self.signal(protocol.STACK_SIGNAL)
        self.wait_until(
            lambda: all("<module>" in self._stack(r.rank) for r in self.ranks if r.alive),
            _STACK_SECONDS,
        )

    def finish(self) -> list[Outcome]:
        """End what still runs, and return each rank's outcome."""
        if self._ended:
            return self.ranks
        try:
            self._pump(0)
            for rank in self.ranks[: len(self._files)]:
                rank.record_end(_tidy(self._stack(rank.rank)))
            with suppress(OSError):
                self._link.shutdown(socket.SHUT_WR)
            # The supervisor exits, which closes its end, once it has no descendant left.
            self.wait_until(lambda: self._supervisor_ended, _KILL_SECONDS)
        finally:
            self._ended = True
            self._resources.close()
        return self.ranks

    def _stack(self, rank: int) -> str:
        return protocol.read_text(self._files[rank][1])

    def _pump(self, seconds: float) -> None:
        """Take in the output and the events that have come, or that come within `seconds`."""
        if self._ended:
            return
        pipes = [output.source for output in self._outputs if output.source is not None]
        link = [] if self._supervisor_ended else [self._link.fileno()]
        has_ended = self._link.fileno() in protocol.readable([self._events, *link, *pipes], seconds)
        while protocol.readable([self._events], 0):
            self._record(*protocol.EVENT.unpack(os.read(self._events, protocol.EVENT.size)))
        self._supervisor_ended |= has_ended
        if has_ended and (lost := [rank for rank in self.ranks if rank.alive]):
            if self.ranks[0].pid and not all(rank.unfinished for rank in lost):
                with suppress(OSError):  # The supervisor itself was killed.
                    os.killpg(self.ranks[0].pid, signal.SIGKILL)
            for rank in lost:
                rank.record_exit(-signal.SIGKILL, time.monotonic())
        for output in self._outputs:
            output.copy()

    def _record(self, kind: int, rank: int, number: int, at: float) -> None:
        outcome = self.ranks[rank]
        if kind == protocol.FORKED:
            outcome.record_fork(number)
        elif kind == protocol.EXITED:
            outcome.record_exit(number, at)
        elif not outcome.unfinished:  # Else it reports only that a peer was ended before it.
            # Mapped, since a read would move the offset that we share with the rank.
            with mmap.mmap(self._files[rank][0].fileno(), 0, access=mmap.ACCESS_READ) as reports:
                outcome.record_report(pickle.loads(reports[number:]), at)


def _tidy(stack: str) -> str:
    """Drop the frames that lead from the server to the user's function."""
    ours = (os.path.dirname(__file__), '"<string>", line 1 in <module>')
    return "\n".join(line for line in stack.splitlines() if not any(s in line for s in ours))
