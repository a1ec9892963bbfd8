"""Finding out who is at fault when the job fails, and waking the ranks that wait."""

from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.observe.observer import Observer
from runtime_manager.watchdog.thread import Watchdog

__all__ = ["Failure", "Observer", "Watchdog"]
