"""Finding out who is at fault when the job fails, and waking the ranks that wait."""

from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.thread import Watchdog
from runtime_manager.watchdog.waits import Waits

__all__ = ["Failure", "Waits", "Watchdog"]
