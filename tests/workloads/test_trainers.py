"""Other libraries' training loops inside the runtime's block: healthy, and with a rank killed."""

import os
import signal
import time
from importlib.util import find_spec

import psutil
import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime, PeerError
from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES
from tests.end_to_end.hosts import enter, obstacle, output, srun_variables, two_hosts
from tests.ranks import RankServer
from tests.workloads import trainers

pytestmark = [pytest.mark.workloads, pytest.mark.timeout(600)]

PRELOAD = ("transformers.trainer", "lightning", "torch.distributed.pipelining")
TRAINERS = [
    trainers.hugging_face,
    trainers.lightning,
    trainers.pipelining,
    trainers.async_save,
    trainers.awaited_async_save,
]
PROMPTLY = 5.0
OFFLINE = {"HF_HUB_OFFLINE": "1"}

FABRIC = """
import sys
from lightning import Fabric
from runtime_manager import DistributedRuntime

fabric = Fabric(accelerator="cpu", devices=2)
if sys.argv[1] == "before":
    fabric.launch()
with DistributedRuntime(device="cpu") as manager:
    if sys.argv[1] == "inside":
        fabric.launch()
    manager.print(manager.all_gather(fabric.global_rank))
"""


@pytest.fixture(scope="module")
def server():
    for name in ("transformers", "accelerate", "lightning"):
        if find_spec(name) is None:
            pytest.skip(f"needs {name}")
    with RankServer((*RUNTIME_MODULES, *TRAINING_MODULES, *PRELOAD)) as server:
        yield server


@pytest.fixture
def hosts():
    if reason := obstacle():
        pytest.skip(reason)
    with two_hosts() as pair:
        for host in pair:
            host.resolve({other.name: other.address for other in pair})
        yield pair


def train_in_block(train, folder, midway=lambda: None):
    with DistributedRuntime(device="cpu", timeout=30) as manager:
        weights = train(manager, folder, midway)
        assert manager.all_reduce(1) == manager.world_size
    return weights


def assert_ended_by_themselves(outcomes):
    for outcome in outcomes:
        assert outcome.returned and outcome.exit_code == 0, outcome.traceback or outcome.stack


def assert_trained(outcomes):
    assert_ended_by_themselves(outcomes)
    expected = trainers.in_one_process()
    assert {name for outcome in outcomes for name in outcome.value} == set(expected)
    for weights in (outcome.value for outcome in outcomes):
        torch.testing.assert_close(dict(weights), {name: expected[name] for name in weights})


@pytest.mark.parametrize("train", TRAINERS)
def test_the_weights_are_those_of_one_process(server, tmp_path, train):
    assert_trained(server.run(train_in_block, train, tmp_path, nproc=3, env=OFFLINE))


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("train", TRAINERS)
def test_a_killed_rank_is_named_promptly_and_nothing_is_left(server, tmp_path, train, victim):
    def midway():
        if dist.get_rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)

    def rank():
        with pytest.raises(PeerError) as caught:
            train_in_block(train, tmp_path, midway)
        ended = time.monotonic()
        assert not dist.is_initialized() and not psutil.Process().children()
        return caught.value, ended

    survivors = server.run(rank, nproc=3, env=OFFLINE)
    killed = survivors.pop(victim)
    assert killed.exit_code == -signal.SIGKILL and not killed.unfinished, killed.traceback
    assert_ended_by_themselves(survivors)
    for error, ended in (outcome.value for outcome in survivors):
        assert error.ranks == (victim,) and f"rank {victim} " in str(error)
        assert ended - killed.at < PROMPTLY
    assert not (tmp_path / ".metadata").exists()  # It would make a cut-short save look whole.


@pytest.mark.parametrize("launcher", ["srun", "none"])
@pytest.mark.parametrize("train", [trainers.hugging_face, trainers.lightning])
def test_two_hosts(server, hosts, tmp_path, train, launcher):
    """The library finds the variables that it needs, though the launcher did not set them."""
    pids = [host.pid for host in hosts]

    def variables(rank):
        ours = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "_RUNTIME_MANAGER_LAUNCH")
        unset = dict.fromkeys((*ours, "MASTER_ADDR", "MASTER_PORT", "GLOO_SOCKET_IFNAME"))
        plain = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "alpha"}
        given = srun_variables(rank) if launcher == "srun" else plain
        return unset | given | OFFLINE | {"HOST_PID": str(pids[rank])}

    def rank():
        enter(int(os.environ["HOST_PID"]))
        return train_in_block(train, tmp_path)

    assert_trained(server.run(rank, nproc=2, env=variables))


def test_where_fabric_starts_the_processes_the_error_says_where_the_block_goes(hosts):
    pytest.importorskip("lightning")
    host = hosts[0]
    (host.directory / "train.py").write_text(FABRIC)
    with (
        host.start("python train.py inside") as shell,
        pytest.raises(ChildProcessError, match=r"ConfigError: .* block after `fabric.launch"),
    ):
        output(shell)
    assert "[0, 1]" in host.run("python train.py before").splitlines()
