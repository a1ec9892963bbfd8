"""Who and where this rank is. No property communicates."""

from __future__ import annotations

import os
from typing import TypeVar

import torch
from torch.utils.data import get_worker_info

from runtime_manager.cluster import Topology, collective_device, resolve
from runtime_manager.config import RuntimeConfig, effective_config
from runtime_manager.errors import NotStartedError
from runtime_manager.lifecycle import DefaultGroup, Session, children
from runtime_manager.lifecycle.environment import visible_accelerators

_T = TypeVar("_T")

_SOURCES = ("rank", "local_rank", "world_size", "backend", "device")
_DESCRIBED = (
    *("rank", "world_size", "local_rank", "local_world_size", "node_rank", "num_nodes"),
    *("backend", "device", "collective_device", "launcher"),
    *("is_main", "is_local_main", "is_distributed", "is_running", "owns_process_group"),
)


class Identity:
    """Until `start`, values follow the present state. While running they are constants."""

    def __init__(self) -> None:
        self._asked = RuntimeConfig.model_construct()
        self._default = DefaultGroup()
        self._session: Session | None = None
        self._topology: Topology | None = None  # Fixed while running, and in a forked child.

    def _resolve(self) -> Topology:
        if get_worker_info() is not None and (legacy := children.inherited()):
            return legacy.topology
        return resolve(self.config, os.environ, self._default.snapshot(), visible_accelerators())

    def _known(self, name: str, value: _T | None) -> _T:
        if value is None:
            raise NotStartedError(
                f"{name} is not known yet on rank {self.rank}: the launcher does not give it, so "
                "it is found at start. Read it after start(), or inside the `with` block."
            )
        return value

    @property
    def config(self) -> RuntimeConfig:
        """What was asked for, by argument or variable; never the resolved identity."""
        if self._session is not None:
            return self._session.config
        return effective_config(self._asked, os.environ)

    @property
    def rank(self) -> int:
        return (self._topology or self._resolve()).rank

    @property
    def world_size(self) -> int:
        return (self._topology or self._resolve()).world_size

    @property
    def local_rank(self) -> int:
        return self._known("local_rank", (self._topology or self._resolve()).local_rank)

    @property
    def local_world_size(self) -> int:
        return self._known("local_world_size", (self._topology or self._resolve()).local_world_size)

    @property
    def node_rank(self) -> int:
        return self._known("node_rank", (self._topology or self._resolve()).node_rank)

    @property
    def num_nodes(self) -> int:
        return self._known("num_nodes", (self._topology or self._resolve()).num_nodes)

    @property
    def backend(self) -> str:
        return (self._topology or self._resolve()).backend

    @property
    def device(self) -> torch.device:
        return self._known("device", (self._topology or self._resolve()).device)

    @property
    def collective_device(self) -> torch.device:
        """Where a tensor must be for raw torch.distributed calls on `backend`."""
        if self._session is not None:
            return self._session.collective_device
        return collective_device(self.backend, self.device)

    @property
    def launcher(self) -> str:
        return (self._topology or self._resolve()).launcher

    @property
    def is_main(self) -> bool:
        return (self._topology or self._resolve()).rank == 0

    @property
    def is_local_main(self) -> bool:
        topology = self._topology or self._resolve()
        if topology.nodes is None or topology.node_rank is None:
            return self.local_rank == 0
        return topology.nodes[topology.node_rank][0] == topology.rank

    @property
    def is_distributed(self) -> bool:
        """Whether the job has more than one rank."""
        return (self._topology or self._resolve()).world_size > 1

    @property
    def is_running(self) -> bool:
        return self._session is not None

    @property
    def owns_process_group(self) -> bool:
        """Whether the runtime made the default process group, and so will destroy it."""
        return self._default.is_ours

    @property
    def sources(self) -> dict[str, str]:
        """Where rank, local_rank, world_size, backend and device came from."""
        sources = (self._topology or self._resolve()).sources
        return {name: sources[name] for name in _SOURCES}

    def describe(self) -> str:
        """The identity as text, with the variable behind each value. Creates nothing."""
        topology = self._topology or self._resolve()
        rows = []
        for name in _DESCRIBED:
            try:
                value = str(getattr(self, name))
            except NotStartedError:
                value = "found at start"
            why = dict.fromkeys(
                filter(None, (topology.sources.get(name), topology.origins.get(name)))
            )
            rows.append((name, f"{value}  ({': '.join(why)})" if why else value))
        wiring = self._session.groups.wiring if self._session else None
        if wiring is not None:
            rows.append(("transport", wiring.summary))
        else:
            rows.append(("transport", "chosen at start" if topology.world_size > 1 else "local"))
        changed = self.config.model_dump(mode="json", exclude_defaults=True)
        rows.append(("config", ", ".join(f"{k}={v}" for k, v in changed.items()) or "defaults"))
        rows += [("hint", hint) for hint in topology.hints]
        return "\n".join(f"{name:19}{text}" for name, text in rows)
