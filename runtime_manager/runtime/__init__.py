"""`DistributedRuntime`, in three layers: who the rank is, its life cycle, and its tools."""

from runtime_manager.runtime.manager import DistributedRuntime

__all__ = ["DistributedRuntime"]
