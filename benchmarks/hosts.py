"""Checked collectives against raw gloo, for 2 + 2 ranks on two hosts made of network namespaces.

Run as root, from the repository's root: `python -m benchmarks.hosts`.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime
from runtime_manager.spawn.client import RUNTIME_MODULES
from tests.end_to_end.hosts import enter, obstacle, two_hosts
from tests.ranks import RankServer

Call = Callable[[], object]
Timings = dict[str, tuple[list[float], list[float]]]  # Seconds a call in each round: ours, gloo's.


def cases(manager: DistributedRuntime) -> dict[str, tuple[Call, Call, object]]:
    """For each row: our call, gloo's, and what both must return."""
    total = float(sum(range(manager.world_size)))

    def all_reduce(length: int) -> tuple[Call, Call, object]:
        mine = torch.full((length,), float(manager.rank))

        def raw() -> torch.Tensor:
            dist.all_reduce(result := mine.clone())
            return result

        return lambda: manager.all_reduce(mine), raw, torch.full((length,), total)

    return {
        "`barrier`": (manager.barrier, dist.barrier, None),
        "`all_reduce`, 4 B": all_reduce(1),
        "`all_reduce`, 4 KiB": all_reduce(1024),
    }


def check_barrier(manager: DistributedRuntime, barrier: Call) -> None:
    time.sleep(0.02 * manager.rank)
    arrived = time.monotonic()  # The hosts share a kernel, and so a clock.
    barrier()
    left = time.monotonic()
    if left < manager.all_reduce(arrived, "max"):
        raise AssertionError(f"rank {manager.rank} left a barrier before all had arrived")


def measure(pids: list[int], rounds: int, calls: int) -> Timings:
    enter(pids[int(os.environ["RANK"]) // 2])
    with DistributedRuntime() as manager:
        if (manager.num_nodes, manager.local_world_size) != (2, 2):
            raise AssertionError(f"the ranks are not 2 + 2:\n{manager.describe()}")
        check_barrier(manager, manager.barrier)
        check_barrier(manager, dist.barrier)
        timings: Timings = {}
        for name, (*contenders, expected) in cases(manager).items():
            timings[name] = [], []
            for turn in range(-1, rounds):  # The first only warms up.
                for side in (turn % 2, 1 - turn % 2):
                    manager.barrier()
                    began = time.perf_counter()
                    for _ in range(calls):
                        result = contenders[side]()
                    seconds = manager.all_reduce((time.perf_counter() - began) / calls, "max")
                    torch.testing.assert_close(result, expected, rtol=0, atol=0)
                    if turn >= 0:
                        timings[name][side].append(seconds)
        return timings


def cell(seconds: list[float]) -> str:
    low, median, high = (1e6 * value for value in statistics.quantiles(seconds, n=4))
    return f"{median:.0f} ({low:.0f} to {high:.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="at least 2")
    parser.add_argument("--calls", type=int, default=100, help="in each round")
    options = parser.parse_args()
    if options.rounds < 2 or options.calls < 1:
        parser.error("--rounds must be at least 2, and --calls at least 1")
    if reason := obstacle():
        sys.exit(f"this benchmark {reason}")
    with two_hosts() as hosts, RankServer(RUNTIME_MODULES) as server:
        env = {"MASTER_ADDR": hosts[0].address, "LOCAL_RANK": None, "LOCAL_WORLD_SIZE": None}
        arguments = [host.pid for host in hosts], options.rounds, options.calls
        outcomes = server.run(measure, *arguments, nproc=4, env=env, timeout=900)
    if not all(outcome.returned for outcome in outcomes):
        sys.exit("the ranks failed, or did not finish")
    print("| 2 + 2 ranks | Ours, checked (µs) | Raw gloo (µs) | Speed-up |\n|---|---|---|---|")
    for name, (ours, raw) in outcomes[0].value.items():
        ratio = statistics.median(raw) / statistics.median(ours)
        print(f"| {name} | {cell(ours)} | {cell(raw)} | {ratio:.2f}x |")
    print(
        f"\nMedians and quartiles of {options.rounds} interleaved rounds of {options.calls} calls, "
        f"on the slowest rank; {len(os.sched_getaffinity(0))} cores, torch {torch.__version__}."
    )


if __name__ == "__main__":
    main()
