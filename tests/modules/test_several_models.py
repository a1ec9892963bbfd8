"""Two models on one group: torch pairs their collectives by order alone."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from runtime_manager import DistributedRuntime, MismatchError
from tests.comm.jobs import on_each_backend
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow


@on_each_backend(2)
@pytest.mark.parametrize("unused", [False, True])
def test_opposite_orders_are_a_mismatch(manager, backend, unused):
    backward_in_opposite_orders(manager, [unused] * 2)


# One rank makes one more all-reduce, so an accelerator could not finish, and its job would fail.
@on_each_backend(2, accelerators=False)
def test_so_are_models_with_different_settings(manager, backend):
    backward_in_opposite_orders(manager, [True, False])


@on_each_backend(2)
def test_so_is_a_model_that_got_its_hook_before_the_second_came(manager, backend):
    backward_in_opposite_orders(manager, [False] * 2, allreduce_hook)


def backward_in_opposite_orders(manager, unused, hook=None):
    models = [nn.Linear(1, 1, bias=False).to(manager.device) for _ in unused]
    x = torch.ones(1, device=manager.device)
    wrapped = []
    for model, flag in zip(models, unused, strict=True):
        wrapped.append(manager.wrap_ddp(model, find_unused_parameters=flag))
        if hook:
            wrapped[-1].register_comm_hook(None, hook)
    with pytest.raises(MismatchError, match=r"(?s)model 1.*model 2"):
        wrapped[manager.rank](x).sum().backward()


@on_each_backend(2)
def test_so_are_forwards_that_would_swap_buffers(manager, backend):
    models = [manager.wrap_ddp(network(seed, manager.device)) for seed in range(2)]
    x = batch(0, 0, manager.device)
    with pytest.raises(MismatchError, match=r"(?s)buffer broadcast of model 1.*model 2"):
        models[manager.rank](x)
    assert [model.module.seed for model in models] == [0, 1]
    assert b"runtime_manager" not in pickle.dumps(models[0])
    copy.deepcopy(models[0])(x)
    with torch.no_grad():
        models[1](x)
        if manager.is_main:  # Only the first forward of an evaluation broadcasts.
            models[1](x)


@on_each_backend(2)
@pytest.mark.parametrize("backward", [False, True])
def test_so_are_fsdp_models(manager, backend, backward):
    models = [manager.wrap_fsdp(network(seed, manager.device)) for seed in range(2)]
    x = batch(0, 0, manager.device)
    losses = [model(x).sum() for model in models if backward]
    with pytest.raises(MismatchError, match=r"(?s)FSDP model \d.*FSDP model \d"):
        losses[manager.rank].backward() if backward else models[manager.rank](x)


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
@pytest.mark.parametrize("backward", [False, True])
def test_so_are_fsdp_units_on_several_meshes(manager, backward):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp._fully_shard import _fsdp_common

    if not hasattr(_fsdp_common, "ShardPlacementResult"):
        pytest.skip("this torch has one mesh for each unit")
    other = _fsdp_common.FSDPMeshInfo(DeviceMesh.from_group(dist.new_group(), "cpu"), 0)

    def biases_apart(parameter):
        return _fsdp_common.ShardPlacementResult(None, other) if parameter.ndim == 1 else None

    models = [
        manager.wrap_fsdp(network(seed, "cpu"), shard_placement_fn=biases_apart)
        for seed in range(2)
    ]
    assert len(models[0]._get_fsdp_state()._fsdp_param_groups) == 2
    x = batch(0, 0, "cpu")
    losses = [model(x).sum() for model in models if backward]
    with pytest.raises(MismatchError, match=r"(?s)FSDP model \d.*FSDP model \d"):
        losses[manager.rank].backward() if backward else models[manager.rank](x)


@on_each_backend(2)
def test_healthy_fsdp_models_match_one_process(manager, backend):
    def train(first, second, ranks):
        ways = [second, lambda x: checkpoint(second, x, use_reentrant=False)]
        ways += [torch.compile(second, backend="eager")] * (backend == "shared")
        for step, way in enumerate(ways):
            x = torch.cat([batch(rank, step, manager.device) for rank in ranks])
            way(first(x)).square().mean().backward()
            update(first, second)

    plain = [network(seed, manager.device) for seed in range(2)]
    ours = [manager.wrap_fsdp(copy.deepcopy(model), blocks=nn.Linear) for model in plain]
    train(*plain, range(2))
    train(*ours, [manager.rank])
    x = batch(0, 0, manager.device)
    whole = manager.wrap_fsdp(network(2, manager.device), reshard_after_forward=False)
    with torch.no_grad():
        assert_close([model(x) for model in ours], [model(x) for model in plain])
        for _ in range(1 + manager.rank):  # Only the first gathers the weights.
            whole(x)
    manager.barrier()


def network(seed, device):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model.register_buffer("seed", torch.tensor(seed))
    return model.double().to(device)


def batch(rank, step, device):
    generator = torch.Generator().manual_seed(10 * rank + step)
    return torch.randn(4, 3, generator=generator).double().to(device)


def update(*models):
    with torch.no_grad():
        for model in models:
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
            model.zero_grad()


def adversarial(first, second, data):
    for step in range(3):
        second(first.module(data(step)).detach()).square().mean().backward()
        update(second)
        second(first(data(step))).mean().backward()
        update(first, second)


def accumulating(first, second, data):
    for step in range(2):
        with first.no_sync():
            second(first(data(step))).mean().backward()
        with second.no_sync():
            second(first(data(step + 1))).mean().backward()
        (first(data(step)) * second(data(step))).mean().backward()
        update(first, second)


def joining_in_turn(first, second, data):
    for model, divide in [(first, True), (second, False)]:
        with model.join(divide_by_initial_world_size=divide):
            for step in range(1 + 2 * dist.get_rank()):
                model(data(step)).square().mean().backward()
                update(model)


def joining_together(first, second, data):
    with Join([first, second]):
        for step in range(1 + 2 * dist.get_rank()):
            for model in (first, second):
                model(data(step)).square().mean().backward()
                update(model)


def with_a_hook(first, second, data):
    calls = []

    def hook(state, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    second.register_comm_hook(None, hook)
    adversarial(first, second, data)
    assert calls


def compiled(first, second, data):
    both = [torch.compile(model, backend="eager") for model in (first, second)]
    for step in range(2):
        both[1](both[0](data(step))).mean().backward()
        update(first, second)


def trained(wrap, train, rank, device, **options):
    first = wrap(network(0, device), **options)
    first(batch(rank, 0, device)).sum().backward()  # It has run before the second comes.
    update(first)
    second = wrap(network(1, device), **options)
    train(first, second, lambda step: batch(rank, step, device))
    return [parameter.cpu() for model in (first, second) for parameter in model.parameters()]


@on_each_backend(2)
def test_healthy_jobs_match_plain_ddp(manager, backend):
    plain, unused = {}, {"find_unused_parameters": True}
    small = {"bucket_cap_mb": 1e-5, "gradient_as_bucket_view": True}
    cases = [
        (train, options)
        for train in (adversarial, accumulating, joining_in_turn, joining_together, with_a_hook)
        for options in (plain, unused, small)
    ]
    cases += [(adversarial, {"static_graph": True})] + [(compiled, plain)] * (backend != "sim")
    for train, options in cases:
        ours, theirs = (
            trained(wrap, train, manager.rank, manager.device, **options)
            for wrap in (manager.wrap_ddp, DistributedDataParallel)
        )
        assert_close(ours, theirs, msg=f"{train.__name__} with {options}")


def train_after_shutdown(shared_memory):
    def train(models):
        adversarial(*models, lambda step: batch(dist.get_rank(), step, "cpu"))
        return [parameter for model in models for parameter in model.parameters()]

    dist.init_process_group("gloo")
    with DistributedRuntime(device="cpu", shared_memory=shared_memory) as manager:
        ours = [manager.wrap_ddp(network(seed, "cpu")) for seed in range(2)]
    expected = train([DistributedDataParallel(network(seed, "cpu")) for seed in range(2)])
    gc.collect()  # torch's own DDP can deadlock if it is freed after its group is destroyed.
    assert_close(train(ours), expected)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("shared_memory", [True, False], ids=["shared", "gloo"])
def test_models_outlive_the_run_on_an_adopted_group(ranks, shared_memory):
    assert (
        values(ranks.run(train_after_shutdown, shared_memory, nproc=2, quick_exit=True))
        == [None] * 2
    )
