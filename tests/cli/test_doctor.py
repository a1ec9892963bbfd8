"""The doctor, on healthy jobs and on sick ones."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch

from runtime_manager import DistributedRuntime
from runtime_manager.cli import main
from runtime_manager.cli.doctor.diagnosis import diagnose
from runtime_manager.spawn.client import RUNTIME_MODULES
from tests.processes import free_port
from tests.ranks import RankServer

pytestmark = pytest.mark.slow

DOCTOR = ["-m", "runtime_manager", "doctor"]


@pytest.fixture(scope="module")
def server():
    with RankServer(RUNTIME_MODULES) as server:
        yield server


@pytest.fixture
def doctor(server, capfd):
    """Run the command on forked ranks, as a launcher would; return exit codes and output."""

    def run(nproc, *options, env=None, on_rank_1=lambda: None):
        def rank():
            if os.environ.get("RANK") == "1":
                on_rank_1()
            return main(["doctor", *options])

        outcomes = server.run(rank, nproc=nproc, env=env, timeout=90, quick_exit=True)
        output = capfd.readouterr()
        assert "Traceback" not in output.out + output.err
        return [outcome.value for outcome in outcomes], output

    return run


@pytest.mark.parametrize("launcher", ["launch", "torchrun"])
def test_a_healthy_job_prints_only_json(quick_start, launcher):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = {
        "launch": [*DOCTOR, "--nproc", "2"],
        "torchrun": ["-m", "torch.distributed.run", "--nproc-per-node", "2", *address, *DOCTOR],
    }[launcher]
    with subprocess.Popen([sys.executable, *command, "--json"], stdout=subprocess.PIPE) as run:
        try:
            report = json.loads(run.communicate(timeout=120)[0])
        finally:
            run.terminate()
    assert (run.returncode, report["ok"], report["launcher"]) == (0, True, launcher)
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    for rank in report["ranks"]:
        assert (rank["torch"], rank["sources"]["rank"]) == (torch.__version__, "environment")
        assert all(rank["self_test"].values())
    assert all(value > 0 for value in report["speed"].values())


def test_the_table_shows_related_variables_only(doctor):
    env = {"NCCL_P2P_DISABLE": "1", "HF_TOKEN": "hush", "SLURM_JWT": "hush"}
    codes, (text, errors) = doctor(3, env=env)
    assert codes == [0, 0, 0]
    assert text.count(socket.gethostname()) >= 3 and text.count("OK: no fault") == 1
    for part in ("WORLD_SIZE=3", "14 of 14", "latency", "MiB/s", "full on ranks 0-2", "Unset it"):
        assert part in text
    assert "hush" not in text + errors


def test_alone(doctor):
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    codes, output = doctor(1, env=dict.fromkeys(names))
    assert codes == [0] and "--nproc 2" in output.out


@pytest.mark.parametrize(("visible", "advised"), [(1, True), (2, False)])
def test_gpus_that_slurm_hides_from_each_other_get_advice(doctor, visible, advised):
    findings = json.loads(doctor(2, "--json")[1].out)
    del findings["advice"]
    for rank in findings["ranks"]:
        rank.update(backend="nccl", visible_devices=visible)
    advice = " ".join(diagnose(findings | {"launcher": "slurm"})["advice"])
    assert ("ranks 0-1, as --gpus-per-task" in advice) == advised


def no_kernel():
    sys.modules["runtime_manager.comm.backends.shm._kernel"] = None


@pytest.mark.kernel
def test_a_missing_kernel_gets_advice_and_is_no_fault(doctor):
    codes, output = doctor(2, "--json", on_rank_1=no_kernel)
    report = json.loads(output.out)
    assert codes == [0, 0] and report["faults"] == []
    assert [rank["native_kernel"] for rank in report["ranks"]] == [True, False]
    assert "torch.distributed (rank 1: the native kernel is not built" in report["description"]
    (advice,) = [line for line in report["advice"] if "kernel is not built on rank 1," in line]
    assert advice in doctor(2, on_rank_1=no_kernel)[1].out


def other_torch():
    torch.__version__ = "2.99.0"


def other_seed():
    os.environ["RUNTIME_MANAGER_SEED"] = "5"


def wrong_broadcast():
    real = DistributedRuntime.broadcast
    DistributedRuntime.broadcast = lambda *args, **kwargs: real(*args, **kwargs) + 1


def broken_collective():
    DistributedRuntime.all_to_all = lambda *args: 1 / 0


@pytest.mark.parametrize(
    ("sickness", "parts"),
    [
        (other_torch, ["torch", "2.99.0"]),
        (other_seed, ["seed"]),
        (wrong_broadcast, ["broadcast gave a wrong result"]),
        (broken_collective, ["ZeroDivisionError"]),
    ],
)
def test_a_sick_rank_is_a_fault(doctor, sickness, parts):
    codes, output = doctor(2, "--json", on_rank_1=sickness)
    report = json.loads(output.out)
    assert codes == [1, 1] and not report["ok"]
    (fault,) = report["faults"]
    assert all(part in fault.lower() or part in fault for part in [*parts, "rank 1"]), fault


def test_a_missing_rank_is_explained(doctor):
    env = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RUNTIME_MANAGER_START_TIMEOUT": "1s"}
    codes, output = doctor(1, env=env)
    assert codes == [1]
    for part in ("StartupError", "rank 1", "WORLD_SIZE=2", "Check that every rank was started"):
        assert part.lower() in output.out.lower()


@pytest.mark.parametrize("env", [{"RANK": "one"}, {"RUNTIME_MANAGER_TIMEOUT": "soon"}])
def test_a_bad_variable_is_explained(doctor, env):
    codes, output = doctor(1, "--json", env=env)
    (fault,) = json.loads(output.out)["faults"]
    assert codes == [1] and "ConfigError" in fault and next(iter(env)) in fault
