"""Inputs that give wrong numbers elsewhere."""

import collections
import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from tests.comm.ops.cases import Pair, assert_same


def test_python_numbers_are_exact(manager):
    n, me = manager.world_size, manager.rank
    items = [("a", 1), ("b", 100)]
    assert manager.all_reduce(dict(items[::-1] if me == 1 else items)) == {"a": n, "b": 100 * n}
    assert manager.all_reduce([2**30, 10**40 + 1, 0.1]) == [
        2**30 * n,
        (10**40 + 1) * n,
        sum([0.1] * n),
    ]
    assert_same(manager.all_reduce(True), n)
    assert_same(manager.all_reduce(True, "max"), True)
    assert_same(manager.all_reduce(0.5 if me == 1 else 1), sum([1, 0.5, 1][:n]))
    assert manager.all_reduce(1j) == n * 1j
    assert manager.all_reduce(np.float32(1.5) if me else 1.5, "mean") == 1.5
    assert manager.all_reduce({"x": np.int64(2) if me else 2}) == {"x": 2 * n}
    assert manager.all_reduce(me + 1, "mean", weight=torch.tensor(me + 1)) == pytest.approx(
        (2 * n + 1) / 3
    )


def test_no_leaf_takes_a_neighbours_type(manager):
    result = manager.all_reduce({"count": torch.tensor(16777217), "loss": torch.tensor(0.5)})
    assert_same(result["count"], torch.tensor(16777217 * manager.world_size))


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 100_000])
def test_integers_nans_and_halves(manager, length):
    n, me = manager.world_size, manager.rank

    def full(value, dtype=None):
        return torch.full((length,), value, dtype=dtype, device=manager.device)

    assert_same(manager.all_reduce(full(True)), full(n))
    assert_same(manager.all_reduce(full(2**30, torch.int32)), full(2**30 * n))
    mean = sum([1, 1, 2][:n]) / n
    assert_same(manager.all_reduce(full([1, 1, 2][me]), "mean"), full(mean, torch.float64))
    for op in ("max", "min"):
        for culprit in range(n):
            value = math.nan if me == culprit else 1.0
            assert manager.all_reduce(full(value), op).isnan().all()
            assert math.isnan(manager.all_reduce(value, op))
    for dtype in (torch.float16, torch.bfloat16):
        largest = full(torch.finfo(dtype).max, dtype)
        assert_same(manager.all_reduce(largest, "mean"), largest)
        assert_same(manager.all_reduce(largest, "mean", weight=1e6), largest)
        assert manager.reduce_scatter(largest, "mean").isfinite().all()


@pytest.mark.slow
def test_inplace(manager):
    n = manager.world_size
    table = torch.ones(50_000, 2, device=manager.device)
    array = np.ones(3, ">f4")[::-1]
    value = {"column": table[:, 1], "again": table[:, 1], "array": array}
    assert manager.all_reduce(value, inplace=True) is value
    assert table.unique(dim=0).tolist() == [[1, n]]
    assert array.tolist() == [n] * 3

    small = torch.full((2,), 100, dtype=torch.int8, device=manager.device)
    if n > 1:
        with pytest.raises(ValueError, match="overflows"):
            manager.all_reduce(small, inplace=True)
    assert small.tolist() == [100, 100]


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 100_000])
def test_autograd_notices_an_inplace_reduction(manager, length):
    factor = torch.ones(length, device=manager.device)
    product = torch.ones_like(factor, requires_grad=True) * factor
    manager.all_reduce(factor, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.sum().backward()


def test_containers_keep_their_type(manager):
    n = manager.world_size
    local = collections.namedtuple("local", "x")
    value = [collections.OrderedDict(b=1.0, a=2.0), collections.defaultdict(int, a=1), local(1)]
    expected = [collections.OrderedDict(b=1.0 * n, a=2.0 * n), collections.defaultdict(int, a=n)]
    assert_same(manager.all_reduce(value), [*expected, local(n)])
    assert manager.broadcast(local(manager.rank)).x == 0
    assert_same(manager.broadcast(Pair(1, 2)), Pair(1, 2))
    assert manager.all_reduce({}) == {}
    floats = [1.0, 2.0]
    assert manager.all_reduce(floats) is not floats
    assert manager.broadcast(floats) is not floats


def test_results_are_ordinary_tensors(manager):
    x = torch.ones(4, device=manager.device)
    a, b = manager.all_reduce((x, x))
    assert a.untyped_storage().nbytes() == b.untyped_storage().nbytes() == 16
    for tensor in (x, a, manager.all_reduce(x), manager.all_gather(x), manager.broadcast(x)):
        assert tensor.resize_(1000).shape == (1000,)


def test_objects(manager):
    n, me = manager.world_size, manager.rank
    torch.manual_seed(me)
    model = torch.nn.Sequential(torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4))
    model[1].weight = model[0].weight
    copy = manager.broadcast(model, src=n - 1)
    assert copy[1].weight is copy[0].weight
    assert isinstance(copy[0].weight, torch.nn.Parameter)
    assert copy[0].weight.requires_grad
    assert torch.equal(copy[0].weight, manager.all_gather_object(model[0].weight)[-1])

    view = torch.arange(1_000_000)[me : me + 1]
    assert [t.untyped_storage().nbytes() for t in manager.all_gather_object(view)] == [8] * n
    blobs = [bytes([r]) * (r * 1_300_001) for r in range(n)]
    assert manager.all_gather_object(blobs[me]) == blobs
    assert manager.gather_object(blobs[me], dst=n - 1) == (blobs if me == n - 1 else None)
    assert manager.scatter(blobs) == blobs[me]
    assert manager.broadcast(None if me else "text") == "text"
    assert manager.broadcast() is None
    assert manager.all_gather_object(torch.eye(2).to_sparse())[-1].is_sparse


def test_flags(manager):
    last = manager.rank == manager.world_size - 1
    assert manager.sync_any(last) is True
    assert manager.sync_any(torch.tensor(0)) is False
    assert manager.sync_all(1) is True
    assert manager.sync_all(not last) is False


def test_sharded_evaluation_counts_each_sample_once(manager):
    samples = torch.arange(397)
    assert torch.equal(manager.all_gather(manager.shard(samples)), samples)
    assert (
        manager.shard(list(range(2)))
        == [[[0, 1]], [[0], [1]], [[0], [1], []]][manager.world_size - 1][manager.rank]
    )
    part = manager.shard(torch.utils.data.TensorDataset(samples))
    assert torch.equal(manager.all_gather(torch.stack([row[0] for row in part])), samples)
    with pytest.raises(TypeError, match="sequence"):
        manager.shard(iter(samples))


def test_a_sub_group_has_its_own_ranks(manager):
    members = list(range(manager.world_size))[-2:]
    group = manager.new_group(members)
    assert (group is None) == (manager.rank not in members)
    if group:
        big = torch.full((100_001,), float(manager.rank), device=manager.device)
        assert group.all_gather(manager.rank) == members
        assert group.broadcast(big, src=0).unique().tolist() == members[:1]
        assert group.all_reduce(big, "max").unique().tolist() == members[-1:]
        assert [t[0].item() for t in group.all_to_all([big] * len(members))] == members
    manager.barrier()


def test_tensors_keep_their_attributes(manager):
    layer = torch.nn.Linear(2, 2)
    layer.scale = torch.nn.Buffer(torch.ones(2))
    layer.weight.tag = layer.scale.tag = "no decay"
    for twin in (manager.broadcast(layer), *manager.all_gather_object(layer)):
        assert twin.weight.tag == twin.scale.tag == "no decay"
        assert twin.weight.requires_grad and twin.scale.tolist() == [1, 1]
    assert manager.scatter([layer.scale] * manager.world_size).tag == "no decay"


def test_equal_keys_of_different_types_agree(manager):
    keys = [3, "a", 0.5] if manager.rank else [np.int64(3), np.str_("a"), np.float64(0.5)]
    for key in (*keys, frozenset("abc" if manager.rank else "cba")):
        assert manager.all_reduce({key: 1}, key=key) == {key: manager.world_size}


@pytest.mark.slow
def test_forward_mode_and_function_transforms_are_refused(manager):
    x = torch.ones(2, device=manager.device)
    for call in (manager.all_reduce, manager.all_gather, manager.reduce_scatter):
        with forward_ad.dual_level(), pytest.raises(TypeError, match="forward-mode"):
            call(forward_ad.make_dual(x, x))
        with pytest.raises(TypeError, match=r"torch\.func"):
            torch.func.vmap(call)(x[None])
    assert manager.all_reduce(1) == manager.world_size
