"""Decides this rank's identity, device and backend, and where the ranks meet."""

from runtime_manager.cluster.devices import (
    backend_for,
    collective_device,
    has_device_backend,
    require_device,
)
from runtime_manager.cluster.endpoint import Endpoint, find_endpoint
from runtime_manager.cluster.model import Accelerators, GroupSnapshot, Topology
from runtime_manager.cluster.nccl import is_nccl
from runtime_manager.cluster.nodes import locate
from runtime_manager.cluster.resolution import check_against_group, check_against_running, resolve

__all__ = [
    "Accelerators",
    "Endpoint",
    "GroupSnapshot",
    "Topology",
    "backend_for",
    "check_against_group",
    "check_against_running",
    "collective_device",
    "find_endpoint",
    "has_device_backend",
    "is_nccl",
    "locate",
    "require_device",
    "resolve",
]
