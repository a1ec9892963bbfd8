"""The demo: the same result on any number of ranks, and across a stop."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

from runtime_manager import DistributedRuntime
from runtime_manager.cli import main
from runtime_manager.demo import checkpoint
from runtime_manager.demo.inputs import CONTEXT, DemoError, read_text
from runtime_manager.demo.model import ByteTransformer, summed_loss
from runtime_manager.demo.train import evaluate, split

DEMO = ["-m", "runtime_manager", "demo"]


@pytest.fixture
def demo(ranks, capfd):
    """Run the command on forked ranks, as a launcher would, and return its output."""

    def run(nproc, *options, before=lambda: None):
        def rank():
            before()
            return main(["demo", *map(str, options)])

        outcomes = ranks.run(rank, nproc=nproc, timeout=120, quick_exit=True)
        output = capfd.readouterr()
        assert [outcome.value for outcome in outcomes] == [0] * nproc, output.err
        return output

    return run


@contextlib.contextmanager
def process(*arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **pipes) as p:
        try:
            yield p
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*p.children(recursive=True), p]:
                    member.kill()


def torchrun(nproc):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return ["-m", "torch.distributed.run", "--nproc-per-node", nproc, *address]


def val_loss(stdout):
    name, value = stdout.splitlines()[-1].split("=")
    assert name == "val_loss" and stdout.count("val_loss=") == 1
    return float(value)


def saved(out):
    return torch.load(out / checkpoint.NAME)


def test_it_learns(quick_start):
    with process(*DEMO, "--nproc", 2) as run:
        stdout, stderr = run.communicate(timeout=170)
    assert run.returncode == 0, stderr
    assert val_loss(stdout) < 2.3
    assert "300/300" in stderr


def test_rank_counts_agree(demo):
    """`end_to_end/` compares the real launchers with one rank."""
    losses = [val_loss(demo(nproc, "--steps", 20).out) for nproc in (1, 2, 3, 4)]
    assert max(losses) - min(losses) < 1e-4


def test_the_shortest_file_of_any_bytes_leaves_a_rank_nothing_to_evaluate(demo, tmp_path):
    (tmp_path / "bytes").write_bytes((bytes(range(256)) * 3)[:650])
    options = ("--steps", 2, "--text", tmp_path / "bytes", "--local-rank=0")
    assert val_loss(demo(2, *options).out) == pytest.approx(val_loss(demo(1, *options).out), 1e-5)


@pytest.mark.distributed(world_size=3)
def test_every_held_out_byte_counts_once(manager):
    torch.manual_seed(0)
    model, text = ByteTransformer(), read_text(None)[:4490]
    windows = split(text)[1]
    assert bytes(windows[:, 1:].flatten().tolist()) == text[-448:]
    expected = summed_loss(model, windows).item() / (7 * CONTEXT)
    assert evaluate(manager, model, windows) == pytest.approx(expected)


def test_a_signal_to_one_rank_resumes_bit_for_bit(demo, tmp_path):
    def signal_in_step_5():
        from runtime_manager.demo import train

        real = train.train_step

        def step(manager, *args):
            if manager.rank == 2 and args[-1] == 4:
                os.kill(os.getpid(), signal.SIGUSR1)
            return real(manager, *args)

        train.train_step = step

    # Three ranks, since the order of a sum of two does not matter.
    whole = demo(3, "--steps", 10, "--out", tmp_path / "whole")
    options = ("--steps", 10, "--out", tmp_path / "broken")
    stopped = demo(3, *options, before=signal_in_step_5)
    assert "stopped at step 5 of 10" in stopped.err and "val_loss" not in stopped.out
    assert val_loss(demo(3, *options).out) == val_loss(whole.out)
    torch.testing.assert_close(
        saved(tmp_path / "broken")["model"], saved(tmp_path / "whole")["model"], rtol=0, atol=0
    )
    assert val_loss(demo(3, *options).out) == val_loss(whole.out)  # Nothing is left to train.


@pytest.mark.parametrize("target", ["torchrun", "group"])
def test_sigterm_from_outside_saves(quick_start, tmp_path, target):
    command = [*torchrun(2), *DEMO] if target == "torchrun" else [*DEMO, "--nproc", 2]
    with process(*command, "--steps", 100_000, "--out", tmp_path) as run:
        deadline = time.monotonic() + 120
        while not (tmp_path / checkpoint.NAME).exists():
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        family = run.children(recursive=True)
        (os.kill if target == "torchrun" else os.killpg)(run.pid, signal.SIGTERM)
        stderr = run.communicate(timeout=60)[1]
    assert f"stopped at step {saved(tmp_path)['step']} of" in stderr
    assert target == "torchrun" or run.returncode == 0  # torchrun reports the signal as a failure.
    assert not any(member.is_running() for member in family)


def test_a_kill_during_the_save_keeps_the_previous_checkpoint(ranks, tmp_path):
    def dies_before_the_rename():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        checkpoint.save(tmp_path, checkpoint.serialize({"step": 2}))

    checkpoint.save(tmp_path, checkpoint.serialize({"step": 1}))
    (outcome,) = ranks.run(dies_before_the_rename, nproc=1)
    assert outcome.exit_code == -signal.SIGKILL
    assert saved(tmp_path) == {"step": 1}
    checkpoint.save(tmp_path, checkpoint.serialize({"step": 2}))
    assert [path.name for path in tmp_path.iterdir()] == [checkpoint.NAME]


def test_nothing_is_saved_if_a_peer_dies_before_the_state_is_copied(ranks, tmp_path):
    def rank():
        if os.environ["RANK"] == "1":
            step = DistributedRuntime.should_stop
            DistributedRuntime.should_stop = lambda manager: step(manager) or os._exit(9)
        return main(["demo", "--steps", "1", "--out", str(tmp_path)])

    survivor, _ = ranks.run(rank, nproc=2, quick_exit=True)
    assert survivor.value == 1 and list(tmp_path.iterdir()) == []


def test_a_failed_save_is_one_line(tmp_path):
    with pytest.raises(DemoError, match="cannot save"):
        checkpoint.save(tmp_path / "gone", b"")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--text missing", "No such file"),
        ("--text .", "directory"),
        ("--text empty", "is empty"),
        ("--text short --nproc 2", "too short"),
        ("--out short", "must be a writable directory"),
        ("--out other_text", "different text"),
        ("--out other_settings --nproc 2", "different settings"),
        ("--out ahead --steps 5", "past --steps 5"),
        ("--out damaged", "damaged"),
    ],
)
def test_bad_files_get_one_line(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("To be")
    run = checkpoint.identify(read_text(None))
    changes = {"other_text": {"text": ""}, "other_settings": {"settings": {}}, "ahead": {}}
    for name, change in {**changes, "damaged": {}}.items():
        (tmp_path / name).mkdir()
        checkpoint.save(tmp_path / name, checkpoint.serialize({"run": run | change, "step": 9}))
    os.truncate(tmp_path / "damaged" / checkpoint.NAME, 100)

    assert main(["demo", *options.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("arguments", ["--nproc 2 demo", "demo --nproc 2", "--nproc=2 doctor"])
def test_nproc_under_a_launcher_gets_one_line(monkeypatch, capsys, arguments):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "drop --nproc" in line and "WORLD_SIZE=4" in line


@pytest.mark.parametrize("arguments", ["", "demo --steps 0", "demo --nproc two", "train"])
def test_bad_usage(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


def test_help_does_not_import_torch():
    with process("-X", "importtime", *DEMO, "--help") as run:
        stdout, imports = run.communicate(timeout=60)
    assert "--steps" in stdout and " torch" not in imports
