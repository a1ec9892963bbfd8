"""Starts that must fail: each names the rank at fault, in time, and leaves nothing behind."""

import contextlib
import functools
import os
import resource
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime, StartupError
from runtime_manager.rendezvous import client, server, store

pytestmark = pytest.mark.slow

FILE_LIMITS = resource.getrlimit(resource.RLIMIT_NOFILE)
AT_ONCE = 20  # Seconds; far below the default start_timeout.
PLAIN = dict.fromkeys(("_RUNTIME_MANAGER_LAUNCH", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))


def state():
    return {
        "threads": [thread.name for thread in threading.enumerate()],
        "sockets": [path.name for path in Path("/dev/fd").iterdir() if path.is_socket()],
        "variables": dict(os.environ),
        "group": dist.is_initialized(),
        "running": DistributedRuntime().is_running,
        "hooks": (sys.excepthook, signal.getsignal(signal.SIGINT), torch.get_num_threads()),
    }


def failed_start(start_timeout=30, **config):
    """Return the error, having checked that nothing is left even while it is held."""
    before, began = state(), time.monotonic()
    with pytest.raises(StartupError) as caught:
        DistributedRuntime(start_timeout=start_timeout, **config).start()
    assert time.monotonic() - began < AT_ONCE, caught.value
    assert state() == before, (before["sockets"], state()["sockets"])
    return caught.value


def total():
    with DistributedRuntime(start_timeout=30) as manager:
        return manager.all_reduce(manager.rank + 1)


def claims(ranks, world_sizes, **more):
    """Plain variables for processes that claim these ranks and world sizes."""
    sizes = [world_sizes] * len(ranks) if isinstance(world_sizes, int) else world_sizes
    return lambda i: PLAIN | {"RANK": str(ranks[i]), "WORLD_SIZE": str(sizes[i]), **more}


def values(outcomes):
    assert all(o.returned for o in outcomes), "\n".join(o.traceback or o.stack for o in outcomes)
    return [outcome.value for outcome in outcomes]


@pytest.fixture
def run(ranks):
    def run(fn, *args, nproc, env=None):
        return values(ranks.run(fn, *args, nproc=nproc, env=env, quick_exit=True))

    return run


@pytest.fixture
def agent():
    """The variables of ranks under torchrun, whose agent serves the store."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, timeout=timedelta(minutes=1), **options
    )
    yield {
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def wait_for(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize("under_agent", [False, True])
@pytest.mark.parametrize(("present", "missing"), [([0, 1], 2), ([1, 2], 0)])
def test_a_rank_never_starts(run, agent, present, missing, under_agent):
    env = claims(present, 3, **(agent if under_agent else {}))
    for error in run(failed_start, 2, nproc=2, env=env):
        assert error.ranks == (missing,)
        assert f"rank {missing}" in str(error) and "start_timeout" in str(error)
        assert "MASTER_PORT=" in str(error)


def test_a_loopback_address_is_pointed_out_when_ranks_are_missing(run):
    (error,) = run(failed_start, 0.2, nproc=1, env=claims([0], 2, MASTER_ADDR="localhost"))
    assert "other hosts cannot" in str(error) and "MASTER_ADDR=localhost" in str(error)


@pytest.mark.parametrize("under_agent", [False, True])
@pytest.mark.parametrize("claimed", [[0, 1, 1], [0, 0, 2], [0, 0], [0, 0, 0]], ids=str)
def test_a_rank_is_repeated(run, agent, claimed, under_agent):
    env = claims(claimed, len(claimed), **(agent if under_agent else {}))
    for error in run(failed_start, nproc=len(claimed), env=env):
        assert error.ranks == (claimed[1],)
        assert f"more than one process claims rank {claimed[1]}" in str(error)


def test_a_twin_that_comes_after_the_job_has_formed_names_itself(run, tmp_path):
    def rank():
        if "TWIN" in os.environ:
            wait_for(tmp_path / "formed")
            try:
                return failed_start(1)
            finally:
                (tmp_path / "done").touch()
        with DistributedRuntime() as manager:
            (tmp_path / "formed").touch()
            wait_for(tmp_path / "done")
            return manager.all_reduce(1), os.getpid()

    def env(index):
        return claims([0, 1, 1], 2, TWIN="1" if index == 2 else None)(index)

    first, second, error = run(rank, nproc=3, env=env)
    assert first[0] == second[0] == 2
    assert error.ranks == (1,) and f"pid {second[1]}" in str(error)


@pytest.mark.parametrize(
    ("sizes", "odd"), [([2, 3], 1), ([3, 3, 4], 2), ([4, 3, 3], 0), ([3, 2, 3], 1)], ids=str
)
def test_another_world_size(run, sizes, odd):
    for error in run(failed_start, nproc=len(sizes), env=claims(range(len(sizes)), sizes)):
        assert error.ranks == (odd,)
        assert "world size" in str(error) and f"rank {odd}: {sizes[odd]}" in str(error)


def test_another_backend_and_then_a_retry(run):
    def rank():
        error = failed_start(backend="cpu:gloo,cuda:nccl" if os.environ["RANK"] == "1" else "gloo")
        return error, total()

    for error, result in run(rank, nproc=3):
        assert (error.ranks, result) == ((1,), 6)
        assert "backend" in str(error) and "rank 1: cpu:gloo,cuda:nccl" in str(error)


def test_a_retry_works_once_the_late_rank_is_there(run, tmp_path):
    def rank():
        if os.environ["RANK"] == "2":
            wait_for(tmp_path / "0")
            wait_for(tmp_path / "1")
        else:
            assert failed_start(2).ranks == (2,)
            (tmp_path / os.environ["RANK"]).touch()
        return total()

    assert run(rank, nproc=3) == [6, 6, 6]


def test_a_failure_after_the_rendezvous_leaves_nothing_and_a_retry_works(run):
    def rank():
        before = state()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(Exception) as caught:
            if os.environ["RANK"] == "1":
                patch.setattr(dist, "init_process_group", lambda *args, **kwargs: 1 / 0)
            DistributedRuntime().start()
        error = type(caught.value), getattr(caught.value, "ranks", None)
        assert state() == before, (before["sockets"], state()["sockets"])
        return error, total()

    theirs = (StartupError, (1,)), 6
    assert run(rank, nproc=3) == [theirs, ((ZeroDivisionError, None), 6), theirs]


@pytest.mark.parametrize("reply", [None, b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
def test_the_port_is_held_by_another_program(run, reply):
    def talk():
        with contextlib.suppress(OSError):
            while reply is not None:
                with server.accept()[0] as connection:
                    connection.sendall(reply)

    def rank():
        return failed_start(30 if os.environ["RANK"] == "0" else 1)

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        talker = threading.Thread(target=talk)
        talker.start()
        try:
            errors = run(rank, nproc=2, env={"MASTER_PORT": str(port)})
        finally:
            server.shutdown(socket.SHUT_RDWR)
            talker.join()
    for error in errors:
        assert error.ranks == (0,)
        assert f"MASTER_PORT={port}" in str(error) and "is taken" in str(error)


@pytest.mark.parametrize("named", [False, True], ids=["plain variables", "with a job id"])
def test_the_port_is_held_by_another_job_which_is_not_harmed(run, tmp_path, named):
    def rank():
        if os.environ["JOB"] == "second":
            wait_for(tmp_path / "formed")
            try:
                return failed_start(30 if os.environ["RANK"] == "0" else 1)
            finally:
                (tmp_path / os.environ["RANK"]).touch()
        with DistributedRuntime() as manager:
            (tmp_path / "formed").touch()
            wait_for(tmp_path / "0")
            wait_for(tmp_path / "1")
            return manager.all_reduce(1)

    def env(index):
        job = "first" if index < 2 else "second"
        launch = {"_RUNTIME_MANAGER_LAUNCH": job} if named else {}
        return claims([0, 1, 0, 1], 2, JOB=job, **launch)(index)

    *first, main, other = run(rank, nproc=4, env=env)
    assert first == [2, 2]
    assert main.ranks == (0,) and "is taken" in str(main)
    assert "another job" in str(other)


def test_a_file_that_cannot_be_made_fails_at_once(run, tmp_path):
    (tmp_path / "plain").touch()
    for path in (tmp_path / "plain" / "meet", tmp_path):
        errors = run(lambda path=path: failed_start(init_method=f"file://{path}"), nproc=2)
        assert [error.ranks for error in errors] == [(0,), (1,)]
        assert all(str(path) in str(error) for error in errors)


def test_a_leader_out_of_descriptors_says_so(run):
    def rank():
        gather = server.RendezvousServer.gather

        def starved(*args):
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            try:
                return gather(*args)
            finally:
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)

        server.RendezvousServer.gather = starved
        return failed_start(30 if os.environ["RANK"] == "0" else 2)

    errors = run(rank, nproc=2)
    assert [error.ranks for error in errors] == [(0,), (0,)]
    assert "ulimit -n" in str(errors[0])


def leave_descriptors(count):
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(count + 1)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (held[-1], FILE_LIMITS[1]))
    for descriptor in held:
        os.close(descriptor)


def start_short_of_descriptors(**config):
    with pytest.raises(StartupError) as caught:
        DistributedRuntime(start_timeout=3, **config).start()
    resource.setrlimit(resource.RLIMIT_NOFILE, FILE_LIMITS)
    return caught.value


@pytest.mark.parametrize(("free", "in_file"), [(4, False), (15, False), (4, True)])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_starts_with_too_few_descriptors_says_so(run, tmp_path, victim, free, in_file):
    config = {"init_method": f"file://{tmp_path}/meet"} if in_file else {}

    def rank():
        if os.environ["RANK"] == str(victim):
            leave_descriptors(free)
        return start_short_of_descriptors(**config)

    errors = run(rank, nproc=2)
    assert [error.ranks for error in errors] == [(victim,)] * 2
    assert "ulimit -n" in str(errors[victim])


@pytest.mark.parametrize(("victim", "free"), [(0, 0), (0, 1), (1, 0)])
def test_a_rank_that_runs_out_of_descriptors_on_its_way_to_the_store_says_so(run, victim, free):
    """With one left, rank 0 can call its own store, which cannot accept the call."""

    def rank():
        if os.environ["RANK"] == str(victim):
            before(store.Finder, "stores", functools.cache(lambda: leave_descriptors(free)))
        return start_short_of_descriptors()

    errors = run(rank, nproc=2)
    assert [error.ranks for error in errors] == [(victim,)] * 2
    assert "ulimit -n" in str(errors[victim])


def before(owner, method, action):
    original = getattr(owner, method)
    setattr(owner, method, lambda *args: (action(), original(*args))[1])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize(
    ("nproc", "victim", "owner", "method"),
    [
        (3, 0, client.RendezvousClient, "_lead"),
        (3, 0, server.RendezvousServer, "_announce"),
        (3, 1, client.RendezvousClient, "_follow"),
        (3, 1, client.RendezvousClient, "_join_tree"),
        (10, 1, client.RendezvousClient, "_join_tree"),
        (10, 9, client.RendezvousClient, "_join_tree"),
    ],
    ids=["store", "leader", "greeted", "counted", "parent", "grandchild"],
)
def test_a_rank_is_lost_during_the_rendezvous(ranks, nproc, victim, owner, method, number):
    def rank():
        if os.environ["RANK"] == str(victim):
            before(owner, method, lambda: os.kill(os.getpid(), number))
        with pytest.raises(StartupError) as caught:
            DistributedRuntime(start_timeout=2 + nproc // 3).start()
        return caught.value

    others = [index for index in range(nproc) if index != victim]
    with ranks.start(rank, nproc=nproc, quick_exit=True) as job:
        if not job.wait(AT_ONCE + 5, others):
            job.collect_stacks()
        outcomes = job.finish()
    for error in values([outcomes[index] for index in others]):
        assert error.ranks == (victim,), error


def test_a_store_that_freezes_in_mid_call_is_named(ranks, tmp_path):
    def rank():
        if os.environ["RANK"] == "0":
            before(client.RendezvousClient, "_lead", lambda: wait_for(tmp_path / "never"))
            (tmp_path / "pid").write_text(str(os.getpid()))
            return total()

        def freeze():
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGSTOP)

        before(client.RendezvousClient, "_attend", freeze)
        return failed_start(2)

    with ranks.start(rank, nproc=2, quick_exit=True) as job:
        job.wait(AT_ONCE + 5, [1])
        (error,) = values(job.finish()[1:])
    assert error.ranks == (0,) and "frozen" in str(error)
