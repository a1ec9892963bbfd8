"""Destroying groups has a deadline. gloo's groups stand in for NCCL's, whose shutdown can block."""

import time

import pytest
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from runtime_manager.compat import torch_api
from runtime_manager.lifecycle import teardown


def run(ranks, function, *args):
    outcomes = ranks.run(function, *args, nproc=2, quick_exit=True, timeout=30)
    assert [outcome.traceback for outcome in outcomes] == ["", ""]
    return [outcome.value for outcome in outcomes]


def is_stuck_then_restarts(culprit):
    shutdown, can_abort = vars(dist.ProcessGroup)["shutdown"], torch_api.can_abort
    teardown._LONGEST = teardown._AFTER_FAILURE = 0.3
    ours = (CollectiveTimeoutError, PeerError, KeyError)
    with pytest.raises(ours) as caught, DistributedRuntime() as manager:
        dist.ProcessGroup.shutdown = lambda group: time.sleep(600)
        torch_api.can_abort = lambda group: True
        manager.barrier()
        if manager.rank == culprit:
            raise KeyError("the cause")
    assert manager.error is caught.value
    dist.ProcessGroup.shutdown, torch_api.can_abort = shutdown, can_abort
    with manager:
        assert manager.all_reduce(1) == 2
    return caught.value


def test_a_shutdown_that_blocks_is_an_error_that_names_the_rank(ranks):
    for rank, error in enumerate(run(ranks, is_stuck_then_restarts, None)):
        assert isinstance(error, CollectiveTimeoutError) and error.ranks == (rank,)
        assert "CUDA graph" in str(error)


def test_a_shutdown_that_blocks_does_not_hide_the_jobs_failure(ranks):
    survivor, culprit = run(ranks, is_stuck_then_restarts, 1)
    assert isinstance(culprit, KeyError)
    assert isinstance(survivor, PeerError) and "the cause" in str(survivor)


def order_of_destruction():
    names = []
    with DistributedRuntime():
        for _ in range(10):
            dist.new_group()
        dist.ProcessGroup.shutdown = lambda group: names.append(int(group.group_name))
    return names


def test_the_newest_group_goes_first(ranks):
    assert run(ranks, order_of_destruction) == [list(range(10, -1, -1))] * 2
