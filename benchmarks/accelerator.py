"""The host time that a checked collective adds to the raw call, on the simulated accelerator.

python -m benchmarks.accelerator
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from benchmarks.timing import duration, table
from runtime_manager import DistributedRuntime
from tests import simulator
from tests.ranks import RankServer
from tests.simulator import build

ROUNDS, CALLS = 41, 20
Call = Callable[[], object]


def pairs(manager: DistributedRuntime) -> dict[str, tuple[Call, Call]]:
    """Ours and the raw call, which allocates a result wherever ours returns a new one."""
    x = torch.zeros(1024, device=manager.device)
    parts = list(x.chunk(2))
    return {
        "`all_reduce`": (lambda: manager.all_reduce(x), lambda: dist.all_reduce(new(x).copy_(x))),
        "`all_reduce` in place": (
            lambda: manager.all_reduce(x, inplace=True),
            lambda: dist.all_reduce(x),
        ),
        "`all_gather`": (
            lambda: manager.all_gather(x),
            lambda: dist.all_gather_single(x.new_empty(2048), x),
        ),
        "`reduce_scatter`": (
            lambda: manager.reduce_scatter(x),
            lambda: dist.reduce_scatter_single(x.new_empty(512), x),
        ),
        "`all_to_all`": (
            lambda: manager.all_to_all(parts),
            lambda: dist.all_to_all(list(map(new, parts)), parts),
        ),
        "`broadcast`": (
            lambda: manager.broadcast(x),
            lambda: dist.broadcast(new(x) if manager.rank else new(x).copy_(x), 0),
        ),
    }


def new(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(like.shape)


def measure() -> list[list[str]]:
    simulator.install()
    rows = []
    with DistributedRuntime() as manager:
        # As mpirun does. Else the two, which wake each other, often share a core for a while.
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[manager.rank]])

        def host_time(call: Call) -> float:
            manager.barrier()
            with simulator.busy_stream():  # Its kernels are Python, and would compete for the GIL.
                manager.sync_any(False)
                began = time.perf_counter()
                for _ in range(CALLS):
                    call()
                seconds = (time.perf_counter() - began) / CALLS
                return float(manager.all_reduce(seconds, "max"))

        for name, calls in pairs(manager).items():
            ours, raw = zip(*([*map(host_time, calls)] for _ in range(ROUNDS)), strict=True)
            added = statistics.median(a - b for a, b in zip(ours, raw, strict=True))
            rows.append([name, duration(statistics.median(raw)), f"{added * 1e6:.1f} µs"])
    return rows


def main() -> None:
    build.build()
    with RankServer() as server:
        rows = server.run(measure, nproc=2, timeout=300)[0].value
    table("Host time, 4 KiB on two simulated devices", ["Call", "Raw call", "Ours adds"], rows)


if __name__ == "__main__":
    main()
