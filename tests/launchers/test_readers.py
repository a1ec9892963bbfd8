import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from runtime_manager.errors import ConfigError
from runtime_manager.launchers import detect, launcher_process, launcher_variables

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "envs.json").read_text())
ENVS = {case["name"]: case["env"] for case in RECORDED}
NAMES = {
    "torchrun": ["torchrun_standalone", "torchrun_static", "srun_then_torchrun"],
    "slurm": [
        *("srun_block", "srun_uneven", "srun_arbitrary", "srun_pty"),
        *("srun_on_part_of_allocation", "srun_with_stale_rank"),
    ],
    "none": ["sbatch_without_srun", "sbatch_without_ntasks", "salloc_shell"],
    "openmpi": ["openmpi", "openmpi_in_sbatch_first_node"],
    "hydra": ["hydra_two_hosts", "hydra_pmi_port", "hydra_in_sbatch", "intel_mpi"],
    "mvapich": ["mvapich2"],
    "pals": ["cray_pals"],
    "jsrun": ["lsf_jsrun"],
    "kubeflow": ["kubeflow_python"],
    "sagemaker": ["sagemaker_python"],
    "deepspeed": ["deepspeed"],
}
OURS = {"_RUNTIME_MANAGER_LAUNCH": "abc", "RANK": "0", "WORLD_SIZE": "2"}


@pytest.mark.parametrize("case", ENVS)
def test_recorded_launcher_is_recognised(case):
    assert case in NAMES[detect(ENVS[case]).name]


@pytest.mark.parametrize(
    ("case", "extra", "name", "rank"),
    [
        ("srun_block", {"PMI_RANK": "2", "PMI_SIZE": "4"}, "slurm", 2),
        ("srun_block", {"PALS_RANKID": "2", "PMI_RANK": "2"}, "slurm", 2),
        ("srun_block", {"RANK": "7", "WORLD_SIZE": "8"}, "env", 7),
        ("srun_block", {"RANK": "0"}, "slurm", 2),
        ("srun_block", {"WORLD_SIZE": "8"}, "slurm", 2),
        ("srun_block", OURS, "launch", 0),
        ("srun_pty", {"RANK": "1", "WORLD_SIZE": "2"}, "env", 1),
        ("torchrun_static", {"_RUNTIME_MANAGER_LAUNCH": "abc"}, "torchrun", 2),
        ("openmpi", ENVS["deepspeed"], "deepspeed", 3),
        ("openmpi", ENVS["lsf_jsrun"], "jsrun", 7),
        ("cray_pals", {"PMI_RANK": "5", "PMI_SIZE": "8"}, "pals", 5),
        ("sagemaker_python", ENVS["openmpi"], "openmpi", 2),
        ("sagemaker_python", {"RANK": "0", "WORLD_SIZE": "1"}, "env", 0),
    ],
)
def test_the_innermost_launcher_decides(case, extra, name, rank):
    launch = detect(ENVS[case] | extra)
    assert (launch.name, launch.rank.get()) == (name, rank)


def test_a_smaller_plain_world_is_a_conflict_unless_a_higher_source_settles_it():
    environ = ENVS["srun_block"] | {"RANK": "0", "WORLD_SIZE": "2"}
    with pytest.raises(ConfigError, match=r"SLURM_STEP_NUM_TASKS=4.*WORLD_SIZE=2.*unset RANK"):
        detect(environ)
    assert (detect(environ, 2).name, detect(environ, 4).name) == ("env", "slurm")


@pytest.mark.parametrize("step", [0xFFFFFFFA, 0xFFFFFFFB, 0xFFFFFFFC, "batch"])
def test_pseudo_steps_have_no_peers(step):
    assert detect(ENVS["srun_block"] | {"SLURM_STEP_ID": str(step)}).name == "none"


@pytest.mark.parametrize(("node", "tasks"), [(0, 4), (2, 4), (3, 1), (10**9, 2)])
def test_tasks_per_node(node, tasks):
    extra = {"SLURM_STEP_TASKS_PER_NODE": "4(x3),1,2(x9999999999)", "SLURM_NODEID": str(node)}
    assert detect(ENVS["srun_block"] | extra).local_world_size.get() == tasks


@pytest.mark.parametrize("text", ["2", "2(x", "0(x2)"])
def test_bad_tasks_per_node_fails_only_when_read(text):
    launch = detect(ENVS["srun_block"] | {"SLURM_STEP_TASKS_PER_NODE": text})
    with pytest.raises(ConfigError, match="SLURM_STEP_TASKS_PER_NODE"):
        launch.local_world_size.get()


def test_kubeflow_doubts_ranks_that_never_start():
    assert "torchrun" in detect(ENVS["kubeflow_python"] | {"WORLD_SIZE": "12"}).doubt


def test_sagemaker_host_must_be_listed():
    with pytest.raises(ConfigError, match="SM_CURRENT_HOST='algo-9'"):
        detect(ENVS["sagemaker_python"] | {"SM_CURRENT_HOST": "algo-9"}).rank.get()


@pytest.mark.parametrize("environ", [{}, OURS, {"RANK": "0"}, *ENVS.values()])
def test_every_variable_that_is_read_is_listed_and_no_other(environ):
    asked, private = set(), dict.fromkeys(["SLURM_JWT", "PMI_SHARED_SECRET", "SM_HPS", "HOME"], "1")

    class Recording(dict):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

    detect(Recording(environ))
    listed = launcher_variables(environ | private | {"MY_NNODES": "2"})
    assert listed >= {*asked, "MASTER_ADDR", "MY_NNODES"}
    assert listed.isdisjoint(private)


def test_launcher_process_is_found_past_wrappers():
    code = "from runtime_manager.launchers import *; print(launcher_process(['PMI_RANK']))"
    rank = [sys.executable, "-c", code]
    wrapped = ["sh", "-c", '"$@"; true', "sh", *rank]
    (name,) = {
        subprocess.check_output(command, env=os.environ | {"PMI_RANK": "1"}, text=True, timeout=60)
        for command in (rank, wrapped)
    }
    assert name.startswith(f"pid{os.getpid()}@")


def test_launcher_process_is_found_past_a_wrapper_that_cannot_be_read(monkeypatch):
    def environ(process):
        if process.pid == os.getppid():
            raise psutil.AccessDenied
        return {}

    monkeypatch.setattr(psutil.Process, "environ", environ)
    above = psutil.Process().parents()[1:2]
    name = launcher_process(["PMI_RANK"])
    assert name.partition("@")[0] == f"pid{above[0].pid if above else os.getppid()}"


def test_what_is_left_of_a_launchers_variables_is_not_one_process():
    task = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}
    assert (detect(task).rank.get(), detect(task).world_size.get()) == (3, 4)
    assert detect(task | {"RANK": "0", "WORLD_SIZE": "1"}).name == "env"
    assert detect({"PMI_SIZE": "2"}).world_size.get() == 2
