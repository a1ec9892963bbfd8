"""The messages between the caller, a job's supervisor and its ranks."""

from __future__ import annotations

import os
import pickle
import select
import signal
import socket
import struct
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

# Asks a rank for its stack. Nothing else uses it, and by default it is ignored.
STACK_SIGNAL = getattr(signal, "SIGURG", 0)  # Windows has none, and must import this.

_LENGTH = struct.Struct("!Q")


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
    """How a rank's function ended. `payload` is the pickled value, or exception if it `raised`."""

    at: float
    payload: bytes | None = None
    raised: bool = False
    summary: str = ""
    traceback: str = ""
    final: bool = True


def send(channel: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    channel.sendall(_LENGTH.pack(len(data)))
    channel.sendall(data)


class Inbox:
    """Reads what `send` wrote without blocking, since the sender may freeze halfway."""

    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self.ended = False
        self._buffer = bytearray()

    def read(self) -> list[Any]:
        while not self.ended:
            try:
                chunk = self.channel.recv(1 << 18, socket.MSG_DONTWAIT)
            except BlockingIOError:
                break
            except ConnectionError:
                chunk = b""
            self._buffer += chunk
            self.ended = not chunk
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(pickle.loads(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages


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
