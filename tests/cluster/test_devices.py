import pytest
import torch

from runtime_manager.cluster import (
    Accelerators,
    GroupSnapshot,
    backend_for,
    collective_device,
    locate,
    resolve,
)
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError
from runtime_manager.rank_info import RankInfo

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


def test_another_accelerator_gets_torchs_default_backend():
    topology = resolve(RuntimeConfig(), {}, None, Accelerators("xpu", 1))
    assert (topology.device, topology.backend) == (torch.device("xpu:0"), "xccl")


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_an_accelerator_that_no_backend_serves_is_used_only_if_asked_for(backend):
    mac = Accelerators("mps", 1)
    topology = resolve(RuntimeConfig(backend=backend), {}, None, mac)
    assert (topology.device, topology.backend) == (torch.device("cpu"), "gloo")
    assert 'device="mps"' in topology.hints[0]
    asked = resolve(RuntimeConfig(backend=backend, device="mps"), {}, None, mac)
    assert (asked.device, asked.backend, asked.hints) == (torch.device("mps:0"), "gloo", ())


@pytest.mark.parametrize(
    ("gpus", "variables", "index"),
    [
        (2, {"SLURM_GPUS_PER_TASK": "2"}, 0),
        (4, {"SLURM_GPUS_PER_TASK": "a100:3,v100:1"}, 0),
        (2, {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2"}, 0),
        (2, {"SLURM_TRES_PER_TASK": "gres:gpu:2"}, 0),
        (8, {"SLURM_GPUS_PER_TASK": "2"}, 3),  # With --gpu-bind=none, each task sees them all.
        (2, {"CUDA_VISIBLE_DEVICES": "2,3"}, 1),  # Another task may see others.
        (2, {"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, 1),
        (2, {"NCCL_HOSTID": "rank-7"}, 1),
    ],
)
def test_a_local_rank_is_not_refused_where_nccl_might_accept_it(gpus, variables, index):
    assert resolved(gpus, TASK_3 | variables).device == torch.device("cuda", index)


def test_torchruns_ranks_all_see_the_devices_of_their_task():
    torchrun = {"TORCHELASTIC_RUN_ID": "1", "RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "2"}
    task = TASK_3 | {"SLURM_GPUS_PER_TASK": "4", "CUDA_VISIBLE_DEVICES": "4,5,6,7"}
    assert resolved(4, task | torchrun).device == torch.device("cuda:2")
    with pytest.raises(ConfigError, match="needs a device of its own"):
        _ = resolved(2, task | torchrun).device


@pytest.mark.parametrize(
    ("current", "fields", "index"),
    [(5, {}, 5), (5, {"device": "cuda"}, 5), (5, {"device": 1}, 1), (0, {}, 3), (None, {}, 3)],
)
def test_the_current_device_outranks_only_the_local_rank(current, fields, index):
    topology = resolve(RuntimeConfig(**fields), TASK_3, None, Accelerators("cuda", 8, current))
    assert topology.device == torch.device("cuda", index)


@pytest.mark.parametrize(
    ("current", "indices"),
    [([4, 0], [4, 0]), ([0, 0], [0, 1]), ([None, 0], [0, 1]), ([4, None], [4, 1])],
)
def test_device_0_counts_as_chosen_if_the_hosts_other_ranks_chose_theirs(current, indices):
    members = [
        RankInfo(rank, 2, "host", 1, local_rank=rank, local_world_size=2, device_index=index)
        for rank, index in enumerate(current)
    ]
    for rank, index in enumerate(indices):
        config = RuntimeConfig(rank=rank, world_size=2, local_world_size=2)
        seen = Accelerators("cuda", 8, current[rank])
        topology = locate(resolve(config, {}, None, seen), {}, members, seen)
        assert topology.device == torch.device("cuda", index)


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
