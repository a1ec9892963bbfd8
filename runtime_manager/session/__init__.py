"""All that `start` acquires, and `shutdown` gives back."""

from runtime_manager.session.default_group import DefaultGroup
from runtime_manager.session.groups import Groups
from runtime_manager.session.session import Session
from runtime_manager.session.signals import StopRequest

__all__ = ["DefaultGroup", "Groups", "Session", "StopRequest"]
