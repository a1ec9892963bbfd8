"""What the constructor does with its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from runtime_manager.cluster import Topology
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError


def merge(config: object, fields: Mapping[str, Any]) -> RuntimeConfig:
    """Keywords win. A field that neither sets stays unset, for the environment to fill."""
    if isinstance(config, RuntimeConfig):
        if not fields:
            return config
        config = {name: getattr(config, name) for name in config.model_fields_set}
    if not isinstance(config, Mapping | None):
        raise TypeError(
            f"config must be a RuntimeConfig or a mapping, not a {type(config).__name__}. "
            "Read a JSON file with RuntimeConfig.model_validate_json."
        )
    return RuntimeConfig.model_validate({**(config or {}), **fields})


def require_agreement(asked: RuntimeConfig, running: RuntimeConfig, topology: Topology) -> None:
    resolved: dict[str, list[object]] = {
        "rank": [topology.rank],
        "world_size": [topology.world_size],
        "local_rank": [topology.local_rank],
        "local_world_size": [topology.local_world_size],
        "backend": [topology.backend],
        "device": [str(topology.device), topology.device_type],
    }
    differences = []
    for name in sorted(asked.model_fields_set):
        wanted = getattr(asked, name)
        actual = [*resolved.get(name, ()), getattr(running, name)]
        if wanted is not None and wanted not in actual:
            differences.append(f"  {name}: running with {actual[0]}, asked for {wanted}")
    if differences:
        raise ConfigError(
            f"the runtime of rank {topology.rank} is running with other settings\n"
            + "\n".join(differences)
            + "\nCall DistributedRuntime() without arguments, or shut it down first.",
            [topology.rank],
        )
