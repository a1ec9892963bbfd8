"""The ways in which ranks can meet on one host."""

import os
import socket
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime

pytestmark = pytest.mark.slow

PLAIN = dict.fromkeys(("_RUNTIME_MANAGER_LAUNCH", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
NO_ADDRESS = dict.fromkeys(("MASTER_ADDR", "MASTER_PORT"))


@pytest.fixture
def run(ranks):
    def run(fn, *args, nproc, env=None):
        outcomes = ranks.run(fn, *args, nproc=nproc, env=env, timeout=120, quick_exit=True)
        assert all(o.returned for o in outcomes), "\n".join(o.traceback + o.stack for o in outcomes)
        return [outcome.value for outcome in outcomes]

    return run


def cycles(count, **config):
    """Start `count` times, with a different rank late each time. Return the ranks seen last."""
    manager = DistributedRuntime(start_timeout=60, **config)
    for turn in range(count):
        time.sleep(0.02 * (turn % (manager.world_size + 1) == manager.rank))
        with manager:
            raw = torch.tensor([turn])
            dist.all_reduce(raw)
            assert raw.item() == manager.all_reduce(turn) == turn * manager.world_size
            if turn == 0:
                listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
                assert {connection.laddr.ip for connection in listening} <= {"127.0.0.1", "::1"}
            seen = manager.all_gather(manager.local_rank)
    return seen


def test_tcp_url(run):
    def rank():
        return cycles(8, init_method=f"tcp://localhost:{os.environ.pop('MASTER_PORT')}")

    assert run(rank, nproc=3, env=PLAIN | {"MASTER_ADDR": None}) == [[0, 1, 2]] * 3


def test_file_url(run, tmp_path):
    url = f"file://{tmp_path}/new folder/meet"
    assert run(lambda: cycles(12, init_method=url), nproc=3, env=NO_ADDRESS) == [[0, 1, 2]] * 3


def test_the_file_of_a_killed_job_misleads_no_one(ranks, run, tmp_path):
    def rank():
        return cycles(1, init_method=f"file://{tmp_path}/meet")

    env = NO_ADDRESS | {"_RUNTIME_MANAGER_LAUNCH": None, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    file = tmp_path / "meet"
    with ranks.start(rank, nproc=1, env=env) as job:
        assert job.wait_until(lambda: file.exists() and b"token" in file.read_bytes(), 60)
    assert run(rank, nproc=2, env=env) == [[0, 1]] * 2


def test_ipv6_loopback(run):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")

    def by_url():
        return cycles(2, init_method=f"tcp://[::1]:{os.environ['MASTER_PORT']}")

    assert run(cycles, 2, nproc=2, env=PLAIN | {"MASTER_ADDR": "::1"}) == [[0, 1]] * 2
    assert run(by_url, nproc=2, env=PLAIN) == [[0, 1]] * 2


def test_more_ranks_than_the_leader_has_children(run):
    assert run(cycles, 2, nproc=11, env=PLAIN) == [list(range(11))] * 11


def test_two_jobs_whose_first_choice_of_port_is_the_same(run):
    def rank():
        from runtime_manager.cluster import endpoint

        derive, shared = endpoint._derive_ports, int(os.environ.pop("MASTER_PORT"))
        endpoint._derive_ports = lambda job: (shared, *derive(job))
        with DistributedRuntime(start_timeout=60) as manager:
            return manager.all_gather_object(os.environ["_RUNTIME_MANAGER_LAUNCH"])

    def env(index):
        identity = dict.fromkeys(("RANK", "LOCAL_RANK"), str(index % 2))
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "2")
        return identity | sizes | {"_RUNTIME_MANAGER_LAUNCH": "ab"[index // 2]}

    assert run(rank, nproc=4, env=env) == [["a", "a"]] * 2 + [["b", "b"]] * 2


def test_a_group_adopted_on_a_file_store(run, tmp_path):
    def rank():
        store = dist.FileStore(str(tmp_path / "store"), 3)
        dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=3)
        seen = cycles(4)
        dist.barrier()  # The group outlives the runs.
        dist.destroy_process_group()
        return seen

    assert run(rank, nproc=3, env=NO_ADDRESS | {"GLOO_SOCKET_IFNAME": "lo"}) == [[0, 1, 2]] * 3


def test_torch_can_use_the_port_after_a_run_and_a_run_after_torch(run):
    def rank():
        cycles(1)
        dist.init_process_group("gloo")
        dist.barrier()
        dist.destroy_process_group()
        return cycles(1)

    assert run(rank, nproc=2, env=PLAIN | {"GLOO_SOCKET_IFNAME": "lo"}) == [[0, 1]] * 2
