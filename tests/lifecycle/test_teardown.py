"""Destroying groups never hangs. gloo's groups stand in for NCCL's, whose shutdown can block."""

import copy
import gc
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from runtime_manager.compat import torch_groups
from runtime_manager.job import teardown


def run(ranks, function, *args):
    outcomes = ranks.run(function, *args, nproc=2, quick_exit=True, timeout=30)
    assert [outcome.traceback for outcome in outcomes] == ["", ""]
    return [outcome.value for outcome in outcomes]


def is_stuck_then_restarts(culprit):
    shutdown, can_abort = vars(dist.ProcessGroup)["shutdown"], torch_groups.can_abort
    teardown._LONGEST = teardown._AFTER_FAILURE = 0.3
    ours = (CollectiveTimeoutError, PeerError, KeyError)
    with pytest.raises(ours) as caught, DistributedRuntime() as manager:
        dist.ProcessGroup.shutdown = lambda group: time.sleep(600)
        torch_groups.can_abort = lambda group: True
        manager.barrier()
        if manager.rank == culprit:
            raise KeyError("the cause")
    assert manager.error is caught.value
    dist.ProcessGroup.shutdown, torch_groups.can_abort = shutdown, can_abort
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


def frees_ddp_while_gloo_is_busy(kind):
    """By itself, gloo's thread wants the GIL only for a moment, to let go of its last work."""
    entered, left = threading.Event(), threading.Event()

    def in_gloos_thread(_):
        entered.set()
        time.sleep(0.5)
        left.set()

    with DistributedRuntime() as manager:
        wrap = DistributedDataParallel if kind == "torch's" else manager.wrap_ddp
        subgroup = {"group": manager.new_group([0, 1])} if kind == "subgroup" else {}
        model = wrap(torch.nn.Linear(2, 2), **subgroup)
        if kind == "copy":
            model = copy.deepcopy(model)
        group = weakref.ref(model.process_group)
        if manager.rank == 0:
            group().allreduce([torch.ones(1)]).get_future().then(in_gloos_thread)
        manager.barrier()
        if manager.rank == 1:
            group().allreduce([torch.ones(1)]).wait()
        else:
            entered.wait()
        if kind == "frozen":
            gc.freeze()
    del model, subgroup
    gc.collect()
    return group() is None, left.is_set()


@pytest.mark.parametrize("kind", ["ours", "subgroup", "frozen", "copy", "torch's"])
def test_a_ddp_model_that_outlives_the_run_is_freed_with_its_group(ranks, kind):
    assert run(ranks, frees_ddp_while_gloo_is_busy, kind) == [(True, True), (True, False)]
