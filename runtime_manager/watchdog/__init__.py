"""Finding out who is at fault when the job fails, and waking the ranks that wait."""

from runtime_manager.watchdog.verdict import Verdict
from runtime_manager.watchdog.waits import Waits
from runtime_manager.watchdog.watcher import Watcher

__all__ = ["Verdict", "Waits", "Watcher"]
