"""Loops that are right under plain torch give its weights here, with no error and no warning."""

import copy
import functools
import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from runtime_manager import DistributedRuntime
from runtime_manager.step import replicas
from tests.devices import on_accelerators, on_every_device
from tests.step.models import Block, Net, own_batch, sgd, train, weights, wrapped

pytestmark = pytest.mark.slow
on_two_ranks = pytest.mark.distributed(world_size=2, config={"device": "cpu"})
STEPS = 22  # Enough for each kind of comparison to come twice.


def average(tensors):
    for each in tensors:
        dist.all_reduce(each.data.div_(2))


def local_sgd(model, data):
    optimizer = sgd(model)
    for step in range(STEPS):
        with model.no_sync():
            model(data(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 12:
            average(model.parameters())
            train(model, optimizer, data, 8)


def torchs_local_sgd(model, data):
    alone, _ = dist.new_subgroups(1)
    state = post_localSGD_hook.PostLocalSGDState(None, alone, start_localSGD_iter=3)
    model.register_comm_hook(state, post_localSGD_hook.post_localSGD_hook)
    train(model, sgd(model), data, STEPS)


def averaging_gradients(model, data):
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: average(p.grad for p in model.parameters()))
    train(model.module, optimizer, data, STEPS)


def averaging_weights(model, data):
    optimizer = sgd(model)
    for _ in range(4):
        train(model.module, optimizer, data, 7)
        average(model.parameters())


def first_order_maml(model, data):
    outer = sgd(model)
    for step in range(9):
        before = copy.deepcopy(model.state_dict())
        train(model.module, sgd(model, 0.01), data, 12 + dist.get_rank())
        model(data(step)).backward()
        model.load_state_dict(before)
        outer.step()
        outer.zero_grad()


def sharpness_aware(model, data):
    """Subtracting what was added leaves the replicas apart by rounding."""
    optimizer = sgd(model)
    for step in range(3 * STEPS):
        with model.no_sync():
            model(data(step)).backward()
        moves = [0.1 * p.grad for p in model.parameters()]
        optimizer.zero_grad()
        torch._foreach_add_([p.data for p in model.parameters()], moves)
        model(data(step)).backward()
        torch._foreach_sub_([p.data for p in model.parameters()], moves)
        optimizer.step()
        optimizer.zero_grad()


def only_one_rank_steps(model, data):
    optimizer = sgd(model)
    for step in range(STEPS):
        model(data(step)).backward()
        dist.get_rank() or optimizer.step()
        optimizer.zero_grad()
        for each in model.parameters():
            dist.broadcast(each.data, 0)


def join(model, data):
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with model.join():
            train(model, optimizer, data, 3 + 12 * dist.get_rank())


def zero(model, data):
    train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), data, STEPS)


def scaler_that_skips(model, data):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        overflows = step % 3 == 1 and dist.get_rank() == 1
        scaler.scale(model(data(step)) * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def optimizer_for_each_parameter(model, data):
    optimizers = [torch.optim.SGD([each], 0.05) for each in model.parameters()]
    for step in range(STEPS):
        model(data(step)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def optimizer_in_backward(model, data):
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {"lr": 0.05})
    for step in range(STEPS):
        model(data(step)).backward()


def gradient_penalty(model, data):
    def loss(x):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()), x, create_graph=True)
        return model(x) + slope.square().mean()

    train(loss, sgd(model), data, STEPS)


def reentrant_checkpoints(model, data):
    for block in (each for each in model.modules() if isinstance(each, Block)):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=True)
    train(model, sgd(model), data, STEPS)


def closures(model, data):
    optimizer = sgd(model)
    for step in range(STEPS):
        with model.no_sync() if isinstance(model, DistributedDataParallel) else nullcontext():
            optimizer.step(lambda step=step: model(data(step)).backward())
        optimizer.zero_grad()


def writes_in_forward(model, data):
    model.heads[0].register_forward_pre_hook(
        lambda head, _: (head.bias.detach().clamp_(0), None)[1]
    )
    model.heads[1].register_forward_pre_hook(lambda head, _: (head.bias.data.zero_(), None)[1])
    optimizer = sgd(model)
    for _ in range(2):
        train(model, optimizer, data, 1)
        model(data(0)), model(data(1))


def forwards_between_a_forward_and_its_backward(model, data):
    def loss(x):
        first = model(x)
        with torch.no_grad():
            return model(x).detach() + model.stem(x).sum(), first

    train(lambda x: torch.mul(*loss(x)), sgd(model), data, 3)


def compiled(model, data):
    """Returns the reasons for graph breaks, and the number of graphs."""
    counters, optimizer = torch._dynamo.utils.counters, sgd(model)
    torch._dynamo.reset()
    counters.clear()
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(torch.compile(model, backend="eager"), optimizer, data, 3)
    return {*counters["graph_break"], counters["stats"]["unique_graphs"]}


def compiled_whole(model, data):
    counters, optimizer = torch._dynamo.utils.counters, sgd(model)
    torch._dynamo.reset()
    counters.clear()
    step = torch.compile(lambda x: train(model, optimizer, lambda _: x, 1), backend="eager")
    for number in range(3):
        step(data(number))
    return {*counters["graph_break"], counters["stats"]["unique_graphs"]}


def noise_before_local_steps(model, data):
    optimizer = sgd(model)
    for _ in range(3):
        model.module.stem.bias.detach().add_(dist.get_rank())
        with model.no_sync():
            train(model, optimizer, data, 4)
        train(model, optimizer, data, 1)
        average(model.parameters())


def gradients_touched_between_micro_batches(model, data):
    optimizer = sgd(model)
    for step in range(3):
        model.set_requires_gradient_sync(step == 2)
        model(data(step)).backward()
        for each in (each for each in model.parameters() if each.grad is not None):
            each.grad.clamp_(-100, 100).to_local().numpy()
            each.grad = torch.nan_to_num(each.grad)
    optimizer.step()


def copies_changed_for_a_second_forward(model, data):
    loss, before = model(data(0)), model.stem.weight.data.clone()
    model.stem.weight.data.add_(1)
    model(data(0))
    model.stem.weight.data.copy_(before)
    loss.backward()


def layers_dropped_alike(model, data):
    optimizer = sgd(model)
    for step in range(STEPS):
        train(model, optimizer, data, 1, skip=step * step % 5)


def steps_in_hooks(model, data):
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], 0.05)
        parameter.register_post_accumulate_grad_hook(
            lambda _, o=optimizer: o.step() or o.zero_grad()
        )
    for step in range(STEPS):
        model(data(step)).backward()


def plain_fsdp(net):
    for block in net.blocks:
        fully_shard(block)
    return fully_shard(net)


CASES = [
    *[
        ("ddp", each)
        for each in (local_sgd, torchs_local_sgd, averaging_gradients, averaging_weights)
    ],
    *[
        ("ddp", each)
        for each in (first_order_maml, sharpness_aware, only_one_rank_steps, join, zero)
    ],
    *[("ddp", each) for each in (scaler_that_skips, gradient_penalty, noise_before_local_steps)],
    ("ddp", compiled_whole),
    ("fsdp", gradients_touched_between_micro_batches),
    ("fsdp", copies_changed_for_a_second_forward),
    *[("fsdp", each) for each in (layers_dropped_alike, steps_in_hooks, writes_in_forward)],
    ("fsdp", forwards_between_a_forward_and_its_backward),
    *[
        (kind, each)
        for kind in ("ddp", "fsdp")
        for each in (optimizer_for_each_parameter, reentrant_checkpoints, closures, compiled)
    ],
]


@on_two_ranks
@pytest.mark.parametrize(("kind", "loop"), CASES, ids=lambda each: getattr(each, "__name__", each))
def test_the_weights_are_plain_torchs(manager, kind, loop):
    def data(step):
        return own_batch(manager, step).float()

    plain = (DistributedDataParallel if kind == "ddp" else plain_fsdp)(Net().float())
    breaks = loop(plain, data)
    ours = wrapped(manager, kind, Net().float())
    assert (loop(ours, data) or set()) <= (breaks or set())
    manager.full_state_dict(ours)
    assert_close(weights(ours), weights(plain))


@on_two_ranks
def test_rounding_in_half_precision_is_no_fault(manager):
    model = wrapped(manager, "ddp", Net().bfloat16())
    sharpness_aware(model, lambda step: own_batch(manager, step).bfloat16())
    assert (manager.full_state_dict(model) is not None) == manager.is_main
    assert len(manager.all_gather(model.module.stem.weight.detach()[None]).unique(dim=0)) == 2


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_batch_norm_under_fsdp_may_be_evaluated_before_backward_or_by_one_rank(manager):
    model = manager.wrap_fsdp(
        nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double(), blocks="Linear"
    )
    loss = model(x := own_batch(manager)).tanh().sum()
    with torch.no_grad():
        model.eval()(x)
    loss.backward()
    for _ in range(3):  # An accelerator's ranks come to expect these gathers.
        model.train()(x).sum().backward()
        model.unshard(), model[0].unshard()
    model[0].set_reshard_after_forward(False)
    with torch.no_grad():
        outputs = [model.eval()(x) for _ in range(2 * manager.is_main)]
    manager.barrier()
    assert all(each.isfinite().all() for each in outputs) and model[1].weight.shape == (3,)


@on_accelerators  # torch has this only for them.
@pytest.mark.distributed(world_size=2)
def test_so_are_those_of_an_optimizer_in_ddps_backward(manager):
    models = DistributedDataParallel(Net().to(manager.device)), wrapped(manager, "ddp")
    for model in models:
        optimizer_in_backward(model, functools.partial(own_batch, manager))
    manager.full_state_dict(models[1])
    assert_close(*map(weights, models))


@on_two_ranks
def test_one_rank_may_go_on_training_alone(manager):
    replicas._PATIENCE = 0.05
    model, data = wrapped(manager, "ddp"), functools.partial(own_batch, manager)
    train(model, optimizer := sgd(model), data, 2)
    train(plain := copy.deepcopy(model.module), sgd(plain), data, 50 * manager.is_main)
    train(model.module, optimizer, data, 50 * manager.is_main)
    manager.barrier()
    assert_close(weights(model), weights(plain))


@on_two_ranks
def test_ranks_that_take_unequal_numbers_of_steps_rarely_wait(manager, monkeypatch):
    def arrive(*args):
        allowed.append(args[-1])
        return all_arrive(*args)

    allowed, all_arrive = [], replicas.all_arrive
    monkeypatch.setattr(replicas, "all_arrive", arrive)
    monkeypatch.setattr(replicas, "_PATIENCE", 0.5)
    optimizer = sgd(model := wrapped(manager, "ddp"))
    for _ in range(60):
        train(model.module, optimizer, functools.partial(own_batch, manager), 3 + manager.rank)
        manager.all_reduce([each.data for each in model.parameters()], "mean", inplace=True)
    assert 0 < len(allowed) <= 40 and sum(allowed) < 8 * allowed[0]


@on_two_ranks
def test_weights_that_one_rank_loads_after_training_are_exported(manager):
    train(model := wrapped(manager, "ddp"), sgd(model), functools.partial(own_batch, manager), 2)
    if manager.is_main:
        model.module.load_state_dict(Net().state_dict())
    assert_close(manager.full_state_dict(model), Net().state_dict() if manager.is_main else None)


@on_two_ranks
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_no_model_or_optimizer_is_kept(manager, kind):
    train(
        model := wrapped(manager, kind),
        optimizer := sgd(model),
        functools.partial(own_batch, manager),
        8,
    )
    references = [weakref.ref(each) for each in (model, optimizer, next(model.parameters()))]
    del model, optimizer
    if kind == "fsdp":  # It has cycles of its own.
        gc.collect()
    assert [each() for each in references] == [None] * 3


def hooks_during_and_after(checked):
    with DistributedRuntime(device="cpu", check_collectives=checked) as manager:
        model = wrapped(manager, "ddp")
        during = len(_global_optimizer_pre_hooks)
        if not checked:
            train(model.module, sgd(model), functools.partial(own_batch, manager), STEPS)
            manager.full_state_dict(model)
    return during, len(_global_optimizer_pre_hooks)


@pytest.mark.parametrize("checked", [True, False])
def test_the_optimizers_are_hooked_only_in_a_run_with_checks(ranks, checked):
    outcomes = ranks.run(hooks_during_and_after, checked, nproc=2, quick_exit=True)
    assert [each.value for each in outcomes] == [(checked, 0)] * 2


def zero_grads_after_a_run():
    before = torch.optim.Optimizer.zero_grad, nn.Module.zero_grad
    with DistributedRuntime() as manager, manager.no_sync(model := wrapped(manager, "fsdp")):
        model(own_batch(manager)).backward()
        assert all(each.grad is None for each in model.parameters())
    return before == (torch.optim.Optimizer.zero_grad, nn.Module.zero_grad)


def test_zero_grad_is_torchs_own_again_after_the_run(ranks):
    assert [each.value for each in ranks.run(zero_grads_after_a_run, nproc=2)] == [True, True]
