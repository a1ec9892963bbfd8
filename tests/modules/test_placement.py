import itertools

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import all_reduce

from runtime_manager.errors import MismatchError, PlacementError
from tests.devices import GPU, on_every_device, runs_on
from tests.modules.models import Model, assert_same, build, tensors

pytestmark = pytest.mark.slow

any_size = pytest.mark.distributed(world_size=[1, 2, 3])
two_ranks = pytest.mark.distributed(world_size=2)
TOKENS = torch.arange(11)
ROUNDING = {"cpu": {}, "sim": {}, "cuda": {"rtol": 1e-5, "atol": 1e-5}}  # Against the CPU.


@on_every_device
@any_size
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_meta_ranks_get_the_sources_model(manager, dtype):
    src = manager.world_size - 1
    model = build(meta=manager.rank != src)
    model.head.weight.no_decay = True
    parameters = list(model.parameters())

    assert manager.place_module(model, src=src, dtype=dtype, cast_buffers=True) is model

    expected, tokens = build().to(dtype=dtype), manager.to_device(TOKENS)
    assert_same(model, expected)
    assert torch.equal(model(tokens), expected.to(manager.device)(tokens))
    assert model.head.weight is model.embedding.weight and model.head.scale is model.scale
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert model.head.weight.no_decay and type(model.head.weight) is nn.Parameter
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in expected.parameters()]
    assert "scale" not in model.state_dict()


@on_every_device
@two_ranks
def test_an_earlier_optimizer_trains_it_even_if_placed_in_inference_mode(manager):
    model, expected = build(meta=not manager.is_main), build()
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, expected)]
    with torch.inference_mode():
        manager.place_module(model)
    for module, optimizer in zip((model, expected), optimizers, strict=True):
        module(TOKENS.to(module.scale.device)).square().mean().backward()
        optimizer.step()
    assert_same(model, expected, **ROUNDING[manager.device.type])


@on_every_device
@any_size
def test_without_meta_stages_may_differ(manager):
    def stage():
        return nn.Linear(2, 1 + manager.rank)

    placed = manager.place_module(build(stage, seed=manager.rank), dtype=torch.float64)
    assert_same(placed, build(stage, seed=manager.rank).double())
    model = manager.place_module(build(), dtype=torch.float64, init=pytest.fail)
    assert model.head.scale is model.scale


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_one_meta_tensor_anywhere_fills_everything_and_grads_follow(manager):
    model = build(seed=manager.rank)
    model(TOKENS).sum().backward()
    grad = model.head.weight.grad.double()
    if manager.rank == 2:
        model.order = model.order.to("meta")
    manager.place_module(model, dtype=torch.float64, cast_buffers=True)
    assert_same(model, build().double())
    assert torch.equal(model.head.weight.grad.cpu(), grad)


def channels_last():
    return nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)


def odd_buffers():
    module = nn.Module()
    module.register_buffer("expanded", torch.rand(3).expand(2, 3))
    module.register_buffer("empty", torch.rand(0, 3))
    module.register_buffer("flag", torch.rand(()) > 0)
    module.register_buffer("complex", torch.rand(2, dtype=torch.complex64))
    module.register_buffer("short", torch.randint(99, (3,), dtype=torch.int16))
    module.register_buffer("absent", None)
    return module


@on_every_device
@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("make", [channels_last, odd_buffers])
def test_layouts(manager, make):
    model = manager.place_module(build(make, meta=manager.rank == 1, seed=manager.rank))
    assert_same(model, build(make))
    if make is channels_last:
        assert model.weight.stride() == make().weight.stride()


@two_ranks
@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, num_layers=2),
        lambda: nn.utils.weight_norm(nn.Linear(3, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(3, 4)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
    ],
    ids=["lstm", "weight_norm", "spectral_norm", "parametrized"],
)
def test_modules_that_hold_references_to_their_weights(manager, make):
    model = manager.place_module(build(make, meta=not manager.is_main), dtype=torch.float64)
    expected = build(make).double()
    for module in (model, expected):
        module(torch.ones(2, 3, dtype=torch.float64))[0].sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, expected)))


@on_every_device
@two_ranks
@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_ties_through_memory_are_kept(manager, dtype):
    def make():
        model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
        model[1].weight = nn.Parameter(model[0].weight.T)
        model.register_buffer("row", model[0].weight.detach()[1])
        return model

    model = manager.place_module(build(make, meta=not manager.is_main), dtype=dtype)
    assert_same(model, build(make).to(dtype=dtype))
    model[0].weight.detach().add_(1)
    assert torch.equal(model[1].weight, model[0].weight.T)
    assert torch.equal(model.row, model[0].weight[1])


@on_every_device
@two_ranks
def test_neighbours_in_a_flat_buffer_are_not_ties(manager):
    model = build(meta=not manager.is_main)
    if manager.is_main:
        flat = nn.utils.parameters_to_vector(model.parameters())
        nn.utils.vector_to_parameters(flat, model.parameters())
    assert_same(manager.place_module(model), build())


@on_every_device
@two_ranks
def test_plain_attributes_on_meta_are_filled_and_others_left(manager):
    model = nn.Module()
    model.tables = {"a": [torch.full((2,), 7.0, device="cpu" if manager.is_main else "meta")]}
    model.own = torch.tensor(manager.rank)
    manager.place_module(model, dtype=torch.float64)
    torch.testing.assert_close(model.tables["a"][0], torch.full((2,), 7.0))
    assert model.own == manager.rank


@two_ranks
def test_the_order_of_registration_does_not_matter(manager):
    names = ["a", "b"] if manager.is_main else ["b", "a"]
    model = nn.Module()
    for name in names:
        value = torch.full((2,), float(ord(name)), device="cpu" if manager.is_main else "meta")
        model.register_buffer(name, value)
    manager.place_module(model)
    assert (model.a[0], model.b[0]) == (97, 98)


DIFFERENCES = {
    "order": lambda m: setattr(m, "order", m.order[:2]),
    "head.scale": lambda m: setattr(m.head, "scale", m.scale.clone()),
    "extra": lambda m: m.register_buffer("extra", m.order.clone()),
    "head.weight": lambda m: setattr(m.head, "weight", nn.Parameter(m.head.weight.clone())),
    "shift": lambda m: delattr(m, "shift"),
}


@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_difference_is_named_on_all_ranks_before_any_change(manager, name):
    model = build(meta=not manager.is_main)
    if manager.rank == 2:
        DIFFERENCES[name](model)
    with pytest.raises(PlacementError, match=name) as caught:
        manager.place_module(model, name="student")
    assert caught.value.ranks == (2,) and "student" in str(caught.value)
    assert all(tensor.is_meta != manager.is_main for tensor in tensors(model).values())
    manager.barrier()


@two_ranks
def test_dtype_settles_a_difference_of_dtype(manager):
    model = build(meta=not manager.is_main)
    if not manager.is_main:
        model.scale = model.head.scale = model.scale.bfloat16()
    with pytest.raises(PlacementError, match=r"rank 1: buffer bfloat16"):
        manager.place_module(model)
    assert_same(manager.place_module(model, dtype=torch.float32, cast_buffers=True), build())


@on_every_device
@two_ranks
def test_a_cast_keeps_imaginary_parts_and_may_leave_buffers(manager):
    def make():
        model = Model()
        model.register_buffer("turns", torch.rand(3, dtype=torch.complex64))
        model.phase = nn.Parameter(torch.rand(3, dtype=torch.complex128))
        return model

    for meta, cast_buffers in itertools.product((False, not manager.is_main), (True, False)):
        model, expected = build(make, meta=meta), tensors(build(make))
        manager.place_module(model, dtype=torch.bfloat16, cast_buffers=cast_buffers)
        kept = {"turns", "phase", "order", *(() if cast_buffers else ("scale", "head.scale"))}
        for name, tensor in tensors(model).items():
            wanted = expected[name] if name in kept else expected[name].bfloat16()
            torch.testing.assert_close(tensor.cpu(), wanted, rtol=0, atol=0)
            assert tensor.device == manager.device
        assert model.head.scale is model.scale and model.head.weight is model.embedding.weight

    with pytest.raises(PlacementError, match=r"'head\.scale' differs"):
        model = build(meta=not manager.is_main)
        manager.place_module(model, dtype=torch.bfloat16, cast_buffers=manager.is_main)
    with pytest.raises(PlacementError, match=r"'scale' from \[real\] to \[complex\]"):
        model = nn.Module()
        model.register_buffer("scale", torch.empty(2, device="meta"))
        manager.place_module(model, init=lambda m: setattr(m, "scale", torch.tensor([1j, 2j])))


@any_size
def test_a_source_on_meta_needs_init(manager):
    model = build(meta=manager.is_main)
    with pytest.raises(PlacementError, match=r"rank 0: .*embedding\.weight.*init=") as caught:
        manager.place_module(model)
    assert caught.value.ranks == (0,)
    assert model.scale.is_meta == manager.is_main


REFUSED = {
    "lazy": lambda m: setattr(m, "head", nn.LazyLinear(2)),
    "dense": lambda m: setattr(m, "order", torch.ones(5).to_sparse()),
    "TorchScript": lambda m: setattr(m, "blocks", torch.jit.script(m.blocks)),
    "gradient": lambda m: setattr(m, "shift", m.head.weight[0]),
}


@two_ranks
@pytest.mark.parametrize("cause", REFUSED)
def test_one_ranks_refusal_reaches_all(manager, cause):
    if cause == "TorchScript" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = build(meta=not manager.is_main)
    if manager.rank == 1:
        REFUSED[cause](model)
    with pytest.raises(PlacementError, match=f"rank 1: .*{cause}"):
        manager.place_module(model)


@pytest.mark.distributed(world_size=[1, 2])
@pytest.mark.parametrize(
    "bad",
    [
        {"src": 2},
        {"src": "0"},
        {"dtype": torch.int8},
        {"dtype": "float16"},
        {"cast_buffers": "no"},
        {"device": "meta"},
        {"device": "gpu"},
        {"init": 3},
        {"module": [1]},
    ],
    ids=str,
)
def test_bad_arguments(manager, bad):
    (argument,) = bad
    good = {"module": build()}
    with pytest.raises((TypeError, ValueError), match=argument):
        manager.place_module(**good | bad)
    if manager.is_distributed:
        with pytest.raises(MismatchError, match=f"rank 1: .*{argument}"):
            manager.place_module(**good | (bad if manager.rank else {}))


@two_ranks
def test_ranks_must_agree_on_src_and_name(manager):
    model = build(meta=not manager.is_main)
    with pytest.raises(MismatchError, match="rank 1: src=1"):
        manager.place_module(model, src=manager.rank)
    with pytest.raises(MismatchError, match="critic"):
        manager.place_module(model, name=["actor", "critic"][manager.rank])


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_src_counts_within_the_group_and_errors_name_ranks_of_the_world(manager):
    group = manager.new_group([1, 2])
    if group is not None:
        model = build(meta=manager.rank == 1)
        with pytest.raises(PlacementError) as caught:
            manager.place_module(model, group=group)
        assert caught.value.ranks == (1,)
        assert_same(manager.place_module(model, group=group, src=1), build())


@on_every_device
@any_size
def test_broadcast_parameters(manager):
    src = manager.world_size - 1
    model = build(seed=manager.rank).to(manager.device)
    manager.broadcast_parameters(model, src=src)
    assert_same(model, build(seed=src))

    for pick in (nn.Module.parameters, nn.Module.state_dict):
        model = build(seed=manager.rank).to(manager.device)
        manager.broadcast_parameters(pick(model))
        torch.testing.assert_close(list(model.cpu().parameters()), list(build().parameters()))

    grid = torch.full((2, 2), manager.rank, device=manager.device)
    manager.broadcast_parameters(grid[:, 1], src=src)
    assert grid.tolist() == [[manager.rank, src]] * 2
    manager.broadcast_parameters([])


@two_ranks
def test_broadcast_parameters_tells_keys_apart_and_waits(manager):
    target = {key: torch.tensor([manager.rank]) for key in (1, "1")}
    manager.broadcast_parameters(target, src=1)
    assert [tensor.item() for tensor in target.values()] == [1, 1]
    with pytest.raises(TypeError, match="print alike"):
        manager.broadcast_parameters({float("nan"): torch.ones(1) for _ in range(2)})

    pending = all_reduce(torch.ones(2), "sum", torch.distributed.group.WORLD)
    target = pending if manager.rank else torch.zeros(2)
    manager.broadcast_parameters(target)
    assert target.tolist() == [0, 0]


@two_ranks
def test_freed_storage_is_refused_by_name(manager):
    for call in (manager.wrap_ddp, manager.wrap_fsdp, manager.place_module):
        model = nn.Linear(100, 100)
        if manager.is_main:
            model.weight.untyped_storage().resize_(0)
        with pytest.raises(PlacementError, match="'weight' has been freed"):
            call(model)


@two_ranks
def test_broadcast_parameters_refuses_on_all_ranks(manager):
    tensor = torch.full((2,), float(manager.rank))
    with pytest.raises(MismatchError, match=r"target\[1\]"):
        manager.broadcast_parameters([tensor, torch.ones(1 + manager.rank)])
    with pytest.raises(MismatchError, match="tied"):
        manager.broadcast_parameters([tensor, tensor if manager.rank else torch.ones(2)])
    with pytest.raises(MismatchError, match="must be a tensor"):
        manager.broadcast_parameters([tensor if manager.rank else "weight"])
    with pytest.raises(TypeError, match="ordered"):
        manager.broadcast_parameters({tensor})
    with pytest.raises(PlacementError, match="place_module"):
        manager.broadcast_parameters(build(meta=not manager.is_main))
    assert tensor.tolist() == [manager.rank] * 2


@runs_on(GPU)
@pytest.mark.distributed(world_size=1)
def test_a_recurrent_layer_goes_from_meta_to_the_gpu(manager):
    def make():
        return nn.LSTM(3, 4)

    model, expected = build(make, meta=True), build(make)
    manager.place_module(
        model, device="cuda", init=lambda m: m.load_state_dict(expected.state_dict())
    )
    assert_same(model, expected)
    assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1
