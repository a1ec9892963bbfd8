"""Wrapped models that are used after their run has been shut down."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close

from runtime_manager import DistributedRuntime, NotStartedError
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow


def network(manager, buffer=False):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    if buffer:
        model.register_buffer("count", torch.zeros(1))
    return model.to(manager.device)


def ddp_models(manager):
    """Of every way in which DDP communicates, but for buffers."""
    mesh, group = manager.device_mesh(dp=-1), manager.new_group(range(manager.world_size))
    options = [{}, {"find_unused_parameters": True}, {"static_graph": True}]
    options += [{"group": group}, {"device_mesh": mesh}]
    models = [manager.wrap_ddp(network(manager), **each) for each in options]
    if manager.world_size > 1:
        models.append(manager.wrap_ddp(network(manager)))
        models[-1].register_comm_hook(manager.process_group, allreduce_hook)
    late = network(manager)
    delay = {
        "delay_all_reduce_named_params": [("1.bias", late[1].bias)],
        "param_to_hook_all_reduce": late[0].weight,
    }
    return [*models, manager.wrap_ddp(late, **delay)]


def fsdp_models(manager):
    meshes = [None, manager.device_mesh(copies=-1, one=1), manager.device_mesh(single=1, shards=-1)]
    return [manager.wrap_fsdp(network(manager), blocks=nn.Linear, mesh=mesh) for mesh in meshes]


def step(model, x):
    model(x).sum().backward()


def use_after_shutdown(shared_memory):
    with DistributedRuntime(shared_memory=shared_memory, timeout=20) as manager:
        x, plain = torch.ones(2, device=manager.device), network(manager)
        # The first model of a group has no hook of ours, unless it has shared memory.
        alone = manager.wrap_ddp(network(manager), group=manager.new_group([0, 1]))
        replicated, sharded = [alone, *ddp_models(manager)], fsdp_models(manager)
        with_buffer = manager.wrap_ddp(network(manager, buffer=True))
        pending = [model(x).sum() for model in (replicated[1], sharded[0])]
        for model in replicated[2:] + sharded[1:]:
            step(model, x)

    def check():
        for model in replicated + sharded:
            with pytest.raises(NotStartedError, match="wrapped in a run"):
                step(model, x)
            assert len(model.state_dict()) == 4
        for model in replicated:
            with torch.no_grad():
                assert_close(model(x).cpu(), plain(x).cpu())
        for call in (lambda: with_buffer(x), with_buffer.join):
            with pytest.raises(NotStartedError), torch.no_grad():
                call()

    for loss in pending:
        with pytest.raises(NotStartedError):
            loss.backward()
    check()
    with manager:
        check()
        for model in (alone, sharded[0], sharded[2]):
            with pytest.raises(NotStartedError):
                manager.accumulate(model, [x], weight=len)
        with pytest.raises(NotStartedError):
            manager.full_state_dict(sharded[0])
        again = manager.wrap_ddp(manager.unwrap(alone))
        again.zero_grad()
        step(again, x * manager.rank)
        step(plain, x / 2)
        assert_close(again.module[0].weight.grad.cpu(), plain[0].weight.grad.cpu())


def test_they_raise_once_they_need_a_peer_and_the_new_run_goes_on(ranks, device):
    shared_memory = device.type == "cpu"
    outcomes = ranks.run(device.wrap(use_after_shutdown), shared_memory, nproc=2, quick_exit=True)
    assert values(outcomes) == [None] * 2


def train_alone_after_shutdown():
    with DistributedRuntime() as manager:
        x, plain = torch.ones(2, device=manager.device), network(manager)
        models = ddp_models(manager) + fsdp_models(manager)
        models.append(manager.wrap_ddp(network(manager, buffer=True)))
    for model in [plain, *models]:
        for _ in range(3):
            step(model, x)
        grad = next(model.parameters()).grad
        grad = grad.to_local() if hasattr(grad, "to_local") else grad
        assert_close(grad.cpu(), plain[0].weight.grad.cpu())


def test_one_rank_needs_no_peer(ranks, device):
    outcomes = ranks.run(device.wrap(train_alone_after_shutdown), nproc=1, quick_exit=True)
    assert values(outcomes) == [None]


def use_after_an_adopted_run():
    dist.init_process_group("gloo")
    x = torch.ones(2)
    with DistributedRuntime(device="cpu") as manager:
        adopted = [wrap(network(manager)) for wrap in (manager.wrap_ddp, manager.wrap_fsdp)]
        on_our_group = manager.wrap_ddp(network(manager), group=manager.new_group([0, 1]))
    for model in adopted:
        step(model, x)
    with pytest.raises(NotStartedError):
        step(on_our_group, x)
    dist.barrier()
    dist.destroy_process_group()
    with manager:
        for model in adopted:
            with pytest.raises(NotStartedError):
                step(model, x)
        manager.barrier()


def test_an_adopted_group_serves_until_its_owner_destroys_it(ranks):
    assert values(ranks.run(use_after_an_adopted_run, nproc=2, quick_exit=True)) == [None] * 2
