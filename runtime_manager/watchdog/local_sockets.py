"""The Unix sockets at which a host's ranks can be asked for their status.

Their names are in Linux's abstract namespace. So they end with their process however it dies, and
can be found where each job has a /tmp of its own. Anyone can use such a name, so both ends check
who the other is.
"""

from __future__ import annotations

import os
import re
import socket
import struct
from pathlib import Path
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")  # A process, its user and its group.


class Address(NamedTuple):
    job: str
    world_size: int
    rank: int
    pid: int

    @property
    def name(self) -> str:
        return "\0" + _prefix() + ":".join(map(str, self))


def _prefix() -> str:
    return f"runtime_manager:{os.geteuid()}:"


def addresses() -> list[Address]:
    """Those whose names say that they are of this user's ranks."""
    listed = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf" @{_prefix()}([0-9a-f]+):(\d{{1,6}}):(\d+):(\d+)$", listed, re.MULTILINE)
    return sorted({Address(job, *map(int, numbers)) for job, *numbers in found})


def peer_of(connection: socket.socket) -> int:
    """The id of the process at the other end, or 0 if this process cannot see it.

    Raises:
        PermissionError: That process is another user's.
    """
    data = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, user, _ = _CREDENTIALS.unpack(data)
    if user != os.geteuid():
        raise PermissionError(f"user {user} is not this job's")
    return int(pid)
