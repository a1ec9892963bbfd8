"""A failed job never passes for a success, and a harmless exception never fails one."""

import atexit
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime, PeerError
from tests.devices import on_accelerators
from tests.watchdog.faults import DEADLINE, assert_blamed, await_file, concurrently, values

pytestmark = pytest.mark.slow


def never_shuts_down(fault, folder):
    rank = int(os.environ["RANK"])
    atexit.register(lambda: (folder / f"handler{rank}").touch())
    manager = DistributedRuntime().start()
    if folder.name.endswith("atexit"):
        atexit.register(manager.shutdown)
    if rank == 1 and fault == "raises":
        raise ValueError("elsewhere")
    if rank == 1 and fault == "waits":
        manager.barrier()


def in_a_process(method, *args):
    child = multiprocessing.get_context(method).Process(target=never_shuts_down, args=args)
    child.start()
    child.join()
    return child.exitcode


def test_a_rank_that_was_never_told_of_the_failure_exits_with_1(ranks, tmp_path):
    def run(case):
        (folder := tmp_path / "-".join(case)).mkdir()
        if case[1] == "fork":
            return values(ranks.run(in_a_process, "fork", case[0], folder, nproc=2))
        outcomes = ranks.run(never_shuts_down, case[0], folder, nproc=2, timeout=DEADLINE)
        assert (folder / "handler0").exists()
        return [outcome.exit_code for outcome in outcomes]

    cases = [(fault, how) for fault in ("none", "raises", "waits") for how in ("fork", "plain")]
    cases.append(("raises", "atexit"))
    for (fault, how), job in concurrently(run, cases).items():
        assert job.result() == [int(fault != "none")] * 2, (fault, how)


def reads_what_an_abort_left(folder):
    manager = DistributedRuntime(timeout=1).start()
    if manager.rank:
        return await_file(folder / "read")
    dist.all_reduce(x := torch.ones(1, device=manager.device))
    (folder / "read").write_text(str(x.item()))


@on_accelerators
def test_a_timeout_on_the_device_that_raises_nothing_is_still_no_success(ranks, device, tmp_path):
    outcomes = ranks.run(device.wrap(reads_what_an_abort_left), tmp_path, nproc=2, timeout=DEADLINE)
    assert [(each.returned, each.exit_code) for each in outcomes] == [(True, 1)] * 2


def shuts_down_in_a_handler(first, then):
    manager = DistributedRuntime().start()
    manager.barrier()
    if manager.rank == first:
        try:
            next(iter(()))
        except StopIteration:
            manager.shutdown()
        return "finished"
    time.sleep(0.7)
    try:
        {"ours": manager.barrier, "torch's": dist.barrier, "nothing": int}[then]()
    finally:
        manager.shutdown()
    return "finished"


def test_a_shutdown_inside_except_fails_only_a_rank_that_waits(ranks):
    def run(case):
        return ranks.run(shuts_down_in_a_handler, *case, nproc=3, timeout=DEADLINE, quick_exit=True)

    cases = [(first, then) for first in (0, 1) for then in ("nothing", "ours", "torch's")]
    for (first, then), job in concurrently(run, cases).items():
        if then == "nothing":
            assert values(job.result()) == ["finished"] * 3
        else:
            assert_blamed(job.result(), PeerError, first, "StopIteration")


def fails_while_no_one_waits(how, folder):
    manager = DistributedRuntime().start()
    if manager.rank:
        return await_file(folder / "never")
    try:
        raise ValueError("real")
    except ValueError:
        if how == "raise":
            manager.shutdown()
            raise
        raise
    finally:
        manager.shutdown()


@pytest.mark.parametrize("how", ["finally", "raise"])
def test_a_shutdown_on_the_way_out_with_an_exception_waits_for_no_one(ranks, tmp_path, how):
    with ranks.start(fails_while_no_one_waits, how, tmp_path, nproc=2, quick_exit=True) as job:
        assert job.wait(DEADLINE / 2, [0])
        assert type(job.finish()[0].error) is ValueError


def shuts_down_in_a_handler_after_a_failure():
    manager = DistributedRuntime().start()
    if manager.rank:
        raise ValueError("elsewhere")
    try:
        next(iter(()))
    except StopIteration:
        manager.shutdown()


def test_a_shutdown_inside_except_does_not_hide_a_peers_failure(ranks):
    outcomes = ranks.run(shuts_down_in_a_handler_after_a_failure, nproc=2, quick_exit=True)
    assert_blamed(outcomes[:1], PeerError, 1, "elsewhere")


def variable_seen_by_nccl():
    from runtime_manager.job import job

    seen, connect = [], job.first_collective
    job.first_collective = lambda device: (
        seen.append(os.getenv("NCCL_IB_DISABLE")) or connect(device)
    )
    with DistributedRuntime():
        return [*seen, os.getenv("NCCL_IB_DISABLE")]


@on_accelerators
def test_infiniband_is_off_for_our_communicator_and_not_for_a_job_submitted_later(ranks, device):
    outcomes = ranks.run(device.wrap(variable_seen_by_nccl), nproc=2, quick_exit=True)
    assert values(outcomes) == [["1", None]] * 2
