"""A deadlock is reported, and is an error at the timeout. Only one batch too many is one sooner."""

import logging.handlers
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from runtime_manager import CollectiveTimeoutError, DistributedRuntime
from tests.devices import GPU, SIM, runs_on
from tests.watchdog.fake_job import FakeJob
from tests.watchdog.faults import concurrently, selected, values
from tests.watchdog.raw_waits import WAITS, pass_messages, run

pytestmark = pytest.mark.slow

LONG = 4.0  # Twice the time in which a certain deadlock is found.
TIMEOUT = 5.0  # A possible one is reported after half of this.


def in_a_run(scenario, *args):
    """What the runtime logged before the job failed becomes an attribute of the error."""
    logging.getLogger("runtime_manager").addHandler(log := logging.handlers.BufferingHandler(99))
    timeout = 600 if scenario in (one_more_batch, inside_join, *HEALTHY_SCENARIOS) else TIMEOUT
    try:
        with DistributedRuntime(timeout=timeout) as manager:
            scenario(manager, torch.ones(1, device=manager.device), *args)
    except CollectiveTimeoutError as error:
        error.warnings = [r.getMessage() for r in log.buffer if r.levelno == logging.WARNING]
        raise
    assert not log.buffer, "a healthy job was accused"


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


def train(manager, kind, batches):
    layers = [nn.Linear(2, 2), nn.BatchNorm1d(2)] if kind == "batch norm" else [nn.Linear(2, 2)]
    model = nn.Sequential(*layers).to(manager.device)
    if kind == "fsdp":
        model = manager.wrap_fsdp(model)
    else:
        model = manager.wrap_ddp(model, find_unused_parameters=kind == "unused")
    if kind == "compiled":
        model = torch.compile(model, backend="eager")

    def step():
        model(torch.randn(4, 2, device=manager.device)).sum().backward()

    for _ in range(batches):
        step()
    return step


def one_more_batch(manager, x, kind, then):
    group = manager.new_group(range(3))
    threading.Thread(target=time.sleep, args=[60], daemon=True).start()
    train(manager, kind, 3 + (manager.rank == 1))
    {"sum": lambda: manager.all_reduce(1.0), "barrier": manager.barrier}.get(then, group.barrier)()


def one_more_batch_against_torch(manager, x, kind):
    train(manager, kind, 3 + (manager.rank == 1))
    dist.barrier()


def two_groups(manager, x):
    other = manager.new_group(range(3))
    (other if manager.rank == 1 else manager).barrier()


def inside_join(manager, x):
    model = manager.wrap_ddp(nn.Linear(2, 2))
    with model.join():
        for _ in range(2 if manager.rank == 1 else 4):
            model(torch.ones(2)).sum().backward()
            manager.should_stop()


def in_a_pool(manager, x):
    batches = iter(DataLoader(range(9), num_workers=1))
    with ThreadPoolExecutor() as pool, tqdm(batches, disable=False, leave=False):
        threading.Thread(target=queue.Queue().get, daemon=True).start()
        pool.submit(lambda: dist.barrier()).result() if manager.rank == 1 else manager.barrier()


POSSIBLE = [
    *((against_our_barrier, wait) for wait in WAITS),
    *((one_more_batch_against_torch, kind) for kind in ("batch norm", "plain")),
    (two_groups,),
    (in_a_pool,),
]
CERTAIN = [
    *((one_more_batch, kind, "sum") for kind in ("batch norm", "unused", "fsdp")),
    *((one_more_batch, kind, "group") for kind in ("plain", "compiled")),
    (inside_join,),
]


def assert_deadlock(outcomes, ranks, *words, reports=1):
    for outcome in outcomes:
        assert type(outcome.error) is CollectiveTimeoutError, outcome.traceback or outcome.stack
        assert outcome.error.ranks == ranks, outcome.error
        assert all(word in str(outcome.error) for word in ("deadlock", *words)), outcome.error
        assert ("timed out" in str(outcome.error)) == bool(reports), outcome.error
    warnings = [text for each in outcomes for text in each.error.warnings if "deadlock:" in text]
    assert len(warnings) == reports and all(word in text for text in warnings for word in words)


@pytest.mark.parametrize("case", POSSIBLE, ids=name_of)
def test_a_possible_deadlock_is_reported_once_and_is_an_error_at_the_timeout(jobs, case):
    # A message is only for rank 0, so rank 2 has no part in those, and neither side is the larger.
    pair = case[-1] in ("send", "recv", "isend", "irecv", "batch", "local_new_group")
    blamed = (0, 1) if pair else (1,)
    assert_deadlock(jobs[case].result(), blamed, "rank 1 waits for ", "test_deadlocks.py")


@pytest.mark.parametrize("case", CERTAIN, ids=name_of)
def test_one_batch_too_many_is_an_error_at_once(jobs, case):
    words = "rank 1 waits for ", "test_deadlocks.py"
    assert_deadlock(jobs[case].result(), (1,), *words, reports=0)


@runs_on(SIM, GPU)
@pytest.mark.parametrize(
    ("kind", "checked", "wait"),
    [
        ("plain", "0", "nccl:"),
        ("fsdp", "0", "nccl:"),
        ("plain", "1", "the replicas"),
        ("fsdp", "1", "all-gather of the Sequential"),
    ],
)
def test_one_batch_too_many_on_a_device_is_an_error_by_the_next_barrier(
    ranks, device, kind, checked, wait
):
    job, env = device.wrap(in_a_run), {"RUNTIME_MANAGER_CHECK_COLLECTIVES": checked}
    outcomes = run(ranks, job, one_more_batch, kind, "barrier", nproc=3, env=env)
    assert_deadlock(outcomes, (1,), wait, "barrier()", reports=0)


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


def main_only_thread(manager, x):
    @manager.main_only
    def send_later():
        time.sleep(LONG)
        dist.send(x, 1)

    threading.Thread(target=send_later).start()
    if manager.rank == 1:
        dist.recv(x, 0)
    manager.barrier()


def callback(manager, x, then):
    """The thread that will run the callback is gloo's, of which Python knows nothing yet."""
    pair = dist.new_group([0, 2])
    if manager.rank == 1:
        dist.recv(x, 0)
    else:
        time.sleep(LONG * (manager.rank == 2))
        future = dist.all_reduce(x, group=pair, async_op=True).get_future()
        future.then(lambda _: manager.is_main and dist.send(x, 1))
    if then == "barrier":
        manager.barrier()


def trains_in_a_second_thread(manager, x, kind):
    """Rank 1 is in our call while its other thread has a step to go, and rank 0 is in that step."""
    step = train(manager, kind, 2)
    if manager.rank == 1:
        stepped = threading.Event()
        threading.Thread(target=lambda: (step(), stepped.set(), time.sleep(LONG), step())).start()
        stepped.wait()
    else:
        step(), step()
    manager.barrier()


def calls_in_a_second_thread(manager, x):
    """Rank 0 is in backward while its other thread has a call to go, for which the others wait."""
    step, called = train(manager, "unused", 2), threading.Event()
    calls = manager.barrier, called.set, lambda: time.sleep(LONG * manager.is_main), manager.barrier
    if manager.is_main:
        threading.Thread(target=lambda: [call() for call in calls]).start()
        called.wait()
    else:
        [call() for call in calls]
    step()


def only_backward_in_a_second_thread(manager, x, unused):
    group = manager.new_group(range(3))
    model = manager.wrap_ddp(nn.Linear(1, 1), group=group, find_unused_parameters=unused)
    with ThreadPoolExecutor(1) as pool:
        for seconds in (0, 0, LONG * (manager.rank == 1)):
            loss = model(x)
            done = pool.submit(lambda s=seconds, y=loss: (time.sleep(s), y.backward()))
            if manager.rank != 1 or not seconds:
                done.result()
        manager.barrier()


def local_future_in_forward(manager, x):
    """Rank 0's collective is open while it waits in its model, but for something else."""
    model, future = manager.wrap_ddp(nn.Linear(1, 1)), torch.futures.Future()
    model.module.register_forward_pre_hook(lambda *_: future.wait())
    threading.Timer(LONG * manager.is_main, future.set_result, [None]).start()
    work = None if manager.rank else dist.all_reduce(x.clone(), async_op=True)
    with torch.no_grad():
        model(x)
    manager.barrier()
    (work or dist.all_reduce(x, async_op=True)).wait()


HEALTHY = [
    *((only_backward_in_a_second_thread, unused) for unused in (False, True)),
    (local_future_in_forward,),
    (main_only_thread,),
    *((callback, then) for then in ("barrier", "leave")),
    *((trains_in_a_second_thread, kind) for kind in ("unused", "fsdp")),
    (calls_in_a_second_thread,),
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


HEALTHY_SCENARIOS = {case[0] for case in HEALTHY}


@pytest.mark.parametrize("case", HEALTHY, ids=name_of)
def test_a_job_that_only_looks_stuck_finishes(jobs, case):
    assert values(jobs[case].result()) == [None] * 3


# On a fake clock


def crossed(size, stray, **options):
    job = FakeJob(size, seed=0)
    job.enter([stray], "other", call="all_reduce()", **options)
    job.enter(job.but(stray), **options)
    return job


@pytest.mark.parametrize("stray", [0, 1, 70])
def test_a_deadlock_is_reported_once_within_15_seconds_at_any_depth(stray, caplog):
    job = crossed(80, stray, limit=70)
    job.run(8)
    assert not caplog.messages
    job.run(4)
    (report,) = caplog.messages
    assert "deadlock" in report and f"for rank {stray} in barrier()\n    train.py:1" in report
    job.run(57)
    assert job.blamed(job.everyone) == {None} and caplog.messages == [report]
    job.run(3)
    error = job.error(job.everyone)
    assert error.ranks == (stray,) and "\n".join(report.splitlines()[1:-1]) in str(error)


def test_a_rank_that_joins_a_long_wait_late_is_reported_as_soon(caplog):
    job = FakeJob(3, seed=0)
    job.enter([0, 2], limit=3600)
    job.run(130)
    job.enter([1], "other")
    job.run(12)
    assert sum("deadlock" in text for text in caplog.messages) == 1


@pytest.mark.parametrize("stray", [0, 1, 70])
def test_one_batch_too_many_is_decided_in_three_seconds_at_any_depth(stray):
    job = crossed(100, stray, blocks_only_caller=True)
    job.ranks[stray].in_model = True
    job.run(10)
    assert job.error(job.everyone).ranks == (stray,)
    assert 2 <= min(job.decided(job.everyone)) <= max(job.decided(job.everyone)) <= 3


@pytest.mark.parametrize("doubt", ["no model", "a second thread", "it has arrived since"])
def test_anything_less_is_no_proof(doubt):
    job = crossed(2, 1, blocks_only_caller=True)
    job.ranks[1].in_model = doubt != "no model"
    if doubt == "a second thread":
        job.ranks[0].waits["world"] = replace(job.ranks[0].waits["world"], blocks_only_caller=False)
    elif doubt == "it has arrived since":
        job.ranks[1].progress["world"] = 1
    job.run(30)
    assert job.blamed(job.everyone) == {None}


def test_work_for_which_no_thread_waits_is_no_part_of_a_deadlock(caplog):
    job = FakeJob(2)
    job.enter_torch([0], "torch:0:gloo", thread=0)
    job.enter([1])
    job.run(30)
    assert not caplog.messages
