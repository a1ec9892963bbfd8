"""A connection between two processes that carries messages, and never blocks the sender."""

from __future__ import annotations

import select
import socket
import time

from runtime_manager.rendezvous.messages import LONGEST_MESSAGE, Message, decode, encode


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        if connection.family in (socket.AF_INET, socket.AF_INET6):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.ended = False
        self._inbox = bytearray()
        self._searched = 0  # The inbox has no newline before this, so no byte is searched twice.
        self._outbox = bytearray()

    def send(self, message: Message) -> None:
        self._outbox += encode(message).encode() + b"\n"
        self.flush()

    def flush(self, deadline: float = 0.0) -> None:
        """Send what the kernel takes by `deadline`."""
        while self._outbox:
            try:
                del self._outbox[: self.socket.send(self._outbox, socket.MSG_NOSIGNAL)]
            except BlockingIOError:
                if not self._wait(select.POLLOUT, deadline):
                    return
            except OSError:  # The end is noticed by reading, after the peer's last words.
                self._outbox.clear()

    def receive(self, deadline: float = 0.0, limit: int = LONGEST_MESSAGE) -> Message | None:
        """The next message; None if there is none by `deadline`, or if the link has `ended`.

        A line that is no message, or has more than `limit` bytes, ends the link.
        """
        while (end := self._inbox.find(b"\n", self._searched)) < 0 and not self.ended:
            self._searched = len(self._inbox)
            if self._searched > limit:
                break
            try:
                data = self.socket.recv(1 << 16)
            except BlockingIOError:
                if self._wait(select.POLLIN, deadline):
                    continue
                return None
            except OSError:
                data = b""
            self._inbox += data
            self.ended = not data
        message = decode(self._inbox[:end]) if 0 <= end <= limit else None
        del self._inbox[: end + 1 if message else None]
        self._searched = 0
        self.ended = self.ended or not message
        return message

    def _wait(self, event: int, deadline: float) -> bool:
        """Wait a while for `event`, unless `deadline` has passed. Return whether it waited."""
        if (left := deadline - time.monotonic()) > 0:
            poller = select.poll()
            poller.register(self.socket, event)
            poller.poll(min(left, 60.0) * 1000)
        return left > 0

    def is_unacknowledged(self) -> bool:
        """Whether the peer's kernel has stopped answering. That of a frozen process goes on."""
        try:
            import fcntl  # Here, since Windows has neither.
            import termios

            return fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4)) != bytes(4)
        except (ImportError, OSError):
            return False

    def part(self, deadline: float) -> None:
        """Flush and drain. Closing with unread data would reset the link, and drop what we sent."""
        self.flush(deadline)
        while self.receive():
            pass

    def close(self) -> None:
        self.socket.close()
