"""What passes between the caller, a job's supervisor and its ranks.

Any of them may freeze or die in the middle of a write, and the caller must not block then. So large
values go through files. Only small events go through a pipe, which the supervisor and the ranks
share: it takes each event whole, and keeps a rank's last report ahead of its exit.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

# Asks a rank for its stack. Nothing else uses it, and by default it is ignored.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)  # Windows has none, and must import this.

# The kinds of event. Their numbers are a pid, the offset of a `Report` in its file, an exit code.
FORKED, REPORTED, EXITED = range(3)
EVENT = struct.Struct("=iiqd")  # The kind, the rank, the number and the monotonic time.


@dataclass(frozen=True)
class JobSpec:
    """All that a rank needs to look like a fresh child of the caller."""

    environments: list[dict[str, str]]
    cwd: str
    path: list[str]
    argv: list[str]
    module_files: dict[str, str | None]
    call: bytes
    held_signals: tuple[int, ...]
    print_errors: bool
    quick_exit: bool


@dataclass(frozen=True)
class Report:
    """How a rank's function ended.

    `payload` is the pickled result or, if there is a `summary` of one, the exception. A return is
    not `final` while the runtime has yet to shut down, since that may raise too.
    """

    payload: bytes | None = None
    summary: str = ""
    traceback: str = ""
    final: bool = True


def post(pipe: int, kind: int, rank: int, number: int) -> None:
    os.write(pipe, EVENT.pack(kind, rank, number, time.monotonic()))


def readable(fds: Iterable[int], seconds: float) -> list[int]:
    """Wait until some of `fds` can be read. Not by `select`, which fails on high numbers."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return [fd for fd, _ in poller.poll(seconds * 1000)]


def socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # Whatever `socket.setdefaulttimeout` says.
    return pair


def nameless_file() -> IO[bytes]:
    """Return a file that has no name, so that no kill can leave it behind."""
    try:
        return open(os.memfd_create("runtime-manager"), "w+b")
    except (AttributeError, OSError):
        return tempfile.TemporaryFile()


def read_text(file: IO[bytes]) -> str:
    """Read what another process wrote, without moving the offset that it shares with us."""
    return os.pread(file.fileno(), 1 << 20, 0).decode(errors="replace").strip()
