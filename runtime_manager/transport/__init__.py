"""Moving bytes between the ranks of a group. Nothing here checks that the ranks agree."""

from runtime_manager.transport.base import COMBINE, Alarm, Transport, fold
from runtime_manager.transport.distributed import Courier, TorchTransport
from runtime_manager.transport.local import LocalTransport
from runtime_manager.transport.relay import Relay
from runtime_manager.transport.segment import Segment
from runtime_manager.transport.shared_memory import SharedMemoryTransport

__all__ = [
    "COMBINE",
    "Alarm",
    "Courier",
    "LocalTransport",
    "Relay",
    "Segment",
    "SharedMemoryTransport",
    "TorchTransport",
    "Transport",
    "fold",
]
