"""Values with a cycle, much sharing or great depth, in every call that walks a value."""

import dataclasses
import gc
import math
import weakref
from collections import UserList, deque
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch import nn

from runtime_manager import CheckpointError, MismatchError, NonFiniteError, PlacementError, nested
from runtime_manager.data.batches import to_device

META = torch.device("meta")
two_ranks = pytest.mark.distributed(world_size=2, config={"device": "cpu"})


@dataclasses.dataclass
class Node:
    item: object


def with_parent(leaf):
    root = {"table": dict.fromkeys(range(100_000), 1.5), "children": [], "leaf": leaf}
    root["children"] += [{"parent": root} for _ in range(100)]
    return root


def doubled(leaf, times=60):
    for _ in range(times):
        leaf = [leaf, leaf]
    return leaf


def deep(leaf, depth=300):
    for _ in range(depth):
        leaf = [leaf]
    return leaf


def bottom(value):
    while isinstance(value, list):
        value = value[-1]
    return value


UNWALKABLE = {with_parent: "has a cycle", doubled: "too many places", deep: "containers deep"}


@two_ranks
def test_what_is_no_tree_is_sent_as_pickle_keeps_it(manager):
    calls = [
        manager.broadcast,
        lambda value: manager.scatter([value, value]),
        lambda value: manager.all_gather_object(value)[0],
    ]
    for call in calls:
        for leaf in (manager.rank, torch.tensor(manager.rank)):
            copy = call(with_parent(leaf))
            assert copy["children"][7]["parent"] is copy and copy["leaf"] == 0
            copy = call(doubled(leaf))
            assert copy[0] is copy[1] and bottom(copy) == 0
            copy = call([[[leaf] * 1000] * 1000] * 1000)
            assert copy[0] is copy[1] and bottom(copy) == 0
            assert bottom(call(deep(leaf))) == 0
        with pytest.raises(MismatchError, match="RecursionError"):
            call(deep(1, 100_000))


@two_ranks
def test_what_is_no_tree_is_refused_where_each_leaf_counts(manager):
    checks = manager.check_finite, manager.check_replicas
    for call in (manager.all_reduce, manager.reduce, manager.all_gather, manager.gather, *checks):
        for make, words in UNWALKABLE.items():
            with pytest.raises(TypeError, match=words):
                call(make(torch.ones(1)))
        with pytest.raises(TypeError, match="containers deep"):
            call(deep(torch.ones(1), 100_000))
    loop = Node(deque())
    loop.item.append(loop)
    with pytest.raises(MismatchError, match="has a cycle") as caught:
        manager.all_reduce(loop if manager.rank else 1)
    assert caught.value.ranks == (1,)


@two_ranks
def test_sharing_and_depth_within_reason_change_nothing(manager):
    x = torch.ones(1, requires_grad=True)
    apart = [[[[[x], [x]] for _ in range(2)] for _ in range(2)] for _ in range(2)]
    value = doubled([x], 4) if manager.rank else apart  # Ranks need not share alike.
    assert manager.all_reduce(value)[1][0][1][0] == [2]
    manager.check_replicas(value)
    assert bottom(manager.broadcast(value)).requires_grad
    assert bottom(manager.all_reduce(deep(x, 250))) == 2
    assert bottom(manager.all_gather(deep(x, 250))).tolist() == [1, 1]


@two_ranks
def test_collectives_and_checks_open_the_same_containers(manager):
    for wrap in (lambda x: deque([x], 3), lambda x: UserList([x]), lambda x: SimpleNamespace(x=x)):
        assert manager.all_reduce(wrap(1)) == wrap(2)
        assert type(manager.all_gather(wrap(torch.ones(1)))) is type(wrap(0))
        with pytest.raises(NonFiniteError):
            manager.check_finite(wrap(math.nan))
    for unordered_or_read_only in ({1}, MappingProxyType({"x": 1})):
        with pytest.raises(TypeError, match="all_gather_object"):
            manager.all_reduce(unordered_or_read_only)


@pytest.mark.parametrize("make", UNWALKABLE)
def test_to_device_refuses_what_it_cannot_walk(make):
    with pytest.raises(TypeError, match=UNWALKABLE[make]):
        to_device(make(torch.ones(1)), META)


def test_to_device_compiles():
    batch = {"x": deep((torch.ones(1), 2), 4)}
    moved = torch.compile(lambda b: to_device(b, META), fullgraph=True, backend="eager")(batch)
    assert bottom(moved["x"])[0].is_meta


def test_a_checkpoint_keeps_cycles_and_sharing(runtime, tmp_path):
    def make(leaf):
        parts = {"model": nn.Linear(1, 1), "tree": with_parent(torch.tensor(leaf))}
        return {"parts": parts, "config": with_parent(leaf), "shared": doubled(leaf)}

    runtime.save_checkpoint(tmp_path, saved := make(1))
    model = (state := make(2))["parts"]["model"]
    runtime.load_checkpoint(tmp_path, state)
    assert model.weight == saved["parts"]["model"].weight and bottom(state["shared"]) == 1
    for tree in (state["parts"]["tree"], state["config"]):
        assert tree["children"][0]["parent"] is tree and tree["leaf"] == 1

    with pytest.raises(CheckpointError, match="nothing trains"):
        runtime.save_checkpoint(tmp_path, {"tree": with_parent(model)})
    for make in (doubled, deep):
        with pytest.raises(CheckpointError, match=UNWALKABLE[make]):
            runtime.save_checkpoint(tmp_path, {"value": make(torch.ones(1))})


class Callback:
    def __init__(self, step):
        self.step, self.peers = step, [self]

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        self.step = state["step"]


def test_a_state_that_leads_back_to_its_owner(runtime, tmp_path):
    runtime.save_checkpoint(tmp_path, {"callback": Callback(1)})
    runtime.load_checkpoint(tmp_path, {"callback": (loaded := Callback(0))})
    assert loaded.step == 1
    with pytest.raises(TypeError, match=r"Callback\['peers'\]\[0\]: its state has a cycle"):
        runtime.check_finite(loaded)


class Remembering(nn.Linear):
    def get_extra_state(self):
        return self.notes


@two_ranks
def test_a_module_may_hold_what_is_no_tree(manager):
    module = Remembering(1, 1, device="meta" if manager.rank else "cpu")
    module.notes = [with_parent(torch.ones(1)), doubled(1)]
    module.table = deep(torch.ones(1, device=module.weight.device), 3000)
    manager.place_module(module)
    assert bottom(module.table) == 1
    module.notes[0]["leaf"] += manager.rank
    with pytest.raises(PlacementError, match="other values for '_extra_state'"):
        manager.broadcast_parameters(module)


def test_a_walk_keeps_nothing():
    gc.disable()
    try:
        alive = weakref.ref(bottom(value := deep(torch.ones(1), 5)))
        nested.require_tree(value)
        to_device(value, META)
        del value
        assert alive() is None
    finally:
        gc.enable()
