"""What people keep in `state`: what is filled, what is each rank's, and what is refused."""

import copy
import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from runtime_manager import CheckpointError, MismatchError
from tests.checkpoint.helpers import logged, numbers, values
from tests.checkpoint.test_contents import Counting
from tests.devices import on_every_device
from tests.training import adam, build, texts, train_step, weights, wrap

same = torch.testing.assert_close


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_a_state_dict_fills_its_module(manager, tmp_path):
    shapes = (
        lambda model: model.state_dict(),
        lambda model: [{"a": dict(model.state_dict())}],
        lambda model: {key: x.detach() for key, x in model.state_dict().items()},
    )
    for kind in ("ddp", "fsdp"):
        for of in shapes:
            saved, model = (wrap(kind, build(seed))[0] for seed in (0, 1))
            manager.save_checkpoint(tmp_path, {"model": of(saved), "optimizer": adam(saved)})
            with torch.no_grad():
                batch = manager.to_device(texts(4))
                state = {"model": of(model), "optimizer": adam(model)}
                model(batch)  # FSDP keeps whole copies of the old weights.
                manager.load_checkpoint(tmp_path, state)
                same(model(batch), saved(batch))


@pytest.mark.distributed(world_size=2)
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_state_dict_that_is_kept_follows_uneven_shards(manager, tmp_path, by_hand):
    model = (fully_shard if by_hand else manager.wrap_fsdp)(nn.Linear(2, 3))
    state = {"model": model.state_dict()}
    for _ in range(2):
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        manager.save_checkpoint(tmp_path, state)
        trained = weights(model)
        manager.load_checkpoint(tmp_path, {"model": model})
        same(weights(model), trained)


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3)], ids=["whole", "part"])
@pytest.mark.parametrize("of", [lambda module: module, nn.Module.state_dict])
def test_weights_that_are_tied_across_entries_must_be_equal(runtime, tmp_path, rows, of):
    def make(tie):
        first, second = nn.Linear(2, 4), nn.Linear(2, 4)
        first.weight.data[1, 0] = torch.nan
        second.weight = nn.Parameter(tie(first.weight.data[rows]))
        return {"first": first, "second": second}

    runtime.save_checkpoint(tmp_path, saved := make(torch.clone))
    tied = make(lambda weight: weight)
    runtime.load_checkpoint(tmp_path, {key: of(each) for key, each in tied.items()})
    same(*(weights(nn.ModuleDict(each)) for each in (tied, saved)), equal_nan=True)
    nn.init.zeros_(saved["second"].weight)
    runtime.save_checkpoint(tmp_path, saved)
    with pytest.raises(CheckpointError, match=r"'(first|second)\.weight'.* tied .* partly loaded"):
        runtime.load_checkpoint(tmp_path, {key: of(each) for key, each in tied.items()})


def test_a_state_dict_that_is_tied_to_a_module_beside_it_must_be_equal_there(runtime, tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    runtime.save_checkpoint(tmp_path, {"first": first, "second": second})
    second.weight = first.weight
    with pytest.raises(CheckpointError, match=r"'second\.weight' is tied to 'first'"):
        runtime.load_checkpoint(tmp_path, {"first": first, "second": second.state_dict()})


class Around:
    def __init__(self, model):
        self.state_dict_of, self.load = model.state_dict, model.load_state_dict

    def state_dict(self):
        return self.state_dict_of()

    def load_state_dict(self, state):
        self.load(state)


def test_so_must_ties_inside_an_object_unless_it_parts_them(runtime, tmp_path):
    untied = build()
    untied.head.weight = nn.Parameter(torch.zeros_like(untied.head.weight))
    runtime.save_checkpoint(tmp_path, {"app": Around(untied)})
    with pytest.raises(CheckpointError, match=r"'embedding\.weight', 'head\.weight' are tied"):
        runtime.load_checkpoint(tmp_path, {"app": Around(build())})
    runtime.load_checkpoint(tmp_path, {"app": (app := Remembers(build(1).state_dict()))})
    same(app.state, untied.state_dict())


@pytest.mark.distributed(world_size=2)
def test_a_part_of_the_model_may_be_in_per_rank_too(manager, tmp_path):
    parts = lambda norm: norm, nn.Module.state_dict, lambda norm: norm.running_mean
    for whole, part in itertools.product((lambda model: model, Around), parts):
        saved, model = (nn.Sequential(nn.BatchNorm1d(2)) for _ in range(2))
        saved[0].running_mean.fill_(manager.rank + 1)
        for call, each in (manager.save_checkpoint, saved), (manager.load_checkpoint, model):
            call(tmp_path, {"model": whole(each)}, per_rank={"norm": part(each[0])})
        same(model.state_dict(), saved.state_dict())
    manager.save_checkpoint(tmp_path, {"model": build(0)}, per_rank={"best": build(1).state_dict()})
    own = {"best": (model := build(2)).state_dict()}
    manager.load_checkpoint(tmp_path, {"model": model}, per_rank=own)
    same([model.state_dict(), own["best"]], [build(seed).state_dict() for seed in (0, 1)])
    manager.save_checkpoint(tmp_path, {"model": build(0)}, per_rank={"best": build(1)})
    with pytest.raises(CheckpointError, match="are tied here, and were saved unequal"):
        manager.load_checkpoint(tmp_path, {"model": model}, per_rank={"best": model})


def test_plain_values_have_the_ties_that_they_had_at_the_save(runtime, tmp_path):
    def make(seed):
        flat = torch.arange(4.0) + seed
        return {"average": copy.deepcopy(build(seed).state_dict()), "view": flat[1:], "flat": flat}

    saved = make(0) | {"later": build().state_dict(), "a": torch.ones(1), "b": torch.ones(1)}
    runtime.save_checkpoint(tmp_path, saved)
    state = (mine := make(1)) | {"later": None} | dict.fromkeys("ab", torch.zeros(1))
    runtime.load_checkpoint(tmp_path, state)
    same([mine, state], [make(0), saved])
    assert state["later"]["head.weight"] is state["later"]["embedding.weight"]
    assert state["a"].data_ptr() != state["b"].data_ptr()


def test_a_state_dict_that_cannot_be_filled_is_an_error(runtime, tmp_path):
    runtime.save_checkpoint(
        tmp_path, {"model": (saved := nn.Linear(2, 3)), "extra": Counting(1, 1)}
    )
    for key, model, words in [
        ("model", nn.Linear(2, 4), r"nothing .* fits.*'model.weight' has the shape \[3, 2\]"),
        ("model", nn.Linear(2, 3, bias=False), "has 'model.bias', which"),
        ("model", nn.Sequential(nn.Linear(2, 3)), "no tensor for 'model.0.weight'"),
        ("model", nn.Linear(2, 3, device="meta"), "no memory to fill"),
        ("extra", Counting(1, 1), "only a copy"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            runtime.load_checkpoint(tmp_path, {key: model.state_dict()})
    runtime.load_checkpoint(tmp_path, {"model": (model := nn.Linear(2, 3).double()).state_dict()})
    same(model.weight, saved.weight.double())


def test_what_shares_memory_with_another_entry_is_replaced(runtime, tmp_path):
    runtime.save_checkpoint(tmp_path, {"best": build(0).state_dict(), "model": build(1)})
    state = {"best": (model := build(2)).state_dict(), "model": model}
    runtime.load_checkpoint(tmp_path, state)
    same([state["best"], model.state_dict()], [build(seed).state_dict() for seed in (0, 1)])
    with pytest.raises(CheckpointError, match="saved unequal"):
        runtime.load_checkpoint(
            tmp_path, dict.fromkeys(state, model.state_dict()) | {"best": model.state_dict()}
        )


@pytest.mark.distributed(world_size=2)
def test_so_is_a_state_dict_with_empty_shards(manager, tmp_path):
    best, saved, model = (
        manager.wrap_fsdp(nn.Sequential(nn.Linear(2, 2), nn.PReLU())) for _ in "abc"
    )
    manager.save_checkpoint(tmp_path, {"best": best.state_dict(), "model": saved})
    manager.load_checkpoint(tmp_path, state := {"best": model.state_dict(), "model": model})
    same(
        [weights(model), state["best"]["0.bias"].full_tensor()], [weights(saved), weights(best)[1]]
    )


def test_parameters_beside_their_module_never_overwrite_it(runtime, tmp_path):
    saved = nn.Linear(1, 1)
    runtime.save_checkpoint(
        tmp_path, {"model": saved, "same": saved.bias, "z": {"bias": saved.bias.detach() + 1}}
    )
    model = nn.Linear(1, 1)
    runtime.load_checkpoint(
        tmp_path, state := {"same": model.bias, "model": model, "z": {"bias": model.bias}}
    )
    assert state["same"] is model.bias and model.bias == saved.bias
    assert state["z"]["bias"] == saved.bias + 1


class Remembers:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_state_dict_fills_its_module_beside_an_object_that_has_one_too(runtime, tmp_path):
    runtime.save_checkpoint(tmp_path, {"model": build(0), "best": Remembers(build(1).state_dict())})
    best = Remembers((model := build(2)).state_dict())
    runtime.load_checkpoint(tmp_path, {"model": model.state_dict(), "best": best})
    same([model.state_dict(), best.state], [build(seed).state_dict() for seed in (0, 1)])


@pytest.mark.parametrize("of", [nn.Module.state_dict, lambda model: dict(model.named_parameters())])
def test_a_dict_that_fits_in_part_still_stands_for_its_module(runtime, tmp_path, of):
    saved = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3), nn.PReLU())
    runtime.save_checkpoint(tmp_path, {"model": of(saved)})
    state = {
        "model": of(model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 4), nn.Tanh(), nn.PReLU()))
    }
    runtime.load_checkpoint(tmp_path, state, strict=False)
    same(model[0].weight, saved[0].weight)
    addresses = [
        {key: x.data_ptr() for key, x in each.items()} for each in (state["model"], of(model))
    ]
    assert addresses[0] == addresses[1]


def test_an_optimizer_beside_a_state_dict_is_matched_by_name(runtime, tmp_path):
    train_step(saved := build(), stepped := adam(saved), [texts(4)])
    runtime.save_checkpoint(tmp_path, {"model": saved.state_dict(), "optimizer": stepped})
    optimizer = torch.optim.AdamW(list((model := build(1)).parameters())[::-1])
    runtime.load_checkpoint(tmp_path, {"model": model.state_dict(), "optimizer": optimizer})
    for mine, theirs in zip(model.parameters(), saved.parameters(), strict=True):
        same(optimizer.state.get(mine), stepped.state.get(theirs))


def test_a_generator_that_is_there_twice_is_filled(runtime, tmp_path):
    def make(generator):
        return {"rng": generator, "augment": types.SimpleNamespace(rng=generator)}

    runtime.save_checkpoint(tmp_path, make(random.Random(1)))
    runtime.load_checkpoint(tmp_path, state := make(generator := random.Random(2)))
    assert state == make(generator) and generator.random() == random.Random(1).random()


def test_an_object_with_no_weights_is_not_asked_for_its_state_at_a_load(runtime, tmp_path):
    runtime.save_checkpoint(
        tmp_path, {"data": Remembers({"at": torch.tensor(3)}), "x": torch.ones(1)}
    )
    (data := Remembers(None)).state_dict = pytest.fail
    runtime.load_checkpoint(tmp_path, {"data": data, "x": torch.ones(1)})
    assert data.state == {"at": 3}


def test_tensors_that_fit_and_generators_are_filled_in_place(runtime, tmp_path):
    def make(seed):
        generators = [torch.Generator().manual_seed(seed), random.Random(seed)]
        generators += [np.random.default_rng(seed), np.random.RandomState(seed)]
        space = types.SimpleNamespace(alpha=nn.Parameter(torch.tensor(seed + 0.5)), seed=seed)
        tensors = {"fits": torch.full((2,), seed), "grown": torch.ones(3 - seed)}
        return {"generators": generators, "space": space, "one": random.Random(seed), **tensors}

    def draw(first, *others):
        return [torch.rand((), generator=first).item(), *(each.random() for each in others)]

    runtime.save_checkpoint(tmp_path, saved := make(0))
    before = dict(state := make(1))
    runtime.load_checkpoint(tmp_path, state)
    assert draw(*before["generators"], before["one"]) == draw(*saved["generators"], saved["one"])
    assert state["generators"] == before["generators"] and state["one"] is before["one"]
    assert state["space"].alpha is before["space"].alpha and vars(state["space"]) == vars(
        saved["space"]
    )
    assert state["fits"] is before["fits"] and not state["fits"].any()
    assert (len(state["grown"]), len(before["grown"])) == (3, 2)


def test_a_list_that_is_too_short_is_an_error(runtime, tmp_path):
    layers = [nn.Linear(1, 1) for _ in range(3)]
    runtime.save_checkpoint(
        tmp_path, {"list": layers, "dict": dict(zip("abc", layers, strict=True))}
    )
    with pytest.raises(CheckpointError, match=r"also has 'list\.1', 'list\.2'"):
        runtime.load_checkpoint(tmp_path, {"list": layers[:1]})
    with logged() as said:
        runtime.load_checkpoint(tmp_path, {"dict": {"b": layers[0]}})
    assert layers[0].bias == layers[1].bias and "'dict.a', 'dict.c'" in said[0]


@pytest.mark.distributed(world_size=2)
def test_keys_with_dots(manager, tmp_path):
    manager.save_checkpoint(tmp_path, saved := {"a.b": 1.0, "a": {"b": torch.ones(2)}})
    manager.load_checkpoint(tmp_path, state := dict.fromkeys(saved))
    same(state, saved)


def test_a_load_of_weights_alone_leaves_the_random_state(runtime, tmp_path):
    runtime.save_checkpoint(
        tmp_path, {"model": (model := build()), "x": [torch.ones(1)], "step": 1}
    )
    for state, options, restores in [
        ({"model": model, "x": None}, {}, False),
        ({"model": model.state_dict()}, {}, False),
        ({"model": model}, {"random_state": True}, True),
        ({"model": model, "step": 0}, {}, True),
    ]:
        torch.manual_seed(12345)
        runtime.load_checkpoint(tmp_path, state, **options)
        assert (torch.initial_seed() != 12345) == restores


@pytest.mark.distributed(world_size=2)
def test_strict_false_loads_what_fits(manager, tmp_path):
    saved = manager.place_module(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3), nn.LayerNorm(3)))
    manager.broadcast_parameters(saved)
    manager.save_checkpoint(tmp_path, {"model": saved})
    model = manager.wrap_fsdp(
        nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 5), nn.Tanh(), nn.PReLU())
    )
    before = weights(model)
    with logged() as said:
        manager.load_checkpoint(tmp_path, {"model": model}, strict=False)
    same(weights(model), weights(saved)[:2] + before[2:])
    assert all(f"'model.{index}.weight'" in said[0] for index in (1, 2, 3))
    with pytest.raises(CheckpointError, match="nothing in the checkpoint fits"):
        manager.load_checkpoint(tmp_path, {"model": nn.Linear(2, 2)}, strict=False)


@pytest.mark.parametrize("is_model_first", [False, True])
def test_an_optimizer_that_is_loaded_alone_is_matched_by_name(runtime, tmp_path, is_model_first):
    train_step(saved := build(), stepped := adam(saved), [texts(4)])
    runtime.save_checkpoint(tmp_path, {"model": saved, "optimizer": stepped})
    outer = nn.ModuleDict({"inner": (model := build(1))})
    optimizer = torch.optim.AdamW(list(outer.parameters())[::-1])
    for state in [{"optimizer": optimizer}, {"model": model}][:: -1 if is_model_first else 1]:
        runtime.load_checkpoint(tmp_path, state)
    for mine, theirs in zip(model.parameters(), saved.parameters(), strict=True):
        same(optimizer.state.get(mine), stepped.state.get(theirs))


@pytest.mark.parametrize("adds_group", [False, True])
@pytest.mark.distributed(world_size=2)
def test_a_layer_that_was_unfrozen_resumes_and_trains(manager, tmp_path, adds_group):
    def begin(kind):
        (module := build()).module[0].requires_grad_(False)
        model, _ = wrap(kind, module)
        held = [each for each in model.parameters() if each.requires_grad or not adds_group]
        return module.module[0], model, torch.optim.AdamW(held, 0.05, eps=1e-3)

    for kind in ("ddp", "fsdp"):
        layer, *trained = begin(kind)
        train_step(*trained, [texts(4)])
        layer.requires_grad_()
        if adds_group:
            trained[1].add_param_group({"params": list(layer.parameters()), "lr": 0.01})
        train_step(*trained, [texts(4)])
        manager.save_checkpoint(tmp_path, {"both": trained})
        manager.load_checkpoint(tmp_path, {"both": (resumed := begin(kind)[1:])})
        for each in (trained, resumed):
            train_step(*each, [texts(4)])
        same(weights(resumed[0]), weights(trained[0]))


def test_a_save_inside_accumulate_is_refused(runtime, tmp_path):
    for _ in runtime.accumulate(build(), [1, 2], weight=float):
        with pytest.raises(CheckpointError, match="inside a loop over accumulate"):
            runtime.save_checkpoint(tmp_path, {})
    for _ in runtime.accumulate(build(), [1, 2], weight=float):
        break
    runtime.save_checkpoint(tmp_path, {})
    assert numbers(tmp_path) == [1]


def own_things(manager):
    from torchdata import nodes
    from torchdata.stateful_dataloader import StatefulDataLoader

    share = range(manager.rank, 60, manager.world_size)
    return {
        "numpy": np.random.default_rng(manager.rank),
        "torch": {"of": [torch.Generator().manual_seed(manager.rank)]},
        "loader": StatefulDataLoader(share),
        "nodes": nodes.Loader(nodes.IterableWrapper(share)),
    }


def save_own_things(manager, folder):
    def draw(state):
        drawn = torch.rand((), generator=state["torch"]["of"][0]).item(), state["numpy"].random()
        return *drawn, int(next(steps[0])), next(steps[1])

    state = own_things(manager)
    steps = [iter(state["loader"]), iter(state["nodes"])]
    draw(state)
    with logged() as said:
        manager.save_checkpoint(folder, state | {"shared": random.Random(5)})
    expected = draw(state)
    manager.load_checkpoint(folder, state := own_things(manager))
    steps = [iter(state["loader"]), iter(state["nodes"])]
    assert draw(state) == expected and not said, said


def load_own_things(manager, folder):
    for key, value in own_things(manager).items():
        with pytest.raises(CheckpointError, match=f"'{key}' .* saved by 2, not 3"):
            manager.load_checkpoint(folder, {key: value})
    manager.load_checkpoint(folder, {"shared": (shared := random.Random())})
    assert shared.random() == random.Random(5).random()


@pytest.mark.slow
def test_generators_and_other_peoples_loaders_are_each_ranks_own(ranks, tmp_path):
    values(ranks, save_own_things, tmp_path)
    values(ranks, load_own_things, tmp_path, nproc=3)


def with_an_expert(manager, kind):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if kind == "fsdp":
        manager.wrap_fsdp(model, ignored_params=set(model[1].parameters()))
    else:
        model._ddp_params_and_buffers_to_ignore = ["1.weight", "1.bias"]
        model = manager.wrap_ddp(manager.place_module(model))
    return {"model": model, "optimizer": adam(model)}


def save_experts(manager, folder, kind):
    def step(state):
        state["model"](torch.ones(2) + manager.rank).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return weights(state["model"])

    step(saved := with_an_expert(manager, kind))
    with logged() as said:
        for _ in range(2):
            manager.save_checkpoint(folder, saved, keep=1)
    manager.load_checkpoint(folder, state := with_an_expert(manager, kind))
    same(step(state), step(saved), rtol=0, atol=0)
    with pytest.raises(MismatchError, match=r"only the main rank's '1\.weight'"):
        manager.full_state_dict(saved["model"])
    assert (said, numbers(folder)) == ([], [2])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_parameters_that_the_wrapper_ignores_are_each_ranks_own(ranks, runtime, tmp_path, kind):
    values(ranks, save_experts, tmp_path, kind)
    for key, value in with_an_expert(runtime, "ddp").items():
        with pytest.raises(CheckpointError, match=r"'1\.weight'.*saved by 2, not 1"):
            runtime.load_checkpoint(tmp_path, {key: value})


class Augments:
    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def state_dict(self):
        return {"state": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["state"])


class Noisy(nn.Module):
    get_extra_state, set_extra_state = Augments.state_dict, Augments.load_state_dict

    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)


class ByDevice(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.generators = {"cpu": torch.Generator().manual_seed(seed)}

    def get_extra_state(self):
        return self.generators["cpu"].get_state()

    def set_extra_state(self, state):
        self.generators["cpu"].set_state(state)


@pytest.mark.distributed(world_size=2)
def test_a_generator_in_a_layers_dict_is_each_ranks_own(manager, tmp_path):
    manager.save_checkpoint(tmp_path, {"model": nn.Sequential(ByDevice(manager.rank))})
    manager.load_checkpoint(tmp_path, {"model": nn.Sequential(layer := ByDevice(9))})
    assert layer.generators["cpu"].initial_seed() == manager.rank


@pytest.mark.distributed(world_size=2)
def test_a_generator_that_an_object_saves_in_its_own_way_is_each_ranks_own(manager, tmp_path):
    def make(seed):
        model = manager.wrap_ddp(nn.Sequential(nn.BatchNorm1d(2), Noisy(0)))
        model.module[1].generator.manual_seed(seed)
        return {"augment": Augments(seed), "model": model}

    with logged() as said:
        manager.save_checkpoint(tmp_path, make(manager.rank))
    manager.load_checkpoint(tmp_path, state := make(9))
    seeds = [each.generator.initial_seed() for each in (state["augment"], state["model"].module[1])]
    assert (seeds, said) == ([manager.rank] * 2, [])


def with_draws(manager, seed):
    state = with_an_expert(manager, "ddp")
    state["model"](torch.ones(2)).sum().backward()
    state["optimizer"].step()
    nn.init.constant_(state["model"].module[1].weight, seed)
    nn.init.zeros_(state["model"].module[1].bias)
    return state | {
        "rng": random.Random(seed),
        "noise": Remembers({"rng": random.Random(seed)}),
        "augment": Augments(seed),
        "layer": Noisy(seed),
        "around": Around(state["model"]),
    }


def load_from_one_rank(manager, folder):
    for key, value in with_draws(manager, manager.rank + 1).items():
        with pytest.raises(CheckpointError, match=f"one rank saved .* the same '{key}"):
            manager.load_checkpoint(folder, {key: value})
    manager.load_checkpoint(folder, state := with_draws(manager, 1))
    assert state["rng"].random() == random.Random(0).random()
    assert not state["model"].module[1].weight.any()


def test_one_ranks_checkpoint_does_not_make_equal_what_differs_now(ranks, runtime, tmp_path):
    runtime.save_checkpoint(tmp_path, with_draws(runtime, 0))
    values(ranks, load_from_one_rank, tmp_path)


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_offloaded_state_stays_on_the_cpu(manager, tmp_path):
    def make():
        policy = CPUOffloadPolicy(pin_memory=False)
        model = manager.wrap_fsdp(nn.Linear(4, 4), offload_policy=policy)
        average = {name: each.detach().clone().double() for name, each in model.named_parameters()}
        return {"model": model, "optimizer": adam(model), "average": average}

    saved, state = make(), make()
    saved["model"](torch.ones(4, device=manager.device)).sum().backward()
    saved["optimizer"].step()
    saved["average"] = {name: each.float() for name, each in saved["average"].items()}
    manager.save_checkpoint(tmp_path, saved)
    manager.load_checkpoint(tmp_path, state)
    moments = [x for each in state["optimizer"].state.values() for x in each.values()]
    held = [getattr(x, "_local_tensor", x) for x in (*moments, *state["average"].values())]
    assert len(held) == 8 and all(each.is_cpu for each in held)


@on_every_device
@pytest.mark.distributed(world_size=1)
def test_the_count_of_a_fused_optimizer_returns_to_the_cpu(manager, tmp_path):
    model = manager.place_module(nn.Linear(2, 2))
    saved = torch.optim.Adam(model.parameters())
    model(torch.ones(2, device=manager.device)).sum().backward()
    saved.step()
    for own in saved.state.values():
        own["step"] = own["step"].to(manager.device)  # As `fused=True` keeps it.
    saved.param_groups[0]["fused"] = True
    manager.save_checkpoint(tmp_path, {"model": model, "optimizer": saved})
    optimizer = torch.optim.Adam((model := copy.deepcopy(model)).parameters())
    manager.load_checkpoint(tmp_path, {"model": model, "optimizer": optimizer})
    assert [own["step"].device.type for own in optimizer.state.values()] == ["cpu"] * 2
