"""Applying a run's process-wide settings: variables, thread count, precision and device."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from runtime_manager.cluster import Topology, has_device_backend
from runtime_manager.compat import torch_fsdp, torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.environ import variables
from runtime_manager.process import precision
from runtime_manager.process.cores import share_cores
from runtime_manager.process.devices import bind_device
from runtime_manager.process.variables import address_variables, default_variables


@contextmanager
def process_settings(
    config: RuntimeConfig, topology: Topology, met_at: tuple[str, int | None], sharers: int
) -> Iterator[None]:
    """Apply a run's settings, and put them back afterwards. Only the current device stays.

    `met_at` is the host and port at which the ranks met. `sharers` is the number of ranks that
    compete for this rank's cores.
    """
    assert topology.device is not None
    with ExitStack() as stack:
        if config.env_defaults:
            stack.enter_context(variables(default_variables(topology, os.environ)))
            if topology.world_size > 1:
                address = address_variables(*met_at, os.environ)
                stack.enter_context(variables(address))
            if sharers > 1:
                stack.enter_context(share_cores(sharers))
        if config.precision is not None:
            stack.enter_context(precision.precision_scope(config.precision))
        if config.deterministic:
            stack.enter_context(precision.deterministic_scope())
        if topology.world_size > 1:
            stack.enter_context(torch_fsdp.shards_kept_in_place())
        bind_device(topology.device, topology.rank)
        if config.watchdog and has_device_backend(topology):  # Without it, no wait is patched.
            stack.enter_context(torch_groups.barriers_on(topology.device.index))
        yield
