"""Failures that only an accelerator has: unwritten results, a stuck device, a blocked teardown."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from tests import simulator
from tests.accelerator.jobs import DEADLINE, assert_connects, die, mine, run
from tests.devices import on_accelerators, on_simulator
from tests.watchdog.faults import assert_blamed, await_file

# Each would save, or return for saving, what the host has read from the device.
NEXT_STEPS = {
    "barrier": lambda manager, data, path: (manager.barrier(), torch.save(data, path)),
    "local_barrier": lambda m, data, path: (m.local_group.barrier(), torch.save(data, path)),
    "run_on_main": lambda manager, data, path: manager.run_on_main(torch.save, data, path),
    "gather_object": lambda manager, data, path: torch.save(manager.gather_object(data), path),
}


def read_after_a_death(step, path):
    with DistributedRuntime(timeout=600) as manager:
        model = manager.wrap_fsdp(torch.nn.Linear(2, 2))
        manager.barrier()
        if manager.rank == 1:
            time.sleep(0.3)
            die()
        NEXT_STEPS[step](manager, model.weight.full_tensor().cpu(), path)


@on_accelerators
@pytest.mark.parametrize("step", NEXT_STEPS)
def test_a_call_after_the_copy_to_the_host_keeps_unwritten_memory_out_of_a_file(
    ranks, device, step, tmp_path
):
    survivor, _ = run(ranks, device, read_after_a_death, step, tmp_path / "saved")
    assert_blamed([survivor], PeerError, 1)
    assert not (tmp_path / "saved").exists()


def die_with_the_kernel_queued(path):
    with DistributedRuntime(timeout=600) as manager:
        x = mine(manager)
        with simulator.busy_stream() if manager.rank else contextlib.nullcontext():
            total = manager.all_reduce(x)
            if manager.rank:
                die()
        NEXT_STEPS["barrier"](manager, total.cpu(), path)


@on_simulator
def test_a_peer_that_dies_between_our_check_and_the_kernel(ranks, device, tmp_path):
    survivor, _ = run(ranks, device, die_with_the_kernel_queued, tmp_path / "saved")
    assert_blamed([survivor], PeerError, 1)
    assert not (tmp_path / "saved").exists()


def wait_behind_a_stuck_device(which, path):
    with DistributedRuntime(timeout=10) as manager:
        group = manager.new_group([0, 1]) if which == "subgroup" else manager
        assert_connects(manager, manager.local_group if group is manager else group)
        if manager.rank == 1:
            return await_file(path)
        dist.all_reduce(mine(manager), group=group.process_group)
        began = time.monotonic()
        try:
            group.barrier(timeout=1)
        finally:
            path.write_text(str(time.monotonic() - began))


@on_accelerators
@pytest.mark.parametrize("which", ["world", "subgroup"])
def test_a_barriers_timeout_covers_its_wait_for_the_device(ranks, device, which, tmp_path):
    waiter, _ = run(ranks, device, wait_behind_a_stuck_device, which, tmp_path / "seconds")
    assert_blamed([waiter], CollectiveTimeoutError, 1)
    assert 1 <= float((tmp_path / "seconds").read_text()) < 6


def end_with_a_live_graph(fault, which):
    began = time.monotonic()
    try:
        with DistributedRuntime(timeout=5) as manager:
            group = manager.new_group([0, 1]) if which == "subgroup" else manager.local_group
            assert_connects(manager, group)
            group.process_group._get_backend(manager.device).capture_in_graph()
            manager.barrier()
            began = time.monotonic()
            if fault and manager.rank == 1:
                raise KeyError("on purpose")
            manager.barrier()
    finally:
        assert time.monotonic() - began < DEADLINE / 4


@on_simulator
@pytest.mark.parametrize("which", ["world", "subgroup"])
def test_a_teardown_that_blocks_does_not_hide_the_cause(ranks, device, which):
    survivor, culprit = run(ranks, device, end_with_a_live_graph, True, which)
    assert_blamed([survivor], PeerError, 1, "on purpose")
    assert type(culprit.error) is KeyError and not culprit.unfinished


@on_simulator
def test_a_teardown_that_blocks_after_success_is_an_error_that_says_why(ranks, device):
    for outcome in run(ranks, device, end_with_a_live_graph, False, "world"):
        assert_blamed([outcome], CollectiveTimeoutError, outcome.rank, "CUDA graph")
