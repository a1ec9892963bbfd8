"""Failures that the fault matrix does not reach: odd waits, odd settings, and what comes after."""

import logging
import os
import re
import signal
import subprocess
import sys
import textwrap
import threading
import time
from datetime import timedelta
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
from torch.utils.data import DataLoader

from runtime_manager import (
    CollectiveTimeoutError,
    DistributedRuntime,
    MismatchError,
    PeerError,
    StartupError,
)
from runtime_manager.compat import torch_groups
from runtime_manager.watchdog import aborting
from tests.watchdog.faults import DEADLINE, LIMIT, assert_blamed, await_file, concurrently, values

both_transports = pytest.mark.parametrize("shared", [True, False], ids=["shared", "torch"])


def run(ranks, function, *args, nproc=3):
    return ranks.run(function, *args, nproc=nproc, timeout=DEADLINE, quick_exit=True)


def barrier_against_ddp(stray):
    with DistributedRuntime(timeout=LIMIT, shared_memory=False) as manager:
        model = manager.wrap_ddp(torch.nn.Linear(2, 2))
        if manager.rank == stray:
            manager.barrier()
        time.sleep(0.5)  # The stray rank times out first.
        model(torch.ones(2)).sum().backward()


@pytest.mark.slow
def test_a_collective_against_ddp_ends_and_names_the_rank_that_strayed(ranks):
    jobs = concurrently(lambda stray: run(ranks, barrier_against_ddp, stray), (0, 2))
    for stray, job in jobs.items():
        assert_blamed(job.result(), CollectiveTimeoutError, stray, "is waiting in barrier()")


def uncaught_mismatch(shared):
    with DistributedRuntime(shared_memory=shared) as manager:
        manager.all_reduce(torch.ones(2), "max" if manager.rank == 1 else "sum")


@pytest.mark.slow
@both_transports
def test_a_mismatch_that_ends_the_job_is_a_mismatch_on_every_rank(ranks, shared):
    outcomes = run(ranks, uncaught_mismatch, shared, nproc=4)
    assert [(type(o.error), o.error.ranks) for o in outcomes] == [(MismatchError, (1,))] * 4


def clean_up_with_a_barrier():
    manager, seen = DistributedRuntime(), []

    @manager.on_shutdown
    def clean_up(manager):
        seen.append(type(manager.error))
        try:
            manager.barrier()
        except PeerError as error:
            seen.append(error.ranks)

    with pytest.raises((KeyError, PeerError), match="lost key") as caught, manager:
        if manager.rank == 1:
            raise KeyError("lost key")
        manager.barrier()
    assert manager.error is caught.value
    return seen


def test_a_barrier_in_clean_up_neither_hangs_nor_lets_the_others_pass(ranks):
    expected = [[PeerError, (1,)], [KeyError, (1,)], [PeerError, (1,)]]
    assert values(run(ranks, clean_up_with_a_barrier)) == expected


def killed_with_a_worker():
    with DistributedRuntime(shared_memory=False) as manager:
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
        manager.barrier()
        if manager.rank == 1:
            # A stopped worker holds what it inherited for ever.
            os.kill(batches._workers[0].pid, signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


def test_a_worker_does_not_hide_the_death_of_its_rank(ranks):
    assert_blamed(run(ranks, killed_with_a_worker, nproc=2)[:1], PeerError, 1, "killed")


def failure_that_nobody_waits_for(folder):
    with DistributedRuntime() as manager:
        if manager.rank == 1:
            raise ValueError("late")
        await_file(folder / "failed")
        time.sleep(1)
        (folder / f"saved{manager.rank}").touch()


def test_user_code_runs_on_and_the_failure_is_raised_at_the_end(ranks, tmp_path):
    with ranks.start(failure_that_nobody_waits_for, tmp_path, nproc=2, quick_exit=True) as job:
        assert job.wait(DEADLINE, [1]), "after an exception, shutdown waits for no one"
        (tmp_path / "failed").touch()
        job.wait(DEADLINE)
        assert_blamed(job.finish()[:1], PeerError, 1, "ValueError: late")
    assert (tmp_path / "saved0").exists()


def without_a_block(how):
    manager = DistributedRuntime().start()
    try:
        if manager.rank == 1:
            raise ValueError("no block")
        manager.barrier()
    finally:
        if how == "finally":
            manager.shutdown()


@pytest.mark.parametrize("how", ["finally", "uncaught"])
def test_a_run_without_a_with_block_reports_its_exception(ranks, how):
    outcomes = run(ranks, without_a_block, how, nproc=2)
    assert_blamed(outcomes[:1], PeerError, 1, "ValueError: no block")
    assert (type(outcomes[1].error), outcomes[1].exit_code) == (ValueError, 1)


def adopted_group_after_a_failure():
    dist.init_process_group("gloo")
    with pytest.raises((ValueError, PeerError)), DistributedRuntime() as manager:
        if manager.rank == 0:
            raise ValueError
        manager.barrier()
    total = torch.ones(1)
    dist.all_reduce(total)
    with manager:
        return total.item(), manager.all_reduce(1)


def test_an_adopted_group_survives_a_failure_in_which_nobody_used_it(ranks):
    assert values(run(ranks, adopted_group_after_a_failure)) == [(3, 3)] * 3


def short_torch_timeout(seconds, folder):
    dist.init_process_group("gloo")
    with DistributedRuntime() as manager:
        torch_groups.set_timeout(dist.group.WORLD, timedelta(seconds=seconds))
        if manager.rank == 1:
            return await_file(folder / "release")
        dist.all_reduce(torch.ones(1))


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.5, 2])
def test_the_timeout_of_an_adopted_group_gets_a_name_too(ranks, tmp_path, seconds):
    with ranks.start(short_torch_timeout, seconds, tmp_path, nproc=3, quick_exit=True) as job:
        job.wait(DEADLINE, [0, 2])
        assert_blamed(job.finish()[::2], CollectiveTimeoutError, 1, "await_file")


def unwatched(fault, shared):
    config = {"watchdog": False, "timeout": LIMIT, "heartbeat_timeout": 0.2}
    with DistributedRuntime(config, shared_memory=shared) as manager:
        manager.barrier()
        if manager.rank == 1:
            os.kill(os.getpid(), fault)
        manager.barrier()


@pytest.mark.slow
def test_without_the_watchdog_a_wait_still_ends_and_blames_nobody(ranks):
    def survivor(case):
        with ranks.start(unwatched, *case, nproc=2, quick_exit=True) as job:
            job.wait(DEADLINE, [0])
            return job.finish()[0]

    expected = {
        (signal.SIGSTOP, True): CollectiveTimeoutError,
        (signal.SIGSTOP, False): CollectiveTimeoutError,
        (signal.SIGKILL, True): CollectiveTimeoutError,
        (signal.SIGKILL, False): PeerError,
    }
    for case, job in concurrently(survivor, expected).items():
        outcome = job.result()
        assert (type(outcome.error), outcome.error.ranks) == (expected[case], ()), outcome
        assert outcome.exit_code == 1


def slow_rank():
    handler = BufferingHandler(100)
    logging.getLogger("runtime_manager").addHandler(handler)
    with DistributedRuntime(timeout=8) as manager:
        if manager.rank == 2:
            time.sleep(3.5)
        manager.barrier(key="epoch")
    return [record.getMessage() for record in handler.buffer]


@pytest.mark.slow
def test_a_long_wait_logs_once_whom_it_waits_for(ranks):
    (notice,) = [line for lines in values(run(ranks, slow_rank)) for line in lines]
    assert "key='epoch'" in notice and "waiting for rank 2" in notice and "in slow_rank" in notice


def own_limit(folder):
    with DistributedRuntime() as manager:
        if manager.rank == 1:
            await_file(folder / "release")
        try:
            manager.barrier(timeout=0.5)
        finally:
            (folder / "release").touch()


def test_a_barrier_may_have_its_own_timeout(ranks, tmp_path):
    outcomes = run(ranks, own_limit, tmp_path, nproc=2)
    assert_blamed(outcomes, CollectiveTimeoutError, 1, "did not arrive")
    assert isinstance(outcomes[0].error, TimeoutError)


UNWAKEABLE = {
    "ours": lambda manager, model, x: manager.barrier(),
    "torch": lambda manager, model, x: dist.barrier(),
    "forward": lambda manager, model, x: model(x),
    "backward": lambda manager, model, x: model(x).backward(),
    "functional": lambda manager, model, x: all_reduce(x, "sum", dist.group.WORLD).item(),
}


def unwakeable(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    aborting._STUCK = 1.0
    torch_groups.abort_gloo = lambda gloo: None  # As for a backend that nothing can interrupt.
    with DistributedRuntime(heartbeat_timeout=LIMIT, shared_memory=False) as manager:
        model, x = manager.wrap_ddp(torch.nn.Linear(1, 1)), torch.ones(1)
        if log.name == "forward":  # The second one agrees on DDP's buckets.
            model(x).backward()
        manager.barrier()
        if manager.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        UNWAKEABLE[log.name](manager, model, x)


@pytest.mark.slow
def test_a_rank_that_nothing_can_wake_prints_the_cause_and_exits(ranks, tmp_path):
    def survivor(name):
        with ranks.start(unwakeable, tmp_path / name, nproc=2) as job:
            job.wait(DEADLINE, [0])
            return job.finish()[0]

    for name, job in concurrently(survivor, UNWAKEABLE).items():
        assert (job.result().exit_code, job.result().error) == (1, None), name
        assert "[rank 0] cannot be woken, and exits: rank 1 " in (tmp_path / name).read_text()


def freezes_while_gloo_connects(which):
    """The victim has published its address, so its peer is past the store, and waits for it."""

    class Doomed(dist.Store):
        def __init__(self, store):
            super().__init__()
            self.store = store

        def set(self, key, value):
            self.store.set(key, value)
            os.kill(os.getpid(), signal.SIGSTOP)

    private = which == "private"
    owner, name = (dist.ProcessGroupGloo, "__init__") if private else (dist, "init_process_group")
    original, kept = getattr(owner, name), []

    def doomed(*args, **kwargs):
        kept.append(Doomed(kwargs.pop("store", None) or args[1]))
        if private:
            return original(args[0], kept[0], *args[2:])
        return original(*args, store=kept[0], **kwargs)

    manager = DistributedRuntime(heartbeat_timeout=LIMIT)
    if manager.rank == 1:
        setattr(owner, name, doomed)
    try:
        manager.start()
    finally:
        assert not dist.is_initialized()


@pytest.mark.slow
def test_a_rank_lost_while_gloo_connects_is_an_error_not_an_exit(ranks):
    # Which rank of a pair dials depends on their ports: of three peers, one is likely to wait.
    def survivors(which):
        with ranks.start(freezes_while_gloo_connects, which, nproc=4, quick_exit=True) as job:
            job.wait(DEADLINE, [0, 2, 3])
            return [outcome for outcome in job.finish() if outcome.rank != 1]

    for job in concurrently(survivors, ("private", "default")).values():
        assert_blamed(job.result(), StartupError, 1, "no heartbeat")


def fails_in_a_thread():
    with DistributedRuntime(shared_memory=False) as manager:
        if manager.rank == 1:
            time.sleep(0.3)
            raise ValueError("elsewhere")
        errors = []

        def wait():
            try:
                manager.barrier()
            except PeerError as error:
                errors.append(error.ranks)

        thread = threading.Thread(target=wait)
        thread.start()
        thread.join()
        return errors


def test_a_collective_in_another_thread_is_woken(ranks):
    assert run(ranks, fails_in_a_thread, nproc=2)[0].value == [(1,)]


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job_and_a_run_restarts_with_a_late_rank(quick_start, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
            import os, signal, time
            from runtime_manager import DistributedRuntime

            attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
            manager = DistributedRuntime(start_timeout=60)
            for run in range(4):
                time.sleep(0.5 * (manager.rank == run % 2))
                with manager:
                    if (attempt, run, manager.rank) == (0, 1, 0):
                        os.kill(os.getpid(), signal.SIGKILL)
                    total = manager.all_reduce(manager.rank + 1)
                    manager.print(attempt, run, manager.launcher, manager.backend, total)
        """)
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--nnodes=1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *meeting, "--max-restarts=1", script],
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    runs = [(0, 0), (1, 0), (1, 1), (1, 2), (1, 3)]
    assert re.findall(r"\d \d torchrun gloo \d", done.stdout) == [
        f"{a} {run} torchrun gloo 3" for a, run in runs
    ]
