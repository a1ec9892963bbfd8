"""Steps that would be wrong in silence: each is an error on all ranks, which names the cause."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, DistributedRuntimeError
from tests.devices import on_every_device
from tests.step.models import Net, own_batch, sgd, train, wrapped

pytestmark = [pytest.mark.slow, on_every_device]

FAULTS = {}


def fault(*words):
    """The function gets a manager and a function of the step that gives this rank's batch."""
    return lambda function: FAULTS.setdefault(function.__name__, (function, words)) and function


def warmed_up(manager, data, kind, net=None, **options):
    """After these steps an accelerator's ranks compare only at the end of each pass."""
    model = wrapped(manager, kind, net, **options)
    train(model, optimizer := sgd(model), data, 3)
    return model, optimizer


@fault("without 'heads.0.weight'", "without 'heads.1.weight'", "same parameters")
def other_heads(manager, data):
    train(*warmed_up(manager, data, "fsdp"), data, 1, head=manager.rank)


@fault("'blocks.0'", "'blocks.1'", "same blocks")
def other_blocks(manager, data):
    train(*warmed_up(manager, data, "fsdp"), data, 1, skip=manager.rank)


@fault("'blocks.0'", "'blocks.1'")
def other_blocks_in_the_first_step(manager, data):
    train(model := wrapped(manager, "fsdp"), sgd(model), data, 1, skip=manager.rank)


@fault("'blocks.0'", "'blocks.1'")
def other_blocks_of_other_sizes(manager, data):
    train(*warmed_up(manager, data, "fsdp", Net((2, 4, 6))), data, 1, skip=manager.rank)


@fault("all-gather of 'blocks.", "same forwards")
def one_more_forward(manager, data):
    model, _ = warmed_up(manager, data, "fsdp")
    sum(model(data(step)) for step in range(1 + manager.rank)).backward()


@fault("rank 1", "FSDP model 1")
def one_more_evaluation_of_a_root_without_parameters(manager, data):
    model = manager.wrap_fsdp(nn.Sequential(nn.Linear(3, 3).double()), blocks=[nn.Linear])
    with torch.no_grad():
        for _ in range(4 + manager.rank):
            model(data(0))


@fault("different optimizer steps", "rank 1: ", "lr=[0.1]")
def shards_with_other_rates(manager, data):
    train(model := wrapped(manager, "fsdp"), sgd(model, 0.05 * (1 + manager.rank)), data, 10)


@fault("different optimizer steps", "sync_any")
def shards_of_which_one_skips_the_last_step(manager, data):
    model, optimizer = warmed_up(manager, data, "fsdp")
    model(data(0)).backward()
    manager.rank or optimizer.step()
    manager.full_state_dict(model)


@fault("'stem.weight'", "after wrap_fsdp")
def optimizer_before_fsdp(manager, data):
    optimizer = sgd(net := Net().to(manager.device))
    train(wrapped(manager, "fsdp", net), optimizer, data, 1)


@fault("whole copies of 'stem.weight'", "reshard()")
def optimizer_of_whole_copies(manager, data):
    (model := wrapped(manager, "fsdp"))(data(0))
    train(model, sgd(model), data, 1)


@fault("'stem.weight'", "outside no_sync")
def step_on_held_back_shards(manager, data):
    with manager.no_sync(model := wrapped(manager, "fsdp")):
        train(model, sgd(model), data, 1)


@fault("'extra'", "added after wrap_fsdp")
def parameter_added_after_fsdp(manager, data):
    model = wrapped(manager, "fsdp")
    model.extra = nn.Parameter(torch.ones(3, device=manager.device))
    train(model, sgd(model), lambda step: data(step) * model.extra, 10)


def scaled_copies(manager, data, through, then):
    model, optimizer = warmed_up(manager, data, "fsdp", reshard_after_forward=False)
    with torch.no_grad():
        model(data(0))
        for parameter in model.parameters():
            through(parameter).mul_(0.5)
    for _ in range(2 * (then == "step")):
        train(model, optimizer, data, 1)
        manager.barrier()
    then == "step" or manager.full_state_dict(model)


for name, through in {"copies": lambda p: p, "data": lambda p: p.data}.items():
    for then in ("export", "step"):
        function = functools.partial(scaled_copies, through=through, then=then)
        FAULTS[f"scaled_{name}_then_{then}"] = function, ("'stem.weight'", "reshard()")


@fault("'stem.weight'", "unwrapped module")
def unwrapped_from_the_start(manager, data):
    wrapped(manager, "ddp", net := Net())  # Nobody keeps the wrapper.
    train(net, sgd(net), data, 10)


def unwrapped_once(manager, data, earlier):
    train(model := wrapped(manager, "ddp"), optimizer := sgd(model), data, earlier)
    train(model.module, optimizer, data, 1)
    for step in range(9):
        train(model, optimizer, lambda _, step=step: data(step), 1)
        manager.barrier()  # So that no host runs ahead of its device.


for earlier in (1, 6, 7):
    function = functools.partial(unwrapped_once, earlier=earlier)
    FAULTS[f"unwrapped_after_{earlier}_steps"] = function, ("'stem.weight'", "unwrapped module")


@fault("'stem.weight'", "unwrapped module")
def averaging_by_hand_that_stops(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"))
    for step in range(10):
        model.module(data(step)).backward()
        manager.all_reduce([p.grad for p in model.parameters()], "mean", inplace=True)
        optimizer.step()
        optimizer.zero_grad()
    train(model.module, optimizer, data, 10)


@fault("'stem.weight'", "unwrapped module")
def unwrapped_before_local_steps(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    train(model.module, optimizer, data, 1)
    with model.no_sync():
        train(model, optimizer, data, 1)
    manager.full_state_dict(model)


def unwrapped_before_a_local_step(manager, data, earlier):
    train(model := wrapped(manager, "ddp"), optimizer := sgd(model), data, earlier)
    train(model.module, optimizer, data, 1)
    with model.no_sync():
        train(model, optimizer, data, 1)
    for _ in range(9):
        train(model, optimizer, data, 1)
        manager.barrier()


for earlier in (3, 5):
    function = functools.partial(unwrapped_before_a_local_step, earlier=earlier)
    FAULTS[f"unwrapped_and_local_after_{earlier}"] = function, ("unwrapped module",)


@fault("'stem.weight'", "a step that only some skip")
def one_skips_the_last_step_after_all_have_written(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    model(data(0)).backward()
    manager.rank and optimizer.step()
    manager.full_state_dict(model)


@fault("'stem.weight'")
def other_rates_between_two_local_adaptations(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    for rate in (0.05 * (1 + manager.rank), 0.05):
        before = copy.deepcopy(model.state_dict())
        with model.no_sync():
            train(model, optimizer, data, 1)
        model.load_state_dict(before)
        train(model, sgd(model, rate), data, 1)
    manager.full_state_dict(model)


@fault("'stem.weight'", "`break`")
def break_in_the_last_iteration(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    for index, (x, scale) in enumerate(manager.accumulate(model, [data(0), data(1)], weight=len)):
        if index:
            break
        (model(x) * scale).backward()
    optimizer.step()
    manager.full_state_dict(model)


@fault("'heads.1.bias', 'heads.1.weight'", "find_unused_parameters=True")
def unused_in_the_last_step(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    train(model, optimizer, data, 1, head=0)


@fault("'heads.1.bias', 'heads.1.weight'", "find_unused_parameters=True")
def unused_before_an_export(manager, data):
    model, _ = warmed_up(manager, data, "ddp")
    model(data(0), head=0).backward()
    manager.full_state_dict(model)


@fault("'stem.weight'", "converted after wrap_ddp")
def converted(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    train(model.float().double(), optimizer, data, 10)


@fault("'stem.weight'", "replaced or converted after wrap_ddp")
def assigned(manager, data):
    model, _ = warmed_up(manager, data, "ddp")
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    train(model, sgd(model), data, 10)


@fault("'stem.weight'")
def assigned_after_another_rate(manager, data):
    train(model := wrapped(manager, "ddp"), sgd(model, 0.05 * (1 + manager.rank)), data, 1)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    manager.full_state_dict(model)


@fault("'stem.weight'", "a learning rate that differs")
def replicas_with_other_rates(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"), 0.05 * (1 + manager.rank))
    for _ in range(10):
        train(model, optimizer, data, 1)
        manager.barrier()


@fault("'stem.weight'")
def updates_by_hand_that_are_not_averaged(manager, data):
    (model := wrapped(manager, "ddp")).module(data(0)).backward()
    for parameter in model.parameters():
        parameter.data -= 0.05 * parameter.grad
    manager.full_state_dict(model)


@fault("'weight'", "rank 1 of ranks 0-1")
def one_row_of_a_large_weight_in_bfloat16(manager, data):
    model = manager.wrap_ddp(nn.Embedding(3000, 10).bfloat16().to(manager.device))
    rows = torch.tensor([1500 + manager.rank]).to(manager.device)
    train(lambda x: model.module(x).sum(), sgd(model), lambda _: rows, 1)
    manager.full_state_dict(model)


@fault("'stem.weight'", "also at the end of an epoch")
def step_under_no_sync_at_the_end_of_an_epoch(manager, data):
    model, optimizer = warmed_up(manager, data, "ddp")
    with model.no_sync():
        model(data(0)).backward()
    optimizer.step()
    for _ in range(13):
        train(model, optimizer, data, 1)
        manager.barrier()


@fault("'stem.weight'", "unwrapped module")
def unwrapped_in_every_other_step(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"))
    for step in range(11):
        train(model.module if step % 2 else model, optimizer, data, 1)
        manager.barrier()


@fault("'stem.weight'", "unwrapped module")
def unwrapped_after_join(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"))
    with model.join():
        train(model, optimizer, data, 2)
    train(model.module, optimizer, data, 10)


@fault("'stem.weight'", "unwrapped module")
def unwrapped_in_a_closure(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"))
    for _ in range(10):
        optimizer.step(closure=lambda: model.module(data(0)).backward())
        optimizer.zero_grad()


@fault("'stem.weight'", "unwrapped module")
def unwrapped_and_then_one_rank_writes_another_weight(manager, data):
    train((model := wrapped(manager, "ddp")).module, sgd(model), data, 1)
    manager.rank or model.module.stem.bias.detach().zero_()
    manager.full_state_dict(model)


@fault("'stem.weight'", "unwrapped module")
def unwrapped_while_one_rank_skips_steps(manager, data):
    optimizer = sgd(model := wrapped(manager, "ddp"))
    for step in range(12):
        model.module(data(step)).backward()
        (manager.rank and step in (0, 4)) or optimizer.step()
        optimizer.zero_grad()
        manager.barrier()


@fault("different optimizer steps")
def shards_with_other_rates_in_tensors(manager, data):
    model = wrapped(manager, "fsdp")
    train(model, sgd(model, torch.tensor(0.05 * (1 + manager.rank))), data, 10)


@fault("'stem.weight'", "reshard()")
def moving_average_of_copies_in_bfloat16(manager, data):
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = wrapped(manager, "fsdp", reshard_after_forward=False, mp_policy=policy)
    with torch.no_grad():
        model(data(0))
        model.stem.weight.mul_(0.9999)
    manager.full_state_dict(model)


@fault("'weight'", "a tensor that the model has returned")
def output_in_which_fsdp_finds_no_tensor(manager, data):
    class Hiding(nn.Linear):
        def forward(self, x):
            return SimpleNamespace(loss=super().forward(x).sum())

    optimizer = sgd(model := manager.wrap_fsdp(Hiding(2, 2)))
    model(torch.ones(2, device=manager.device)).loss.backward()
    optimizer.step()


@fault("'stem.weight'", "holds back", "outside no_sync")
def step_before_the_all_reduce_between_replicas(manager, data):
    model = wrapped(manager, "fsdp", mesh=manager.device_mesh(replica=2, shard=1))
    model.set_requires_all_reduce(False)
    train(model, sgd(model), data, 1)


@fault("'stem.weight'", "Clear the whole block")
def clearing_part_of_what_awaits_that_all_reduce(manager, data):
    model = wrapped(manager, "fsdp", mesh=manager.device_mesh(replica=2, shard=1))
    model.set_requires_all_reduce(False)
    model(data(0)).backward()
    model.stem.zero_grad()
    model.set_requires_all_reduce(True)
    model(data(1)).backward()


@fault("'stem.weight'", "reshard()")
def moving_average_of_a_frozen_teacher(manager, data):
    teacher = wrapped(manager, "fsdp", Net().requires_grad_(False))
    for step in range(3):
        teacher(data(step))
        if step:
            teacher.stem.weight.data.mul_(0.99)
    manager.full_state_dict(teacher)


@fault("'stem.weight'", "reshard()")
def clamp_between_forward_and_backward(manager, data):
    model, optimizer = warmed_up(manager, data, "fsdp")
    for step in range(10):
        loss = model(data(step))
        model.stem.weight.data.clamp_(-0.1, 0.1)
        loss.backward()
        optimizer.step()
        manager.barrier()


def run(name):
    with DistributedRuntime(timeout=20) as manager:
        FAULTS[name][0](manager, functools.partial(own_batch, manager))
        manager.barrier()


@pytest.mark.parametrize("name", FAULTS)
def test_every_rank_is_told_the_cause(ranks, device, name):
    for outcome in ranks.run(device.wrap(run), name, nproc=2, quick_exit=True, print_errors=False):
        assert isinstance(outcome.error, DistributedRuntimeError), outcome.traceback or outcome
        assert all(word in str(outcome.error) for word in FAULTS[name][1]), outcome.error
        assert not (
            isinstance(outcome.error, CollectiveTimeoutError) and "timed out" in str(outcome.error)
        )


@pytest.mark.distributed(world_size=1)
def test_an_optimizer_from_before_fsdp_is_refused_on_one_rank_too(manager):
    with pytest.raises(DistributedRuntimeError, match="Make it after wrap_fsdp"):
        optimizer_before_fsdp(manager, functools.partial(own_batch, manager))


@pytest.mark.distributed(world_size=3)
def test_the_odd_rank_is_named_and_the_run_goes_on_once_the_replicas_are_equal(manager):
    model, optimizer = warmed_up(manager, data := functools.partial(own_batch, manager), "ddp")
    model(data(0)).backward()
    manager.rank == 1 or optimizer.step()
    with pytest.raises(DistributedRuntimeError, match="a step that only some skip") as caught:
        manager.full_state_dict(model)
    assert caught.value.ranks == (1,)
    manager.broadcast_parameters(model)
    optimizer.zero_grad()
    train(model, optimizer, data, 14)
    assert (manager.full_state_dict(model) is not None) == manager.is_main


def replica_groups_that_skip_other_blocks():
    with DistributedRuntime(timeout=20) as manager:
        data, mesh = functools.partial(own_batch, manager), manager.device_mesh(replica=2, shard=2)
        train(*warmed_up(manager, data, "fsdp", mesh=mesh), data, 1, skip=manager.rank // 2)
        manager.barrier()


def test_so_are_the_ranks_of_a_mesh_of_two_dimensions(ranks, device):
    job = device.wrap(replica_groups_that_skip_other_blocks)
    for outcome in ranks.run(job, nproc=4, quick_exit=True, print_errors=False):
        assert "all-reduce of 'blocks.0'" in str(outcome.error), outcome.traceback
