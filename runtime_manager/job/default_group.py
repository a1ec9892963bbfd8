"""torch's default process group: seeing the user's, and making and destroying ours."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from runtime_manager.cluster import GroupSnapshot, Topology
from runtime_manager.compat import torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError
from runtime_manager.job import teardown

# Ours must fire first: it names the rank, and torch's watchdog for NCCL ends the process.
_TIMEOUT_MARGIN = timedelta(seconds=30)


def torch_timeout(timeout: timedelta) -> timedelta:
    return timeout + _TIMEOUT_MARGIN


def usable_backend(topology: Topology) -> str:
    """Drop the parts of "cpu:gloo,cuda:nccl" that are for a device this rank does not use."""
    parts = [
        part
        for part in topology.backend.split(",")
        if ":" not in part or part.partition(":")[0] in ("cpu", topology.device_type)
    ]
    for name in (part.rpartition(":")[2] for part in parts):
        if not dist.is_backend_available(name):
            raise ConfigError(
                f"rank {topology.rank}: this build of torch ({torch.__version__}) has no {name} "
                "backend. Install one that has, or leave backend unset.",
                [topology.rank],
            )
    return ",".join(parts)


class DefaultGroup:
    """Belongs to the runtime, not to a session: one rank may need a group before `start`."""

    def __init__(self) -> None:
        self._made: dist.ProcessGroup | None = None

    @property
    def is_ours(self) -> bool:
        return self._made is not None and self._made is dist.group.WORLD

    def has_no_peers(self) -> bool:
        group = dist.group.WORLD
        return group is None or group.size() == 1

    def snapshot(self) -> GroupSnapshot | None:
        """The group that the user has made, if any."""
        group = dist.group.WORLD
        if group is None or group is self._made:
            return None
        backend = str(dist.get_backend())
        return GroupSnapshot(group.rank(), group.size(), backend, group.bound_device_id)

    def make(
        self,
        topology: Topology,
        store: dist.Store,
        timeout: timedelta,
        connect: Callable[[Callable[[], None]], None] = lambda init: init(),
    ) -> dist.ProcessGroup:
        """Make the group. `connect` runs the call in which gloo waits for the peers.

        torch gets no `device_id`, or it would split each new group from this one. A split blocks
        on ranks outside the group, connects groups that are never used, and can crash.
        """
        store.set_timeout(torch_timeout(timeout))  # NCCL waits there for a late rank, too.
        backend, excepthook = usable_backend(topology), sys.excepthook
        init = functools.partial(
            dist.init_process_group,
            backend,
            store=store,
            rank=topology.rank,
            world_size=topology.world_size,
            timeout=torch_timeout(timeout),
        )
        try:
            connect(init)
        except BaseException:
            if dist.is_initialized():
                dist.destroy_process_group()
            torch_groups.forget_failed_init()
            raise
        finally:
            sys.excepthook = excepthook  # Each init wraps it once more.
        self._made = dist.group.WORLD
        assert self._made is not None
        return self._made

    def destroy(self, config: RuntimeConfig, *, failed: bool = False) -> None:
        """If the group is ours, destroy it, and with it every other."""
        ours, self._made = self.is_ours, None
        if ours:
            teardown.destroy(torch_groups.registered_groups(), config, failed=failed)


def first_collective(device: torch.device) -> None:
    """Connect the default group's backend for `device`, so that a broken one fails the start."""
    dist.all_reduce(probe := torch.zeros(1, device=device))
    probe.item()
