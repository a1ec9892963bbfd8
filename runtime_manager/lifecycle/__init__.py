"""All that `start` acquires, and `shutdown` gives back."""

from runtime_manager.lifecycle.default_group import DefaultGroup
from runtime_manager.lifecycle.groups import Groups
from runtime_manager.lifecycle.session import Session
from runtime_manager.lifecycle.signals import StopRequest

__all__ = ["DefaultGroup", "Groups", "Session", "StopRequest"]
