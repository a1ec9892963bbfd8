"""The states of a runtime that is not running. The third state, running, is a `Session`.

Each state has a `config`, a `topology` and `groups`.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from runtime_manager.cluster import Topology, resolve
from runtime_manager.compat.cpython import RAW_ENVIRON
from runtime_manager.config import RuntimeConfig
from runtime_manager.config.variables import effective_config
from runtime_manager.errors import NotStartedError
from runtime_manager.job.communicators import Communicators
from runtime_manager.job.default_group import DefaultGroup
from runtime_manager.job.groups import Groups
from runtime_manager.process import children
from runtime_manager.process.devices import visible_accelerators
from runtime_manager.process.exits import ProcessHooks


class Idle:
    """Before and between runs. Values follow the present variables and process group."""

    def __init__(self, default: DefaultGroup, hooks: ProcessHooks) -> None:
        self._asked = RuntimeConfig.model_construct()
        self._default = default
        self._hooks = hooks
        self._groups: Groups | None = None
        # The variables that `_groups` is right for.
        self._checked_for: dict[Any, Any] | None = None

    def configure(self, asked: RuntimeConfig) -> None:
        self._asked, self._checked_for = asked, None

    @property
    def config(self) -> RuntimeConfig:
        return effective_config(self._asked, os.environ)

    @property
    def topology(self) -> Topology:
        if get_worker_info() is not None and (inherited := children.inherited()):
            return inherited.topology
        return resolve(self.config, os.environ, self._default.snapshot(), visible_accelerators())

    @property
    def groups(self) -> Groups:
        """Those of a lone rank, which needs no start."""
        if get_worker_info() is not None:
            raise children.refusal(self.topology.rank)
        groups = self._groups
        if groups and self._checked_for == RAW_ENVIRON and self._default.has_no_peers():
            return groups
        topology = self.topology
        if topology.world_size > 1:
            raise NotStartedError(
                f"rank {topology.rank} of {topology.world_size} has not joined the others. "
                "Call manager.start() first, or work inside `with DistributedRuntime():`."
            )
        if groups is None or groups.topology != topology:
            groups = Groups(Communicators(topology, checked=True), self.config, self._default)
        self._hooks.install()
        self._groups, self._checked_for = groups, dict(RAW_ENVIRON)
        return groups

    def forget_groups(self) -> None:
        self._groups = None


@dataclass(frozen=True)
class Forked:
    """In a child that was forked during a run. It has its parent's identity, and cannot join."""

    config: RuntimeConfig
    topology: Topology

    @property
    def groups(self) -> Groups:
        raise children.refusal(self.topology.rank)
