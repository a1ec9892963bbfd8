"""A rank whose wait torch has ended at a limit of its own is not blamed while it cleans up."""

import contextlib
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import CollectiveTimeoutError, DistributedRuntime
from tests.watchdog.faults import concurrently, selected
from tests.watchdog.raw_waits import run

pytestmark = pytest.mark.slow

TORCH_LIMIT = timedelta(seconds=3)
TIMEOUT = 5.0
BUSY = 9.0  # Until the job has failed.


def in_a_run(scenario, wait):
    with DistributedRuntime(timeout=TIMEOUT) as manager:
        manager.barrier(timeout=60)
        pair = dist.new_group([0, 1], timeout=TORCH_LIMIT)
        patient = dist.new_group(timeout=10 * TORCH_LIMIT)
        x = torch.ones(1)
        if wait == "backward" and manager.rank < 2:
            model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1), process_group=pair)
        waits = {
            "all_reduce": lambda: dist.all_reduce(x, group=pair),
            "broadcast": lambda **options: dist.broadcast(x, 0, patient, **options),
            "recv": lambda: dist.recv(x, 1, group=pair),
            "backward": lambda: model(x).sum().backward(),
            "new_group": lambda: dist.new_group([0, 1], timeout=TORCH_LIMIT),
            "local_group": lambda: dist.new_group(
                [0, 1], TORCH_LIMIT, use_local_synchronization=True
            ),
            "monitored_barrier": lambda: dist.monitored_barrier(pair, TORCH_LIMIT, True),
        }
        manager.barrier(timeout=60)
        scenario(manager.rank, x, waits[wait])
        manager.barrier()


def clean_up_after(wait):
    try:
        wait()
    finally:
        time.sleep(BUSY)


def chain(rank, x, wait):
    """Rank 2 waits for rank 0, which has timed out on rank 1."""
    [lambda: clean_up_after(wait), lambda: time.sleep(BUSY), lambda: dist.recv(x, 0)][rank]()


def cycle(rank, x, wait):
    """Rank 1 waits for rank 0, which has timed out on it."""
    [lambda: clean_up_after(wait), lambda: dist.recv(x, 0), lambda: time.sleep(BUSY)][rank]()


def gone_on(rank, x, wait):
    """Rank 0 catches its timeout and goes on, so its next delay is its own, in a handler too."""
    if rank == 0:
        with contextlib.suppress(RuntimeError):
            wait()
    dist.recv(x, 0) if rank == 2 else stall_over_an_own_error()


def served_first(rank, x, wait):
    """Rank 1's long wait ends well although rank 2 has not come, and only then does it stall."""
    time.sleep([2, 0, BUSY][rank])
    if rank == 0:
        _ = wait(async_op=True), dist.recv(x, 1)
    wait()
    stall_over_an_own_error()


def stall_over_an_own_error():
    with contextlib.suppress(ZeroDivisionError):
        clean_up_after(lambda: 1 / 0)


def second_wait(rank, x, wait):
    """While it cleans up, rank 0 has a long wait for rank 2 that ends well."""

    def then_receive():
        try:
            wait()
        finally:
            dist.recv(x, 2)

    if rank == 2:
        time.sleep(TORCH_LIMIT.seconds + 2)
        dist.send(x, 0)
        dist.recv(x, 0)
    clean_up_after(then_receive) if rank == 0 else time.sleep(BUSY + 5)


def own_error(rank, x, wait):
    """Rank 0's long wait ends well, and it stalls over an error of its own."""
    if rank == 1:
        time.sleep(TORCH_LIMIT.seconds / 2)
    wait() if rank < 2 else dist.recv(x, 0)
    stall_over_an_own_error()


def uncaught(rank, x, wait):
    wait() if rank == 0 else time.sleep(BUSY * (rank == 1))


CHAINED = "all_reduce", "backward", "new_group", "local_group", "monitored_barrier"
CASES = {
    **{(chain, wait): ((1,), "rank 1 did not arrive", "is alive") for wait in CHAINED},
    (uncaught, "monitored_barrier"): ((1,), "is alive"),
    (cycle, "recv"): ((0, 1), "which has ended with an error"),
    (second_wait, "all_reduce"): ((1,), "is alive"),
    (gone_on, "recv"): ((0,), "is alive"),
    (served_first, "broadcast"): ((1,), "is alive"),
    (own_error, "all_reduce"): ((0,), "is alive"),
}


@pytest.fixture(scope="module")
def jobs(request, ranks):
    def job(case):
        return run(ranks, in_a_run, *case, nproc=3)

    return concurrently(job, selected(request), at_once=6)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}-{case[1]}")
def test_the_blame_goes_to_the_rank_that_holds_up_the_others(jobs, case):
    blamed, *phrases = CASES[case]
    for outcome in jobs[case].result():
        assert type(outcome.error) is CollectiveTimeoutError, outcome.traceback or outcome.stack
        assert outcome.error.ranks == blamed, outcome.error
        assert all(phrase in str(outcome.error) for phrase in phrases), outcome.error
