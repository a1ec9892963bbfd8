"""A connection between two ranks that carries JSON messages, and never blocks the sender."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import time
from typing import Any

Message = dict[str, Any]


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.ended = False
        self._inbox = b""
        self._outbox = bytearray()

    def send(self, message: Message) -> None:
        self._outbox += json.dumps(message, separators=(",", ":")).encode() + b"\n"
        self.flush()

    def flush(self) -> bool:
        """Send what the kernel takes. Return whether all is gone."""
        try:
            while self._outbox:
                del self._outbox[: self.socket.send(self._outbox, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            return False
        except OSError:  # The end is noticed by reading, after the peer's last words.
            self._outbox.clear()
        return True

    def drain(self, deadline: float) -> None:
        while not self.flush() and time.monotonic() < deadline:
            self._poll(select.POLLOUT, deadline)

    def receive(self, deadline: float = 0.0) -> Message | None:
        """The next message; None if there is none by `deadline`, or if the link has `ended`."""
        while b"\n" not in self._inbox and not self.ended:
            try:
                data = self.socket.recv(1 << 16)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    return None
                self._poll(select.POLLIN, deadline)
                continue
            except OSError:
                data = b""
            self._inbox += data
            self.ended = not data
        line, complete, self._inbox = self._inbox.partition(b"\n")
        with contextlib.suppress(ValueError):
            if complete and isinstance(message := json.loads(line), dict):
                return message
        self.ended, self._inbox = True, b""  # Closed, or not one of us.
        return None

    def _poll(self, event: int, deadline: float) -> None:
        poller = select.poll()
        poller.register(self.socket, event)
        poller.poll(min(max(deadline - time.monotonic(), 0.0), 60.0) * 1000)

    def is_unacknowledged(self) -> bool:
        """Whether the peer's kernel has stopped answering. That of a frozen process goes on."""
        try:
            import fcntl  # Here, since Windows has neither.
            import termios

            return fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)) != bytes(4)
        except (ImportError, OSError):
            return False

    def part(self, deadline: float) -> None:
        """Before `close`: with unread data, that would reset the link and drop the last words."""
        self.drain(deadline)
        while self.receive():
            pass

    def close(self) -> None:
        self.socket.close()
