"""What `runtime-manager status` and the profiler's spans cost a job, and how quick an answer is.

python -m benchmarks.status
"""

from __future__ import annotations

import inspect
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from benchmarks.timing import duration, table
from runtime_manager import DistributedRuntime
from runtime_manager.comm import Communicator, communicator
from runtime_manager.watchdog import status_server
from tests.ranks import RankServer

Row = tuple[str, str]


def added(pairs: list[list[float]]) -> str:
    """Each pair has a time with something, and one without."""
    low, median, high = statistics.quantiles([a / b - 1 for a, b in pairs], n=4)
    usual = duration(statistics.median(without for _, without in pairs))
    return f"{median:.1%} of {usual} (quartiles {low:.1%} and {high:.1%})"


def spans() -> str:
    """Against the same `run` without its look at the profiler."""
    source = textwrap.dedent(inspect.getsource(Communicator.run))
    assert "PROFILER[IS_ON]" in source
    runs = []
    for text in (source, source.replace("PROFILER[IS_ON]", "False")):
        exec(text, scope := dict(vars(communicator)))
        runs.append(scope["run"])
    with DistributedRuntime(device="cpu") as manager:

        def barriers(side: int) -> float:
            with mock.patch.object(Communicator, "run", runs[side]):
                began = time.perf_counter()
                for _ in itertools.repeat(None, 3000):
                    manager.barrier()
                return (time.perf_counter() - began) / 3000

        orders = itertools.islice(itertools.cycle([(0, 1), (1, 0)]), 1000)
        rounds = [{side: barriers(side) for side in order} for order in orders]
    return added([[each[0], each[1]] for each in rounds])


def small_steps(listens: bool) -> float:
    listen = status_server._listen if listens else lambda *_: None
    with mock.patch.object(status_server, "_listen", listen):
        manager = DistributedRuntime(device="cpu")
        manager.start()
    model, began = manager.wrap_ddp(torch.nn.Linear(8, 8)), 0.0
    for x in (loader := manager.data_loader(torch.ones(4096, 8), 8)).steps(350):
        began = time.perf_counter() if loader.step == 50 else began
        model(x).sum().backward()
    seconds = (time.perf_counter() - began) / 300
    manager.shutdown()
    return seconds


def listening() -> str:
    orders = itertools.islice(itertools.cycle([(True, False), (False, True)]), 60)
    rounds = [{side: small_steps(side) for side in order} for order in orders]
    return added([[each[True], each[False]] for each in rounds])


def one_is_slow(folder: Path) -> None:
    with DistributedRuntime(device="cpu") as manager:
        (folder / str(manager.rank)).touch()
        time.sleep(600 * (manager.rank == 41))
        manager.barrier()


def answers(server: RankServer) -> Iterator[Row]:
    with (
        tempfile.TemporaryDirectory() as name,
        server.start(one_is_slow, Path(name), nproc=64) as job,
    ):
        assert job.wait_until(lambda: len(os.listdir(name)) == 64, 300)
        job.wait(2)
        command, times = (
            [sys.executable, "-m", "runtime_manager", "status", str(job.ranks[7].pid)],
            [],
        )
        for _ in range(10):
            began = time.perf_counter()
            output = subprocess.check_output(command, text=True)
            times.append(time.perf_counter() - began)
            assert "for rank 41, which" in output, output
    seconds = f"{duration(statistics.median(times))}, and at most {duration(max(times))}"
    yield (
        "An answer from 64 ranks, of which one is late",
        f"{seconds}; {len(output.splitlines())} lines",
    )


def main() -> None:
    with RankServer() as server:
        rows = [
            (title, server.run(measure, nproc=2, timeout=600)[0].value)
            for title, measure in (
                ("With the profiler off, spans add to `barrier`", spans),
                ("Listening for the command adds to a tiny DDP step", listening),
            )
        ]
        table("Status", ["What", "Measured"], [*rows, *answers(server)])


if __name__ == "__main__":
    main()
