"""The share of a run that is useful, with frequent saves and seeded kills under torchrun.

python -m benchmarks.recovery [--seed 0] [--steps 300] [--kills 3] [--libraries ...]

torchft is included if it is installed. It listens on all interfaces, so run it under `unshare`.
Its version 0.2 imports with opentelemetry-sdk 1.39, but not with 1.46.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import recovery_job
from benchmarks.timing import duration, table

SAVES = 10
DEADLINE = 240
THREE_HOURS = 3 * 3600


class Event(NamedTuple):
    kind: str
    step: int
    rank: int
    pid: int
    time: float


class Kill(NamedTuple):
    step: int
    rank: int
    delay: float


class Run(NamedTuple):
    events: list[Event]
    weights: dict[str, torch.Tensor]

    @property
    def seconds(self) -> float:
        """From the first start of the loop to the end of the last step."""
        return self.events[-1].time - self.events[0].time


def read(folder: Path) -> list[Event]:
    lines = (folder / "events").read_text().split("\n")[:-1]
    return [Event(*json.loads(line)) for line in lines]


@contextlib.contextmanager
def launched(library: str, *arguments: object) -> Iterator[list[subprocess.Popen[bytes]]]:
    """torchrun with two ranks. For torchft, one torchrun for each, as it wants."""
    with contextlib.ExitStack() as stack:
        agents: list[dict[str, str]] = [{}]
        if library == "torchft":
            from torchft.coordination import LighthouseServer

            lighthouse = LighthouseServer("127.0.0.1:0", 1, 100, heartbeat_timeout_ms=1000)
            stack.callback(lighthouse.shutdown)
            address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"
            agents = [{"TORCHFT_LIGHTHOUSE": address, "REPLICA": rank} for rank in "01"]
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += ["--local-addr=127.0.0.1", f"--nproc-per-node={2 // len(agents)}"]
        command += ["--max-restarts=5", recovery_job.__file__, library, *map(str, arguments)]
        log = stack.enter_context(Path(str(arguments[0]), "log").open("w"))
        processes = []
        for variables in agents:
            variables = {**os.environ, **variables, "OMP_NUM_THREADS": "1"}
            process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield processes


def run(library: str, steps: int, every: int, kills: list[Kill]) -> Run:
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + DEADLINE
        (folder / "events").touch()
        with launched(library, folder, steps, every) as agents:
            killed: set[int] = set()
            for kill in kills:
                while not (pid := reached(read(folder), kill, killed)):
                    is_running = all(agent.poll() is None for agent in agents)
                    assert is_running and time.monotonic() < deadline, (folder / "log").read_text()
                    time.sleep(0.1)
                time.sleep(kill.delay)
                os.kill(pid, signal.SIGKILL)
                killed.add(pid)
            statuses = [agent.wait(deadline - time.monotonic()) for agent in agents]
        assert not any(statuses), (folder / "log").read_text()
        return Run(read(folder), torch.load(folder / "weights0.pt"))


def reached(events: list[Event], kill: Kill, killed: set[int]) -> int | None:
    """The victim's process, once both ranks are alive and at the kill's step."""
    last = {each.rank: each for each in events}
    ready = [each for each in last.values() if each.step >= kill.step and each.pid not in killed]
    return last[kill.rank].pid if len(ready) == 2 else None


def account(run: Run) -> Counter[str]:
    """Where rank 0's time went."""
    spent: Counter[Any] = Counter()
    furthest = 0
    for before, event in itertools.pairwise(each for each in run.events if each.rank == 0):
        kind = "again" if event.kind == "step" and event.step <= furthest else event.kind
        spent[kind] += event.time - before.time  # type: ignore[assignment]
        furthest = max(furthest, event.step)
    return spent


def compare(library: str, steps: int, kills: list[Kill]) -> list[object]:
    calm, disturbed = run(library, steps, 0, []), run(library, steps, steps // SAVES, kills)
    is_equal = all(map(torch.equal, calm.weights.values(), disturbed.weights.values()))
    row: list[object] = [library, f"{steps / calm.seconds:.2f}", f"{steps / disturbed.seconds:.2f}"]
    row += [f"{calm.seconds / disturbed.seconds:.0%}", "Equal" if is_equal else "Different"]
    if library == "torchft":  # Its other rank goes on during a restart.
        return row + [""] * 5
    spent, slowing = account(disturbed), slowed_by_saves(disturbed, steps // SAVES)
    parts = spent["start"], spent["again"], spent["save"], slowing
    row += [duration(part) if part > 0 else "0" for part in parts]
    saving = (spent["save"] + slowing) / (spent["step"] - slowing)
    failure = (spent["start"] + spent["again"]) / len(kills)
    return [*row, f"{(1 - failure / THREE_HOURS) / (1 + saving):.1%}"]


def slowed_by_saves(run: Run, every: int) -> float:
    """How much longer the first half of the steps after each save took than the second half."""
    own = [each for each in run.events if each.rank == 0]
    pairs = reversed([*itertools.pairwise(own)])  # So that a step counts as it first ran.
    times = {b.step: b.time - a.time for a, b in pairs if b.kind == "step"}
    half, saves = every // 2, range(every, max(times) - every + 1, every)
    added = (
        sum(times[save + n] - times[save + half + n] for n in range(1, half + 1)) for save in saves
    )
    return max(statistics.median(added), 0) * len(saves)


def main() -> None:
    installed = [name for name in recovery_job.LIBRARIES if importlib.util.find_spec(name)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--libraries", nargs="+", choices=installed, default=installed)
    args = parser.parse_args()
    rng, part = random.Random(args.seed), int(0.8 * args.steps / args.kills)
    kills = [
        Kill(rng.randrange(n * part, (n + 1) * part) + 1, rng.randrange(2), rng.uniform(0, 0.1))
        for n in range(args.kills)
    ]
    header = ["Library", "Steps a second, undisturbed", "Disturbed", "Useful share", "Weights"]
    header += ["Restarts", "Steps done again", "Blocked in saves", "Slowed by saves"]
    rows = (compare(library, args.steps, kills) for library in args.libraries)
    title = f"{args.steps} steps with {SAVES - 1} saves and {args.kills} kills"
    table(title, [*header, "At a failure in three hours"], rows)


if __name__ == "__main__":
    main()
