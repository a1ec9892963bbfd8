"""Moving data between the ranks of a group. Nothing here checks that the ranks agree."""

from runtime_manager.comm.backends.base import Backend
from runtime_manager.comm.backends.c10d import DeviceBackend, GlooBackend
from runtime_manager.comm.backends.inline import InlineBackend
from runtime_manager.comm.backends.local import LocalBackend

__all__ = ["Backend", "DeviceBackend", "GlooBackend", "InlineBackend", "LocalBackend"]
