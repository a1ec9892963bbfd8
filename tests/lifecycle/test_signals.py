"""Ctrl-C, and signals that ask the job to stop."""

import multiprocessing
import os
import signal
import subprocess
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from runtime_manager import ConfigError, DistributedRuntime, PeerError
from runtime_manager.watchdog import aborting
from tests.watchdog.faults import DEADLINE, assert_blamed, await_file, concurrently, values

pytestmark = pytest.mark.slow


def interrupt_later(*delays):
    for delay in delays:
        threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)).start()


def interrupted_while_waiting(place, stop_signals, folder):
    aborting._STUCK = 1.5
    manager = DistributedRuntime(shared_memory=place == "shared", stop_signals=stop_signals)

    @manager.on_shutdown
    def save(manager):
        if manager.rank == 0:
            time.sleep(2.5)  # User code is never ended, however long it runs after a failure.
            (folder / place).touch()

    with manager:
        manager.barrier()
        if manager.rank == 1:
            await_file(folder / place)
        else:
            interrupt_later(*(0.6, 1.0)[: 1 + len(stop_signals)])
        dist.barrier() if place == "torch's own" else manager.barrier()


@pytest.mark.parametrize("stop_signals", [(), ("SIGINT",)], ids=["first", "second"])
def test_sigint_ends_a_wait_and_the_hooks_run(ranks, tmp_path, stop_signals):
    def run(place):
        arguments = place, stop_signals, tmp_path
        return ranks.run(interrupted_while_waiting, *arguments, nproc=2, quick_exit=True)

    for place, job in concurrently(run, ("shared", "torch", "torch's own")).items():
        first, second = job.result()
        assert type(first.error) is KeyboardInterrupt, first.traceback or first
        assert (tmp_path / place).exists()
        assert_blamed([second], PeerError, 0)


def interrupt_that_is_caught():
    with DistributedRuntime(shared_memory=False) as manager:
        manager.barrier()
        if manager.rank == 0:
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        else:
            time.sleep(1)
        return manager.all_reduce(1)


def test_ctrl_c_that_user_code_catches_fails_nothing(ranks):
    assert values(ranks.run(interrupt_that_is_caught, nproc=2, quick_exit=True)) == [2, 2]


def stops(how):
    names = ["SIGTERM", "SIGUSR1", "SIGINT"]
    before = [signal.getsignal(signal.Signals[name]) for name in names]
    with DistributedRuntime(stop_signals=names) as manager:
        for step in range(100):
            if (step, manager.rank) == (3, 1):
                manager.request_stop() if how == "call" else signal.raise_signal(how)
            if manager.should_stop():
                break
        assert manager.should_stop(), "it stays true"
    assert [signal.getsignal(signal.Signals[name]) for name in names] == before
    with manager:
        assert not manager.should_stop(), "the next run starts afresh"
    return step


def test_all_ranks_stop_in_the_same_call(ranks):
    ways = ("call", signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
    jobs = concurrently(lambda how: ranks.run(stops, how, nproc=2, quick_exit=True), ways)
    assert [values(job.result()) for job in jobs.values()] == [[3, 3]] * len(ways)


KEPT = []


def loads_data(context, persistent, number):
    with DistributedRuntime(stop_signals=[signal.Signals(number).name]) as manager:
        options = {"multiprocessing_context": context, "persistent_workers": persistent}
        loader = DataLoader(torch.arange(8), num_workers=1, **options)
        KEPT.append(loader)  # Persistent workers are still there at exit.
        for step, _ in enumerate(loader):
            if step == 1:
                manager.barrier()
                if manager.is_main:
                    os.killpg(0, number)
                manager.barrier()
                time.sleep(0.3)
        return step, manager.should_stop()


def test_workers_outlive_a_signal_to_the_whole_process_group(ranks):
    cases = [
        ("spawn", True, signal.SIGTERM),
        ("forkserver", False, signal.SIGTERM),
        ("forkserver", True, signal.SIGUSR1),
        ("fork", True, signal.SIGTERM),
        ("fork", False, signal.SIGUSR1),
        ("fork", False, signal.SIGINT),
    ]

    def run(case):
        return ranks.run(loads_data, *case, nproc=2, timeout=2 * DEADLINE, quick_exit=True)

    for job in concurrently(run, cases).values():
        assert values(job.result()) == [(7, True)] * 2


def test_stop_signals_need_the_main_thread():
    manager, errors = DistributedRuntime(stop_signals=["SIGTERM"]), []

    def start():
        try:
            manager.start()
        except ConfigError as error:
            errors.append(str(error))

    try:
        thread = threading.Thread(target=start)
        thread.start()
        thread.join()
        assert "main thread" in errors[0] and not manager.is_running
    finally:
        DistributedRuntime.reset()


def signal_an_older_worker():
    manager = DistributedRuntime(stop_signals=["SIGTERM", "SIGUSR1"])
    options = {"num_workers": 1, "worker_init_fn": manager.worker_init_fn}
    batches = iter(torch.utils.data.DataLoader(range(9), **options))
    next(batches)
    (worker,) = multiprocessing.active_children()
    with manager:
        subprocess.run(f"kill -TERM {worker.pid}; kill -USR1 {worker.pid}", shell=True, check=True)
        time.sleep(0.3)
        survived = [int(next(batches)) for _ in range(5)]
    signal_an_older_worker.batches = batches  # So that exit has to end the worker.
    return survived


def test_worker_init_fn_shields_a_worker_that_is_older_than_the_run(ranks):
    assert values(ranks.run(signal_an_older_worker, nproc=1)) == [[1, 2, 3, 4, 5]]
