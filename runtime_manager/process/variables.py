"""The environment variables that a run sets for torch and other libraries."""

from __future__ import annotations

from collections.abc import Mapping

from runtime_manager.cluster import Topology, nccl
from runtime_manager.cluster.endpoint import is_loopback
from runtime_manager.launchers import Environment


def default_variables(topology: Topology, environ: Mapping[str, str]) -> dict[str, str | None]:
    deprecated = environ.get("NCCL_ASYNC_ERROR_HANDLING", "").strip()
    defaults = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": deprecated or "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    changes: dict[str, str | None] = {
        name: value for name, value in defaults.items() if not environ.get(name, "").strip()
    }
    if "NCCL_ASYNC_ERROR_HANDLING" in environ:
        changes["NCCL_ASYNC_ERROR_HANDLING"] = None
    if topology.world_size > 1:
        # Also over a stale value, which would give other libraries the wrong rank.
        for name in ("rank", "local_rank", "world_size", "local_world_size", "node_rank"):
            changes[name.upper()] = str(getattr(topology, name))
    return changes


def nccl_variables(topology: Topology, environ: Mapping[str, str]) -> dict[str, str]:
    """For while NCCL first connects, when it reads them. A job submitted later must lack them."""
    # A variable would outrank NCCL's files, and rule out a network that was asked for by name.
    chosen = any(nccl.setting(name, environ) for name in ("NCCL_IB_DISABLE", "NCCL_NET"))
    return {"NCCL_IB_DISABLE": "1"} if topology.one_host and not chosen else {}


def address_variables(host: str, port: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """Where the ranks met, for other libraries. What is set stays: it may be meant for RPC."""
    env, changes = Environment(environ), {}
    given_host, given_port = env.text("MASTER_ADDR"), env.text("MASTER_PORT")
    if port is not None and given_port is None:
        changes["MASTER_PORT"] = given_port = str(port)
    # The store of a job on one host listens on loopback, whatever name that host was given.
    on_loopback = given_port == str(port) and is_loopback(host)
    if given_host is None or (on_loopback and not is_loopback(given_host)):
        changes["MASTER_ADDR"] = host
    return changes
