"""What only a GPU can show. The collectives' values and gradients are in `collectives/`."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime
from runtime_manager.errors import (
    CollectiveTimeoutError,
    PeerError,
    ReducedPrecisionWarning,
    StartupError,
)
from tests.modules.models import Block, assert_same, build, copy_reference, in_double, tensors
from tests.modules.test_fsdp import BATCHES, CLOSE, adam, train, trained_alone
from tests.watchdog.faults import assert_blamed, values

pytestmark = pytest.mark.gpu

DEADLINE = 120.0


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


def job(name, world_size, *marks, **config):
    marker = pytest.mark.distributed(world_size, config={"timeout": 60, **config})
    return pytest.param(name, id=name, marks=[marker, *marks])


NCCL = [job("1-nccl", 1), job("2-nccl", 2, gpus(2))]
SHARED_GPU = job("2-gloo-one-gpu", 2, device="cuda:0", backend="gloo")
on_nccl = pytest.mark.parametrize("kind", NCCL)
on_any_backend = pytest.mark.parametrize("kind", [*NCCL, SHARED_GPU])


def contexts():
    """The GPUs on which this process holds a context."""
    indices = range(torch.cuda.device_count())
    return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]


# Start


@on_nccl
def test_start_binds_this_ranks_device(manager, kind):
    device = torch.device("cuda", manager.local_rank)
    assert manager.backend == dist.get_backend() == "nccl"
    assert manager.device == manager.collective_device == device
    assert manager.process_group.bound_device_id is None
    assert torch.cuda.current_device() == device.index
    ones = torch.ones(2, device=device)
    dist.all_reduce(ones)
    assert ones.tolist() == [manager.world_size] * 2


def start_twice(adopt, file):
    manager, totals = DistributedRuntime(), []
    if adopt:
        identity = {"rank": manager.rank, "world_size": manager.world_size}
        dist.init_process_group(init_method=file.as_uri(), **identity)
    for _ in range(2):
        with manager:
            assert manager.backend == "nccl" and manager.collective_device == manager.device
            totals.append(manager.all_reduce(torch.ones((), device=manager.device)).item())
        assert dist.is_initialized() == adopt
    if adopt:
        dist.destroy_process_group()
    return totals, contexts()


@pytest.mark.parametrize("adopt", [False, True], ids=["ours", "adopted"])
@pytest.mark.parametrize("nproc", [1, pytest.param(2, marks=gpus(2))])
def test_restart(ranks, nproc, adopt, tmp_path):
    found = values(ranks.run(start_twice, adopt, tmp_path / "store", nproc=nproc, timeout=DEADLINE))
    assert found == [([nproc] * 2, [rank]) for rank in range(nproc)]


def share_a_gpu():
    with pytest.raises(StartupError, match=r'(?s)on one GPU.*backend="gloo"'):
        DistributedRuntime(device="cuda:0").start()
    return DistributedRuntime().is_running or dist.is_initialized()


def test_two_nccl_ranks_on_one_gpu_are_refused(ranks):
    assert values(ranks.run(share_a_gpu, nproc=2, timeout=DEADLINE)) == [False, False]


@gpus(4)
@pytest.mark.distributed(world_size=4, config={"timeout": 30})
def test_a_mesh_after_a_group_of_some_ranks(manager):
    # Torch names a split of NCCL by how many groups a rank is in, which now differs.
    manager.new_group([0, 1])
    manager.device_mesh(dp=2, tp=2)
    mine = torch.tensor([manager.rank], device=manager.device)
    assert manager.group("dp").all_gather(mine).tolist() == [manager.rank % 2, manager.rank % 2 + 2]


# Contexts and synchronisation


def look_without_starting():
    manager = DistributedRuntime(seed=0, precision="fp32")
    assert manager.backend == "nccl" and str(manager.device) in manager.describe()
    assert not torch.cuda.is_initialized()
    if (child := os.fork()) == 0:  # Once the driver has started, a child cannot use it.
        try:
            os._exit(int(torch.zeros((), device=manager.device).item()))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], contexts()


def test_constructing_and_describing_leave_cuda_alone(ranks):
    assert values(ranks.run(look_without_starting, nproc=1, timeout=DEADLINE)) == [(0, [])]


@on_any_backend
def test_only_this_ranks_gpu_is_touched(manager, kind):
    manager.barrier()
    mine = {"gpu": torch.tensor([manager.rank], device=manager.device), "cpu": torch.ones(1)}
    gathered = manager.all_gather_object(mine)
    assert [each["gpu"].item() for each in gathered] == list(range(manager.world_size))
    on_main = manager.gather_object(mine) or []
    sent = manager.broadcast(mine), manager.scatter([mine] * manager.world_size)
    for each in (*gathered, *on_main, *sent, manager.run_on_main(lambda: mine)):
        assert each["gpu"].device == manager.device and each["cpu"].is_cpu
    assert contexts() == [manager.device.index]


def exercise(manager, x):
    """Every kind of call that has no reason to wait for the GPU."""
    results = [manager.all_reduce(x, op) for op in ("sum", "mean", "max", "product")]
    results += [
        manager.all_reduce({"x": x, "count": 1}, "mean", weight=2)["x"],
        manager.reduce(x),
        manager.broadcast(x),
        manager.all_gather(x[: manager.rank + 1]),
        manager.gather(x),
        manager.reduce_scatter(x),
        manager.scatter([x] * manager.world_size),
        *manager.all_to_all([x] * manager.world_size),
    ]
    sum(result.sum() for result in results).backward()
    manager.all_reduce(x.detach().clone(), inplace=True)
    assert manager.all_gather_object(manager.rank) == list(range(manager.world_size))
    assert manager.sync_all(True) and not manager.should_stop()


@on_nccl
def test_checks_never_wait_for_the_gpu_and_a_barrier_does(manager, kind):
    x = torch.ones(8, device=manager.device, requires_grad=True)
    for _ in range(2):  # Connecting, loading kernels and allocating may all wait.
        exercise(manager, x)
    manager.barrier()

    # The debug mode names the line, but sees only torch's own waits. A busy GPU shows any.
    torch.cuda._sleep(5 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        exercise(manager, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()
    manager.barrier()
    assert busy.query()


@on_any_backend
def test_collectives_are_ordered_on_the_current_stream(manager, kind):
    size = manager.world_size
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2):  # The first round connects, which may wait for the GPU.
            x = torch.zeros(2**20, device=manager.device)
            torch.cuda._sleep(5 * 10**8 * (manager.rank + 1))
            x.fill_(value)
            total, everyone = manager.all_reduce(x), manager.all_gather(x)
            assert total.eq(value * size).all() and everyone.eq(value).all()


# Modules


@on_any_backend
@pytest.mark.parametrize("init", [None, copy_reference], ids=["loaded", "init"])
def test_placement_from_meta(manager, kind, init):
    model = build(meta=init is not None or not manager.is_main)
    before = tensors(model)
    manager.place_module(model, init=init)
    assert all(tensor is before[name] for name, tensor in tensors(model).items())
    assert model.head.weight is model.embedding.weight and model.head.scale is model.scale
    assert_same(model, build().to(manager.device))
    assert contexts() == [manager.device.index]


@on_any_backend
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layer_from_meta_is_ready_for_cudnn(manager, kind):
    def make():
        return nn.GRU(3, 4, dtype=torch.float64)

    model = manager.place_module(build(make, meta=not manager.is_main))
    x = torch.ones(5, 3, dtype=torch.float64)
    torch.testing.assert_close(model(manager.to_device(x))[0].cpu(), build(make)(x)[0])


def assert_trains_like_one_cpu_process(manager, model):
    train(model, adam(model), manager.to_device(BATCHES), manager.shard)
    assert_same(manager.unwrap(model), trained_alone(BATCHES).to(manager.device), **CLOSE)
    assert contexts() == [manager.device.index]


@on_any_backend
def test_ddp(manager, kind):
    ddp = manager.wrap_ddp(manager.place_module(in_double(meta=not manager.is_main)))
    assert_trains_like_one_cpu_process(manager, ddp)


@on_nccl
def test_fsdp(manager, kind):
    model = manager.wrap_fsdp(in_double(meta=not manager.is_main), blocks=[Block])
    assert model.head.weight is model.embedding.weight
    assert_same(model, in_double().to(manager.device))
    assert_trains_like_one_cpu_process(manager, model)


# Precision


@pytest.mark.distributed(world_size=1)
def test_the_probe_sees_tf32_on_and_then_pinned_off(manager):
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        pytest.skip("NVIDIA_TF32_OVERRIDE forbids TF32")
    torch.set_float32_matmul_precision("high")
    assert manager.is_reduced_precision()
    with pytest.warns(ReducedPrecisionWarning):
        manager.warn_if_reduced_precision()
    with manager.pinned_fp32(), torch.autocast("cuda"):
        assert not manager.is_reduced_precision()
    assert manager.is_reduced_precision()
    manager.pin_fp32()
    assert not manager.is_reduced_precision()


# Failures


def fail(fault):
    time.sleep(1)  # For rank 0 to be waiting.
    if fault == "raises":
        raise KeyError("on purpose")
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "late":
        time.sleep(20)


def wait_on_nccl(fault, place):
    """Rank 0 takes one step more than rank 1."""
    with DistributedRuntime(timeout=10 if fault == "late" else 600) as manager:
        ddp = manager.wrap_ddp(manager.place_module(nn.Linear(2, 2)))
        x = torch.ones(2, device=manager.device)
        for step in range(4):  # DDP regroups its buckets in the second, and waits to do so.
            if step == 3 and manager.rank == 1:
                return fail(fault)
            ddp(x).sum().backward()
            if place == "item":
                ddp.module.bias.grad.sum().item()
            elif place == "barrier":
                manager.barrier()


@gpus(2)
@pytest.mark.parametrize("place", ["item", "barrier", "shutdown"])
@pytest.mark.parametrize("fault", ["raises", "killed", "leaves", "late"])
def test_a_peer_fails_while_this_rank_waits_on_nccl(ranks, fault, place):
    waiter, _ = ranks.run(wait_on_nccl, fault, place, nproc=2, timeout=DEADLINE)
    kind = CollectiveTimeoutError if fault == "late" else PeerError
    assert_blamed([waiter], kind, 1, "on purpose" if fault == "raises" else "")
