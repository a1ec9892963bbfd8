"""Stopping on some ranks and resuming on others, against training in one process."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from runtime_manager import DistributedRuntime
from tests import training
from tests.devices import CPU, on_every_device
from tests.training import adam, build, texts, train_alone, train_step, weights, wrap

pytestmark = pytest.mark.slow

EPOCHS = 2


def run(ranks, device, function, *args, nproc):
    outcomes = ranks.run(device.wrap(function), *args, nproc=nproc, timeout=150, quick_exit=True)
    assert [outcome.traceback for outcome in outcomes if outcome.failed or outcome.unfinished] == []
    return outcomes[0].value


def draw_cases(seed, kinds_by_leg):
    """Runs of several legs, each with its own wrapper and micro-batch size, and where they stop."""
    draw = random.Random(seed)
    for index in range(max(map(len, kinds_by_leg))):
        length, size = draw.randint(5, 14), draw.randint(2, 7)
        steps = EPOCHS * -(-length // size)
        stops = [*sorted(draw.randint(0, steps) for _ in kinds_by_leg[1:]), steps]
        kinds = [own[(index + leg) % len(own)] for leg, own in enumerate(kinds_by_leg)]
        yield (
            length,
            size,
            [(k, draw.randint(1, 3), stop) for k, stop in zip(kinds, stops, strict=True)],
        )


def train_leg(folder, cases, leg):
    results = []
    with DistributedRuntime(timeout=60) as manager:
        for index, (length, size, legs) in enumerate(cases):
            kind, micro, stop = legs[leg]
            model, group = wrap(kind, build(seed=leg))  # Only the first leg's weights count.
            optimizer = adam(model)
            scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
            options = {"micro_batch_size": micro, "shuffle": True, "seed": leg, "group": group}
            loader = manager.data_loader(texts(length), size, **options)
            state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            state |= {"loader": loader, "step": 0}
            found = manager.load_checkpoint(folder / str(index), state, missing_ok=True)
            assert (found is None) == (leg == 0)
            steps = (step for _ in range(loader.epoch, EPOCHS) for step in loader)
            for step in itertools.islice(steps, stop - state["step"]):
                train_step(model, optimizer, step)
                scheduler.step()
                state["step"] += 1
            manager.save_checkpoint(folder / str(index), state, keep=1)
            results.append((weights(model), manager.full_state_dict(model)))
    return results


def scheduled_adam(model):
    optimizer = adam(model)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    return optimizer


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("sizes", [(2, 3, 4), (4, 1, 2)], ids=str)
def test_any_ranks_and_wrappers_resume_to_the_weights_of_one_process(
    ranks, runtime, device, tmp_path, sizes
):
    usable = {k: n for k, n in training.KINDS.items() if device == CPU or "compiled" not in k}
    kinds = [[kind for kind in usable if size in usable[kind]] for size in sizes]
    cases = list(draw_cases(f"{device}{sizes}", kinds))
    for leg, nproc in enumerate(sizes):
        results = run(ranks, device, train_leg, tmp_path, cases, leg, nproc=nproc)

    for (length, size, _), (found, exported) in zip(cases, results, strict=True):
        loader = runtime.data_loader(texts(length), size, shuffle=True)
        expected = train_alone([b for _ in range(EPOCHS) for b in loader], scheduled_adam)
        torch.testing.assert_close(found, expected)
        (plain := build(seed=9)).load_state_dict(exported)
        torch.testing.assert_close(weights(plain), expected)


class Factored(torch.optim.SGD):
    """Its state has other shapes than the parameters, as Adafactor's, which cannot be sharded."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.ndim == 2:
                rows = parameter.grad.abs().sum(1, keepdim=True)
                rows = self.state[parameter]["rows"] = self.state[parameter].get("rows", 1) + rows
                parameter.sub_(parameter.grad / rows)


OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    functools.partial(torch.optim.Adam, amsgrad=True),
    torch.optim.NAdam,  # torch would cast its float32 `mu_product`.
    torch.optim.Adagrad,  # It has state before its first step.
    torch.optim.ASGD,
    Factored,
]


@on_every_device
@pytest.mark.distributed(world_size=2, config={"seed": 0, "seed_per_rank": True})
def test_on_the_same_ranks_saving_and_resuming_change_no_bit(manager, tmp_path):
    def train(model, optimizer, steps):
        for _ in range(steps):
            train_step(model, optimizer, [torch.randint(11, (2, 5))])
        return weights(model)

    on_cpu = manager.device.type == "cpu"
    for kind, make in itertools.product(("ddp", "fsdp"), OPTIMIZERS if on_cpu else OPTIMIZERS[:2]):

        def begin(seed, kind=kind, make=make):
            manager.seed_everything(seed, per_rank=True)
            model, _ = wrap(kind, build(seed))
            return {"model": model, "optimizer": make(model.parameters(), foreach=False)}

        unbroken = train(*begin(0).values(), 3)
        state = begin(0)
        fresh = manager.save_checkpoint(tmp_path, state)
        train(*state.values(), 1)
        stepped = manager.save_checkpoint(tmp_path, state)
        exact = functools.partial(torch.testing.assert_close, expected=unbroken, rtol=0, atol=0)
        exact(train(*state.values(), 2))
        for target, checkpoint, steps in [
            (begin(1), stepped, 2),
            (state, stepped, 2),
            (state, fresh, 3),
        ]:
            assert manager.load_checkpoint(checkpoint, target) == checkpoint
            exact(train(*target.values(), steps))


def draws():
    device = DistributedRuntime().device
    return (
        random.random(),
        np.random.rand(),
        torch.rand(()).item(),
        torch.rand((), device=device).item(),
    )


def save_twice(folder):
    with DistributedRuntime(seed=0, seed_per_rank=True) as manager:
        saved = [draws() and manager.save_checkpoint(folder, {}) for _ in range(2)]
        expected = draws()
        manager.load_checkpoint(folder, {}, random_state=False)
        assert draws() != expected
        manager.load_checkpoint(folder, {})
        assert draws() == expected
        return saved


def load_on_a_mesh(checkpoints):
    results = []
    with DistributedRuntime() as manager:
        manager.device_mesh(dp=2, tp=2)
        for checkpoint in (None, *checkpoints, checkpoints[0]):
            manager.seed_everything(0, per_rank=True, group="dp")
            random.seed(1)
            if checkpoint:
                manager.load_checkpoint(checkpoint, {})
            results.append(manager.all_gather_object(draws()))
    return results


def test_random_streams_are_restored_or_shared_as_before(ranks, device, tmp_path):
    checkpoints = run(ranks, device, save_twice, tmp_path, nproc=2)
    *results, again = run(ranks, device, load_on_a_mesh, checkpoints, nproc=4)
    assert again == results[1]
    for result in results:
        python, *others = zip(*result, strict=True)
        assert len(set(python)) == 1
        assert all(a == b != c == d for a, b, c, d in others)
    assert len({number for result in results for number in result[0]}) == 3 * 4


@pytest.mark.distributed(world_size=3)
def test_what_is_not_sharded_is_the_main_ranks(manager, tmp_path):
    def make():
        return manager.wrap_ddp(nn.Sequential(*(nn.BatchNorm1d(64) for _ in range(6))))

    model = make()
    model(torch.randn(4, 64, generator=torch.manual_seed(manager.rank))).sum().backward()
    for own in ({}, {"loss": manager.rank, "seen": [torch.ones(2)] * (manager.rank + 1)}):
        manager.save_checkpoint(tmp_path, {"model": model, **own})
        state = {"model": make(), **dict.fromkeys(own)}
        manager.load_checkpoint(tmp_path, state)
        expected = manager.broadcast({"model": dict(model.state_dict()), **own})
        torch.testing.assert_close({**state, "model": state["model"].state_dict()}, expected)


@pytest.mark.distributed(world_size=4)
def test_pipeline_stages_go_in_per_rank(manager, tmp_path):
    mesh, stage = manager.device_mesh(pp=2, dp=2), manager.rank // 2

    def make(seed):
        torch.manual_seed(seed + stage)
        model = manager.wrap_fsdp(nn.Linear(3, 3 + stage), mesh=mesh["dp"])
        return {"stage": model, "optimizer": adam(model), "position": seed + manager.rank}

    def step(state):
        state["stage"](torch.ones(3) * manager.rank).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return weights(state["stage"])

    step(first := make(0))
    manager.save_checkpoint(tmp_path, {}, per_rank=first)
    manager.load_checkpoint(tmp_path, {}, per_rank=(second := make(7)))
    assert second["position"] == manager.rank
    torch.testing.assert_close(step(second), step(first), rtol=0, atol=0)
