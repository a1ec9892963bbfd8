"""One host's shared memory: how it is made, shared and divided among groups."""

from __future__ import annotations

import importlib
import os
import secrets
import sys
import weakref

DIRECTORY = "/dev/shm"

# A region is the two slots that one rank writes for one group. Region 0 is the world's.
_WORLD_SLOT = 512 << 10
_GROUP_SLOT = 64 << 10
_GROUP_REGIONS = 24
BYTES_PER_RANK = 2 * _WORLD_SLOT + 2 * _GROUP_REGIONS * _GROUP_SLOT

_MOST_RANKS = 512  # A slot needs two cache lines for each.
_TOKEN_PAGE = 4096

Handle = tuple[str, int, bytes]  # Path through /proc, inode, token.


def missing_kernel() -> str | None:
    """Why the native kernel cannot be used in this process, if it cannot."""
    try:
        importlib.import_module(f"{__package__}._kernel")
    except ImportError:
        return "the native kernel is not built; on Linux, install a C compiler and reinstall"
    return None


def seconds_waited() -> float:
    """How long this process has waited for peers in shared memory."""
    kernel = sys.modules.get(f"{__package__}._kernel")
    return 0.0 if kernel is None else float(kernel.seconds_waited())


class Segment:
    """The file never has a name, so it is gone with its last process, however that ends.

    `create` and `attach` raise OSError where it cannot be used.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.close = weakref.finalize(self, os.close, descriptor)
        self._regions = iter(range(1, _GROUP_REGIONS + 1))

    @classmethod
    def create(cls, ranks: int) -> tuple[Segment, Handle]:
        """Return a new segment, and the other ranks' way to it for as long as it is open."""
        if ranks > _MOST_RANKS:
            raise OSError(f"shared memory serves at most {_MOST_RANKS} ranks a host")
        segment = cls(os.open(DIRECTORY, os.O_TMPFILE | os.O_RDWR, 0o600))
        descriptor, token = segment.descriptor, secrets.token_bytes(16)
        # Reserved now, because touching a page that a full tmpfs cannot give is a SIGBUS.
        os.posix_fallocate(descriptor, 0, _TOKEN_PAGE + ranks * BYTES_PER_RANK)
        os.pwrite(descriptor, token, 0)
        return segment, (f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, token)

    @classmethod
    def attach(cls, handle: Handle) -> Segment:
        path, inode, token = handle
        # In another container that path is some other file: look before opening it.
        found = os.stat(path)
        if (found.st_dev, found.st_ino) == (os.stat(DIRECTORY).st_dev, inode):
            segment = cls(os.open(path, os.O_RDWR))
            if os.pread(segment.descriptor, len(token), 0) == token:
                return segment
        raise OSError(f"its {DIRECTORY} is not that of the other ranks of its host")

    def take_region(self) -> int | None:
        """One of this rank's regions for a sub-group, or None once all are taken."""
        return next(self._regions, None)

    @staticmethod
    def slot_size(region: int) -> int:
        return _GROUP_SLOT if region else _WORLD_SLOT

    @staticmethod
    def offset(local_rank: int, region: int) -> int:
        within = 2 * _WORLD_SLOT + 2 * (region - 1) * _GROUP_SLOT if region else 0
        return _TOKEN_PAGE + local_rank * BYTES_PER_RANK + within
