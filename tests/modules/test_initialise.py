import pytest
import torch
from torch import nn

from runtime_manager.errors import PlacementError
from tests.devices import on_every_device
from tests.modules.models import assert_same, build, copy_reference, tensors

pytestmark = pytest.mark.slow

ranks = pytest.mark.distributed(world_size=[1, 2])


def assign_reference(module):
    reference = build()
    module.load_state_dict(reference.state_dict(), assign=True)
    module.scale = reference.scale
    module.shift = reference.shift


def reallocate(module):
    copy_reference(module.to_empty(device="cpu"))


@on_every_device
@ranks
@pytest.mark.parametrize("init", [copy_reference, assign_reference, reallocate])
def test_init_runs_on_the_source_before_the_cast(manager, init):
    model = build(meta=True)
    before = tensors(model)
    manager.place_module(
        model,
        init=init if manager.is_main else pytest.fail,
        dtype=torch.bfloat16,
        cast_buffers=True,
    )
    assert_same(model, build().bfloat16())
    assert torch.equal(model.shift.cpu(), build().shift)
    assert all(tensor is before[name] for name, tensor in tensors(model).items())


@ranks
def test_torchs_own_initialisers_pass(manager):
    def make():
        layers = nn.Embedding(4, 2, padding_idx=0), nn.BatchNorm1d(2), nn.GRU(2, 2)
        return nn.ModuleList([*layers, nn.Conv1d(2, 2, 1)])

    def init(layers):
        torch.manual_seed(0)
        for layer in layers:
            layer.reset_parameters()

    with torch.device("meta"):
        model = manager.place_module(make(), init=init)
    assert_same(model, build(make))


@on_every_device
@ranks
def test_a_source_partly_on_meta_keeps_its_values(manager):
    model = build(seed=manager.rank)
    if manager.is_main:
        model.order = model.order.to("meta")
    manager.place_module(model, init=lambda m: m.order.copy_(build().order))
    assert_same(model, build())


def then(change):
    def init(module):
        copy_reference(module)
        change(module)

    return init


FAULTS = {
    "ZeroDivisionError": then(lambda m: 1 / 0),
    "left 'head.scale', 'shift' unfilled": lambda m: m.load_state_dict(build().state_dict()),
    "left .*unfilled": then(lambda m: m.to_empty(device="cpu")),
    "changed 'order'": then(lambda m: setattr(m, "order", torch.ones(2))),
    "changed 'extra'": then(lambda m: m.register_buffer("extra", torch.ones(2))),
    "tied to blocks.0.gain": then(lambda m: setattr(m.blocks[1], "gain", m.blocks[0].gain)),
    "different values": then(lambda m: setattr(m.head, "weight", nn.Parameter(torch.ones(11, 5)))),
}


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_init_fails_on_all_ranks_and_leaves_them_on_meta(manager, message):
    model = build(meta=True)
    with pytest.raises(PlacementError, match=f"rank 0: init .*{message}"):
        manager.place_module(model, init=FAULTS[message])
    assert all(tensor.is_meta for name, tensor in tensors(model).items() if name != "extra")
    assert model.head.weight is model.embedding.weight


@on_every_device
@pytest.mark.distributed(world_size=1)
def test_partial_writes_are_caught_and_any_value_is_allowed(manager):
    def holder(dtype, size):
        module = nn.Module()
        module.register_buffer("x", torch.empty(size, dtype=dtype, device="meta"))
        return module

    inexact = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.complex64]
    for dtype in [*inexact, torch.int64, torch.int32, torch.uint8, torch.bool]:
        with pytest.raises(PlacementError, match="unfilled"):
            manager.place_module(holder(dtype, 32), init=lambda m: m.x[:16].zero_())
        with pytest.raises(PlacementError, match="unfilled"):
            manager.place_module(holder(dtype, ()), init=lambda m: None)
        manager.place_module(holder(dtype, 3), init=lambda m: m.x.fill_(-1))
    manager.place_module(holder(torch.uint8, 256), init=lambda m: m.x.copy_(torch.arange(256)))
    manager.place_module(holder(torch.float32, ()), init=lambda m: m.x.fill_(torch.nan))
    with pytest.raises(PlacementError, match="'weight', 'bias' unfilled"):
        layer = nn.Linear(2, 2, device="meta", dtype=torch.bfloat16)
        manager.place_module(layer, init=lambda m: [p.mul_(0) for p in m.parameters()])
