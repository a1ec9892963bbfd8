import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from runtime_manager import DistributedRuntime, MismatchError, PlacementError
from tests.devices import CPU, GPU, SIM, on_every_device, runs_on

cpu = {"device": "cpu"}


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 300), nn.Tanh(), nn.Linear(300, 2)).double()


def batch(rank, step=0):
    return torch.randn(5, 4, generator=torch.Generator().manual_seed(rank * 9 + step)).double()


def noting_hook(calls, bucket):
    calls.append(1)
    return allreduce_hook(None, bucket)


def train(module, batches):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    for inputs in batches:
        optimizer.zero_grad()
        module(inputs.to(next(module.parameters()).device)).square().mean().backward()
        optimizer.step()
    return [parameter.cpu() for parameter in module.parameters()]


@pytest.mark.slow
@on_every_device
@pytest.mark.distributed(world_size=[1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.001}, {"static_graph": True}],
    ids=["plain", "views", "static"],
)
def test_training_matches_one_process(manager, options):
    ddp = manager.wrap_ddp(model(manager.rank).to(manager.device), **options)
    assert type(ddp) is DistributedDataParallel
    whole = [torch.cat([batch(r, step) for r in range(manager.world_size)]) for step in range(3)]
    mine = [batch(manager.rank, step) for step in range(3)]
    torch.testing.assert_close(train(ddp, mine), train(model(), whole))


@runs_on(CPU.on(hosts=2), SIM.on(hosts=2), GPU.on(hosts=2))
@pytest.mark.distributed(world_size=4)
def test_training_on_two_hosts_matches_one_process(manager):
    ddp = manager.wrap_ddp(manager.place_module(model(manager.rank)))
    whole = [torch.cat([batch(rank, step) for rank in range(4)]) for step in range(3)]
    mine = [batch(manager.rank, step) for step in range(3)]
    assert manager.num_nodes == 2
    torch.testing.assert_close(train(ddp, mine), train(model(), whole))


@pytest.mark.distributed(world_size=2, config=cpu)
def test_the_users_hook_wins_even_after_a_step(manager):
    ddp, states = manager.wrap_ddp(model()), []
    train(ddp, [batch(manager.rank)])
    ddp.register_comm_hook(states, noting_hook)
    weight = train(ddp, [batch(manager.rank)])[0].detach()
    assert states == [1]
    assert torch.equal(weight, manager.broadcast(weight))
    with pytest.raises(RuntimeError, match="once"):
        ddp.register_comm_hook(None, allreduce_hook)


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_a_copy_is_a_plain_ddp(manager):
    ddp = manager.wrap_ddp(model().to(manager.device))
    for twin in (copy.deepcopy(ddp), pickle.loads(pickle.dumps(ddp))):
        calls = []
        twin.register_comm_hook(calls, noting_hook)
        train(twin, [batch(manager.rank)])
        assert calls == [1]


LOAD_WITH_TORCH_ALONE = """
import sys, torch, torch.distributed as dist
sys.modules["runtime_manager"] = None
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for path in sys.argv[1:]:
    ddp = torch.load(path, weights_only=False)
    ddp(torch.ones(4).double()).sum().backward()
    print(ddp.module[2].bias.grad.tolist())
"""


def save_models(manager, paths):
    first = manager.wrap_ddp(model())
    second = manager.wrap_ddp(model(), find_unused_parameters=True)
    first.register_comm_hook([], noting_hook)
    train(first, [batch(manager.rank)])
    first.zero_grad()
    if manager.is_main:
        for ddp, path in zip((first, second, copy.deepcopy(first)), paths, strict=True):
            torch.save(ddp, path)


@pytest.mark.slow
def test_a_saved_model_loads_with_torch_alone(ranks, tmp_path, quick_start, monkeypatch):
    def run(paths):
        with DistributedRuntime(cpu) as manager:
            save_models(manager, paths)

    paths = [tmp_path / name for name in ("first.pt", "second.pt", "copy.pt")]
    for outcome in ranks.run(run, paths, nproc=2, timeout=60):
        assert outcome.returned, outcome.traceback
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-c", LOAD_WITH_TORCH_ALONE, *paths]
    assert subprocess.check_output(command, text=True, timeout=120).count("[1.0, 1.0]") == 3


@on_every_device
@pytest.mark.distributed(world_size=3)
@pytest.mark.parametrize("divide", [True, False])
def test_join_matches_plain_ddp(manager, divide):
    results = []
    for wrap in (manager.wrap_ddp, DistributedDataParallel):
        ddp = wrap(model().to(manager.device))
        with ddp.join(divide_by_initial_world_size=divide):
            results.append(train(ddp, [batch(manager.rank, s) for s in range(manager.rank * 2)]))
    torch.testing.assert_close(*results)


@pytest.mark.distributed(world_size=2, config=cpu)
@pytest.mark.parametrize("heads", [1, 3])
def test_sparse_and_unused_gradients_match_plain_ddp(manager, heads):
    class Partly(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(5, 4, sparse=True)
            self.heads = nn.ParameterList([torch.ones(4) for _ in range(heads)])

        def forward(self, index):
            return self.table(index) * self.heads[manager.rank % heads]

    results = []
    for wrap in (manager.wrap_ddp, DistributedDataParallel):
        torch.manual_seed(0)
        ddp = wrap(Partly(), find_unused_parameters=heads > 1)
        results.append(train(ddp, [torch.tensor([manager.rank, 3])] * 2))
    torch.testing.assert_close(*results)


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_in_a_sub_group(manager):
    if group := manager.new_group([1, 2]):
        ddp = manager.wrap_ddp(model(manager.rank).to(manager.device), group=group)
        expected = train(model(1), [torch.cat([batch(1), batch(2)])])
        torch.testing.assert_close(train(ddp, [batch(manager.rank)]), expected)


@pytest.mark.distributed(world_size=2, config=cpu)
def test_modules_that_cannot_be_wrapped(manager):
    with pytest.raises(PlacementError, match="place_module"):
        manager.wrap_ddp(nn.Linear(2, 2, device="meta" if manager.rank else "cpu"))
    module = nn.Linear(2, 2)
    module.register_buffer("scale", torch.ones(2, dtype=[torch.float32, torch.int32][manager.rank]))
    with pytest.raises(PlacementError, match="'scale' differs"):
        manager.wrap_ddp(module)


@pytest.mark.kernel
@pytest.mark.distributed(world_size=2, config=cpu)
def test_a_collective_against_a_backward_is_a_mismatch(manager):
    ddp = manager.wrap_ddp(model())
    with pytest.raises(MismatchError, match=r"(?s)barrier.*DDP's gradient"):
        ddp(batch(0)).sum().backward() if manager.rank else manager.barrier()


@pytest.mark.distributed(world_size=1, config=cpu)
def test_unwrap(manager):
    inner = model()
    wrapped = torch.compile(
        manager.wrap_ddp(torch.compile(inner, backend="eager")), backend="eager"
    )
    assert manager.unwrap(wrapped) is inner
    assert manager.unwrap(inner) is inner


@pytest.mark.distributed(world_size=2, config={**cpu, "timeout": 20})
def test_unused_parameters_beside_a_collective_in_the_model(manager):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.scale = nn.Linear(4, 4), nn.Parameter(torch.ones(()))
            self.auxiliary = nn.Linear(4, 90_000)

        def forward(self, x):
            extra = self.auxiliary(x).mean() if manager.is_main else 0
            return manager.local_group.all_gather(self.encoder(x)) * self.scale + extra

    results = []
    for wrap in (manager.wrap_ddp, DistributedDataParallel):
        torch.manual_seed(0)
        results.append(train(wrap(Branching(), find_unused_parameters=True), [torch.ones(2, 4)]))
    torch.testing.assert_close(*results)


@pytest.mark.distributed(world_size=2, config=cpu)
def test_a_group_and_a_mesh_must_have_the_same_ranks(manager):
    mesh = manager.device_mesh(dp=2, tp=1)
    for group, dimension in (("tp", "dp"), ("dp", "tp")):
        with pytest.raises(ValueError, match="group= and device_mesh= have different ranks"):
            manager.wrap_ddp(model(), group=group, device_mesh=mesh[dimension])
    manager.check_replicas(
        manager.wrap_ddp(model(manager.rank), group="dp", device_mesh=mesh["dp"])
    )


@pytest.mark.distributed(world_size=2, config=cpu)
def test_the_run_outlives_an_error_in_torchs_constructor(manager):
    with pytest.raises(ValueError, match="SyncBatchNorm layers only work with GPU"):
        manager.wrap_ddp(nn.SyncBatchNorm(2))
    with pytest.raises(ValueError, match="need to be set at the same time"):
        manager.wrap_ddp(model(), delay_all_reduce_named_params=[])
    with pytest.raises(PlacementError, match="Only 1D device mesh"):
        manager.wrap_ddp(model(), device_mesh=manager.device_mesh(a=1, b=2))
    module = model(manager.rank)
    with pytest.raises(MismatchError, match="rank 1: ValueError") as caught:
        manager.wrap_ddp(module, device_ids=[0] * manager.rank)
    assert caught.value.ranks == (1,)
    torch.testing.assert_close(module.state_dict(), model(manager.rank).state_dict())
    expected = train(model(), [torch.cat([batch(0), batch(1)])])
    torch.testing.assert_close(train(manager.wrap_ddp(module), [batch(manager.rank)]), expected)


@pytest.mark.distributed(world_size=2, config=cpu)
def test_the_run_outlives_an_error_in_fully_shard(manager):
    with pytest.raises(ValueError, match="reshard_after_forward"):
        manager.wrap_fsdp(model(), reshard_after_forward=3)
    with pytest.raises(MismatchError, match="rank 1: ValueError"):
        manager.wrap_fsdp(model(), shard_placement_fn=lambda _: int("x") if manager.rank else None)
    assert manager.all_reduce(1) == 2


@pytest.mark.distributed(world_size=2, config=cpu)
def test_parameters_in_different_memory_formats_are_refused(manager):
    layout = [torch.contiguous_format, torch.channels_last][manager.rank]
    with pytest.raises(PlacementError, match=r"(?s)'weight' differs.*strides"):
        manager.wrap_ddp(nn.Conv2d(2, 2, 2).to(memory_format=layout))


class Logged(torch.Tensor):
    """A subclass that sees every operation, and has memory of its own."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        with torch._C._DisableTorchDispatch():
            return func(*args, **(kwargs or {}))


@pytest.mark.distributed(world_size=2, config=cpu)
def test_a_subclass_with_its_own_memory_is_copied(manager):
    module = model()
    module.register_buffer("seen", torch.full((2,), manager.rank + 1.0).as_subclass(Logged))
    manager.wrap_ddp(module)
    assert module.seen.sum().item() == 2
