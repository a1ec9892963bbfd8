import dataclasses
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from collections.abc import MutableMapping
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.fx.immutable_collections import immutable_dict
from torch.nn.utils.rnn import pack_sequence

from runtime_manager.data.batches import to_device

META = torch.device("meta")  # the one other device that every machine has
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


@dataclasses.dataclass
class Scaled:
    x: torch.Tensor
    mask: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self):
        assert not self.x.is_meta, "ran again"
        self.mask = self.x > 0


class Encoding(UserDict):
    def __init__(self, data, offsets):
        super().__init__(data)
        self.offsets = offsets


class Store(MutableMapping):
    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Graph:
    def __init__(self, x):
        self.x = x

    def to(self, device):
        self.x = self.x.to(device)
        return self


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda x: x, lambda b: b),
        (lambda x: {"a": [(x, "text")]}, lambda b: b["a"][0][0]),
        (lambda x: OrderedDict(a=x), lambda b: b["a"]),
        (lambda x: defaultdict(list, a=x), lambda b: b["a"]),
        (lambda x: MappingProxyType({"a": x}), lambda b: b["a"]),
        (lambda x: Encoding({"a": x}, [1]), lambda b: b["a"]),
        (lambda x: Store(a=x), lambda b: b["a"]),
        (lambda x: deque([x], maxlen=2), lambda b: b[0]),
        (lambda x: {x}, lambda b: next(iter(b))),
        (lambda x: Pair(1, x), lambda b: b.y),
        (lambda x: x.max(0), lambda b: b.values),
        (Frozen, lambda b: b.x),
        (Scaled, lambda b: b.mask),
        (lambda x: SimpleNamespace(a=Frozen(x)), lambda b: b.a.x),
        (Graph, lambda b: b.x),
    ],
)
def test_tensors_move_types_stay_and_the_input_is_untouched(wrap, read):
    batch = wrap(torch.ones(2))
    moved = to_device(batch, META)
    assert type(moved) is type(batch)
    assert read(moved).is_meta
    assert read(batch).is_cpu


def test_containers_keep_their_own_state():
    x = torch.ones(2)
    assert to_device(Encoding({"a": x}, [1]), META).offsets == [1]
    assert to_device(defaultdict(list, a=x), META)["new"] == []


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu():
    moved = to_device(pack_sequence([torch.ones(2), torch.ones(1)]), META)
    assert moved.data.is_meta and moved.batch_sizes.is_cpu


@pytest.mark.parametrize(
    "item", ["text", b"x", None, np.ones(2), range(3), Frozen, torch.Size([2])]
)
def test_other_things_pass_through(item):
    assert to_device([item], META)[0] is item


def test_an_immutable_dict():
    moved = to_device(immutable_dict(x=torch.ones(1)), torch.device("meta"))
    assert type(moved) is immutable_dict and moved["x"].is_meta


@pytest.mark.parametrize(("device", "expected"), [(META, True), (torch.device("cpu"), False)])
def test_non_blocking_reaches_every_tensor_but_never_a_copy_to_the_cpu(device, expected):
    asked = []

    class Spy(torch.Tensor):
        def to(self, device, non_blocking):
            asked.append(non_blocking)
            return self

    x = torch.ones(1).as_subclass(Spy)
    batch = [x, {"x": x}, Pair(x, 1), Frozen(x), OrderedDict(x=x), MappingProxyType({"x": x})]
    to_device(batch, device, non_blocking=True)
    assert asked == [expected] * 6
