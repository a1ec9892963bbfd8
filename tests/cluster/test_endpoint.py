import json
from pathlib import Path

import pytest

from runtime_manager.cluster import Accelerators, find_endpoint, resolve
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "envs.json").read_text())
ENVS = {case["name"]: case["env"] for case in RECORDED}
PLAIN = {"RANK": "0", "WORLD_SIZE": "2"}
TORCHRUN_0 = ENVS["torchrun_standalone"] | {"RANK": "0", "LOCAL_RANK": "0"}


def point(environ, **fields):
    config = RuntimeConfig(**fields)
    return find_endpoint(config, environ, resolve(config, environ, None, Accelerators(None, 0)))


@pytest.mark.parametrize(
    ("case", "hosts", "port", "loopback"),
    [
        ("torchrun_standalone", ["localhost"], 24611, True),
        ("torchrun_static", ["127.0.0.1"], 24200, False),
        ("srun_then_torchrun", ["localhost"], 24675, False),
        ("srun_block", ["node1"], None, False),
        ("srun_on_part_of_allocation", ["127.0.0.1"], None, True),
        ("openmpi", ["127.0.0.1"], None, True),
        ("openmpi_in_sbatch_first_node", ["node1", "node2"], None, False),
        ("hydra_in_sbatch", ["node1", "node2"], None, False),
        ("kubeflow_python", ["job-master-0"], 23456, False),
        ("sagemaker_python", ["algo-1"], 7777, False),
        ("deepspeed", ["node1"], 29500, False),
    ],
)
def test_recorded_environment(case, hosts, port, loopback):
    found = point(ENVS[case])
    assert list(found.hosts) == list(found.hosts) == hosts
    assert (found.loopback, found.file, found.serves, found.leads) == (loopback, None, False, False)
    if port:
        assert found.ports == (port,)
    else:
        assert len(set(found.ports)) == 8
        assert all(1024 < port < 32768 for port in found.ports)


@pytest.mark.parametrize(
    "environ",
    [PLAIN, PLAIN | {"MASTER_PORT": "1"}, ENVS["hydra_two_hosts"], ENVS["mvapich2"]],
)
def test_no_address_says_what_to_set(environ):
    with pytest.raises(ConfigError, match="Set MASTER_ADDR"):
        point(environ)


def test_under_srun_the_first_hosts_first_task_serves():
    rank_0 = ENVS["srun_arbitrary"]
    rank_1 = rank_0 | {"SLURM_PROCID": "1", "SLURM_NODEID": "0"}
    roles = [(found.serves, found.leads) for found in (point(rank_0), point(rank_1))]
    assert roles == [(False, False), (True, True)]
    assert point(rank_0).ports == point(rank_1).ports
    given = {"MASTER_ADDR": "node2"}
    assert (point(rank_0 | given).serves, point(rank_1 | given).serves) == (True, False)


def test_torchruns_agent_serves_its_own_port():
    assert (point(TORCHRUN_0).serves, point(TORCHRUN_0).leads) == (False, True)
    assert not point(TORCHRUN_0, master_addr="127.0.0.1").serves
    assert point(TORCHRUN_0, master_port=1234).serves
    assert point(TORCHRUN_0 | {"TORCHELASTIC_USE_AGENT_STORE": "False"}).serves
    assert point(ENVS["torchrun_static"]).job == ""


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("srun_block", {"SLURM_JOB_ID": "3"}),
        ("srun_block", {"SLURM_STEP_ID": "1"}),
        ("openmpi", {"PMIX_NAMESPACE": "5"}),
        ("openmpi_in_sbatch_first_node", {"PMIX_NAMESPACE": "5"}),
        ("hydra_in_sbatch", {"SLURM_STEP_ID": "1"}),
    ],
)
def test_jobs_steps_and_launches_are_independent(case, change):
    one, other = point(ENVS[case]), point(ENVS[case] | change)
    assert one.job != other.job
    assert one.ports[0] != other.ports[0]


def test_open_mpis_other_nodes_have_the_same_token():
    first = ENVS["openmpi_in_sbatch_first_node"]
    other = first | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "1", "PMIX_SERVER_TMPDIR": "/x"}
    assert point(first) == point(other)


def test_hydra_on_one_host_is_named_by_its_process():
    found = point(ENVS["hydra_two_hosts"] | {"MPI_LOCALNRANKS": "4"})
    assert found.job.startswith("hydra/pid")
    assert (found.hosts, len(found.ports)) == (("127.0.0.1",), 8)


def test_address_and_port_are_honoured_each_on_its_own():
    srun = ENVS["srun_block"]
    address, port = point(srun | {"MASTER_ADDR": "ib0\r"}), point(srun | {"MASTER_PORT": "99"})
    assert (address.hosts, address.ports) == (("ib0",), point(srun).ports)
    assert (port.hosts, port.ports) == (("node1",), (99,))
    assert point(PLAIN | {"MASTER_ADDR": "a"}).ports == (29500,)
    found = point(PLAIN | {"MASTER_ADDR": "a", "MASTER_PORT": "bad"}, master_port=5)
    assert (found.ports, found.origin) == ((5,), "MASTER_ADDR=a, master_port=5")


@pytest.mark.parametrize(
    ("address", "local_size", "host"),
    [
        ("LocalHost", "", "127.0.0.1"),
        ("localhost.localdomain", "", "127.0.0.1"),
        ("::1", "", "::1"),
        ("node1", "2", "127.0.0.1"),
    ],
)
def test_loopback(address, local_size, host):
    found = point(PLAIN | {"MASTER_ADDR": address, "LOCAL_WORLD_SIZE": local_size})
    assert (found.hosts, found.loopback, found.serves) == ((host,), True, True)


@pytest.mark.parametrize(
    ("sign", "several"),
    [
        ({"LOCAL_WORLD_SIZE": "1"}, True),
        ({"RUNTIME_MANAGER_LOCAL_WORLD_SIZE": "1"}, True),
        ({"PET_NNODES": "2"}, True),
        ({"PET_NNODES": "2", "PET_NODE_RANK": "0"}, True),
        ({"PET_NNODES": "1:4"}, True),
        ({"NNODES": ' "2"\r'}, True),
        ({"GROUP_WORLD_SIZE": "2"}, True),
        ({"NODE_RANK": "1"}, True),
        ({"SLURM_JOB_NUM_NODES": "2"}, True),
        ({"AWS_BATCH_JOB_NUM_NODES": "2"}, True),
        ({"SM_HOST_COUNT": "2"}, True),
        (ENVS["openmpi_in_sbatch_first_node"] | {"WORLD_SIZE": "64"}, True),
        ({}, False),
        ({"PET_NNODES": "1", "NODE_RANK": "0", "SLURM_NNODES": "1", "NNODES": "auto"}, False),
        ({"LOCAL_WORLD_SIZE": "-1", "KUBERNETES_SERVICE_HOST": "cluster"}, False),
        ({"LOCAL_WORLD_SIZE": "2", "SLURM_JOB_NUM_NODES": "2"}, False),
        ({"_RUNTIME_MANAGER_LAUNCH": "a", "LOCAL_WORLD_SIZE": "1"}, False),
    ],
    ids=str,
)
def test_a_loopback_address_keeps_others_out_unless_there_is_a_sign_of_them(sign, several):
    for address in ("localhost", "127.0.1.1", "::1"):
        assert point(PLAIN | sign | {"MASTER_ADDR": address}).loopback is not several
    assert point(PLAIN | sign, init_method="tcp://localhost:5").loopback is not several


def test_init_method():
    environ = PLAIN | {"MASTER_ADDR": "a", "MASTER_PORT": "1"}
    tcp, file = (point(environ, init_method=url) for url in ("tcp://b:2", "file:///tmp/meet"))
    assert (tcp.hosts, tcp.ports, tcp.serves) == (("b",), (2,), True)
    assert (file.file, file.serves, file.leads) == ("/tmp/meet", False, True)
    assert point(environ, init_method="env://") == point(environ)
    assert point(environ, init_method="env://?use_libuv=0") == point(environ)
    assert point({}, init_method="file:///tmp/meet?rank=0&world_size=2") == file
    with pytest.raises(ConfigError, match="only one of them"):
        point(environ, init_method="tcp://b:2", master_port=3)


@pytest.mark.parametrize(
    ("name", "text"),
    [("MASTER_PORT", "70000"), ("MASTER_ADDR", "a:1"), ("SLURM_STEP_NODELIST", "n[2-1]")],
)
def test_bad_variables_are_named(name, text):
    with pytest.raises(ConfigError, match=f"{name}='"):
        point(ENVS["srun_block"] | {name: text})


def test_node_files(tmp_path):
    path = tmp_path / "hosts"
    jsrun = ENVS["lsf_jsrun"] | {"LSB_DJOB_RANKFILE": str(path)}
    with pytest.raises(ConfigError, match=r"LSB_DJOB_RANKFILE=.*MASTER_ADDR"):
        point(jsrun)
    path.write_text("first\na\na\n\nb\n")
    assert point(jsrun).hosts == ("a", "b")
    pals = ENVS["cray_pals"] | {"PBS_NODEFILE": str(path)}
    assert point(pals, world_size=8).hosts == ("first", "a", "b")


def test_a_job_of_several_steps_takes_nothing_from_its_own_step():
    found = point(ENVS["srun_block"] | {"MASTER_ADDR": "a"}, rank=0, world_size=8)
    assert (found.job, found.ports, found.serves) == ("", (29500,), True)
