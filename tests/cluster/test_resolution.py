import json
import pickle
from pathlib import Path

import pytest
import torch

from runtime_manager.cluster import Accelerators, GroupSnapshot, check_against_group, resolve
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "envs.json").read_text())
ENVS = {case["name"]: case["env"] for case in RECORDED}
CPU = Accelerators(None, 0)
IDENTITY = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
LIGHTNINGS_CHILD = {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}
ONE_TASK = {
    **dict.fromkeys(("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
    **dict.fromkeys(("SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"), "1"),
}


def resolved(environ, group=None, **fields):
    return resolve(RuntimeConfig(**fields), environ, group, CPU)


def identity(topology):
    return topology.rank, topology.world_size, topology.local_rank, topology.local_world_size


@pytest.mark.parametrize("case", RECORDED, ids=ENVS)
def test_recorded_environment(case):
    environ, expected = case["env"], case["expect"]
    if expected["world_size"] is None:
        with pytest.raises(ConfigError, match="RUNTIME_MANAGER_WORLD_SIZE"):
            resolved(environ)
        size = 4 if case["name"] == "srun_pty" else 8
        environ = environ | {"RUNTIME_MANAGER_WORLD_SIZE": str(size)}
        expected = expected | {"world_size": size, "local_world_size": 4}
    topology = resolved(environ)
    assert {name: getattr(topology, name) for name in expected} == expected
    assert (topology.backend, topology.device) == ("gloo", torch.device("cpu"))
    assert pickle.loads(pickle.dumps(topology)) == topology


def test_default_is_one_process():
    topology = resolved({})
    assert identity(topology) == (0, 1, 0, 1)
    assert (topology.node_rank, topology.num_nodes, topology.nodes) == (0, 1, ((0,),))
    assert (topology.launcher, topology.one_host, topology.hints) == ("none", True, ())
    names = ["rank", "local_rank", "world_size", "backend", "device"]
    assert topology.sources == dict.fromkeys(names, "default")


def test_order_of_sources():
    group = GroupSnapshot(3, 8, "gloo", None)
    launcher = {"RANK": "1", "WORLD_SIZE": "8"}
    ours = launcher | {"RUNTIME_MANAGER_RANK": "2"}
    found = [resolved(launcher), resolved(ours), resolved(ours, group)]
    found.append(resolved(ours, group, rank=4))
    assert [(each.rank, each.sources["rank"]) for each in found] == [
        (1, "environment"),
        (2, "environment"),
        (3, "process_group"),
        (4, "explicit"),
    ]
    assert [each.origins["rank"] for each in found[:2]] == ["RANK=1", "RUNTIME_MANAGER_RANK=2"]
    assert found[3].sources["world_size"] == "process_group"


def test_node_values_come_from_the_launcher():
    for case in ("torchrun_static", "srun_uneven", "deepspeed"):
        topology = resolved(ENVS[case])
        assert (topology.node_rank, topology.num_nodes, topology.node) == (1, 2, "#1")
        assert not topology.one_host


@pytest.mark.parametrize("case", ["sbatch_without_srun", "sbatch_without_ntasks", "salloc_shell"])
def test_an_allocation_without_srun_gets_a_hint(case):
    assert "srun python" in resolved(ENVS[case]).hints[0]


@pytest.mark.parametrize(
    ("environ", "fields", "expected"),
    [
        ({"RANK": " 1\r", "WORLD_SIZE": '"2"', "LOCAL_RANK": ""}, {}, (1, 2, None, None)),
        ({"RANK": "", "WORLD_SIZE": " "}, {}, (0, 1, 0, 1)),
        ({"WORLD_SIZE": "1"}, {}, (0, 1, 0, 1)),
        ({"LOCAL_RANK": "3"}, {}, (0, 1, 0, 1)),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "-1"}, {}, (1, 2, None, None)),
        ({"RANK": "1", "WORLD_SIZE": "2", "LOCAL_RANK": "None"}, {}, (1, 2, None, None)),
        (dict.fromkeys([*IDENTITY, "NODE_RANK"], "-1"), {}, (0, 1, 0, 1)),
        ({f"RUNTIME_MANAGER_{name}": "-1" for name in IDENTITY}, {}, (0, 1, 0, 1)),
        ({"RANK": "-1", "WORLD_SIZE": "1"}, {}, (0, 1, 0, 1)),
        (ENVS["srun_block"] | dict.fromkeys(IDENTITY, " -1"), {}, (2, 4, 0, 2)),
        (ENVS["srun_block"] | {"RUNTIME_MANAGER_RANK": "-1"}, {}, (2, 4, 0, 2)),
        (ENVS["srun_block"], {name.lower(): -1 for name in IDENTITY}, (2, 4, 0, 2)),
        ({}, {"init_method": "tcp://a:1?rank=1&world_size=2&use_libuv=0"}, (1, 2, None, None)),
        ({}, {"rank": 0}, (0, 1, 0, 1)),
        ({"WORLD_SIZE": "4"}, {"rank": 3}, (3, 4, None, None)),
        ({"RANK": "bad", "WORLD_SIZE": "bad"}, {"rank": 1, "world_size": 2}, (1, 2, None, None)),
        ({}, {"rank": 1, "world_size": 2, "local_world_size": 2}, (1, 2, 1, 2)),
        ({}, {"rank": 1, "world_size": 2, "local_world_size": 1}, (1, 2, 0, 1)),
        (ENVS["cray_pals"] | {"WORLD_SIZE": "8"}, {}, (5, 8, 1, 4)),
        (ENVS["srun_pty"], {"world_size": 1}, (0, 1, 0, 1)),
        (ENVS["torchrun_standalone"], {"rank": 0, "world_size": 1}, (0, 1, 0, 1)),
        (ENVS["torchrun_standalone"], {"rank": 3, "world_size": 4}, (3, 4, 1, 2)),
        # Each task spawned four processes, which all inherit its SLURM_LOCALID.
        (ENVS["srun_block"], {"rank": 9, "world_size": 16}, (9, 16, None, None)),
    ],
)
def test_identity(environ, fields, expected):
    assert identity(resolved(environ, **fields)) == expected


def test_a_group_completes_half_an_identity():
    group = GroupSnapshot(3, 4, "gloo", None)
    assert identity(resolved({"WORLD_SIZE": "4", "LOCAL_RANK": "1"}, group)) == (3, 4, 1, None)


@pytest.mark.parametrize(
    ("environ", "fields", "message"),
    [
        ({"WORLD_SIZE": "4"}, {}, "WORLD_SIZE=4.*set RANK"),
        ({"RANK": "-1", "WORLD_SIZE": "4"}, {}, "WORLD_SIZE=4.*set RANK"),
        (LIGHTNINGS_CHILD, {}, r"block after `fabric.launch\(\)`"),
        (LIGHTNINGS_CHILD | ONE_TASK, {}, r"block after `fabric.launch\(\)`"),
        ({}, {"world_size": 4}, "world_size=4.*pass rank"),
        ({"RANK": "0"}, {}, "RANK=0.*Set WORLD_SIZE"),
        ({}, {"rank": 1}, "rank=1.*pass world_size"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, {}, "RANK='one' is not a whole number"),
        ({"RANK": "0", "WORLD_SIZE": "0"}, {}, "WORLD_SIZE='0'.*at least 1"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, {}, "RANK=2 does not fit WORLD_SIZE=2"),
        ({"RANK": "3", "WORLD_SIZE": "4"}, {"world_size": 2}, "RANK=3 does not fit world_size=2"),
        (ENVS["torchrun_static"] | {"LOCAL_RANK": "2"}, {}, "LOCAL_RANK=2.*LOCAL_WORLD_SIZE=2"),
        (ENVS["torchrun_static"] | {"LOCAL_WORLD_SIZE": "5"}, {}, "cannot exceed world_size"),
        ({"RUNTIME_MANAGER_BACKEND": "ncl"}, {}, "RUNTIME_MANAGER_BACKEND='ncl'"),
    ],
)
def test_bad_identity(environ, fields, message):
    with pytest.raises(ConfigError, match=message):
        resolved(environ, **fields)


def check(group, **fields):
    config = RuntimeConfig(**fields)
    check_against_group(config, resolve(config, {}, group, Accelerators("cuda", 4)), group)


@pytest.mark.parametrize("backend", ["nccl", "cpu:gloo,cuda:nccl", "undefined"])
def test_explicit_values_are_checked_against_a_live_group(backend):
    group = GroupSnapshot(1, 4, backend, torch.device("cuda:1"))
    check(group, rank=1, world_size=4, backend="nccl", device="cuda")
    contradictions = {"rank": 0, "world_size": 2, "backend": "gloo", "device": "cuda:0"}
    for name, value in contradictions.items():
        with pytest.raises(ConfigError, match=f"{name}={value!r}, but the group has"):
            check(group, **{name: value})
