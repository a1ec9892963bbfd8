"""A module that is filled from another rank computes that rank's function, or is refused."""

import threading

import pytest
import torch
from torch import nn

from runtime_manager import MismatchError, PlacementError
from tests.devices import on_every_device
from tests.modules import stateful
from tests.modules.models import build
from tests.modules.stateful import EVERYWHERE, INPUT, NOT_DENSE, Adds, with_head

# torch deprecates much of what users still hold.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
two_ranks = pytest.mark.distributed(world_size=2, config={"device": "cpu"})
each_method = pytest.mark.parametrize(
    "method", ["place_module", "wrap_fsdp", "wrap_ddp", "broadcast_parameters"]
)


def fill(manager, method, model):
    """Return what to call, once `model` is filled from rank 0."""
    if method == "place_module" and not manager.is_main:
        model[-1].to("meta")
    return getattr(manager, method)(model) or model


def own(manager, make):
    """A model that differs on each rank. Only the first is in eval mode."""
    return build(make, seed=manager.rank).train(not manager.is_main)


def modes(model):
    return [submodule.training for submodule in model.modules()]


def assert_refused(manager, method, make, match):
    model, untouched = own(manager, make), own(manager, make)
    with pytest.raises((PlacementError, MismatchError), match=match):
        fill(manager, method, model)
    assert model.training == untouched.training and type(model[-1].weight) is nn.Parameter
    if method == "place_module" and not manager.is_main:
        assert model[-1].weight.is_meta
    else:
        assert torch.equal(model[-1].weight, untouched[-1].weight)


@two_ranks
@each_method
def test_all_ranks_compute_the_sources_function(manager, method):
    from_meta = method in ("place_module", "wrap_fsdp")
    for name, make in (EVERYWHERE if from_meta else EVERYWHERE | NOT_DENSE).items():
        filled, expected = fill(manager, method, own(manager, make)), build(make).eval()
        assert torch.equal(filled(INPUT), expected(INPUT)), name
    for make in NOT_DENSE.values() if from_meta else ():
        assert_refused(manager, method, make, r"'0\.term' is not a plain dense tensor")


@on_every_device
@pytest.mark.distributed(world_size=3)
@each_method
def test_each_submodule_gets_its_mode_and_extra_state(manager, method):
    def make():
        return with_head(nn.Dropout(), nn.Sequential(nn.BatchNorm1d(4), stateful.Tempered()))

    model, expected = build(make, seed=manager.rank).to(manager.device), build(make)
    for each in (model, expected) if manager.is_main else (expected,):
        each.eval()[1][0].train()
    model[0].train(manager.rank == 1)
    fill(manager, method, model)
    assert modes(model) == modes(expected)
    torch.testing.assert_close(model[1][1].settings, expected[1][1].settings)


@two_ranks
def test_ranks_that_are_wholly_on_meta_and_what_init_sets(manager):
    def make():
        return with_head(nn.Dropout(), stateful.Merging())

    def init(model):
        model.load_state_dict(build(make).state_dict())
        model.eval()[1].update.requires_grad_(False)

    for method in (manager.place_module, manager.wrap_fsdp):
        model = method(build(make, meta=True), init=init)
        assert [p.requires_grad for p in model.parameters()] == [True, False, True, True]
        assert torch.equal(model(INPUT), build(make).eval()(INPUT))


@two_ranks
def test_what_stays_each_ranks_own(manager):
    def make():
        return with_head(nn.Dropout(), stateful.Tempered())

    mine = own(manager, make)
    frozen = own(manager, make).requires_grad_(manager.is_main)
    manager.broadcast_parameters(frozen)
    assert frozen[-1].weight.requires_grad == manager.is_main

    tensors_only = own(manager, make)
    manager.broadcast_parameters(tensors_only.parameters())
    moved = manager.place_module(own(manager, make))
    unsynced = manager.wrap_ddp(own(manager, make), init_sync=False).module
    assert modes(tensors_only) == modes(moved) == modes(unsynced) == modes(mine)

    ignoring = own(manager, make)
    ignoring._ddp_params_and_buffers_to_ignore = ["1.weight"]
    manager.wrap_ddp(ignoring)
    for model in (tensors_only, moved, unsynced, ignoring):
        torch.testing.assert_close(model[1].settings, mine[1].settings)


class Locked(stateful.Tempered):
    def get_extra_state(self):
        return threading.Lock()


def traced_dropout(training):
    return torch.fx.symbolic_trace(lambda x: nn.functional.dropout(x, training=training))


def saves_only():
    layer = stateful.Offset()
    layer.register_state_dict_post_hook(stateful.save_offset)
    return with_head(layer)


@two_ranks
@each_method
def test_what_cannot_be_copied_is_named_before_any_change(manager, method):
    refused = [
        (lambda: with_head(Locked()), r"'0\._extra_state' cannot be copied"),
        (lambda: with_head(stateful.Unsettable()), r"'0\._extra_state'.*set_extra_state"),
        (lambda: with_head(traced_dropout(manager.is_main)), r"'0\.forward' differs"),
        (saves_only, r"'0\.offset'.*cannot load"),
        (
            lambda: with_head(stateful.Unsettable() if manager.rank else stateful.Offset()),
            r"'0\._extra_state' differs",
        ),
    ]
    if hasattr(torch.jit, "script"):
        graphs = [
            lambda: torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval())),
            lambda: torch.jit.freeze(torch.jit.script(stateful.dynamic().eval())),
            lambda: torch.jit.trace(nn.Dropout().train(manager.is_main), INPUT, check_trace=False),
        ]
        for graph in graphs:
            model = with_head(build(graph, seed=manager.rank))
            with pytest.raises((PlacementError, MismatchError), match=r"'0\.forward' differs"):
                fill(manager, method, model)
        if method == "wrap_fsdp":
            refused += [
                (lambda: with_head(torch.jit.script(nn.Linear(4, 4))), r"'0\.weight' is in")
            ]
        for graph in (*graphs[:2], lambda: torch.jit.trace(stateful.dynamic(), INPUT)):
            assert fill(manager, method, with_head(build(graph)))(INPUT).isfinite().all()
    for make, match in refused:
        assert_refused(manager, method, make, match)

    equal = with_head(traced_dropout(False), build(stateful.Unsettable), build(saves_only))
    assert fill(manager, method, equal)(INPUT).isfinite().all()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@two_ranks
def test_graphs_differ_by_their_constants_and_not_by_their_code(manager):
    for _ in range(1 + manager.rank):  # torch numbers the classes of each trace anew.
        traced = torch.jit.trace(nn.Sequential(nn.Linear(4, 4)), torch.ones(1 + manager.rank, 4))
    manager.broadcast_parameters(traced)
    manager.check_replicas(traced, torch.jit.freeze(traced.eval()))

    layer = build(lambda: nn.Conv2d(3, 3, 3).eval(), seed=manager.rank)
    with pytest.raises(MismatchError, match="'forward' differs"):
        manager.broadcast_parameters(torch.jit.optimize_for_inference(torch.jit.script(layer)))


@two_ranks
@each_method
def test_hooks_that_round_or_rename_do_not_reach_the_weights(manager, method):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def to_half(module, state, prefix, metadata):
        for key in [key for key in state if key.endswith("bias")]:
            state[key] = state[key].half()
            state[f"{key}_doubled"] = state[key] * 2

    def make():
        model = with_head(checkpoint_wrapper(stateful.Tempered()))
        model.register_state_dict_post_hook(to_half)
        return model

    assert torch.equal(fill(manager, method, own(manager, make))(INPUT), build(make)(INPUT))


@two_ranks
@each_method
def test_an_error_in_set_extra_state_reaches_all(manager, method):
    model = own(manager, EVERYWHERE["extra state"])
    model[0].set_extra_state = lambda state: 1 / 0
    with pytest.raises(PlacementError, match=r"rank 1: .*'0\._extra_state' raised ZeroDivision"):
        fill(manager, method, model)
    assert manager.all_reduce(1) == 2


@pytest.mark.distributed(world_size=[1, 2], config={"device": "cpu"})
def test_ddp_takes_non_dense_tensors_or_names_them(manager):
    model = build(NOT_DENSE["coo"])
    assert torch.equal(manager.wrap_ddp(model)(INPUT), model(INPUT))
    assert not hasattr(model, "_ddp_params_and_buffers_to_ignore")

    def training(tensor):
        return Adds(tensor, as_parameter=True).requires_grad_()

    for layer in (
        training(stateful.sparse()),
        training(stateful.Packed.random()),
        Adds(torch.rand(1).expand(4)),
        Adds(torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        Adds(torch.ones(4).to_mkldnn()),
        nn.LazyLinear(4),
    ):
        with pytest.raises(PlacementError, match=r"'0\.(term|weight)'"):
            manager.wrap_ddp(with_head(layer))
