"""Blame stays right beside other threads, groups and backends, and when groups are destroyed."""

import logging.handlers
import os
import queue
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from runtime_manager.compat import torch_groups
from tests.watchdog.faults import assert_blamed, await_file, concurrently, selected, values
from tests.watchdog.raw_waits import run

pytestmark = pytest.mark.slow

LONG = 4.0  # Twice the time in which a deadlock is found.


def in_a_run(scenario):
    with DistributedRuntime() as manager:
        scenario(manager.rank, torch.ones(1))


@pytest.fixture(scope="module")
def jobs(request, ranks):
    return concurrently(lambda case: run(ranks, in_a_run, case, nproc=3), selected(request), 6)


def gather_from_a_late_rank(rank, x, group):
    time.sleep(LONG * (rank == 2))
    dist.gather(x, None if rank else [x.clone() for _ in range(3)], group=group)


def destroys_its_group(rank, x):
    group = dist.new_group()
    dist.barrier()  # gloo fails a rank that is still connecting when a peer destroys the group.
    gather_from_a_late_rank(rank, x, group)
    dist.destroy_process_group(group)


def destroys_all_groups(rank, x):
    gather_from_a_late_rank(rank, x, None)
    dist.destroy_process_group()


def destroys_another_of_the_same_ranks(rank, x):
    first, second = (dist.new_group([0, 1, 2], use_local_synchronization=True) for _ in range(2))
    gather_from_a_late_rank(rank, x, second)
    dist.destroy_process_group(first)


def behind_a_receiving_thread(rank, x, delay):
    if rank == 0:
        (thread := threading.Thread(target=dist.recv, args=(x.clone(), 1))).start()
        delay()
    dist.all_reduce(x)
    thread.join() if rank == 0 else rank == 1 and dist.send(x, 0)


def waits_for_its_log(rank, x):
    def flush():
        (handler := logging.Handler()).emit = lambda _: time.sleep(LONG)
        (listener := logging.handlers.QueueListener(queue.Queue(), handler)).start()
        listener.queue.put(logging.makeLogRecord({}))
        listener.queue.join()

    behind_a_receiving_thread(rank, x, flush)


def has_a_module_named_like_a_library(rank, x):
    source = "lambda: (sleep(LONG), dist.send(x, 1))"
    scope = {"__name__": "tensorboard_utils", "sleep": time.sleep, "LONG": LONG, "dist": dist}
    if rank == 0:
        threading.Thread(target=eval(source, scope | {"x": x.clone()})).start()
    elif rank == 1:
        dist.recv(x, 0)
    dist.all_reduce(x)


def waits_in_a_group_that_torch_does_not_list(rank, x):
    store = dist.PrefixStore("own", torch_groups.default_store())
    own = dist.ProcessGroupGloo(store, rank // 2, 2) if rank != 1 else None
    work = None if rank else dist.all_reduce(x, async_op=True)
    time.sleep(LONG * (rank == 2))
    own.allreduce([x.clone()]).wait() if own else dist.recv(x.clone(), 0)
    if rank == 0:
        dist.send(torch.ones(1), 1)
    (work or dist.all_reduce(x, async_op=True)).wait()


def listens_for_a_message_that_never_comes(rank, x):
    if rank == 0:
        threading.Thread(target=dist.recv, args=(x.clone(), 1), daemon=True).start()
    dist.all_reduce(x)
    time.sleep((1.5, 0, LONG)[rank])


def has_a_group_written_in_python(rank, x):
    class Group(dist.ProcessGroup):
        def getBackendName(self):
            return "mine"

    dist.Backend.register_backend("mine", lambda _, r, size, __: Group(r, size), devices=["cpu"])
    dist.new_group(backend="mine")
    time.sleep(LONG / 2 * rank)
    dist.all_reduce(x)


@pytest.mark.parametrize(
    "case",
    [
        destroys_its_group,
        destroys_all_groups,
        destroys_another_of_the_same_ranks,
        waits_for_its_log,
        has_a_module_named_like_a_library,
        waits_in_a_group_that_torch_does_not_list,
        listens_for_a_message_that_never_comes,
        has_a_group_written_in_python,
    ],
)
def test_a_healthy_job_finishes(jobs, case):
    assert values(jobs[case].result()) == [None] * 3


# In each of these, rank 1 leaves early.


def after_a_message_and_no_collective(rank, x):
    if rank == 1:
        return dist.send(x, 0)
    if rank == 0:
        dist.recv(x, 1)
    dist.all_reduce(x)


def after_many_tags(rank, x):
    if rank == 0:
        for source, tag in [(1, 0), *((2, tag) for tag in range(1100)), (1, 0)]:
            dist.recv(x, source, tag=tag)
    for tag in range((0, 1, 1100)[rank]):
        dist.send(x, 0, tag=tag)


def keep_busy(group):
    def loop():
        while True:
            dist.all_reduce(torch.ones(1), group=group)
            time.sleep(0.05)

    threading.Thread(target=loop, daemon=True).start()


def while_another_group_is_busy(rank, x):
    group = dist.new_group([0, 2])
    if rank != 1:
        keep_busy(group)
        dist.all_reduce(x)


def while_a_thread_makes_a_group(rank, x):
    if rank != 1:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(dist.new_group).result()


def and_destroys_the_group(rank, x):
    dist.all_reduce(x, group=(group := dist.new_group()))
    if rank != 1:
        time.sleep(1)
        dist.all_reduce(x, group=group)
    dist.destroy_process_group(group)


def with_a_busy_thread_while_the_others_train(rank, x):
    model = DistributedRuntime().wrap_ddp(torch.nn.Linear(1, 1), find_unused_parameters=True)
    if rank == 1:
        return threading.Thread(target=time.sleep, args=[2 * LONG]).start()
    model(x).backward()


@pytest.mark.parametrize(
    "case",
    [
        with_a_busy_thread_while_the_others_train,
        after_a_message_and_no_collective,
        after_many_tags,
        while_another_group_is_busy,
        while_a_thread_makes_a_group,
        and_destroys_the_group,
    ],
)
def test_the_rank_that_left_is_named(jobs, case):
    assert_blamed(jobs[case].result()[:1], PeerError, 1, "left early")


def beside_a_busy_group(interrupted, path):
    with DistributedRuntime(timeout=600 if interrupted else 3) as manager:
        keep_busy(dist.new_group())
        if manager.rank:
            return await_file(path)
        threading.Timer(5, path.touch).start()
        if interrupted:
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        dist.all_reduce(torch.ones(1))


def test_a_busy_group_hides_neither_ctrl_c_nor_the_timeout(ranks, tmp_path):
    jobs = concurrently(lambda n: run(ranks, beside_a_busy_group, n, tmp_path / str(n)), [0, 1])
    assert_blamed(jobs[0].result()[:1], CollectiveTimeoutError, 1, "did not arrive")
    assert_blamed(jobs[1].result()[1:], PeerError, 0, "interrupted")


def test_torch_s_debug_mode_gets_a_warning(ranks):
    def rank():
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        logging.getLogger("runtime_manager").addHandler(log := logging.handlers.BufferingHandler(9))
        with DistributedRuntime():
            return sum("DEBUG=DETAIL" in record.getMessage() for record in log.buffer)

    assert values(run(ranks, rank)) == [1, 0]
