"""A slow, busy or paused rank is never blamed before its limit."""

import ctypes
import os
import re
import signal
import time

import pytest
import torch

from runtime_manager import DistributedRuntime
from tests.watchdog.faults import DEADLINE, concurrently, selected, values

pytestmark = pytest.mark.slow

LIMITS = {"timeout": 2.5, "heartbeat_timeout": 2.5}
BEYOND = 4.5


def oversubscribed(shared_memory):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    with DistributedRuntime(heartbeat_timeout=2.5, shared_memory=shared_memory) as manager:
        end = time.monotonic() + 3
        while not manager.sync_any(time.monotonic() > end):
            sum(range(300_000 * manager.rank))
        return manager.all_reduce(1)


def holds_the_gil(slow):
    with DistributedRuntime(heartbeat_timeout=2.5, shared_memory=bool(slow)) as manager:
        if manager.rank == slow:
            ctypes.PyDLL(None).sleep(5)
        return manager.all_reduce(1)


def computes_with_the_gil(_):
    def backtrack():
        for length in range(20, 40):
            began = time.monotonic()
            re.match("(a+)+$", "a" * length + "b")
            if time.monotonic() - began > 2:
                return

    with DistributedRuntime(heartbeat_timeout=1.5) as manager:
        manager.run_on_main(backtrack)
        return manager.world_size


def long_checkpoint(slow):
    with DistributedRuntime(LIMITS) as manager:
        total = manager.all_reduce(1)
        if manager.rank == slow:
            time.sleep(BEYOND)
            assert manager.process_group.get_group_store().add("still there", 1) == 1
    return total


def long_download(shared_memory):
    with DistributedRuntime(LIMITS, shared_memory=shared_memory) as manager:
        with manager.main_first():
            time.sleep(BEYOND * manager.is_main)
        return manager.all_reduce(1)


def busy_pipeline(_):
    """Rank 0 is in a receive whenever the watchdog looks, but never in the same one."""
    with DistributedRuntime(LIMITS) as manager:
        for _ in range(int(BEYOND / 0.05)):
            if manager.rank == 0:
                torch.distributed.recv(torch.ones(1), 1)
            elif manager.rank == 1:
                time.sleep(0.05)
                torch.distributed.send(torch.ones(1), 0)
        return manager.world_size


def paused(shared_memory):
    with DistributedRuntime(LIMITS, shared_memory=shared_memory) as manager:
        model = manager.wrap_ddp(torch.nn.Linear(2, 2))
        if manager.rank == 1:
            time.sleep(0.5)  # The others are waiting, in DDP.
            os.killpg(0, signal.SIGSTOP)
        model(torch.ones(2)).sum().backward()
        return manager.all_reduce(1)


def is_stopped(pid):
    with open(f"/proc/{pid}/stat") as file:
        return file.read().rpartition(") ")[2].startswith("T")


def run(ranks, function, argument):
    with ranks.start(function, argument, nproc=4, quick_exit=True) as job:
        if function is paused:
            assert job.wait_until(lambda: is_stopped(job.ranks[1].pid), DEADLINE)
            time.sleep(BEYOND)
            job.signal(signal.SIGCONT)
        job.wait(DEADLINE)
        return job.finish()


@pytest.fixture(scope="module")
def jobs(request, ranks):
    return concurrently(lambda case: run(ranks, *case), selected(request), at_once=6)


@pytest.mark.parametrize(
    "case",
    [
        *((function, rank) for function in (holds_the_gil, long_checkpoint) for rank in (0, 3)),
        *((function, shared) for function in (paused, long_download) for shared in (True, False)),
        (busy_pipeline, None),
        (computes_with_the_gil, None),
        (oversubscribed, True),
        (oversubscribed, False),
    ],
    ids=lambda case: f"{case[0].__name__}-{case[1]}",
)
def test_the_job_finishes(jobs, case):
    assert values(jobs[case].result()) == [4] * 4
