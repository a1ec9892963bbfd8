"""What the doctor measures. Every rank takes part, and every rank gets all findings."""

from __future__ import annotations

import os
import platform
import socket
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from runtime_manager.comm.backends.shm.segment import missing_kernel
from runtime_manager.config.variables import PREFIX
from runtime_manager.launchers import launcher_variables
from runtime_manager.process.cores import usable_cores
from runtime_manager.process.devices import visible_accelerators
from runtime_manager.runtime import DistributedRuntime

_PREFIXES = (PREFIX, "NCCL_", "GLOO_")
_LARGE_BYTES = 8 << 20


def examine(manager: DistributedRuntime, before_start: dict[str, str]) -> dict[str, Any]:
    if manager.launcher == "launch":  # `--nproc` has set the launcher's variables since.
        shown = before_start.keys() | launcher_variables(os.environ)
        before_start = {name: value for name, value in variables().items() if name in shown}
    device = manager.device
    me = {
        "rank": manager.rank,
        "local_rank": manager.local_rank,
        "node_rank": manager.node_rank,
        "device": str(device),
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "visible_devices": visible_accelerators().count,
        "backend": manager.backend,
        "threads": torch.get_num_threads(),
        **this_host(before_start),
        "sources": manager.sources,
        "config": manager.config.model_dump(mode="json"),
        **_probe_precision(manager),
        "self_test": _self_test(manager),
    }
    return {
        "world_size": manager.world_size,
        "num_nodes": manager.num_nodes,
        "launcher": manager.launcher,
        "description": manager.describe(),
        "speed": _measure(manager),
        "ranks": manager.all_gather_object(me, key="doctor"),
    }


def variables() -> dict[str, str]:
    """Return the variables that bear on a job, and no others: reports get pasted in public."""
    named = {*launcher_variables(os.environ), "CUDA_VISIBLE_DEVICES"}
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if name in named or name.upper().startswith(_PREFIXES)
    }


def this_host(variables: dict[str, str]) -> dict[str, Any]:
    """Return what is known without a running runtime."""
    try:
        version = metadata.version("runtime-manager")
    except metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "host": socket.gethostname(),
        "cores": sorted(usable_cores()),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "runtime_manager": version,
        "native_kernel": not missing_kernel(),
        "variables": variables,
    }


def _probe_precision(manager: DistributedRuntime) -> dict[str, Any]:
    try:
        return {"reduced_precision": manager.is_reduced_precision(), "probe_error": None}
    except RuntimeError as error:
        return {"reduced_precision": None, "probe_error": str(error).strip().split("\n")[0]}


def _self_test(manager: DistributedRuntime) -> dict[str, bool]:
    """Run each collective on the rank's device, and compare with what it must give."""
    rank, size = manager.rank, manager.world_size
    ranks, last, total = list(range(size)), size - 1, size * (size - 1) // 2

    def tensor(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64, device=manager.device)

    ramp = torch.arange(_LARGE_BYTES // 8, device=manager.device)
    reduced: Any = manager.reduce(tensor(rank), dst=last)
    gathered: Any = manager.gather(tensor(rank), dst=last)
    exchanged = manager.all_to_all([tensor(rank * size + peer) for peer in ranks])
    leaf = tensor(rank).requires_grad_()
    manager.all_reduce(leaf).sum().backward()
    return {
        "all_reduce": manager.all_reduce(tensor(rank, 1)).tolist() == [total, size],
        "all_reduce, large": torch.equal(manager.all_reduce(ramp + rank), ramp * size + total),
        "all_reduce, numbers": manager.all_reduce({"rank": rank}, "max") == {"rank": last},
        "all_reduce, gradient": leaf.grad is not None and leaf.grad.tolist() == [size],
        "reduce": reduced.tolist() == [total] if rank == last else reduced is None,
        "broadcast": manager.broadcast(tensor(rank), src=last).tolist() == [last],
        "all_gather": manager.all_gather(tensor(rank)).tolist() == ranks,
        "gather": gathered.tolist() == ranks if rank == last else gathered is None,
        "reduce_scatter": manager.reduce_scatter(tensor(*ranks)).tolist() == [rank * size],
        "scatter": manager.scatter([tensor(peer) for peer in ranks]).tolist() == [rank],
        "all_to_all": torch.cat(exchanged).tolist() == [peer * size + rank for peer in ranks],
        "all_gather_object": manager.all_gather_object(str(rank)) == [str(r) for r in ranks],
        "sync_any": manager.sync_any(rank == last),
        "sync_all": manager.sync_all(rank == last) == (size == 1),
    }


def _measure(manager: DistributedRuntime) -> dict[str, float] | None:
    if not manager.is_distributed:
        return None  # Nothing travels.
    small = torch.zeros(1, device=manager.device)
    large = torch.zeros(_LARGE_BYTES // 4, device=manager.device)

    def seconds(call: Callable[[], object], repeats: int) -> float:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return float(manager.all_reduce(statistics.median(times), "max"))

    def reduce(value: torch.Tensor) -> Callable[[], object]:
        # Reading an element waits for the device.
        return lambda: manager.all_reduce(value, inplace=True)[0].item()

    return {
        "barrier_latency_us": round(seconds(manager.barrier, 50) * 1e6, 1),
        "all_reduce_latency_us": round(seconds(reduce(small), 50) * 1e6, 1),
        "bandwidth_mib_per_s": round(_LARGE_BYTES / 2**20 / seconds(reduce(large), 5), 1),
        "bandwidth_payload_mib": _LARGE_BYTES >> 20,
    }
