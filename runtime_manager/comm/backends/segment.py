"""One host's shared memory: how it is made, shared and divided among groups."""

from __future__ import annotations

import mmap
import os
import platform
import secrets
import sys
import threading

DIRECTORY = "/dev/shm"
HEADER = 64  # A slot's first cache line starts with its stamp.

# A lane is two slots that one rank writes for one group. Lane 0 is the world's.
_WORLD_SLOT = 512 << 10
_GROUP_SLOT = 64 << 10
_GROUP_LANES = 24
BYTES_PER_RANK = 2 * (_WORLD_SLOT + HEADER) + 2 * _GROUP_LANES * (_GROUP_SLOT + HEADER)

_TOKEN_PAGE = 4096

Handle = tuple[str, int, bytes]  # Path through /proc, inode, token.


def _require_ordered_stores() -> None:
    # Python has no memory fence, and only x86 makes plain stores visible in program order.
    if sys.platform != "linux" or platform.machine() != "x86_64":
        raise OSError(f"it needs Linux on x86-64, and this is {sys.platform} {platform.machine()}")


class Segment:
    """The file never has a name, so it is gone with its last process, however that ends.

    `create` and `attach` raise OSError where it cannot be used.
    """

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, 0)  # Keeps a descriptor of its own.
        self._free_lanes = list(range(_GROUP_LANES, 0, -1))
        self._lock = threading.Lock()

    @staticmethod
    def create(ranks: int) -> tuple[int, Handle]:
        """Return a descriptor, to keep open until all have attached, and their way to it."""
        _require_ordered_stores()
        descriptor = os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600)
        try:
            # Reserved now, because touching a page that a full tmpfs cannot give is a SIGBUS.
            os.posix_fallocate(descriptor, 0, _TOKEN_PAGE + ranks * BYTES_PER_RANK)
            token = secrets.token_bytes(16)
            os.pwrite(descriptor, token, 0)
        except OSError:
            os.close(descriptor)
            raise
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
        return descriptor, (path, os.fstat(descriptor).st_ino, token)

    @classmethod
    def attach(cls, handle: Handle) -> Segment:
        _require_ordered_stores()
        path, inode, token = handle
        # In another container that path is some other file: look before opening it.
        found = os.stat(path)
        if (found.st_dev, found.st_ino) == (os.stat(DIRECTORY).st_dev, inode):
            descriptor = os.open(path, os.O_RDWR)
            try:
                if os.pread(descriptor, len(token), 0) == token:
                    return cls(descriptor)
            finally:
                os.close(descriptor)
        raise OSError(f"its {DIRECTORY} is not that of the other ranks of its host")

    def take_lane(self) -> int | None:
        """One of this rank's lanes for a sub-group, or None once all are taken."""
        with self._lock:
            return self._free_lanes.pop() if self._free_lanes else None

    @staticmethod
    def capacity(lane: int) -> int:
        return _GROUP_SLOT if lane else _WORLD_SLOT

    @staticmethod
    def slots(local_rank: int, lane: int) -> tuple[int, int]:
        """The offsets of a lane's two slots."""
        first = _TOKEN_PAGE + local_rank * BYTES_PER_RANK
        if lane:
            first += 2 * (_WORLD_SLOT + HEADER) + 2 * (lane - 1) * (_GROUP_SLOT + HEADER)
        return first, first + HEADER + Segment.capacity(lane)
