import math

import pytest
import torch

from runtime_manager import MismatchError
from runtime_manager.comm.backends import GlooBackend
from runtime_manager.comm.backends.exchange import BruckAllGather


class Counting:
    """A gloo group that counts its sends."""

    def __init__(self, gloo):
        self.gloo, self.sends = gloo, 0

    def send(self, *args):
        self.sends += 1
        return self.gloo.send(*args)

    def __getattr__(self, name):
        return getattr(self.gloo, name)


@pytest.mark.distributed(world_size=[2, 5], config={"device": "cpu"})
def test_an_exchange_takes_log_n_rounds_at_any_length(manager):
    n, gloo = manager.world_size, Counting(manager.process_group)
    exchange = BruckAllGather(gloo, range(n), tag=1)
    assert exchange(b"x" * manager.rank) == [b"x" * r for r in range(n)]
    assert gloo.sends == math.ceil(math.log2(n))
    long = [bytes([r]) * (400_000 if r == 1 else r) for r in range(n)]
    assert exchange(long[manager.rank]) == long


@pytest.mark.distributed(world_size=2, config={"device": "cpu", "shared_memory": False})
def test_a_small_collective_is_one_exchange(manager):
    manager.barrier()
    exchange, exchanges = manager._comm._exchange, []
    manager._comm._exchange = lambda *message: exchanges.append(0) or exchange(*message)
    GlooBackend._group = None  # Any other transfer would fail.
    x = torch.ones(100, requires_grad=True)
    calls = [
        manager.barrier,
        manager.should_stop,
        lambda: manager.all_reduce({"a": 1, "x": x, "i": x.long()}, "mean", weight=2),
        lambda: manager.reduce(x),
        lambda: manager.broadcast(x),
        lambda: manager.all_gather(x),
        lambda: manager.gather(x),
        lambda: manager.reduce_scatter(x),
        lambda: manager.scatter([x, x]),
        lambda: manager.all_to_all([x, x]),
        lambda: manager.all_gather_object({"x": x}),
        lambda: manager.gather_object(x),
    ]
    for call in calls:
        call()
    assert len(exchanges) == len(calls)


@pytest.mark.distributed(world_size=2, config={"device": "cpu", "check_collectives": False})
def test_unchecked_collectives_skip_the_comparison_only(manager):
    assert manager.all_reduce(torch.ones(2), key=manager.rank).tolist() == [2, 2]
    assert manager.all_gather(torch.ones(manager.rank + 1)).tolist() == [1, 1, 1]
    with pytest.raises(MismatchError, match="unknown op"):
        manager.all_reduce(1, "avg" if manager.rank else "sum")
