"""Asking a port whether torch's store listens there. torch's own client may wait for ever."""

from __future__ import annotations

import contextlib
import time

from runtime_manager.compat import torch_groups
from runtime_manager.rendezvous import network

# At both ends of each connection, torch's store waits for DNS to name the other end, and a server
# answers nobody meanwhile. A resolver needs 5 s for a lost packet, and some 30 s to give up.
LONGEST_LOOKUP = 60.0


class Ping:
    """A ping that has been sent to the numeric `address`, at the time `began`."""

    def __init__(self, host: str, port: int) -> None:
        self._connection = network.dial(host, port)
        self.began = time.monotonic()
        self.address = str(self._connection.getpeername()[0])
        with contextlib.suppress(ConnectionError):  # `wait` says so.
            self._connection.sendall(torch_groups.STORE_PING)

    def wait(self, seconds: float) -> None:
        """Return if a store answers. After a `TimeoutError`, the answer may still come."""
        self._connection.settimeout(seconds)
        try:
            answer = self._connection.recv(len(torch_groups.STORE_PONG))
        except TimeoutError:
            raise TimeoutError(
                "the port is taken by a silent program, a frozen one, or a store that waits for DNS"
            ) from None
        except ConnectionError:
            answer = b""
        if answer != torch_groups.STORE_PONG:
            raise OSError("the port is taken by a program that does not answer as a torch store")

    def close(self) -> None:
        self._connection.close()


def ping(host: str, port: int, seconds: float = LONGEST_LOOKUP) -> None:
    """Raise `OSError` unless a store answers in that time."""
    with contextlib.closing(Ping(host, port)) as sent:
        sent.wait(seconds)
