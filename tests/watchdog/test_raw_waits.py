"""Any wait in torch.distributed ends when a peer leaves or dies, and answers Ctrl-C."""

import contextlib
import os
import resource
import signal
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from runtime_manager.job import default_group
from tests.devices import GPU, SIM, runs_on
from tests.watchdog.faults import (
    DEADLINE,
    assert_blamed,
    await_file,
    concurrently,
    selected,
    values,
)
from tests.watchdog.raw_waits import HOUR, WAITS, pass_messages, run

pytestmark = pytest.mark.slow

NO_RECORDER = {"TORCH_FR_BUFFER_SIZE": "0"}


def waits_in_vain(wait, fault, folder):
    with DistributedRuntime() as manager:
        pass_messages(manager.rank)
        if manager.rank == 0:
            if fault == "interrupt":
                threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
            with contextlib.ExitStack() as stack:
                stack.callback((folder / f"{wait}-{fault}").touch)
                try:
                    WAITS[wait](torch.ones(1), 1)
                finally:
                    if wait == "functional":  # No frame of ours is there to take the interrupt.
                        time.sleep(0)
        elif fault == "kill":
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "interrupt":
            await_file(folder / f"{wait}-{fault}")


@pytest.fixture(scope="module")
def jobs(request, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("waits")
    return concurrently(
        lambda case: run(ranks, waits_in_vain, *case, folder), selected(request), at_once=6
    )


@pytest.mark.parametrize(
    "case", [(wait, fault) for wait in WAITS for fault in ("leave", "kill", "interrupt")], ids=str
)
def test_the_wait_ends_and_names_the_rank(jobs, case):
    waiter, peer = jobs[case].result()
    if case[1] == "interrupt":
        assert type(waiter.error) is KeyboardInterrupt, waiter.traceback or waiter.stack
        assert_blamed([peer], PeerError, 0)
    else:
        assert_blamed([waiter], PeerError, 1, "left early" if case[1] == "leave" else "died")


def leaves_after_messages(adopted, leaver):
    if adopted:
        dist.init_process_group("gloo")
        pass_messages(dist.get_rank())
    with DistributedRuntime() as manager:
        pass_messages(manager.rank)
        # Healthy: the ranks that only send have left while the root still waits for another.
        if manager.rank == 2:
            time.sleep(1.5 * (leaver is None))
        dist.gather(torch.ones(1), [torch.ones(1) for _ in range(3)] * manager.is_main or None)
        if leaver is not None and manager.rank != leaver:
            dist.all_reduce(torch.ones(1))
    return "finished"


def test_messages_do_not_confuse_the_count_of_collectives(ranks):
    cases = [
        (blind, adopted, leaver)
        for blind in (False, True)
        for adopted in (False, True)
        for leaver in (None, 0, 2)
    ]

    def job(case):
        env = NO_RECORDER if case[0] else None
        return run(ranks, leaves_after_messages, *case[1:], nproc=3, env=env)

    for (_, _, leaver), outcomes in concurrently(job, cases).items():
        if leaver is None:
            assert values(outcomes.result()) == ["finished"] * 3
        else:
            assert_blamed(outcomes.result()[1:2], PeerError, leaver, "left early")


def receives_on_the_device():
    with DistributedRuntime() as manager:
        x = torch.ones(1, device=manager.device)
        (dist.send if manager.rank else dist.recv)(x, 1 - manager.rank)
        x.item()
        if manager.is_main:
            dist.recv(x, 1)
            x.item()


@runs_on(SIM, GPU)
def test_a_transfer_on_the_device_ends_when_its_peer_has_left(ranks, device):
    outcomes = run(ranks, device.wrap(receives_on_the_device))
    assert_blamed(outcomes[:1], PeerError, 1, "torch.distributed.recv")


def interrupted_behind_the_device(folder):
    with DistributedRuntime() as manager:
        x = torch.ones(1, device=manager.device)
        if manager.rank:
            return await_file(folder / "ended")
        threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            dist.all_reduce(x)
            x.item()
        finally:
            (folder / "ended").touch()


@runs_on(SIM, GPU)
def test_ctrl_c_ends_a_read_that_waits_for_a_collective(ranks, device, tmp_path):
    outcomes = run(ranks, device.wrap(interrupted_behind_the_device), tmp_path)
    assert type(outcomes[0].error) is KeyboardInterrupt, outcomes[0]


def late_peer(wait, whose):
    """Rank 1 is later than our timeout, and in time for the group's."""
    with DistributedRuntime(timeout=1) as manager:
        group = dist.new_group(timeout=HOUR)
        if whose == "handed":
            manager.group(group)
        elif whose == "ours":
            group = manager.new_group([0, 1]).process_group
        x = torch.ones(1)
        time.sleep(3.5 * manager.rank)
        if wait == "all_reduce":
            dist.all_reduce(x, group=group)
        else:
            (dist.send if manager.rank else dist.recv)(x, 1 - manager.rank, group)
    return "finished"


def test_a_group_keeps_its_own_timeout(ranks):
    cases = [(w, whose) for w in ("recv", "all_reduce") for whose in ("own", "handed", "ours")]
    jobs = concurrently(lambda case: run(ranks, late_peer, *case), cases, at_once=6)
    for (_, whose), job in jobs.items():
        if whose == "ours":
            assert_blamed(job.result()[:1], CollectiveTimeoutError, 1, "did not arrive")
        else:
            assert values(job.result()) == ["finished"] * 2


def short_limit(wait, folder):
    with DistributedRuntime() as manager:
        limit = timedelta(seconds=1.5)
        group = dist.new_group(timeout=HOUR)
        if manager.rank:
            return await_file(folder / wait)
        try:
            if wait == "new_group":
                dist.new_group(timeout=limit)
            dist.irecv(torch.ones(1), 1, group).wait(limit)
        finally:
            threading.Timer(1.0, (folder / wait).touch).start()


def test_a_limit_of_torch_s_own_gets_a_name(ranks, tmp_path):
    jobs = concurrently(lambda wait: run(ranks, short_limit, wait, tmp_path), ["new_group", "recv"])
    for wait, job in jobs.items():
        assert_blamed(job.result()[:1], CollectiveTimeoutError, 1, f"torch.distributed.{wait}")


def suspended():
    default_group._TIMEOUT_MARGIN = timedelta(seconds=0.5)
    with DistributedRuntime(timeout=3) as manager:
        manager.barrier()
        if manager.rank == 0:
            time.sleep(0.3)
            os.killpg(0, signal.SIGSTOP)
            time.sleep(0.5)
        dist.all_reduce(torch.ones(1))


def test_a_pause_that_outlasts_torch_s_timeout_is_blamed_on_no_rank(ranks):
    with ranks.start(suspended, nproc=2, quick_exit=True) as job:
        process = psutil.Process(job.ranks[0].pid)
        assert job.wait_until(lambda: process.status() == psutil.STATUS_STOPPED, DEADLINE)
        time.sleep(4.5)
        job.signal(signal.SIGCONT)
        job.wait(DEADLINE)
        for outcome in job.finish():
            assert type(outcome.error) is CollectiveTimeoutError, outcome.traceback
            assert outcome.error.ranks == () and "was paused" in str(outcome.error)


def catches_ctrl_c(shared_memory):
    with DistributedRuntime(shared_memory=shared_memory) as manager:
        ours, raw, x = manager.new_group([0, 1]), dist.new_group(), torch.ones(1)
        calls = ours.barrier, lambda: dist.all_reduce(x, group=raw)
        threads = [threading.Thread(target=call) for call in calls]
        time.sleep(3 * manager.rank)
        for thread in threads:
            thread.start()
        if manager.is_main:
            threading.Timer(1.5, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                time.sleep(DEADLINE)
        for thread in threads:
            thread.join()
        return manager.all_reduce(x).item()


def test_ctrl_c_that_the_main_thread_catches_leaves_other_threads_alone(ranks):
    for job in concurrently(lambda shared: run(ranks, catches_ctrl_c, shared), [0, 1]).values():
        assert values(job.result()) == [4, 4]


def out_of_descriptors(raw, spare):
    with DistributedRuntime() as manager:
        if manager.rank == 1:
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            limit = psutil.Process().num_fds() + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        for _ in range(20):
            (dist.new_group if raw else manager.new_group)([0, 1, 2])


def test_a_rank_without_descriptors_is_named_with_the_fix(ranks):
    cases = [(spare % 2, spare) for spare in range(8)]
    jobs = concurrently(lambda case: run(ranks, out_of_descriptors, *case, nproc=3), cases)
    for job in jobs.values():
        assert_blamed(job.result()[::2], PeerError, 1, "ulimit -n")
