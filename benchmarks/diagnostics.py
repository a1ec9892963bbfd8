"""What the checks cost, and how surely a slow rank is named.

python -m benchmarks.diagnostics [--runs 20]
"""

from __future__ import annotations

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.timing import summary, table
from benchmarks.turns import ratio, take_turns
from runtime_manager import DistributedRuntime, StragglerReport, launch
from runtime_manager.watchdog.observe.sampler import WaitSampler

SECONDS = 10
SLOWDOWN = 0.2  # Of a step, for which the slow rank computes before each.


def costs(manager: DistributedRuntime) -> list[list[str]]:
    model = manager.wrap_ddp(nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(100))))
    flat = torch.zeros(sum(parameter.numel() for parameter in model.parameters()))
    contenders: dict[str, Callable[[], object]] = {
        "gloo's `all_reduce`": lambda: dist.all_reduce(flat),
        "`check_replicas`": lambda: manager.check_replicas(model),
        "`check_finite`": lambda: manager.check_finite(model),
    }
    times = take_turns(manager, contenders)
    gloo = next(iter(times.values()))
    return [[name, summary(own), ratio(own, gloo)] for name, own in times.items()]


def train(manager: DistributedRuntime, slow: int | None) -> tuple[StragglerReport, float]:
    """Train for ten seconds. Return the report, and the share of a core that the watchdog took."""
    layers = (layer for _ in range(6) for layer in (nn.Linear(512, 512), nn.GELU()))
    model = manager.wrap_ddp(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batch = torch.randn(256, 512)

    def run(steps: int, extra: float = 0.0) -> float:
        began = time.perf_counter()
        for _ in range(steps):
            busy_until = time.perf_counter() + extra
            while time.perf_counter() < busy_until:
                batch.mul(2)
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return float(manager.all_reduce((time.perf_counter() - began) / steps, "max"))

    run(5)
    seconds = run(30)
    (watchdog,) = (each for each in threading.enumerate() if each.name == "runtime-watchdog")
    clock = time.pthread_getcpuclockid(watchdog.ident or 0)
    manager.straggler_report()
    before, slowdown = time.clock_gettime(clock), 0.0 if slow is None else SLOWDOWN
    run(round(SECONDS / seconds / (1 + slowdown)), slowdown * seconds * (manager.rank == slow))
    report = manager.straggler_report()
    return report, (time.clock_gettime(clock) - before) / report.elapsed


def trials(manager: DistributedRuntime, runs: int) -> list[list[str]]:
    def row(title: str, slow: list[int | None]) -> list[str]:
        reports, loads = zip(*(train(manager, rank) for rank in slow), strict=True)
        named = [report.slow_ranks for report in reports]
        right = sum(
            ranks == (() if rank is None else (rank,))
            for ranks, rank in zip(named, slow, strict=True)
        )
        gaps = [abs(each.waited[0] - each.waited[1]) / each.elapsed for each in reports]
        spread = f"{min(gaps):.1%} to {max(gaps):.1%}"
        return [title, f"{right} of {len(slow)}", spread, f"{statistics.median(loads):.2%}"]

    def skip(sampler: WaitSampler) -> None:
        sampler.due = time.monotonic() + 0.1  # The watchdog's own tick.

    rows = [
        row("One rank 20% slower", [run % 2 for run in range(runs)]),
        row("Balanced", [None] * runs),
    ]
    with mock.patch.object(WaitSampler, "sample", skip):
        return [*rows, ["Balanced, and not sampled", "", "", row("", [None] * 3)[-1]]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    runs = parser.parse_args().runs
    header = ["Call", "Time", "Over gloo's"]
    table("100 million parameters", header, launch(costs, nproc=2, config={"device": "cpu"})[0])
    header = ["Job", "Right", "Difference in waits", "The watchdog's share of a core"]
    for shared in (True, False):
        rows = launch(trials, runs, nproc=2, config={"device": "cpu", "shared_memory": shared})[0]
        table(
            f"Slow ranks, with gradients by {'shared memory' if shared else 'gloo'}", header, rows
        )


if __name__ == "__main__":
    main()
