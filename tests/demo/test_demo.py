"""The demo: the same result on any number of ranks, and across a stop."""

import hashlib
import os
import signal
import time

import pytest
import torch

from runtime_manager import DistributedRuntime
from runtime_manager.cli import main
from runtime_manager.demo.inputs import read_text
from runtime_manager.demo.model import ByteTransformer, mean_loss
from runtime_manager.demo.train import evaluate, split
from tests.processes import process, torchrun

pytestmark = pytest.mark.slow

DEMO = ["-m", "runtime_manager", "demo"]
FIRST_SETTINGS = {"CONTEXT": 64, "WIDTH": 64, "HEADS": 4, "LAYERS": 2, "BATCH": 24, "SEED": 0}
FIRST_SETTINGS |= {"LEARNING_RATE": 5e-3, "WARMUP_STEPS": 20, "_SHORTEST": 650}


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


def val_loss(stdout):
    name, value = stdout.splitlines()[-1].split("=")
    assert name == "val_loss" and stdout.count("val_loss=") == 1
    return float(value)


def saved(out):
    state = dict.fromkeys(("model", "optimizer", "step", "run"))
    DistributedRuntime().load_checkpoint(out, state, random_state=False)
    return state


def write_single_file(out, **changes):
    """What the demo of commit 7ef8db5 saved, one step into a run."""
    model = ByteTransformer()
    optimizer = torch.optim.AdamW(model.parameters())
    mean_loss(model, split(read_text(None))[0][:2]).backward()
    optimizer.step()
    run = {"text": hashlib.sha256(read_text(None)).hexdigest(), "settings": FIRST_SETTINGS}
    state = {"run": run | changes, "step": 9, "model": model.state_dict()}
    out.mkdir()
    torch.save(state | {"optimizer": optimizer.state_dict()}, out / "checkpoint.pt")
    return model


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
    model, text = ByteTransformer().eval(), read_text(None)[:4490]
    windows = split(text)[1]
    assert bytes(windows[:, 1:].flatten().tolist()) == text[-448:]
    expected = mean_loss(model, windows).item()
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
        while not list(tmp_path.glob("checkpoint_*")):
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        family = run.children(recursive=True)
        (os.kill if target == "torchrun" else os.killpg)(run.pid, signal.SIGTERM)
        stderr = run.communicate(timeout=60)[1]
    assert f"stopped at step {saved(tmp_path)['step']} of" in stderr
    assert target == "torchrun" or run.returncode == 0  # torchrun reports the signal as a failure.
    assert not any(member.is_running() for member in family)


def test_it_resumes_from_the_first_format(demo, tmp_path):
    model = write_single_file(out := tmp_path / "out")
    before = (out / "checkpoint.pt").read_bytes()
    expected = mean_loss(model.eval(), split(read_text(None))[1]).item()
    assert val_loss(demo(2, "--steps", 9, "--out", out).out) == pytest.approx(expected)
    assert "resuming from step 9" in demo(2, "--steps", 11, "--out", out).err
    assert saved(out)["optimizer"]["state"]["position"]["step"] == 3
    assert "resuming from step 11" in demo(1, "--steps", 12, "--out", out).err
    assert (out / "checkpoint.pt").read_bytes() == before


def test_nothing_is_saved_if_a_peer_dies_before_the_state_is_copied(ranks, tmp_path):
    def rank():
        if os.environ["RANK"] == "1":
            step = DistributedRuntime.should_stop
            DistributedRuntime.should_stop = lambda manager: step(manager) or os._exit(9)
        return main(["demo", "--steps", "1", "--out", str(tmp_path)])

    survivor, _ = ranks.run(rank, nproc=2, quick_exit=True)
    assert survivor.value == 1 and list(tmp_path.iterdir()) == []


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
        ("--out cut", "manifest.json is missing"),
    ],
)
def test_bad_files_get_one_line(runtime, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    (tmp_path / "short").write_text("To be")
    changes = {"other_text": {"text": ""}, "other_settings": {"settings": {}}}
    for name in (*changes, "ahead", "damaged"):
        write_single_file(tmp_path / name, **changes.get(name, {}))
    os.truncate(tmp_path / "damaged" / "checkpoint.pt", 100)
    (tmp_path / "cut" / "checkpoint_00000001").mkdir(parents=True)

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
