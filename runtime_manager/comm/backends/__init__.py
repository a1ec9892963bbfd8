"""Moving bytes between the ranks of a group. Nothing here checks that the ranks agree."""

from runtime_manager.comm.backends.base import COMBINE, Transport, fold
from runtime_manager.comm.backends.distributed import Courier, TorchTransport
from runtime_manager.comm.backends.local import LocalTransport
from runtime_manager.comm.backends.relay import Relay
from runtime_manager.comm.backends.segment import Segment
from runtime_manager.comm.backends.shared_memory import SharedMemoryTransport

__all__ = [
    "COMBINE",
    "Courier",
    "LocalTransport",
    "Relay",
    "Segment",
    "SharedMemoryTransport",
    "TorchTransport",
    "Transport",
    "fold",
]
