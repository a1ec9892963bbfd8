"""Sampling a rank's waits, and freeing them, beside a stand-in for one NCCL group."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError
from runtime_manager.compat import recorder, torch_groups
from runtime_manager.watchdog.aborting import Aborter
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.observe.observer import Observer


class Group:
    group_name = "0"

    def __init__(self):
        self.aborter = Aborter(0, dist.HashStore())
        self.aborted = threading.Event()
        self.token_at_abort = []

    def rank(self):
        return 0

    def abort(self):
        self.token_at_abort.append(self.aborter.token.make_error)
        self.aborted.set()


@pytest.fixture
def stuck_group(monkeypatch):
    """A group of the user's making, whose first collective never ends."""
    group = Group()
    answers = {
        "registered_groups": [group],
        "ranks_of": [0, 1],
        "collectives_issued": {"nccl": 1},
        "can_abort": True,
        "gloo_of": None,
        "counters": ([], [[1, -1, 0]]),
        "unfinished": {("0", "nccl"): recorder.Unfinished("nccl:all_reduce", 0)},
    }
    for name, answer in answers.items():
        module = recorder if hasattr(recorder, name) else torch_groups
        monkeypatch.setattr(module, name, lambda *_, answer=answer, **__: answer)
    return group


def in_barrier(timeout):
    waits = Observer(600, sees_threads=False)
    waiter = SimpleNamespace(
        thread=0, label="", ranks=(0, 1), calls=1, call="barrier()", timeout=timeout
    )
    waits.watch("world", waiter)
    return waits, waiter


@pytest.mark.parametrize("limit", [1.0, math.inf])
def test_a_wait_keeps_its_start_and_its_limit_whenever_that_is_set_or_cleared(limit):
    waits, waiter = in_barrier(None)
    seen = []
    for now, timeout in enumerate([None, limit, None]):
        waiter.timeout = timeout
        seen.append(waits.sample(now, False).waits[0])
    assert [(wait.began, wait.limit) for wait in seen] == [(0, 600), (0, limit), (0, limit)]
    waiter.calls += 1
    wait = waits.sample(3, False).waits[0]
    assert (wait.call, wait.began, wait.limit) == ("barrier() (collective 2)", 3, 600)
    waiter.call = None
    assert not any(wait.ours for wait in waits.sample(4, False).waits)


@pytest.mark.parametrize("limit", [0.3, 1.0])
def test_torch_s_waits_are_known_before_a_short_wait_of_ours_expires(stuck_group, limit):
    waits, _ = in_barrier(limit)
    assert [wait.group for wait in waits.sample(0.0, False).waits] == ["world"]
    assert [wait.group for wait in waits.sample(limit / 2, False).waits] == [
        "world",
        "torch:0:nccl",
    ]


def test_the_group_that_holds_up_a_barrier_is_aborted_once_and_after_the_token(stuck_group):
    waits, _ = in_barrier(1.0)
    waits.sample(0.0, False)
    stuck_group.aborter.begin(Failure("late", [1], timed_out=True), 1.0)
    for now in (1.1, 1.2, 1.3):
        sample = waits.sample(now, True)
        stuck_group.aborter.free_or_exit(sample, waits.groups.names_of(sample.waits), now)
        assert now > 1.1 or not stuck_group.aborted.is_set(), "data in flight may still land"
    assert stuck_group.aborted.wait(10)
    (make_error,) = stuck_group.token_at_abort
    assert type(make_error()) is CollectiveTimeoutError


def test_a_group_of_the_user_s_is_spared_unless_it_blocks(stuck_group):
    stuck_group.aborter.cut([])
    assert not stuck_group.aborted.is_set()
    stuck_group.aborter.own_groups.add(stuck_group.group_name)
    stuck_group.aborter.cut([])
    assert stuck_group.aborted.is_set()
