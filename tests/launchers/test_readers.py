import json
import os
from pathlib import Path

import pytest

from runtime_manager.errors import ConfigError
from runtime_manager.launchers import detect, is_launcher_variable, launcher_process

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


def test_every_variable_that_is_read_is_listed_and_no_other():
    asked = set()

    class Recording(dict):
        def get(self, name, default=None):
            asked.add(name)
            return super().get(name, default)

    for environ in [{}, OURS, {"RANK": "0"}, *ENVS.values()]:
        detect(Recording(environ))
    assert {name for name in asked if not is_launcher_variable(name)} == set()
    assert is_launcher_variable("MASTER_ADDR")
    assert not any(map(is_launcher_variable, ["SLURM_JWT", "PMI_SHARED_SECRET", "SM_HPS", "HOME"]))


def test_launcher_process_is_found_past_wrappers(tmp_path):
    def process(pid, parent, environ):
        folder = tmp_path / str(pid)
        folder.mkdir()
        (folder / "stat").write_text(f"{pid} (odd) name) S {parent} {'0 ' * 17}777 0")
        if environ is not None:
            (folder / "environ").write_text(environ)

    assert launcher_process(["PMI_RANK"], tmp_path) == f"pid{os.getppid()}"
    process(os.getppid(), 9_000_001, "HOME=/\0PMI_RANK=1\0")
    process(9_000_001, 9_000_002, None)
    process(9_000_002, 0, "HOME=/\0NOT_PMI_RANK=1\0")
    assert launcher_process(["PMI_RANK"], tmp_path) == "pid9000002@777"


def test_what_is_left_of_a_launchers_variables_is_not_one_process():
    task = {"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}
    assert (detect(task).rank.get(), detect(task).world_size.get()) == (3, 4)
    assert detect(task | {"RANK": "0", "WORLD_SIZE": "1"}).name == "env"
    assert detect({"PMI_SIZE": "2"}).world_size.get() == 2
