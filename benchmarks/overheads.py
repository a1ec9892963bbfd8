"""What the runtime costs beside the collectives: import, start, memory, waiting and scaling.

python -m benchmarks.overheads
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator

import torch
import torch.distributed as dist

from benchmarks.timing import duration, race, summary, table
from runtime_manager import DistributedRuntime, launch
from tests.ranks import RankServer

Row = tuple[str, str]

IMPORT = """
import time, torch
began = time.perf_counter()
{}
print(time.perf_counter() - began)
"""


def one_rank() -> Iterator[Row]:
    manager = DistributedRuntime(device="cpu")
    methods = ("all_reduce", "all_gather", "broadcast", "gather_object")
    calls = [*(f"{method}(1.5)" for method in methods), "scatter([1.5])"]
    cells: dict[str, list[str]] = {call: [] for call in calls}
    for state in ("before start", "running"):
        for call, times in cells.items():
            assert eval(f"manager.{call}") in (1.5, [1.5])
            runs = timeit.repeat(f"manager.{call}", globals=locals(), number=3000, repeat=15)
            times.append(f"{summary([seconds / 3000 for seconds in runs])} {state}")
        manager.start()
    manager.reset()
    for call, times in cells.items():
        yield f"`{call}` on one rank", ", ".join(times)


def import_time() -> Iterator[Row]:
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    for statement in ("import runtime_manager", "from runtime_manager import DistributedRuntime"):
        command = [sys.executable, "-c", IMPORT.format(statement)]
        times = [float(subprocess.check_output(command, env=env)) for _ in range(10)]
        yield f"`{statement}`, after torch", summary(times[1:])


def time_start(ours: bool) -> float:
    if os.environ["RANK"] != "0":
        time.sleep(0.2)  # Too early, torch's client would back off for half a second.
    began = time.perf_counter()
    if ours:
        DistributedRuntime(device="cpu").start()
    else:
        dist.init_process_group("gloo")
    return time.perf_counter() - began


def start_time() -> Iterator[Row]:
    times: dict[bool, list[float]] = {True: [], False: []}
    with RankServer() as server:
        for _ in range(9):
            for ours, samples in times.items():
                samples.append(server.run(time_start, ours, nproc=2, quick_exit=True)[1].value)
    yield "`init_process_group`, on the last rank to arrive", summary(times[False])
    yield "The first `start`, likewise", summary(times[True])


def wake_time(manager: DistributedRuntime) -> float:
    """From the last rank's arrival until one that has fallen asleep returns."""
    time.sleep(0 if manager.is_main else 0.013)
    arrived = time.perf_counter()  # One clock for the whole host.
    manager.barrier()
    times = manager.all_gather_object((arrived, time.perf_counter()))
    return times[0][1] - times[1][0]


def in_ranks(manager: DistributedRuntime) -> list[Row]:
    rows = [("A sleeping rank's wake-up", summary([wake_time(manager) for _ in range(200)]))]
    if not manager.is_main:
        time.sleep(10)
    before_cpu = time.process_time()
    manager.barrier()
    share = (time.process_time() - before_cpu) / 10
    rows.append(("CPU of a rank that waits 10 s, all threads", f"{share:.1%} of a core"))

    for label, small, make in (
        ("payload, from 100 kB", 25_000, torch.zeros),
        ("payload, from 10 MB", 2_500_000, torch.zeros),
        ("tensors in a dict, from 100", 100, lambda n: {str(i): torch.zeros(8) for i in range(n)}),
        ("numbers in a dict, from 100", 100, lambda n: {str(i): 0.0 for i in range(n)}),
    ):
        inplace = make is torch.zeros
        values = {"small": make(small), "large": make(10 * small)}
        calls = {
            k: lambda v=v, i=inplace: manager.all_reduce(v, inplace=i) for k, v in values.items()
        }
        short, long = map(statistics.median, race(manager, calls).values())
        measured = f"{long / short:.1f}× ({duration(short)} to {duration(long)})"
        rows.append((f"`all_reduce` of ten times the {label}", measured))
    return rows


def main() -> None:
    rows = [*one_rank(), *import_time(), *start_time()]
    rows += launch(in_ranks, nproc=2, config={"device": "cpu"})[0]
    table("Overheads", ["What", "Measured"], rows)


if __name__ == "__main__":
    main()
