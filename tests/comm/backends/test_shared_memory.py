import os
import stat
import sys
import time

import psutil
import pytest
import torch

from runtime_manager import DistributedRuntime
from runtime_manager.comm.backends.shm import segment

pytestmark = [pytest.mark.slow, pytest.mark.kernel]


def segments():
    """The status of each open file of this process that lies in /dev/shm."""
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
    return [os.stat(p) for p in paths if os.path.realpath(p).startswith("/dev/shm/#")]


@pytest.mark.distributed(world_size=3)
def test_memory_is_fixed_private_and_nameless(manager):
    assert "shared memory" in manager.describe()
    groups = [manager.new_group(range(3)) for _ in range(30)]
    for group in groups:
        assert group.all_reduce(torch.ones(100_000)).unique().tolist() == [3]
    assert [group._comm.in_shared_memory for group in groups] == [True] * 24 + [False] * 6
    assert manager.all_reduce(torch.ones(5_000_000)).unique().tolist() == [3]

    (found,) = segments()
    assert found.st_size <= 3 * (8 << 20)
    assert found.st_blocks * 512 >= found.st_size
    assert stat.S_IMODE(found.st_mode) == 0o600
    assert found.st_nlink == 0


def run_with(tamper):
    tamper()
    with DistributedRuntime() as manager:
        total = manager.all_reduce(torch.ones(100_000)).unique().tolist()
        return manager.describe(), total, len(segments())


def no_kernel_on_rank_1():
    if os.environ["RANK"] == "1":
        sys.modules[f"{segment.__package__}._kernel"] = None


def missing_on_rank_1():
    if os.environ["RANK"] == "1":
        segment.DIRECTORY = "/nonexistent"


def other_memory_on_rank_1():
    if os.environ["RANK"] == "1":
        segment.DIRECTORY = "/proc"


def too_small():
    segment.BYTES_PER_RANK = 1 << 60


@pytest.mark.parametrize(
    ("tamper", "reason"),
    [
        (no_kernel_on_rank_1, "rank 1: the native kernel is not built"),
        (missing_on_rank_1, "rank 1: [Errno 2]"),
        (other_memory_on_rank_1, "rank 1: its /proc is not"),
        (too_small, "rank 0: [Errno 28]"),
    ],
)
def test_all_ranks_fall_back_together(ranks, tamper, reason):
    for outcome in ranks.run(run_with, tamper, nproc=2, quick_exit=True):
        description, total, open_segments = outcome.value
        assert "torch.distributed" in description
        assert reason in description
        assert (total, open_segments) == ([2], 0)


def segments_after_shutdown():
    with DistributedRuntime() as manager:
        held = manager.new_group([0, 1])
        held.all_reduce(torch.ones(10_000))
        manager.all_reduce(torch.ones(10_000))
    mapped = [m.path for m in psutil.Process().memory_maps() if m.path.startswith("/dev/shm/#")]
    return segments(), mapped


def test_shutdown_frees_the_memory_although_a_group_is_held(ranks):
    outcomes = ranks.run(segments_after_shutdown, nproc=2, quick_exit=True)
    assert [outcome.value for outcome in outcomes] == [([], [])] * 2


@pytest.mark.distributed(world_size=2)
def test_a_long_wait_sleeps(manager):
    if manager.rank == 1:
        time.sleep(2)
    before = time.thread_time()
    manager.barrier()
    assert (
        time.thread_time() - before < 0.4
    )  # Spinning would use it all; the benchmark has figures.
