"""Errors that strike one rank in the middle of a call, and loops that must not grow."""

import gc
import os
import random
import signal
import tracemalloc
import warnings
from unittest import mock

import numpy as np
import pytest
import torch

from runtime_manager import DistributedRuntime, DistributedRuntimeError, MismatchError
from runtime_manager.comm import caches
from tests.comm.jobs import on_each_backend
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow


@on_each_backend(2, accelerators=False)
def test_running_out_of_memory_is_an_error_on_all_ranks(manager, backend):
    huge = torch.ones(1).expand(2**46)
    calls = [
        manager.all_gather,
        manager.gather,
        manager.all_gather_object,
        manager.gather_object,
        lambda x: manager.all_gather({"a": x.view(1, -1)}, pad_value=0),
        lambda x: manager.broadcast(x, src=1),
        lambda x: manager.scatter([x, x], src=1),
        lambda x: manager.all_to_all([x, x]),
        lambda x: manager.all_reduce(huge),
        lambda x: manager.reduce(huge),
        lambda x: manager.reduce_scatter(huge),
    ]
    for step, call in enumerate(calls):
        with pytest.raises(RuntimeError, match="allocate"):
            call(huge if manager.rank else torch.ones(2))
        assert manager.all_gather(step) == [step, step]


class Alarm(BaseException):
    pass


def means_under_an_alarm(seed, shared_memory):
    def ring(signum, frame):
        while frame is not None and frame.f_code.co_name != "all_reduce":
            frame = frame.f_back
        # Only in the operation. In the public method, the call may not have been entered.
        if frame is not None and frame.f_back.f_code.co_name != "means_under_an_alarm":
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise Alarm

    signal.signal(signal.SIGALRM, ring)
    wrong = []
    with (
        pytest.raises(DistributedRuntimeError, match="Alarm"),
        DistributedRuntime(shared_memory=shared_memory, timeout=20) as manager,
    ):
        for step in range(100_000):
            if step == 3 and manager.rank == 1:
                signal.setitimer(signal.ITIMER_REAL, random.Random(seed).uniform(1e-4, 5e-3), 1e-3)
            try:
                mean = manager.all_reduce({"a": step, "b": torch.tensor(float(step))}, "mean")
            except Alarm:
                continue
            wrong += [step] * (mean != {"a": step, "b": step})
    return wrong


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shared", "gloo"])
def test_an_exception_from_a_signal_handler_fails_the_job(ranks, shared_memory):
    for seed in range(3):
        outcomes = ranks.run(means_under_an_alarm, seed, shared_memory, nproc=2, quick_exit=True)
        assert values(outcomes) == [[], []]


class Fragile:
    """Loads on rank 0 only."""

    def __reduce__(self):
        return load_fragile, ()


def load_fragile():
    if os.environ["RANK"] != "0":
        raise ImportError("not installed here")
    return Fragile()


@on_each_backend(2, accelerators=False)
def test_an_object_that_fails_to_load_raises_on_all_ranks(manager, backend):
    for call in (
        manager.broadcast,
        manager.all_gather_object,
        lambda item: manager.gather_object(item, dst=1),
        lambda item: manager.scatter([item, item]),
    ):
        with pytest.raises(MismatchError, match="not installed here") as caught:
            call(Fragile())
        assert caught.value.ranks == (1,)
        assert manager.all_reduce(1) == 2


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_the_caches_stay_flat(manager):
    table = {str(index): torch.ones(1) for index in range(100)}

    def new_key(step):
        manager.all_reduce(table, key=step)

    def new_shapes(step):
        x = torch.ones(step + 2)
        manager.all_gather({step: manager.reduce_scatter(manager.all_reduce(x))})
        manager.all_to_all([manager.broadcast(x)] * 2)

    def backward(step):
        manager.all_gather(manager.all_reduce(torch.ones(2, requires_grad=True))).sum().backward()

    def held_after(call, steps):
        # Caches that had been emptied would seem to grow as they fill again.
        with mock.patch.object(caches, "_MOST_BYTES", float("inf")):
            for step in steps:
                call(step)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    for call in (new_key, new_shapes, backward):
        held = [held_after(call, range(300, 1000))]  # Until the caches' tables are full.
        held += [held_after(call, range(start, start + 200)) for start in (1000, 1200, 1400)]
        # A leak shows in every interval. What the watchdog's thread holds just then does not.
        assert min(np.diff(held)) < 50_000, call.__name__


@pytest.mark.distributed(world_size=3, config={"device": "cpu"})
def test_new_group_warns_when_it_sorts(manager):
    with pytest.warns(UserWarning, match=r"\[2, 0\] becomes \[0, 2\]") as caught:
        group = manager.new_group([2, 0])
    assert caught[0].filename == __file__
    assert group is None if manager.rank == 1 else group.all_gather(manager.rank) == [0, 2]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for members in ([0, 2], {2, 0}, range(3), np.arange(2)):
            manager.new_group(members)
