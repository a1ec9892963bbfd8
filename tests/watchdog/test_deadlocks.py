"""A deadlock that is certain is an error long before `timeout`, and nothing else is."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from runtime_manager import CollectiveTimeoutError, DistributedRuntime
from runtime_manager.watchdog import frames
from tests.devices import GPU, SIM, runs_on
from tests.watchdog.fake_job import FakeJob
from tests.watchdog.faults import concurrently, selected, values
from tests.watchdog.raw_waits import WAITS, pass_messages, run

pytestmark = pytest.mark.slow

LONG = 4.0  # Twice the time in which a deadlock is found.


def in_a_run(scenario, *args):
    with DistributedRuntime() as manager:
        return scenario(manager, torch.ones(1, device=manager.device), *args)


@pytest.fixture(scope="module")
def jobs(request, ranks):
    def job(case):
        return run(ranks, in_a_run, *case, nproc=3)

    return concurrently(job, selected(request), at_once=6)


def name_of(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


# Deadlocks. In each, rank 1 is at fault.


def against_our_barrier(manager, x, wait):
    pass_messages(manager.rank)
    WAITS[wait](x, 0) if manager.rank == 1 else manager.barrier()


def one_more_batch(manager, x, kind, then):
    layers = [nn.Linear(2, 2), nn.BatchNorm1d(2)] if kind == "batch norm" else [nn.Linear(2, 2)]
    model = manager.wrap_ddp(nn.Sequential(*layers), find_unused_parameters=kind == "unused")
    for _ in range(3 + (manager.rank == 1)):
        model(torch.randn(4, 2)).sum().backward()
    manager.all_reduce(1.0) if then == "ours" else dist.barrier()


def inside_join(manager, x):
    model = manager.wrap_ddp(nn.Linear(2, 2))
    with model.join():
        for _ in range(2 if manager.rank == 1 else 4):
            model(torch.ones(2)).sum().backward()
            manager.should_stop()


def among_housekeeping_threads(manager, x):
    batches = iter(DataLoader(range(9), num_workers=1))
    with ThreadPoolExecutor() as pool, tqdm(batches, disable=False, leave=False):
        pool.submit(int).result()
        threading.Thread(target=queue.Queue().get, daemon=True).start()
        pool.submit(dist.barrier).result() if manager.rank == 1 else manager.barrier()


DEADLOCKS = [
    *((against_our_barrier, wait) for wait in WAITS if wait != "monitored"),
    *((one_more_batch, kind, "ours") for kind in ("batch norm", "unused")),
    *((one_more_batch, kind, "raw") for kind in ("batch norm", "plain")),
    (inside_join,),
    (among_housekeeping_threads,),
]


def assert_deadlock(outcomes, ranks, *words):
    for outcome in outcomes:
        assert type(outcome.error) is CollectiveTimeoutError, outcome.traceback or outcome.stack
        assert outcome.error.ranks == ranks, outcome.error
        assert all(word in str(outcome.error) for word in ("deadlock", *words)), outcome.error


@pytest.mark.parametrize("case", DEADLOCKS, ids=name_of)
def test_a_deadlock_says_who_waits_for_whom(jobs, case):
    # A message is only for rank 0, so rank 2 has no part in those, and neither side is the larger.
    pair = case[-1] in ("send", "recv", "isend", "irecv", "batch", "local_new_group")
    blamed = (0, 1) if pair else (1,)
    assert_deadlock(jobs[case].result(), blamed, "rank 1 waits for ", "test_deadlocks.py")


def wrong_tag(manager, x):
    if manager.rank < 2:
        (dist.send if manager.rank else dist.recv)(x, 1 - manager.rank, tag=1 + manager.rank)
    manager.barrier()


def ring(manager, x):
    dist.send(x, (manager.rank + 1) % 3)


@pytest.mark.parametrize("case", [(wrong_tag,), (ring,)], ids=name_of)
def test_a_cycle_without_a_majority_names_all_of_it(jobs, case):
    blamed = (0, 1) if case[0] is wrong_tag else (0, 1, 2)
    assert_deadlock(jobs[case].result(), blamed, "rank 0 waits for rank 1 in torch.distributed.")


def one_more_on_the_device(manager, x):
    frames._HOUSEKEEPING += ("tests.simulator",)  # Its stream runs Python, and a GPU's does not.
    if manager.rank == 1:
        dist.all_reduce(x)
    manager.barrier()


@runs_on(SIM, GPU)
def test_a_barrier_behind_a_collective_that_no_peer_makes(ranks, device):
    outcomes = run(ranks, device.wrap(in_a_run), one_more_on_the_device, nproc=3)
    assert_deadlock(outcomes, (1,), "nccl:all_reduce", "barrier()")


# Healthy jobs that look stuck


def slow_end_of_a_chain(manager, x):
    if manager.rank == 2:
        time.sleep(LONG)
    else:
        dist.recv(x, manager.rank + 1)
    if manager.rank:
        dist.send(x, manager.rank - 1)


def second_thread(manager, x, daemon, then):
    """Rank 1 waits for rank 0, which waits for a message that rank 1's thread has yet to send."""
    if manager.rank == 1:
        timer = threading.Timer(LONG, dist.send, (x, 0))
        timer.daemon = daemon
        timer.start()
    elif manager.rank == 0:
        dist.recv(x, 1)
    if then == "barrier":
        manager.barrier()


def waited_for_later(manager, x):
    """Rank 0's all-reduce lacks rank 1, which waits for rank 0. But rank 0 waits for neither."""
    work = None if manager.rank == 1 else dist.all_reduce(x, async_op=True)
    if manager.rank == 0:
        dist.recv(torch.ones(1), 2)
    elif manager.rank == 2:
        time.sleep(LONG)
        dist.send(torch.ones(1), 0)
    manager.barrier()
    (work or dist.all_reduce(x, async_op=True)).wait()


def long_backward(manager, x):
    """As above, but rank 0 is in one long native call below `backward`."""
    work = None if manager.rank else dist.all_reduce(x, async_op=True)
    if manager.rank == 0:
        weight = torch.ones(1, requires_grad=True)
        weight.register_hook(lambda _: sum(range(int(3e8))) and None)
        weight.sum().backward()
    manager.barrier()
    (work or dist.all_reduce(x, async_op=True)).wait()


def any_source_is_slow(manager, x):
    if manager.rank == 0:
        dist.recv(x)
    elif manager.rank == 2:
        time.sleep(LONG)
        dist.send(x, 0)
    manager.barrier()


def any_source_outlives_one(manager, x):
    if manager.rank == 0:
        assert [dist.recv(x), dist.recv(x)] == [1, 2]
    else:
        time.sleep(LONG / 2 * (manager.rank - 1))
        dist.send(x, 0)


def gives_up_and_goes_on(manager, x):
    work = None if manager.rank else dist.all_reduce(x, async_op=True)
    if work:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=LONG))
    manager.barrier()
    (work or dist.all_reduce(x, async_op=True)).wait()


def needs_only_the_root(manager, x):
    """Rank 1's part of a gather is done once the slow root has come, without rank 2."""
    if manager.rank == 0:
        time.sleep(LONG)
    elif manager.rank == 2:
        dist.recv(torch.ones(1), 1)
    dist.gather(x, [x.clone() for _ in range(3)] * manager.is_main or None)
    if manager.rank == 1:
        dist.send(x, 2)


HEALTHY = [
    (slow_end_of_a_chain,),
    (second_thread, True, "barrier"),
    (second_thread, False, "barrier"),
    (second_thread, False, "leave"),
    (waited_for_later,),
    (long_backward,),
    (any_source_is_slow,),
    (any_source_outlives_one,),
    (gives_up_and_goes_on,),
    (needs_only_the_root,),
]


@pytest.mark.parametrize("case", HEALTHY, ids=name_of)
def test_a_job_that_only_looks_stuck_finishes(jobs, case):
    assert values(jobs[case].result()) == [None] * 3


# On a fake clock


def crossed(size, stray):
    job = FakeJob(size, seed=0)
    job.enter([stray], "other", call="all_reduce()")
    job.enter(job.but(stray))
    for rank in job.ranks:
        rank.is_blocked = True
    return job


@pytest.mark.parametrize("stray", [0, 1, 70])
def test_a_deadlock_is_decided_in_two_seconds_at_any_depth(stray):
    job = crossed(100, stray)
    job.run(10)
    assert job.error(job.everyone).ranks == (stray,)
    assert 1 <= min(job.decided(job.everyone)) <= max(job.decided(job.everyone)) <= 2.5


def test_one_rank_that_may_go_on_is_enough_to_wait():
    job = crossed(12, 3)
    job.ranks[3].is_blocked = False
    job.run(30)
    assert job.blamed(job.everyone) == {None}
    job.ranks[3].is_blocked = True
    job.run(3)
    assert job.blamed(job.everyone) == {(3,)}


def test_a_report_that_is_out_of_date_is_no_evidence():
    job = crossed(3, 1)
    job.ranks[0].is_blocked = job.ranks[2].is_blocked = False
    job.run(2)
    # Rank 1 has arrived since it reported, and its sampling has not seen that yet.
    job.ranks[1].progress["world"] = 1
    job.ranks[0].is_blocked = job.ranks[2].is_blocked = True
    job.run(10)
    assert job.blamed(job.everyone) == {None}


def test_a_wait_for_a_slow_rank_costs_that_rank_nothing():
    job = FakeJob(12)
    job.enter(job.but(5))
    for rank in job.ranks:
        rank.is_blocked = True
    job.run(30)
    assert {type(message).__name__ for rank, message in job.sent if rank == 5} == {"Heartbeat"}
