"""Forming the job: the ranks find each other, and check that they belong together."""

from runtime_manager.rendezvous.client import Assembly, call_roll
from runtime_manager.rendezvous.membership import Entry

__all__ = ["Assembly", "Entry", "call_roll"]
