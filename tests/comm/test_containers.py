"""Dataclasses, mappings, strings, None, placeholders and padding, against one process."""

import dataclasses
from collections import ChainMap, UserDict
from collections.abc import MutableMapping
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from runtime_manager import MismatchError
from runtime_manager.comm.ops import all_gather
from runtime_manager.comm.tensors import from_numpy
from runtime_manager.data.batches import to_device
from tests.comm.jobs import on_each_backend
from tests.comm.test_blocks import padded_cat

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Plain:
    x: object
    n: object = 1

    def __post_init__(self):
        self.made = getattr(self, "made", 0) + 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    n: object = dataclasses.field(default=1, init=False)


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Slotted:
    x: object
    n: object = 1


class Encoding(UserDict):
    """Like a tokenizer's output, whose constructor takes more than the items."""

    def __init__(self, data, vocabulary):
        super().__init__(data)
        self.vocabulary = vocabulary


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Dotted(dict):
    __getattr__ = dict.__getitem__

    def __init__(self, **items):
        super().__init__(items)
        self.vocabulary = "bytes"


class Table(MutableMapping):
    def __init__(self, **items):
        self._store = items

    def __getitem__(self, key):
        return self._store[key]

    def __setitem__(self, key, value):
        self._store[key] = value

    def __delitem__(self, key):
        del self._store[key]

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return len(self._store)


class DottedTable(Table):
    def __getattr__(self, key):
        return self._store[key]


CONTAINERS = [
    Plain,
    Frozen,
    lambda x: Slotted(x=x),
    lambda x: UserDict(x=x, n=1),
    lambda x: Encoding({"x": x, "n": 1}, "bytes"),
    lambda x: Table(x=x, n=1),
    lambda x: ChainMap({"n": 1}, {"x": x}),
    lambda x: ChainMap({"n": 1, "x": x}, {"x": x * 2, "n": 5}),
]


def fields(value):
    return (value["x"], value["n"]) if isinstance(value, MutableMapping) else (value.x, value.n)


@on_each_backend(2)
def test_containers_keep_their_type_and_carry_gradients(manager, backend):
    for make in CONTAINERS:
        x = torch.full((2,), manager.rank + 1.0, device=manager.device, requires_grad=True)
        value = make(x)
        for call, expected, count in [
            (manager.all_reduce, [3, 3], 2),
            (manager.all_gather, [1, 1, 2, 2], [1, 1]),
        ]:
            (result,) = call([value])
            tensor, n = fields(result)
            assert type(result) is type(value) and (tensor.tolist(), n) == (expected, count)
            assert torch.autograd.grad(tensor.sum(), x)[0].tolist() == [2, 2]
            assert fields(value)[0] is x and fields(value)[1] == 1
            assert getattr(result, "made", 1) == 1
            assert getattr(result, "vocabulary", None) == getattr(value, "vocabulary", None)
        for call in (manager.reduce, manager.gather):
            assert torch.autograd.grad(fields(call(value))[0].sum(), x)[0].tolist() == [1, 1]
        for result in (manager.broadcast(value), manager.scatter([value, value])):
            assert type(result) is type(value) and fields(result)[0].tolist() == [1, 1]
            assert not fields(result)[0].requires_grad

    value = Table(x=Slotted(x=torch.ones(2), n=np.ones(1)))
    assert manager.all_reduce(value, inplace=True) is value
    assert value["x"].x.tolist() == [2, 2] and value["x"].n == 2
    with pytest.raises(MismatchError, match="'y'"):
        manager.all_reduce(Table(x=1) if manager.rank else Table(y=1))


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_mappings_whose_items_are_attributes(manager):
    for kind in (Attributes, Dotted, DottedTable):
        value = kind(x=torch.tensor([1, 2]))
        for call, expected in [(manager.all_reduce, [2, 4]), (manager.shard, [manager.rank + 1])]:
            result = call(value)
            assert type(result) is kind and result.x is result["x"]
            assert result.x.tolist() == expected and value.x.tolist() == [1, 2]
    for kind in (Attributes, Dotted):
        moved = to_device(kind(x=torch.ones(1)), torch.device("meta"))
        assert moved.x.is_meta and moved.x is moved["x"]
    assert moved.vocabulary == "bytes"


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_dim_may_be_an_array(manager):
    assert manager.all_gather(torch.ones(1, 2), dim=np.array(1)).shape == (1, 4)
    assert manager.reduce_scatter(torch.ones(1, 2), dim=np.array(1)).tolist() == [[2]]


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_plans_of_large_ragged_values_do_not_pile_up(manager):
    value = {str(index): torch.ones(1) for index in range(1000)}
    for length in range(40):
        value["0"] = torch.ones(length + 1)
        manager.all_gather(value)
    caches = all_gather._Plan, all_gather._Layout
    assert all(cache.cache_info().currsize < 20 for cache in caches)
    misses = [cache.cache_info().misses for cache in caches]
    manager.all_gather(value)
    assert [cache.cache_info().misses for cache in caches] == misses


@on_each_backend(2, accelerators=False)
def test_strided_arrays_are_read_where_they_lie(manager, backend):
    grid = np.arange(24.0).reshape(4, 6)
    views = [grid.T, grid[1:, 1::2], np.broadcast_to(grid[1], (3, 6))]
    assert all(from_numpy(view).data_ptr() == view.ctypes.data for view in views)
    for view in (*views, grid[::-1], np.ones(3, "c16, f8")["f0"]):
        assert_close(manager.all_gather(view), np.concatenate([view, view]))
        assert_close(manager.all_reduce(view), view * 2)
    expected = grid * [1, 2, 1, 2, 1, 2]
    manager.all_reduce(grid[:, 1::2], inplace=True)
    assert_close(grid, expected)


@on_each_backend(3)
def test_strings_and_none(manager, backend):
    names = [["a", "b"], [], [np.str_("\N{SNOWMAN}\ud800")]][manager.rank]
    everyone = ["a", "b", "\N{SNOWMAN}\ud800"]
    value = {"ids": names, "pair": tuple(names) or [], "none": None, "empty": []}
    whole = {"ids": everyone, "pair": tuple(everyone), "none": None, "empty": []}
    assert manager.all_gather(value) == whole
    assert manager.gather(value, dst=1) == (whole if manager.rank == 1 else None)
    assert manager.all_gather(None) is None
    long = ["x" * 100] * 20_000 * manager.rank
    assert manager.all_gather(Plain(long, None)).x == ["x" * 100] * 60_000

    for odd in (None, ["a"], []):
        with pytest.raises(MismatchError) as caught:
            manager.all_gather({"a": odd if manager.rank == 1 else torch.ones(1)})
        assert caught.value.ranks == (1,)
    for bad in ("text", ["a", 1], [b"a"]):
        with pytest.raises(TypeError, match="all_gather_object"):
            manager.all_gather(bad)


def check_gather(manager, parts, dim, pad_value=None, placeholder_device="cpu"):
    """Gather one of `parts` from each rank, with `torch.tensor([])` for None."""
    given = [part.requires_grad_(part.is_floating_point()) for part in parts if part is not None]
    whole = padded_cat([torch.atleast_1d(part) for part in given], dim, pad_value or 0)
    weights = torch.arange(whole.numel()).view(whole.shape)
    own = parts[manager.rank]
    for dst in (None, *range(manager.world_size)):
        if own is None:
            mine = torch.tensor([], device=placeholder_device)
        else:
            mine = own.detach().to(manager.device).requires_grad_(own.requires_grad)
        options = {"dim": dim, "pad_value": pad_value}
        if dst is None:
            result = manager.all_gather(mine, **options)
        else:
            result = manager.gather(mine, dst=dst, **options)
        if keeps := dst in (None, manager.rank):
            assert result.device == manager.device
            assert_close(result.cpu(), whole, equal_nan=True)
        if whole.requires_grad:
            (result * weights.to(result.device) if keeps else result).sum().backward()
            if own is not None:
                (once,) = torch.autograd.grad((whole * weights).sum(), own, retain_graph=True)
                assert_close(mine.grad.cpu(), once * (manager.world_size if dst is None else 1))


@on_each_backend(3)
def test_a_rank_with_nothing_passes_an_empty_tensor(manager, backend):
    torch.manual_seed(0)
    for device in dict.fromkeys((torch.device("cpu"), manager.device)):
        for parts, dim in [
            ([None, torch.randn(2, 3), torch.randn(1, 3)], 0),
            ([torch.randn(2, 3).double(), None, None], -1),
            ([torch.randn(2, 1, 2), None, torch.randn(2, 3, 2)], 1),
            ([torch.tensor(1.0), None, torch.tensor(2.0)], 0),
            ([None, torch.arange(3), torch.arange(0)], 0),
            ([None, None, torch.ones(0, 2, dtype=torch.bool)], 0),
        ]:
            check_gather(manager, parts, dim, placeholder_device=device)
    assert manager.all_gather(torch.tensor([]), dim=1).shape == (0,)


@on_each_backend(3)
def test_padding(manager, backend):
    torch.manual_seed(0)
    for shapes, dim, pad_value in [
        ([(2, 3), (1, 5), (3, 1)], 0, -100),
        ([(2, 3), (1, 5), (3, 1)], 1, 0.5),
        ([(2, 0), (0, 4), (1, 2)], 0, float("nan")),
        ([(1, 2, 3), None, (3, 2, 1)], -2, float("-inf")),
        ([(2, 2), (2, 2), (1, 2)], 0, 0),
    ]:
        check_gather(manager, [shape and torch.randn(shape) for shape in shapes], dim, pad_value)

    ids = np.ones((1, manager.rank + 1), np.int32)
    result = manager.all_gather({"ids": ids, "mask": torch.from_numpy(ids) > 0}, pad_value=0)
    assert_close(result, {"ids": np.tri(3, dtype=np.int32), "mask": torch.ones(3, 3).tril() > 0})
    unfit = [(0.5, torch.int64), (-1, torch.uint8), (-100, torch.bool), (1j, torch.half)]
    for bad, dtype in [*unfit, (-1e9, torch.half)]:
        with pytest.raises(ValueError, match="does not fit"):
            manager.all_gather(torch.ones(1, 1, dtype=dtype), pad_value=bad)
    flag = torch.tensor(True)  # With at most one dimension, there is nothing to pad.
    labels, *flags = manager.all_gather([torch.from_numpy(ids), flag, flag[None]], pad_value=-100)
    assert labels[0].tolist() == [1, -100, -100] and [f.tolist() for f in flags] == [[True] * 3] * 2
    with pytest.raises(MismatchError, match="pad_value"):
        manager.all_gather(torch.ones(1), pad_value=manager.rank)
    with pytest.raises(MismatchError):
        manager.all_gather(torch.ones([1] * (manager.rank + 1)), pad_value=0)


@pytest.mark.distributed(world_size=3, config={"device": "cpu"})
def test_shard_splits_columns(manager):
    columns = {"x": torch.arange(8).view(4, 2), "y": np.arange(4), "ids": list("abcd")}
    rows = [slice(0, 2), slice(2, 3), slice(3, 4)][manager.rank]
    for value in (columns, Encoding(columns, "bytes"), Table(**columns), ChainMap({}, columns)):
        mine = manager.shard(value)
        assert type(mine) is type(value) and mine["ids"] == columns["ids"][rows]
        whole = manager.all_gather(mine)
        assert whole["x"].equal(columns["x"]) and whole["y"].tolist() == [0, 1, 2, 3]
        assert whole["ids"] == value["ids"] == list("abcd")
    assert manager.shard(MappingProxyType(columns))["ids"] == columns["ids"][rows]
    with pytest.raises(ValueError, match="'b': 3"):
        manager.shard({"a": [1, 2], "b": [1, 2, 3]})
    for column in ("abc", 3, torch.tensor(3)):
        with pytest.raises(TypeError, match="under 'b'"):
            manager.shard({"a": [1, 2, 3], "b": column})


@on_each_backend(2)
def test_broadcast_parameters_takes_a_key(manager, backend):
    module = nn.Linear(1, 1).to(manager.device)
    nn.init.constant_(module.weight, manager.rank)
    for target in (module, module.weight, [module.weight]):
        with pytest.raises(MismatchError, match=r"(?s)key='teacher'.*key='student'"):
            manager.broadcast_parameters(target, key=["teacher", "student"][manager.rank])
        assert module.weight.item() == manager.rank
    manager.broadcast_parameters(module, src=1, key="teacher")
    assert module.weight.item() == 1
