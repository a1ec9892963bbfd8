"""One object for multi-process PyTorch. Only the names in `__all__` are public."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

from runtime_manager.errors import (
    CheckpointError,
    CollectiveTimeoutError,
    ConfigError,
    DistributedRuntimeError,
    MismatchError,
    NonFiniteError,
    NotStartedError,
    PeerError,
    PlacementError,
    ReducedPrecisionWarning,
    StartupError,
)

__all__ = [
    "CheckpointError",
    "CollectiveTimeoutError",
    "ConfigError",
    "DistributedLoader",
    "DistributedRuntime",
    "DistributedRuntimeError",
    "Group",
    "MismatchError",
    "NonFiniteError",
    "NotStartedError",
    "PeerError",
    "PlacementError",
    "ReducedPrecisionWarning",
    "RuntimeConfig",
    "Shards",
    "StartupError",
    "StragglerReport",
    "launch",
]

if TYPE_CHECKING:
    from runtime_manager.comm import Group
    from runtime_manager.config import RuntimeConfig
    from runtime_manager.data import DistributedLoader, Shards
    from runtime_manager.diagnostics import StragglerReport
    from runtime_manager.runtime import DistributedRuntime
    from runtime_manager.spawn import launch
else:
    # Loaded on first use: pytest imports this package for the plugin, and must not pay for torch.
    _HOMES = {
        "DistributedLoader": "data",
        "DistributedRuntime": "runtime",
        "Group": "comm",
        "RuntimeConfig": "config",
        "Shards": "data",
        "StragglerReport": "diagnostics",
        "launch": "spawn",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # A collection set off by pydantic's import would walk all of torch's objects: 100 ms.
        collecting = gc.isenabled()
        gc.disable()
        try:
            value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        finally:
            if collecting:
                gc.enable()
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
