"""`launch` and the fork server, with real processes."""

import atexit
import contextlib
import io
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
from pydantic import ValidationError

from runtime_manager import (
    CollectiveTimeoutError,
    ConfigError,
    PeerError,
    StartupError,
    launch,
)
from runtime_manager.spawn import launching
from runtime_manager.spawn.client import RUNTIME_MODULES
from tests.ranks import RankServer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    with RankServer(RUNTIME_MODULES) as server:
        yield server


@pytest.fixture
def warm(server, monkeypatch):
    """Make `launch` borrow the module's server, which spares each test an import of torch."""
    monkeypatch.setattr(launching, "RankServer", lambda _: contextlib.nullcontext(server))
    monkeypatch.setattr(launching, "_NOTICE_SECONDS", 2.0)


def rank():
    return int(os.environ["RANK"])


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_results_come_in_rank_order_and_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    me, offset = psutil.Process(), 10
    children, descriptors = set(me.children(recursive=True)), me.num_fds()

    def work(manager, scale):
        total = manager.all_reduce(torch.tensor([manager.rank + offset]))
        return manager.rank, total * scale, manager.config.seed, torch.ones(2**20).share_memory_()

    results = launch(work, 2, nproc=3, config={"seed": 7}, timeout="2m")
    assert [(r, total.item(), seed, big.sum().item()) for r, total, seed, big in results] == [
        (r, 66, 7, 2**20) for r in range(3)
    ]
    assert set(me.children(recursive=True)) <= children
    assert me.num_fds() <= descriptors
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("victim", [0, 1])
def test_the_first_cause_is_raised_and_hooks_run(warm, tmp_path, victim):
    def work(manager):
        manager.on_shutdown(lambda m: (tmp_path / str(m.rank)).touch())
        manager.barrier()
        if manager.rank == victim:
            raise KeyError("the cause")
        manager.barrier()

    with pytest.raises(PeerError) as caught:
        launch(work, nproc=3, timeout=60)
    assert caught.value.ranks == (victim,)
    assert str(caught.value).startswith(f"rank {victim} raised KeyError: 'the cause'")
    assert 'raise KeyError("the cause")' in str(caught.value)
    assert isinstance(caught.value.__cause__, KeyError)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL"),
        (lambda: os._exit(0), "exited with code 0 before"),
        (lambda: sys.exit(3), "SystemExit: 3"),
    ],
)
def test_a_rank_that_ends_is_named(warm, end, message):
    def work(manager):
        if manager.rank == 1:
            end()
        manager.barrier()

    with pytest.raises(PeerError, match=message) as caught:
        launch(work, nproc=2, timeout=60)
    assert caught.value.ranks == (1,)


def test_a_failure_ends_a_busy_rank(warm):
    start = time.monotonic()
    with pytest.raises(PeerError, match="ZeroDivisionError") as caught:
        launch(lambda manager: time.sleep(600 / manager.rank), nproc=2)
    assert caught.value.ranks == (0,)
    assert time.monotonic() - start < 25


def test_a_frozen_rank_is_blamed_and_not_the_one_that_noticed(warm):
    def work(manager):
        if manager.rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        manager.barrier(timeout=1)

    with pytest.raises(PeerError) as caught:
        launch(work, nproc=2, timeout=60)
    assert caught.value.ranks == (1,)


def test_timeout_names_the_late_rank_with_its_stack(warm):
    def dawdle(manager):
        time.sleep(600 * manager.rank)

    with pytest.raises(CollectiveTimeoutError, match=r'test_launch.py", line \d+ in dawdle') as e:
        launch(dawdle, nproc=2, timeout=4)
    assert e.value.ranks == (1,)


def test_what_cannot_be_pickled_is_explained(warm):
    with pytest.raises(TypeError, match="cannot be sent to the ranks"):
        launch(print, threading.Lock(), nproc=2)
    with pytest.raises(PeerError, match="result cannot be pickled"):
        launch(lambda manager: threading.Lock(), nproc=1, timeout=60)

    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def work(manager):
        raise Awkward("this", "that")

    with pytest.raises(PeerError, match="Awkward: this and that"):
        launch(work, nproc=1, timeout=60)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"nproc": 0}, ConfigError, "nproc"),
        ({"nproc": "2"}, ConfigError, "nproc"),
        ({"nproc": True}, ConfigError, "nproc"),
        ({"nproc": 2, "timeout": -1}, ValidationError, "timeout"),
        ({"nproc": 2, "config": {"sead": 1}}, ValidationError, "seed"),
        ({"nproc": 2, "config": {"rank": 0}}, ConfigError, "rank=0"),
        ({"nproc": 2, "config": {"world_size": 3}}, ConfigError, "world_size=3"),
    ],
)
def test_bad_arguments_fail_in_the_caller(warm, options, error, message):
    with pytest.raises(error, match=message):
        launch(print, **options)


def test_an_outer_launcher_does_not_reach_the_ranks(warm, monkeypatch):
    outer = {"RANK": 5, "WORLD_SIZE": 8, "GROUP_RANK": 1, "RUNTIME_MANAGER_RANK": 5}
    outer |= {"TORCHELASTIC_RUN_ID": "a", "TORCHELASTIC_USE_AGENT_STORE": True}
    outer |= {"SLURM_PROCID": 5, "SLURM_NTASKS": 8, "SLURM_STEP_ID": 0, "SLURM_JOB_ID": 1}
    for name, value in outer.items():
        monkeypatch.setenv(name, str(value))
    assert launch(lambda m: m.all_gather(m.rank), nproc=2, timeout=60) == [[0, 1]] * 2


def test_stop_signals_are_forwarded(warm):
    caller = os.getpid()

    def work(manager):
        if manager.is_main:
            os.kill(caller, signal.SIGUSR1)
        while not manager.should_stop():
            time.sleep(0.01)
        return "stopped"

    before = signal.getsignal(signal.SIGUSR1)
    assert (
        launch(work, nproc=2, config={"stop_signals": ["SIGUSR1"]}, timeout=60) == ["stopped"] * 2
    )
    assert signal.getsignal(signal.SIGUSR1) == before


def test_ranks_take_on_the_callers_present_state(server, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("VALUE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LATE", "1")

    def work():
        import late_module
        import numpy

        state = late_module.VALUE, Path.cwd(), os.environ["LATE"], os.environ.get("MASTER_PORT")
        return state, torch.rand(1).item(), numpy.random.rand()

    outcomes = server.run(work, nproc=2, env={"MASTER_PORT": None}, quick_exit=True)
    first, second = (outcome.value for outcome in outcomes)
    assert first[0] == second[0] == (3, tmp_path, "1", None)
    assert first[1] != second[1] and first[2] != second[2]


@pytest.mark.parametrize("quick_exit", [False, True])
def test_exit_handlers_run_and_output_reaches_a_stream_without_a_file(server, quick_exit):
    def work():
        print("é" * 100_000, end="")
        atexit.register(print, "bye", end="")

    with contextlib.redirect_stdout(io.StringIO()) as out:
        server.run(work, nproc=1, quick_exit=quick_exit)
    assert out.getvalue() == "é" * 100_000 + "bye"


def test_plain_processes_outlive_each_others_failures(server):
    def work():
        if rank() == 0:
            raise ValueError("first")
        if rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        return os.getpid()

    raised, killed, fine = server.run(work, nproc=3, quick_exit=True)
    assert (type(raised.error), raised.exit_code) == (ValueError, 1)
    assert 'raise ValueError("first")' in raised.traceback
    assert (killed.error, killed.exit_code, killed.failed) == (None, -signal.SIGKILL, True)
    assert (fine.value, fine.exit_code, fine.failed) == (fine.pid, 0, False)


def test_ending_one_job_ends_its_orphans_and_spares_another_job(server):
    def leave_orphan():
        return subprocess.Popen(["sleep", "600"], start_new_session=True).pid

    with server.start(time.sleep, 600, nproc=1) as other:
        (outcome,) = server.run(leave_orphan, nproc=1, quick_exit=True)
        assert not psutil.pid_exists(outcome.value)
        assert not other.wait(0)
    assert not psutil.pid_exists(other.ranks[0].pid)


def test_a_signal_to_every_process_is_left_to_the_ranks(server):
    def work():
        caught = []
        signal.signal(signal.SIGTERM, lambda number, _: caught.append(number))
        for process in [*psutil.Process().parents()[:2], psutil.Process()]:
            process.terminate()
        wait_for(lambda: caught)
        return caught[0]

    (outcome,) = server.run(work, nproc=1, quick_exit=True)
    assert outcome.value == signal.SIGTERM and server.alive


def test_a_server_that_cannot_import_says_why():
    with RankServer(["no_such_module"]) as broken, pytest.raises(StartupError, match="no_such_mod"):
        broken.run(print, nproc=1)


def test_a_script_needs_no_guard_and_keeps_its_classes(tmp_path):
    (tmp_path / "helper.py").write_text(
        "from runtime_manager import launch\ndef work(manager): pass\nlaunch(work, nproc=1)"
    )
    script = """
        import dataclasses
        from runtime_manager import PeerError, launch

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * SCALE

        SCALE = 1
        print("once")
        results = launch(lambda manager: manager.all_gather_object(Point(manager.rank)), nproc=2)
        SCALE = 5
        print(results == [[Point(0), Point(1)]] * 2, results[0][1].scaled())
        try:
            import helper
        except PeerError as error:
            print("would never end" in str(error))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    # torch 2.9's gloo prints too, in pieces.
    lines = [line for line in done.stdout.splitlines() if line.startswith(("once", "True"))]
    assert lines == ["once", "True 5", "True"], done.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_nothing_outlives_the_caller(tmp_path, number):
    script = """
        import os, signal, subprocess, time
        from runtime_manager import launch

        def work(manager):
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            open(f"ready{manager.rank}", "w").close()
            if manager.rank:
                os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        launch(work, nproc=2)
    """
    caller = psutil.Popen([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path)
    try:
        wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        family = caller.children(recursive=True)
        assert len(family) >= 4
        caller.send_signal(number)
        assert caller.wait(30) == -number
        wait_for(lambda: not any(running(process.pid) for process in family), 10)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            caller.kill()


def test_a_notebook_launches_twice(tmp_path, monkeypatch):
    jupyter = pytest.importorskip("jupyter_client.manager")
    pytest.importorskip("ipykernel")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel, client = jupyter.start_new_kernel(kernel_name="python3", cwd=tmp_path)

    def cell(code):
        texts = []
        reply = client.execute_interactive(
            textwrap.dedent(code),
            timeout=90,
            output_hook=lambda message: texts.append(message["content"].get("text", "")),
        )
        return "".join(texts), reply["content"]

    try:
        cell("""
            from runtime_manager import launch
            def work(manager, divisor):
                print(f"hello from {manager.rank}")
                return manager.all_reduce(offset) // divisor
        """)
        text, reply = cell("offset = 4; print(launch(work, 2, nproc=2))")
        assert all(part in text for part in ("hello from 0", "hello from 1", "[4, 4]")), reply
        text, reply = cell("offset = 5; print(launch(work, 1, nproc=2))")
        assert "[10, 10]" in text, reply
        _, reply = cell("launch(work, 0, nproc=1)")
        assert reply["ename"] == "PeerError"
        assert "all_reduce(offset) // divisor" in reply["evalue"]
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
