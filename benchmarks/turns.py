"""Timing contenders that take turns in one job."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

from benchmarks.timing import Samples
from runtime_manager import DistributedRuntime

ROUNDS = 11


def take_turns(
    manager: DistributedRuntime,
    contenders: Mapping[str, Callable[[], object]],
    reset: Callable[[], object] = lambda: None,
) -> Samples:
    """Seconds for one call on the slowest rank, in each round after a first that warms up."""
    samples: Samples = {name: [] for name in contenders}
    for index in range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if index % 2 else -1]:
            reset()
            manager.barrier()
            began = time.perf_counter()
            contenders[name]()
            samples[name].append(manager.all_reduce(time.perf_counter() - began, "max"))
    return {name: times[1:] for name, times in samples.items()}


def ratio(over: list[float], under: list[float]) -> str:
    return f"{statistics.median(a / b for a, b in zip(over, under, strict=True)):.2f}×"
