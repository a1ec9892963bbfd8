"""Forming the job, and finding out who is at fault when it fails."""

from runtime_manager.health.roll_call import Assembly, call_roll
from runtime_manager.health.roster import Entry
from runtime_manager.health.verdict import Verdict
from runtime_manager.health.waits import Waits
from runtime_manager.health.watcher import Watcher

__all__ = ["Assembly", "Entry", "Verdict", "Waits", "Watcher", "call_roll"]
