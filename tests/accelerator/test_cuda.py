"""What needs `torch.cuda`, and so a real GPU."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime, ReducedPrecisionWarning, StartupError
from tests.accelerator.jobs import DEADLINE
from tests.accelerator.test_costs import exercise
from tests.devices import GPU, runs_on, touched_devices
from tests.modules.models import assert_same, build, in_double
from tests.modules.test_fsdp import BATCHES, CLOSE, adam, my_share, train, trained_alone
from tests.watchdog.faults import values

pytestmark = pytest.mark.gpu

on_any_backend = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(name, marks=GPU.marker(2, config={"backend": name}))
        for name in ("nccl", "gloo")
    ],
)


def share_a_gpu():
    with pytest.raises(StartupError, match=r'(?s)on one GPU.*backend="gloo"'):
        DistributedRuntime(device="cuda:0").start()
    return DistributedRuntime().is_running or dist.is_initialized()


def test_two_nccl_ranks_on_one_gpu_are_refused(ranks):
    assert values(ranks.run(share_a_gpu, nproc=2, timeout=DEADLINE)) == [False, False]


def look_without_starting():
    manager = DistributedRuntime(seed=0, precision="fp32")
    assert manager.backend == "nccl" and str(manager.device) in manager.describe()
    assert not torch.cuda.is_initialized()
    if (child := os.fork()) == 0:  # Once the driver has started, a child cannot use it.
        try:
            os._exit(int(torch.zeros((), device=manager.device).item()))
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], touched_devices()


def test_constructing_and_describing_leave_cuda_alone(ranks):
    assert values(ranks.run(look_without_starting, nproc=1, timeout=DEADLINE)) == [(0, [])]


@runs_on(GPU)
@pytest.mark.distributed(world_size=[1, 2])
def test_checks_never_wait_for_the_gpu_and_a_barrier_does(manager):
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
def test_collectives_are_ordered_on_the_current_stream(manager, backend):
    size = manager.world_size
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2):  # The first round connects, which may wait for the GPU.
            x = torch.zeros(2**20, device=manager.device)
            torch.cuda._sleep(5 * 10**8 * (manager.rank + 1))
            x.fill_(value)
            total, everyone = manager.all_reduce(x), manager.all_gather(x)
            assert total.eq(value * size).all() and everyone.eq(value).all()


@on_any_backend
@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_layer_from_meta_is_ready_for_cudnn(manager, backend):
    def make():
        return nn.GRU(3, 4, dtype=torch.float64)

    model = manager.place_module(build(make, meta=not manager.is_main))
    x = torch.ones(5, 3, dtype=torch.float64)
    torch.testing.assert_close(model(manager.to_device(x))[0].cpu(), build(make)(x)[0])


@on_any_backend
def test_ddp_trains_like_one_cpu_process(manager, backend):
    ddp = manager.wrap_ddp(manager.place_module(in_double(meta=not manager.is_main)))
    train(ddp, adam(ddp), BATCHES, my_share(manager))
    assert_same(manager.unwrap(ddp), trained_alone(BATCHES), **CLOSE)
    assert touched_devices() == [manager.device.index]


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
