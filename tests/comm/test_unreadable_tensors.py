"""Tensors whose memory does not hold their values, and code that would not see them move."""

import contextlib
import time
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from runtime_manager import MismatchError, PlacementError
from tests.comm.jobs import on_each_backend

pytestmark = pytest.mark.slow


@dataclass
class Box:
    item: object


def on_values(m):
    """Each collective on two ranks, as a function from a tensor to a tensor or None."""
    return {
        "all_reduce": m.all_reduce,
        "weighted": lambda x: m.all_reduce(x, "mean", weight=m.rank + 1),
        "max": lambda x: m.all_reduce(x, "max"),
        "nested": lambda x: m.all_reduce({"a": [1, x]})["a"][1],
        "reduce": m.reduce,
        "all_gather": m.all_gather,
        "nested gather": lambda x: m.all_gather((x, None))[0],
        "gather": m.gather,
        "reduce_scatter": m.reduce_scatter,
        "broadcast": m.broadcast,
        "nested broadcast": lambda x: m.broadcast({"a": [x]})["a"][0],
        "scatter": lambda x: m.scatter([x, x]),
        "all_to_all": lambda x: torch.cat(m.all_to_all([x, x])),
    }


def on_objects(m):
    return {
        "all_gather_object": lambda x: m.all_gather_object(x)[1],
        "nested object": lambda x: m.all_gather_object({"a": Box(x)})[0]["a"].item,
        "gather_object": lambda x: (m.gather_object([x]) or [[None]])[-1][0],
        "broadcast object": lambda x: m.broadcast(Box(x)).item,
        "scatter object": lambda x: m.scatter([Box(x)] * 2).item,
    }


def on_anything(m):
    return on_values(m) | on_objects(m)


@contextlib.contextmanager
def refused(manager, match):
    with pytest.raises((TypeError, MismatchError, PlacementError), match=match):
        yield
    assert manager.all_reduce(1) == manager.world_size


@on_each_backend(2)
def test_freed_storage_is_refused(manager, backend):
    def cut(make, nbytes):
        base = torch.ones(1000, device=manager.device)
        tensor = make(base)
        base.untyped_storage().resize_(nbytes)
        return tensor

    calls = [
        *on_anything(manager).values(),
        lambda x: manager.all_reduce(x.detach(), inplace=True),
        manager.broadcast_parameters,
    ]
    shapes = [
        (lambda x: x, 0),
        (lambda x: x, 3996),
        (lambda x: x[998:], 3996),
        (lambda x: x[::500], 2000),
        (lambda x: x[:1].expand(4), 0),
        (nn.Parameter, 0),
    ]
    for call in calls:
        for make, nbytes in shapes:
            tensor = cut(make, nbytes)
            with refused(manager, "freed or shrunk"):
                call(tensor)
    for call in (manager.sync_any, lambda x: manager.all_reduce(1, "mean", weight=x)):
        with refused(manager, "freed or shrunk"):
            call(cut(lambda x: x[0], 0))
    assert manager.all_reduce(cut(lambda x: x[:2], 8)).tolist() == [2, 2]


@on_each_backend(2)
def test_an_fsdp_weight_held_past_its_reshard_is_refused(manager, backend):
    model = manager.wrap_fsdp(nn.Linear(4, 4))
    model.unshard()
    weight = model.weight
    model.reshard()
    for call in on_anything(manager).values():
        with refused(manager, "freed or shrunk"):
            call(weight)


class Calling(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        result = self.call(x)
        return x + 1 if result is None else result + 1


def under_fake_mode(module, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        module(x)


@on_each_backend(2, accelerators=False)
def test_tracing_is_refused(manager, backend):
    warnings.simplefilter("ignore")
    tracers = [
        (under_fake_mode, "FakeTensorMode"),
        (torch.jit.trace, "jit.trace"),
        (lambda module, x: make_fx(module)(x), "make_fx"),
        (lambda module, x: make_fx(module, pre_dispatch=True)(x), "make_fx"),
        (lambda module, x: make_fx(module, tracing_mode="symbolic")(x), "make_fx|FakeTensor"),
        (lambda module, x: torch.export.export(module, (x,), strict=False), "export|FakeTensor"),
    ]
    calls = [*on_anything(manager).values(), lambda x: manager.all_reduce(x, inplace=True)]
    for trace, name in tracers:
        for call in calls:
            with refused(manager, name):
                trace(Calling(call), torch.ones(2))


def result_and_gradient(call, x, source=None):
    source = x if source is None else source
    result = call(x)
    if result is None or not result.requires_grad:
        return result, None
    weights = torch.arange(result.numel(), device=result.device).view(result.shape)
    return result.detach(), torch.autograd.grad((result * weights).sum(), source)[0]


@on_each_backend(2)
def test_counting_flops_and_checkpointing_change_nothing(manager, backend):
    for length in (4, 100_000):
        x = (torch.arange(float(length)) % 5 + manager.rank).to(manager.device).requires_grad_()
        for call in on_values(manager).values():

            def block(x, call=call):
                return call(x * x).square()

            expected = result_and_gradient(block, x)
            with FlopCounterMode(display=False):
                assert_close(result_and_gradient(block, x), expected)
            recomputed = result_and_gradient(lambda x: checkpoint(block, x, use_reentrant=False), x)
            assert_close(recomputed, expected)


@on_each_backend(2)
def test_a_sharded_dtensor_in_an_object_is_refused(manager, backend):
    mesh = manager.device_mesh(dp=2)
    whole = torch.arange(4.0, device=manager.device)
    model = manager.wrap_fsdp(nn.Linear(2, 2))
    sharded = [
        distribute_tensor(whole, mesh, [Shard(0)]),
        DTensor.from_local(whole, mesh, [Partial()]),
        model.weight,
        model.state_dict(),
    ]
    for value in sharded:
        for call in [*on_objects(manager).values(), lambda x: manager.run_on_main(lambda: x)]:
            with refused(manager, r"only this rank's part.*full_tensor\(\)"):
                call(value)
    if whole.is_cpu:
        copy = manager.broadcast(Box(distribute_tensor(whole, mesh, [Replicate()]))).item
        assert_close(copy.to_local(), whole)


@on_each_backend(2)
def test_the_pending_output_of_a_parallel_layer_is_waited_for(manager, backend):
    torch.manual_seed(0)
    whole = nn.Linear(4, 2, bias=False).to(manager.device)
    weight = whole.weight.detach().clone()
    layer = parallelize_module(whole, manager.device_mesh(tp=2), RowwiseParallel())
    for call in on_anything(manager).values():
        x = torch.randn(2, 4).to(manager.device).requires_grad_()
        result, gradient = result_and_gradient(call, x @ weight.T, x)
        mine = x.detach().chunk(2, 1)[manager.rank].requires_grad_()
        time.sleep(0.01 * manager.rank)
        pending = layer(mine)
        assert type(pending) is not torch.Tensor
        if gradient is not None:  # torch takes the output's gradient to be the same on all ranks.
            gradient = gradient.chunk(2, 1)[manager.rank]
        got = result_and_gradient(call, pending, mine)
        assert_close(got, (result, gradient))
        assert got[0] is None or type(got[0]) is torch.Tensor
    with torch.no_grad():
        time.sleep(0.01 * manager.rank)
        total = manager.all_reduce(layer(mine), inplace=True)
        assert_close(total + 0, 2 * x @ weight.T)
        assert manager.sync_all(layer(mine).isfinite().all())
