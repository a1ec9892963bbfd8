"""Steps that plain torch gets wrong, and that give one process's result here."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.devices import on_every_device
from tests.step.models import Net, batch, own_batch, sgd, train, weights, wrapped

pytestmark = [on_every_device, pytest.mark.distributed(world_size=2)]


def assert_as_one_process(manager, program, kind, **options):
    """`program` gets a function that wraps a module, and one that gives a step's batch."""
    ours = program(
        lambda net: wrapped(manager, kind, net, **options), functools.partial(own_batch, manager)
    )
    assert_close(
        weights(ours), weights(program(lambda net: net, lambda step: batch(step, range(2))))
    )


def test_a_layer_that_is_unfrozen_after_wrap_ddp_is_averaged(manager):
    def program(wrap, data):
        (net := Net()).blocks.requires_grad_(False)
        train(model := wrap(net), optimizer := torch.optim.AdamW(net.parameters()), data, 2)
        net.blocks.requires_grad_(True)
        train(model, optimizer, data, 8, skip=1)  # AdamW would decay a block that got zeros.
        return model

    assert_as_one_process(manager, program, "ddp")


def test_so_is_one_that_takes_the_place_of_all_others(manager):
    def program(wrap, data):
        (net := Net()).stem.requires_grad_(False)
        train(model := wrap(net), optimizer := sgd(net), data, 2)
        net.requires_grad_(False).stem.requires_grad_(True)
        train(model, optimizer, data, 12)
        return model

    assert_as_one_process(manager, program, "ddp")


@pytest.mark.parametrize("after_forward", [False, True])
def test_continue_in_the_last_iteration_of_accumulate_keeps_the_earlier_batches(
    manager, after_forward
):
    model, plain = wrapped(manager, "ddp"), Net()
    batches = [own_batch(manager, step) for step in range(3)]
    for index, (x, scale) in enumerate(manager.accumulate(model, batches, weight=len)):
        loss = model(x) if index < 2 or after_forward else None
        if index < 2:
            (loss * scale).backward()
    sum(plain(batch(step, range(2))) / 3 for step in range(2)).backward()
    assert_close([p.grad.cpu() for p in model.parameters()], [p.grad for p in plain.parameters()])


@pytest.mark.parametrize("early", [False, True], ids=["after wrapping", "before wrapping"])
def test_a_gradient_hook_runs_under_fsdp_until_it_is_removed(manager, early):
    def program(wrap, data):
        net = Net()
        model = net if early else wrap(net)
        handles = [
            p.register_hook(torch.zeros_like) for p in (net.stem.weight, net.blocks[1].up.bias)
        ]
        train(model := wrap(net) if early else model, optimizer := sgd(net), data, 2)
        handles[0].remove()
        train(model, optimizer, data, 1)
        return model

    assert_as_one_process(manager, program, "fsdp")


@pytest.mark.parametrize("set_to_none", [True, False])
def test_zero_grad_after_forward_reaches_the_shards(manager, set_to_none):
    def program(wrap, data):
        optimizer = sgd(model := wrap(Net()))
        for step in range(3):
            loss = model(data(step))
            model.zero_grad(set_to_none)
            loss.backward()
            optimizer.step()
        model(data(0))
        optimizer.step()  # On the same gradients.
        return model

    assert_as_one_process(manager, program, "fsdp")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("how", ["optimizer", "model", "model after forward", "one optimizer"])
@pytest.mark.parametrize("reduce_dtype", [None, torch.float64])
def test_zero_grad_drops_what_no_sync_holds_back(manager, set_to_none, how, reduce_dtype):
    def program(wrap, data):
        model = wrap(Net().float())
        optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.1, foreach=True)
        owner = {"optimizer": optimizer, "one optimizer": sgd(model.blocks[1])}.get(how, model)
        for step in range(2):
            with manager.no_sync(model):
                model(data(step).float()).backward()
                if how == "model after forward":
                    model(data(0).float())
                owner.zero_grad(set_to_none)
                model(data(step + 2).float(), skip=0).backward()
            model(data(step + 4).float(), skip=0).backward()
            optimizer.step()
        return model

    policy = MixedPrecisionPolicy(torch.float32, reduce_dtype)
    assert_as_one_process(manager, program, "fsdp", mp_policy=policy)


def test_so_does_the_models_while_fsdp_keeps_its_copies_after_backward(manager):
    def program(wrap, data):
        optimizer = sgd(model := wrap(Net().float()))
        reshards = getattr(model, "set_reshard_after_backward", bool)
        with manager.no_sync(model):
            reshards(False)
            model(data(0).float()).backward()
            model.zero_grad()
        reshards(True)
        train(model, optimizer, lambda step: data(1).float(), 1)
        return model

    policy = MixedPrecisionPolicy(torch.float32, torch.float64)
    assert_as_one_process(manager, program, "fsdp", mp_policy=policy)


@pytest.mark.parametrize("in_parts", [False, True])
def test_or_what_awaits_the_all_reduce_between_replicas(manager, in_parts):
    model = wrapped(manager, "fsdp", mesh=manager.device_mesh(replica=2, shard=1))
    optimizer, plain = sgd(model), Net()
    model.set_requires_all_reduce(False)
    model(own_batch(manager, 1)).backward()
    for each in [torch.optim.SGD([p]) for p in model.parameters()] if in_parts else [optimizer]:
        each.zero_grad()
    model.set_requires_all_reduce(True)
    train(model, optimizer, functools.partial(own_batch, manager), 1)
    train(plain, sgd(plain), lambda step: batch(step, range(2)), 1)
    assert_close(weights(model), weights(plain))


def test_but_not_for_another_models_zero_grad_while_it_is_frozen(manager):
    model = wrapped(manager, "fsdp", mesh=manager.device_mesh(replica=2, shard=1))
    optimizer, plain = sgd(model), Net()
    model.set_requires_all_reduce(False)
    model(own_batch(manager, 1)).backward()
    model.requires_grad_(False)
    Net().zero_grad()
    model.requires_grad_(True).set_requires_all_reduce(True)
    model(own_batch(manager, 0)).backward()
    optimizer.step()
    sum(plain(batch(step, range(2))) for step in range(2)).backward()
    sgd(plain).step()
    assert_close(weights(model), weights(plain))


def test_part_of_what_is_held_back_in_another_dtype_can_be_cleared(manager):
    def program(wrap, data):
        optimizer = sgd(model := wrap(Net().float()))
        with manager.no_sync(model):
            model(data(0).float()).backward()
        torch.optim.SGD([model.stem.bias]).zero_grad()
        model(data(1).float()).backward()
        optimizer.step()
        return model

    policy = MixedPrecisionPolicy(torch.float32, torch.float64)
    assert_as_one_process(manager, program, "fsdp", mp_policy=policy)


def test_ranks_may_use_other_parameters_where_fsdp_reduces_the_unused_too(manager):
    model, plain = wrapped(manager, "fsdp"), Net()
    if not hasattr(model, "set_reduce_scatter_unused_params"):
        pytest.skip("this torch cannot reduce unused parameters")
    model.set_reduce_scatter_unused_params(True)
    train(model, sgd(model), functools.partial(own_batch, manager), 1, head=manager.rank)
    sum(plain(batch(0, [rank]), head=rank) / 2 for rank in range(2)).backward()
    sgd(plain).step()
    assert_close(weights(model), weights(plain))


def test_whole_copies_follow_a_step_and_pass_on_requires_grad(manager):
    def program(wrap, data):
        optimizer = sgd(model := wrap(Net()))
        for step in range(3):
            model(data(step)).backward()
            with torch.no_grad():
                model(data(step))
                optimizer.step()
                model.zero_grad()
                model(data(step))
            model.stem.requires_grad_(step == 1)
        return model

    assert_as_one_process(manager, program, "fsdp", reshard_after_forward=False)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_norm_has_each_ranks_own_parameters_and_replicas_once(manager, kind):
    net = Net().to(manager.device)
    net.own = nn.ParameterList(torch.ones(1).double().to(manager.device) for _ in range(2))
    expert, by_hand = net.own
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["own.0", "own.1"])
    options = {"ignored_params": set(net.own)} if kind == "fsdp" else {}
    (model := wrapped(manager, kind, net, **options))(own_batch(manager)).backward()
    (expert * (3 + manager.rank) + by_hand * 2).backward()
    (plain := Net())(batch(0, range(2))).backward()
    shared = nn.utils.get_total_norm([p.grad for p in plain.parameters()])
    expected = (shared**2 + 3**2 + 4**2 + 2**2).sqrt()
    assert_close(manager.clip_grad_norm_(model, 1.0).cpu(), expected)
    assert_close(expert.grad.cpu()[0], (3 + manager.rank) / (expected + 1e-6))


def test_an_evaluation_under_fsdp_is_the_same_after_a_save_and_a_load(manager, tmp_path):
    layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double()
    model, x = manager.wrap_fsdp(layers.to(manager.device)), batch(9, [0], manager.device)
    train(lambda x: model(x).tanh().sum(), sgd(model), functools.partial(own_batch, manager), 3)
    with torch.inference_mode():
        before = model.eval()(x)
    manager.load_checkpoint(manager.save_checkpoint(tmp_path, {"m": model}), {"m": model})
    with torch.no_grad():
        assert_close(model(x), before)


def test_a_sparse_gradient_stays_sparse(manager, device):
    if device.type == "sim":
        pytest.skip("the simulator has no sparse tensors")
    table = nn.Embedding(3, 1, sparse=True).requires_grad_(False)
    model = wrapped(manager, "ddp", nn.Sequential(table, last := nn.Linear(1, 1)))
    table.requires_grad_(True)
    model(torch.tensor([manager.rank]).to(manager.device)).sum().backward()
    assert table.weight.grad.is_sparse
    assert_close(table.weight.grad.to_dense(), torch.cat([last.weight / 2] * 2 + [last.weight * 0]))
