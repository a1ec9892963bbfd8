"""Checkpoints under full disks, damage, kills and restarts."""

import contextlib
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch import nn

from runtime_manager import CheckpointError, DistributedRuntime, MismatchError, PeerError
from runtime_manager.comm import communicator_of
from tests import checkpoint_damages, checkpoint_kills
from tests.accelerator.jobs import die
from tests.checkpoint.helpers import names
from tests.devices import on_simulator
from tests.processes import process, torchrun
from tests.training import adam, build, texts, train_alone, train_step, weights, wrap


def new_state(seed, kind="fsdp"):
    model, _ = wrap(kind, build(seed))
    return {"step": seed, "model": model, "optimizer": adam(model)}


@contextlib.contextmanager
def refused(state, match):
    """The block raises on this rank, changes nothing of `state`, and leaves the runtime usable."""

    def snapshot():
        return (
            state["step"],
            weights(state["model"]),
            torch.get_rng_state(),
            len(state["optimizer"].state),
        )

    before = snapshot()
    with pytest.raises(CheckpointError, match=match) as caught:
        yield caught
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)
    assert DistributedRuntime().all_reduce(1) == DistributedRuntime().world_size


@pytest.mark.slow
@pytest.mark.distributed(world_size=2)
def test_each_damaged_file_is_named_and_never_skipped(manager, tmp_path):
    run, state = tmp_path / "run", new_state(0)
    older, newest = (manager.save_checkpoint(run, new_state(seed)) for seed in (1, 2))
    manager.run_on_main(shutil.copytree, newest, tmp_path / "copy")
    assert names(newest) == [".metadata", "__0_0.distcp", "__1_0.distcp", "manifest.json"]
    for file in sorted(newest.iterdir()):
        for damage in (os.unlink, lambda path: os.truncate(path, path.stat().st_size // 2)):
            manager.run_on_main(damage, file)
            for path in (run, newest):
                with refused(state, f"{file} is (missing|cut)"):
                    manager.load_checkpoint(path, state, missing_ok=True)
            manager.run_on_main(shutil.copy, tmp_path / "copy" / file.name, file)
    assert manager.load_checkpoint(older, state) == older and state["step"] == 1

    file = newest / "__1_0.distcp"
    manager.run_on_main(file.write_bytes, bytes(file.stat().st_size))
    with pytest.raises(CheckpointError, match=str(newest)):
        manager.load_checkpoint(run, state)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_or_a_newer_release_wrote(runtime, tmp_path, encoding):
    manifest = runtime.save_checkpoint(tmp_path, {"step": 1}) / "manifest.json"
    text = manifest.read_text()
    manifest.write_text(text, encoding, newline="\r\n")
    assert runtime.load_checkpoint(tmp_path, {"step": 0}) == manifest.parent
    manifest.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(CheckpointError, match=r"manifest\.json has format version 3.*Upgrade"):
        runtime.load_checkpoint(tmp_path, {})
    runtime.save_checkpoint(tmp_path, {}, keep=1)
    assert manifest.exists()


@pytest.mark.slow
@pytest.mark.distributed(world_size=2)
def test_what_does_not_fit_is_named_before_anything_changes(manager, tmp_path):
    saved, state = new_state(1), new_state(0)
    train_step(saved["model"], saved["optimizer"], [texts(4)])
    head, loader = nn.Linear(2, 3), manager.data_loader(range(8), 4)
    manager.broadcast_parameters(head)
    manager.save_checkpoint(tmp_path, saved | {"head": head, "loader": loader, "other": adam(head)})
    for extra, words in [
        ({"scheduler": None}, "no 'scheduler'.*'head', 'loader', 'model'"),
        ({"head": nn.Linear(2, 4)}, r"'head.weight' has the shape \[3, 2\].*\[4, 2\]"),
        ({"head": nn.Linear(2, 3 + manager.rank)}, "rank 1: 'head.weight'"),
        ({"head": nn.Linear(2, 3, bias=False)}, "checkpoint has 'head.bias'"),
        ({"head": nn.Sequential(head)}, "module has 'head.0.weight'"),
        ({"head": nn.Linear(2, 3, device="meta")}, "on meta"),
        ({"other": loader}, "saved from an optimizer"),
        ({"head": adam(head)}, "'head' is an optimizer here"),
        ({"loader": manager.data_loader(range(9), 4)}, "'loader'.*length 8"),
        ({"other": torch.optim.SGD(head.parameters())}, "SGD here.*AdamW"),
        ({"other": torch.optim.AdamW([head.weight])}, r"\[1\] parameters here"),
        ({"other": adam(nn.Linear(3, 3))}, r"other.state.weight' has the shape"),
    ]:
        with refused(state, words):
            manager.load_checkpoint(tmp_path, state | extra)
    with refused(state, "no 'position' in its per_rank"):
        manager.load_checkpoint(tmp_path, state, per_rank={"position": 0})
    manager.load_checkpoint(tmp_path, only := {"model": build(3)})
    torch.testing.assert_close(weights(only["model"]), weights(saved["model"]))


def test_per_rank_needs_as_many_ranks(runtime):
    from tests.checkpoint.test_contents import FORMAT_1

    with pytest.raises(CheckpointError, match="saved by 2, not 1"):
        runtime.load_checkpoint(FORMAT_1, {}, per_rank={"position": 0})


@pytest.mark.distributed(world_size=2)
def test_what_cannot_be_saved_leaves_nothing(manager, tmp_path):
    with pytest.raises(CheckpointError, match="rank 1: cannot save 'lock'") as caught:
        manager.save_checkpoint(tmp_path, {}, per_rank={"lock": manager.rank and threading.Lock()})
    assert caught.value.ranks == (1,)
    with pytest.raises(CheckpointError, match=r"(?s)'stage.bias' differs.*per_rank"):
        manager.save_checkpoint(tmp_path, {"stage": nn.Linear(1, 1 + manager.rank)})
    for call in (manager.save_checkpoint, manager.load_checkpoint):
        with pytest.raises(MismatchError, match="per_rank"):
            call(tmp_path, {f"key {manager.rank}": 0})
        with pytest.raises(TypeError, match="must be a dict"):
            call(tmp_path, build())
        with pytest.raises(ValueError, match="URL that fsspec knows"):
            call("nowhere://bucket/run", {})
    with pytest.raises(ValueError, match="keep must be at least 1"):
        manager.save_checkpoint(tmp_path, {}, keep=0)
    assert names(tmp_path) == []


def test_paths(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in ("~/a b/é[1]", tmp_path):
        assert runtime.load_checkpoint(path, {}, missing_ok=True) is None
        with pytest.raises(CheckpointError, match=f"no checkpoint in {tmp_path}"):
            runtime.load_checkpoint(path, {})
    saved = runtime.save_checkpoint("~/a b/é[1]/", {"step": 1})
    assert saved == tmp_path / "a b" / "é[1]" / "checkpoint_00000001"
    with pytest.raises(CheckpointError, match="is a checkpoint itself"):
        runtime.save_checkpoint(saved, {})
    with pytest.raises(CheckpointError, match="00000009 is missing"):
        runtime.load_checkpoint(saved.with_name("checkpoint_00000009"), {}, missing_ok=True)
    best = saved.rename(tmp_path / "best")
    assert runtime.load_checkpoint(best, {"step": 0}) == best
    for call in (runtime.save_checkpoint, runtime.load_checkpoint):
        with pytest.raises(CheckpointError, match=r"manifest\.json"):
            call(best / "manifest.json", {})


def test_a_file_of_torch_save_is_sent_to_torch_load(runtime, tmp_path):
    torch.save({"step": 1}, path := tmp_path / "weights.pt")
    with pytest.raises(CheckpointError, match=r"weights\.pt is a file.*torch\.load"):
        runtime.load_checkpoint(path, {"step": 0}, missing_ok=True)


def test_keep_deletes_only_what_is_ours(runtime, tmp_path):
    first, _, third = (runtime.save_checkpoint(tmp_path, {"step": step}) for step in range(3))
    theirs = [first / "notes.txt", tmp_path / "checkpoint_00000000" / "a", tmp_path / "log.partial"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    os.truncate(third / ".metadata", 1)  # So it does not count as one of the two.
    runtime.save_checkpoint(tmp_path, {"step": 3}, keep=2)
    assert names(first) == ["notes.txt"] and len(names(tmp_path)) == 6
    runtime.save_checkpoint(tmp_path, {"step": 4}, keep=1)
    assert names(tmp_path) == [*(f"checkpoint_0000000{n}" for n in (0, 1, 5)), "log.partial"]
    assert all(path.exists() for path in theirs)


@pytest.mark.distributed(world_size=2)
def test_a_path_that_the_ranks_do_not_share(manager, tmp_path):
    homes = [tmp_path / "shared", tmp_path / f"host{manager.rank}"]
    for home in homes:
        home.mkdir(exist_ok=True)
    state = new_state(0)
    manager.save_checkpoint(homes[0] / "run", state)
    os.chdir(homes[manager.rank])
    for call in (manager.save_checkpoint, manager.load_checkpoint):
        with refused(state, "do not share it") as caught:
            call("run", state)
        assert caught.value.ranks == (1,)
    with refused(state, "do not share it"):
        manager.load_checkpoint("run", state, missing_ok=True)
    assert names(homes[0] / "run") == ["checkpoint_00000001"] and names(homes[1]) == []


def fill_the_disk(manager, folder):
    state = new_state(1)
    older = manager.save_checkpoint(folder, state)
    for large in (torch.zeros(2**20), bytes(2**22)):
        with refused(state, "the disk is full") as caught:
            manager.save_checkpoint(folder, state, per_rank={"x": manager.rank and large}, keep=1)
        assert 1 in caught.value.ranks and names(folder) == [older.name]
        manager.save_checkpoint(
            folder, state, per_rank={"x": manager.rank and large}, keep=1, blocking=False
        )
        with refused(state, "the disk is full"):
            manager.wait_for_checkpoint()
    assert manager.load_checkpoint(folder, new_state(2)) == older
    manager.save_checkpoint(folder, state)


@pytest.mark.distributed(world_size=2)
def test_a_limit_on_the_size_of_files(manager, tmp_path):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    fill_the_disk(manager, tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs to mount a file system, as root can")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.distributed(world_size=2)
def test_a_full_disk(manager, small_disk):
    fill_the_disk(manager, small_disk)


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_loses_nothing(ranks, tmp_path):
    report = checkpoint_kills.run(ranks, tmp_path, tmp_path / "run", 6, seed=0, blocking=None)
    assert sum(report.values()) == 6


@pytest.mark.slow
@pytest.mark.distributed(world_size=2)
def test_a_damaged_checkpoint_gives_the_saved_values_or_an_error(manager, tmp_path):
    assert checkpoint_damages.run(manager, tmp_path, 40, seed=0)["refused"] > 30


def test_a_flipped_bit_is_named_by_its_file_and_key(runtime, tmp_path):
    file = runtime.save_checkpoint(tmp_path, {"x": torch.full((9,), 3.0)}) / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(b"\0\0@@", b"\1\0@@", 1))
    with pytest.raises(CheckpointError, match=f"{file} does not match its checksum for 'x'"):
        runtime.load_checkpoint(tmp_path, state := {"x": torch.zeros(9)})
    assert not state["x"].any()


def save_what_an_aborted_collective_left(folder):
    with pytest.raises(PeerError), DistributedRuntime(timeout=30) as manager:
        model = manager.wrap_ddp(manager.place_module(build()))
        manager.save_checkpoint(folder, {"model": model})
        if manager.rank == 1:
            time.sleep(0.3)
            die()
        torch.distributed.broadcast(model.module.head.bias.detach().fill_(torch.nan), src=1)
        manager.save_checkpoint(folder, {"model": model})


@on_simulator
def test_nothing_is_committed_after_a_peer_has_died(ranks, device, tmp_path):
    survivor, _ = ranks.run(
        device.wrap(save_what_an_aborted_collective_left), tmp_path, nproc=2, quick_exit=True
    )
    assert not survivor.failed and names(tmp_path) == ["checkpoint_00000001"]


RESTARTED = """
import os, signal, sys, torch
from runtime_manager import DistributedRuntime
from tests.training import adam, build, texts, train_step, weights, wrap

with DistributedRuntime(device="cpu") as manager:
    model, _ = wrap("ddp", build())
    loader = manager.data_loader(texts(10), 4, micro_batch_size=1, shuffle=True)
    state = {"model": model, "optimizer": adam(model), "loader": loader, "step": 0}
    manager.load_checkpoint(sys.argv[1], state, missing_ok=True)
    manager.print("from step", first := state["step"])
    for epoch in range(loader.epoch, 3):
        for step in loader:
            train_step(model, state["optimizer"], step)
            state["step"] += 1
            if (first, state["step"], manager.rank) == (0, 5, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            if state["step"] % 2 == 0:
                manager.save_checkpoint(sys.argv[1], state, keep=1)
    if manager.is_main:
        torch.save(weights(model), sys.argv[2])
"""


@pytest.mark.slow
def test_torchrun_restarts_a_job_that_lost_a_rank(runtime, quick_start, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path), os.pathsep)
    (script := tmp_path / "train.py").write_text(RESTARTED)
    arguments = "--max-restarts", 1, script, tmp_path / "run", tmp_path / "weights.pt"
    with process(*torchrun(2), *arguments) as job:
        stdout, stderr = job.communicate(timeout=150)
    # Some versions of gloo print too.
    assert (job.returncode, re.findall(r"from step (\d+)", stdout)) == (0, ["0", "4"]), stderr
    loader = runtime.data_loader(texts(10), 4, shuffle=True)
    expected = train_alone([batch for _ in range(3) for batch in loader])
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), expected)


@pytest.mark.distributed(world_size=2)
def test_a_save_makes_few_exchanges(manager, tmp_path):
    state, comm = new_state(0), communicator_of(manager.group(manager.process_group))
    before = comm.calls
    manager.save_checkpoint(tmp_path, state)
    assert comm.calls - before <= 10
