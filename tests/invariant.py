"""An exception at each line of each collective in turn, on one rank: `python -m tests.invariant`.

The rank catches it and goes on. Then either all ranks must have raised from that call, and the next
calls be right, or the job must have failed, and every later call raise.

A call lasts from the first statement in `Communicator.run`'s `try` until its last `run` ends. An
exception outside that is like one in the user's own line, before or after.
"""

import argparse
import contextlib
import functools
import itertools
import json
import math
import os
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dis import opmap
from pathlib import Path
from typing import NamedTuple

import torch

import runtime_manager
from runtime_manager import CollectiveTimeoutError, DistributedRuntime, DistributedRuntimeError
from runtime_manager.comm import Communicator
from tests.comm.scenarios import SCENARIOS, plain
from tests.devices import CPU, SIM
from tests.ranks import RankServer
from tests.simulator import build

PACKAGE = os.path.dirname(runtime_manager.__file__) + os.sep
# Each kind of job: its device, its number of ranks, and whether it has shared memory.
JOBS = {"shared": (CPU, 2, True), "gloo": (CPU, 2, False), "sim": (SIM, 2, True)}
ON_SIMULATOR = ("all_reduce, small", "all_gather, large", "scatter, small", "backward of max")
# A call only queues its work on a device, so after a failure its result is undefined.
UNDEFINED = "job failed before the device finished"
GOOD = ("all raised", "job failed", UNDEFINED, "absorbed", "not reached")
TIMEOUT = 20
TRIALS_IN_A_JOB = 100


class InjectedError(Exception):
    pass


class InjectedInterrupt(BaseException):
    pass


class Point(NamedTuple):
    """A line, and the stage of the call at which it runs."""

    file: str
    line: int
    exchanges: int
    preparing: bool


class Trial(NamedTuple):
    job: str
    scenario: str
    victim: int
    point: Point
    interrupt: bool


class Tracer:
    """Lists the points of a call, and raises `error` at `target`."""

    def __init__(self, target=None, error=None):
        self.points = []
        self.end = 0  # How many of them came before the call ended.
        self.fired = False
        self._target, self._error = target, error
        self._runs = []
        self._comm = None
        self._calls_before = {}
        self._raising = False

    def __call__(self, frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(PACKAGE):
            return None
        if code is Communicator.run.__code__:
            self._follow_run(frame, event, argument)
        if event == "line" and self._comm is not None and not self._raising:
            if code.co_code[frame.f_lasti] == opmap["NOP"]:
                return self  # A `try:`, where nothing can be raised, and no handler would see it.
            exchanges = sum(comm.calls - calls for comm, calls in self._calls_before.items())
            preparing = bool(self._runs) and self._comm.call is None
            point = Point(code.co_filename[len(PACKAGE) :], frame.f_lineno, exchanges, preparing)
            self.points.append(point)
            if point == self._target:
                self.fired = True
                raise self._error
        return self

    def _follow_run(self, frame, event, argument):
        if event == "call":
            self._runs.append(frame.f_lineno)
        elif event == "line" and self._runs[-1] == frame.f_code.co_firstlineno:
            self._runs[-1] = frame.f_lineno  # The `try` itself.
        elif event == "line":
            self._comm = comm = frame.f_locals["self"]
            self._calls_before.setdefault(comm, comm.calls)
        elif event == "return":
            self._runs.pop()
            self.end = len(self.points)
        elif event == "exception" and len(self._runs) == 1:
            # No handler can be safe from a second exception, on its own first line.
            self._raising |= self._comm.is_in_step(argument[1])


@functools.cache
def caches():
    modules = [module for name, module in sys.modules.items() if name.startswith("runtime_manager")]
    found = (item for module in modules for item in vars(module).values())
    return {item for item in found if hasattr(item, "cache_clear")}


def attempt(manager, name, step, tracer=None):
    """How one call of a scenario ends on this rank."""
    answer = None
    try:
        call, answer = SCENARIOS[name](manager, step)
        for cache in caches() if tracer else ():  # So that the lines which plan it run too.
            cache.cache_clear()
        # Only this thread is traced.
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(tracer)
            try:
                result = call()
            finally:
                sys.settrace(None)
        return "right" if plain(result) == plain(answer) else "wrong"
    except CollectiveTimeoutError:
        return "hung"
    except (Exception, InjectedInterrupt) as error:
        expected = type(error) is answer and "Injected" not in str(error)
        return "right" if expected else f"raised {type(error).__name__}: {str(error)[:300]}"


def record(job, names):
    """In a rank: the distinct points of each scenario."""
    points = {}
    with DistributedRuntime(shared_memory=JOBS[job][2], timeout=TIMEOUT) as manager:
        manager.barrier()  # It connects, in lines that no later call would reach.
        for name in names:
            tracer = Tracer()
            assert (outcome := attempt(manager, name, 0, tracer)) == "right", (name, outcome)
            points[name] = list(dict.fromkeys(tracer.points[: tracer.end]))
    return points


def try_each(trials, folder):
    """In a rank: write down how each trial's calls end, and start again when the job has failed."""
    rank, (_, size, shared_memory) = int(os.environ["RANK"]), JOBS[trials[0].job]
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    pipes = [os.open(folder / f"pipe{peer}", os.O_RDWR) for peer in range(size)]

    def any_rank(flag):
        """A collective that does not depend on the runtime."""
        if rank:
            os.write(pipes[0], bytes([flag]))
            return os.read(pipes[rank], 1)[0]
        flag = max(flag, *(os.read(pipes[0], 1)[0] for _ in pipes[1:]))
        for pipe in pipes[1:]:
            os.write(pipe, bytes([flag]))
        return flag

    manager = DistributedRuntime(shared_memory=shared_memory, timeout=TIMEOUT)
    manager.start()
    with open(folder / f"rank{rank}", "w", buffering=1) as report:
        for trial in trials:
            error = InjectedInterrupt if trial.interrupt else InjectedError
            tracer = Tracer(trial.point if rank == trial.victim else None, error)
            ends = [attempt(manager, trial.scenario, 1, tracer)]
            ends += [attempt(manager, trial.scenario, 2), attempt(manager, "all_reduce, small", 3)]
            if any_rank(ends[1:] != ["right", "right"]):
                with contextlib.suppress(DistributedRuntimeError):
                    manager.shutdown()
                any_rank(False)
                manager.start()
                any_rank(False)
            print(json.dumps([tracer.fired, ends]), file=report)
    manager.shutdown()


def judge(trial, reports):
    """The verdict on one trial, from every rank's report."""
    fired, ends = zip(*reports, strict=True)
    first = {each[0].split()[0] for each in ends}
    later = {end.split()[0] for each in ends for end in each[1:]}
    if trial.job == "sim" and any(fired) and "wrong" in first and later == {"raised"}:
        return UNDEFINED
    if "wrong" in first | later:
        return "wrong result"
    if "hung" in first | later:
        return "hang"
    if later == {"right"} and first == {"right"}:
        return "absorbed" if any(fired) else "not reached"
    if not any(fired):
        return "false alarm"
    if later == {"right"} and first == {"raised"}:
        return "all raised"
    return "job failed" if later == {"raised"} else "out of step"


def run_trials(server, trials):
    """Return each trial with its verdict and an account. One that ends its job costs a new job."""
    device, size, _ = JOBS[trials[0].job]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rank in range(size):
            os.mkfifo(folder / f"pipe{rank}")
            (folder / f"rank{rank}").touch()
        with server.start(
            device.wrap(try_each), trials, folder, nproc=size, quick_exit=True
        ) as job:
            written = -1
            while written < (written := (folder / "rank0").stat().st_size):
                if job.wait(1.5 * TIMEOUT):
                    break
            else:
                job.collect_stacks()
            outcomes = job.finish()
        lines = [(folder / f"rank{rank}").read_text().splitlines() for rank in range(size)]
        log = (folder / "log").read_text(errors="replace")
    reports = [[json.loads(line) for line in row] for row in zip(*lines, strict=False)]
    verdicts = [
        (trial, judge(trial, row), row) for trial, row in zip(trials, reports, strict=False)
    ]
    if rest := trials[len(verdicts) :]:
        account = "\n".join([*(o.stack or o.traceback[-1500:] for o in outcomes), log[-1000:]])
        verdicts.append((rest[0], "hang or crash", account))
        verdicts += run_trials(server, rest[1:]) if rest[1:] else []
    return verdicts


def list_trials(server, job, names):
    """Both kinds of exception at every point of every scenario, on each rank."""
    device, size, _ = JOBS[job]
    trials = []
    for outcome in server.run(device.wrap(record), job, names, nproc=size, quick_exit=True):
        assert outcome.returned, outcome.traceback
        for name, points in outcome.value.items():
            for point, interrupt in itertools.product(points, (False, True)):
                trials.append(Trial(job, name, outcome.rank, point, interrupt))
    return trials


def select(trials, rng):
    """Keep every line, but of the scenarios, ranks and jobs that share it only some, at random.

    A trial that fails the job needs a new start, so those are repeated least.
    """
    rng.shuffle(trials)
    chosen = {}
    for trial in trials:
        file, line, exchanges, preparing = trial.point
        if preparing and not trial.interrupt:
            key = file, line, exchanges, trial.scenario.partition(",")[0]
        elif trial.interrupt:
            key = file, line, preparing
        else:
            key = file, line, preparing, trial.job, None
        chosen.setdefault(key, trial)
    return list(chosen.values())


def run(server, seed=0, sample=None, jobs=tuple(JOBS), match="", at_once=8):
    """Return how often each verdict was reached, and print the bad ones."""
    rng, trials = random.Random(seed), []
    for job in jobs:
        names = [name for name in (ON_SIMULATOR if job == "sim" else SCENARIOS) if match in name]
        trials += list_trials(server, job, names) if names else []
    trials = select(trials, rng)
    trials = rng.sample(trials, min(sample or len(trials), len(trials)))
    batches = []
    for job in jobs:
        own = [trial for trial in trials if trial.job == job]
        count = math.ceil(len(own) / TRIALS_IN_A_JOB)
        batches += [own[first::count] for first in range(count)]
    counts = Counter()
    with ThreadPoolExecutor(at_once) as pool:
        for verdicts in pool.map(run_trials, itertools.repeat(server), batches):
            for trial, verdict, account in verdicts:
                counts[verdict] += 1
                if verdict not in GOOD:
                    print(f"{verdict}: {trial}\n{account}\n", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sample", type=int, help="so many trials, in place of all")
    parser.add_argument("--match", default="", help="only scenarios whose name contains this")
    parser.add_argument("--at-once", type=int, default=8)
    args = parser.parse_args()
    began, jobs = time.monotonic(), list(JOBS)
    if reason := build.why_unavailable():
        print(f"Without the simulator: {reason}")
        jobs.remove("sim")
    else:
        build.build()
    with RankServer() as server:
        counts = run(server, args.seed, args.sample, jobs, args.match, args.at_once)
    print(f"{counts.total()} trials in {time.monotonic() - began:.0f} s")
    print(", ".join(f"{verdict}: {count}" for verdict, count in counts.most_common()))
    return int(not set(GOOD).issuperset(counts))


if __name__ == "__main__":
    from tests import invariant  # So that the ranks import it by name, and need no copy of it.

    sys.exit(invariant.main())
