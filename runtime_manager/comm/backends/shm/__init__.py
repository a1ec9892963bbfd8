"""The backend between ranks of one host: a segment of shared memory, and the native kernel."""

from runtime_manager.comm.backends.shm.backend import SharedMemoryBackend
from runtime_manager.comm.backends.shm.segment import Segment

__all__ = ["Segment", "SharedMemoryBackend"]
