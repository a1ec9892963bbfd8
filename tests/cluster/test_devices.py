import pytest
import torch

from runtime_manager.cluster import (
    Accelerators,
    GroupSnapshot,
    backend_for,
    collective_device,
    resolve,
)
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError

TASK_3 = {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_PROCID": "7",
    "SLURM_LOCALID": "3",
}


def resolved(gpus, environ=TASK_3, group=None, **fields):
    accelerators = Accelerators("cuda" if gpus else None, gpus)
    return resolve(RuntimeConfig(**fields), environ, group, accelerators)


@pytest.mark.parametrize(
    ("gpus", "fields", "device", "backend"),
    [
        (0, {}, "cpu", "gloo"),
        (4, {}, "cuda:3", "nccl"),
        (1, {}, "cuda:0", "nccl"),
        (4, {"device": "cuda"}, "cuda:3", "nccl"),
        (2, {"device": "cuda:1"}, "cuda:1", "nccl"),
        (4, {"device": "cpu"}, "cpu", "gloo"),
        (2, {"backend": "gloo"}, "cuda:1", "gloo"),
        (4, {"backend": "cpu:gloo"}, "cpu", "cpu:gloo"),
        (4, {"backend": "cpu:gloo,cuda:nccl"}, "cuda:3", "cpu:gloo,cuda:nccl"),
    ],
)
def test_choice(gpus, fields, device, backend):
    topology = resolved(gpus, **fields)
    assert (topology.device, topology.backend) == (torch.device(device), backend)


@pytest.mark.parametrize(
    ("gpus", "fields", "message"),
    [
        (2, {}, "SLURM_LOCALID=3.*sees only 2 CUDA devices.*gloo"),
        (2, {"device": "cuda:2"}, "asks for cuda:2"),
        (0, {"device": "cuda"}, "no CUDA device, and device='cuda' needs one"),
        (0, {"backend": "nccl"}, "no CUDA device, and backend='nccl' needs one"),
        (4, {"backend": "nccl", "device": "cpu"}, "nccl.*cannot work with a cpu device"),
    ],
)
def test_an_impossible_device_fails_only_when_it_is_needed(gpus, fields, message):
    topology = resolved(gpus, **fields)
    assert (topology.rank, topology.backend) == (7, "nccl")
    with pytest.raises(ConfigError, match=message) as caught:
        _ = topology.device
    assert caught.value.ranks == (7,)


def test_device_waits_for_the_local_rank_only_if_it_must():
    environ = {"RANK": "1", "WORLD_SIZE": "2"}
    assert (resolved(2, environ).device, resolved(2, environ).device_type) == (None, "cuda")
    assert resolved(1, environ).device == torch.device("cuda:0")


def test_a_groups_device_outranks_the_environment():
    group = GroupSnapshot(7, 8, "undefined", torch.device("cuda:2"))
    topology = resolved(4, TASK_3 | {"RUNTIME_MANAGER_DEVICE": "cpu"}, group)
    assert (topology.device, topology.backend) == (torch.device("cuda:2"), "nccl")
    assert topology.sources["device"] == topology.sources["backend"] == "process_group"
    assert resolved(4, group=group, device="cuda").device == torch.device("cuda:2")


def test_other_accelerators_get_torchs_default_backend():
    for kind, backend in [("xpu", "xccl"), ("mps", "gloo")]:
        topology = resolve(RuntimeConfig(), {}, None, Accelerators(kind, 1))
        assert (topology.device, topology.backend) == (torch.device(kind, 0), backend)


@pytest.mark.parametrize(
    ("backend", "on_cpu", "on_cuda", "staged_on"),
    [
        ("gloo", "gloo", "gloo", "cpu"),
        ("nccl", None, "nccl", "cuda:1"),
        ("cuda:nccl", None, "nccl", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "gloo", "nccl", "cpu"),
    ],
)
def test_what_a_backend_carries(backend, on_cpu, on_cuda, staged_on):
    assert (backend_for(backend, "cpu"), backend_for(backend, "cuda")) == (on_cpu, on_cuda)
    assert collective_device(backend, torch.device("cuda:1")) == torch.device(staged_on)
