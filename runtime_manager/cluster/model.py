"""The facts that go into resolution, and the `Topology` that comes out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from runtime_manager.errors import ConfigError

INDEX_MARK = "#"
"""Starts a `node` that is the launcher's node index, and so outranks host names."""


@dataclass(frozen=True)
class GroupSnapshot:
    """An existing default process group. `backend` is "undefined" if its maker named none."""

    rank: int
    world_size: int
    backend: str
    device: torch.device | None


@dataclass(frozen=True)
class Accelerators:
    """The accelerators that this process can see."""

    type: str | None
    count: int
    current: int | None = None
    """The current device's index, unless it is known that the user did not choose it."""


@dataclass(frozen=True)
class Topology:
    """Who and where this rank is. `None` means not known before `locate`."""

    rank: int
    world_size: int
    backend: str
    launcher: str
    local_rank: int | None
    local_world_size: int | None
    node_rank: int | None
    num_nodes: int | None
    device_type: str
    chosen_device: torch.device | None
    asked_index: int | None
    """The device's index, if the user or the process group gave one."""
    device_problem: str | None
    """Why no device can be used. Kept for `device` to raise, so that `rank` needs no GPU."""
    sources: Mapping[str, str]
    origins: Mapping[str, str]
    """The variable, or the reason, behind each value."""
    hints: tuple[str, ...]
    node: str | None
    """The launcher's own name for this rank's node."""
    one_host: bool
    """The whole job is known to be on one host."""
    several_hosts: bool
    """Something speaks of a second host. Before `locate`, both may be false."""
    nodes: tuple[tuple[int, ...], ...] | None
    """The ranks of each node, by node rank and then by local rank."""

    @property
    def device(self) -> torch.device | None:
        """This rank's device; `None` while it depends on an unknown local rank."""
        if self.device_problem:
            raise ConfigError(self.device_problem, [self.rank])
        return self.chosen_device
