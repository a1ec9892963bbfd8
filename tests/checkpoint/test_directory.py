"""Which checkpoints a directory keeps, which one a load takes, and two jobs in one directory."""

import errno
import os
import random
import shutil
import stat
import types
from pathlib import Path

import pytest
import torch
from torch import nn

from runtime_manager import CheckpointError
from runtime_manager.checkpoint import Checkpointer, directory, find
from runtime_manager.checkpoint.storage import Location, locate
from tests import checkpoint_rivals
from tests.checkpoint.helpers import logged, names, numbers


def another_job(runtime):
    """Return its `save`."""
    job, groups = Checkpointer(), runtime._state.groups
    return lambda path, state: job.save(groups, path, state, None, None, True)


def test_a_job_that_has_been_overtaken_is_refused_until_it_loads(runtime, tmp_path):
    runtime.save_checkpoint(tmp_path, {"step": 1})
    another_job(runtime)(tmp_path, {"step": 2})
    for path in (tmp_path, tmp_path / ".." / tmp_path.name):
        with pytest.raises(CheckpointError, match=r"another job has saved .*00000002"):
            runtime.save_checkpoint(path, {"step": 1}, keep=1)
    assert names(tmp_path) == ["checkpoint_00000001", "checkpoint_00000002"]
    runtime.load_checkpoint(tmp_path, {"step": 0})
    runtime.save_checkpoint(tmp_path, {"step": 3}, keep=1)
    assert numbers(tmp_path) == [3]


def test_a_job_that_found_nothing_can_be_overtaken_too(runtime, tmp_path):
    assert runtime.load_checkpoint(tmp_path / "run", {}, missing_ok=True) is None
    another_job(runtime)(tmp_path / "run", {})
    with pytest.raises(CheckpointError, match="another job"):
        runtime.save_checkpoint(tmp_path / "run", {})


def test_users_may_delete_checkpoints_but_a_new_one_under_an_old_name_is_seen(runtime, tmp_path):
    run = tmp_path / "run"
    *_, newest = (runtime.save_checkpoint(run, {}) for _ in range(3))
    for deleted in (newest, run):
        shutil.rmtree(deleted)
        runtime.save_checkpoint(run, {})
    shutil.rmtree(run)
    another_job(runtime)(run, {})
    with pytest.raises(CheckpointError, match="another job"):
        runtime.save_checkpoint(run, {})


@pytest.mark.parametrize("stale", [30, -1])
@pytest.mark.parametrize("moment", ["write", "commit"])
def test_a_save_that_another_job_passes_is_refused(runtime, tmp_path, monkeypatch, stale, moment):
    from runtime_manager.checkpoint import manifest, writer

    owner, name = (writer, "write") if moment == "write" else (manifest.Manifest, "write")
    plain = getattr(owner, name)

    def after_a_rival(*args):
        monkeypatch.setattr(owner, name, plain)
        another_job(runtime)(tmp_path, {"step": 2})
        return plain(*args)

    monkeypatch.setattr(directory, "_STALE", stale)
    monkeypatch.setattr(owner, name, after_a_rival)
    with pytest.raises(CheckpointError, match="another job"):
        runtime.save_checkpoint(tmp_path, {"step": 1}, keep=1)
    runtime.load_checkpoint(tmp_path, state := {"step": 0})
    assert (names(tmp_path), state) == (["checkpoint_00000002"], {"step": 2})


@pytest.mark.slow
def test_of_two_jobs_every_save_that_succeeded_loads(ranks, tmp_path):
    assert checkpoint_rivals.run(ranks, str(tmp_path), saves=10)["saved"] >= 1


@pytest.mark.distributed(world_size=2)
def test_another_jobs_first_save_may_end_during_a_load(manager, tmp_path, monkeypatch):
    def find_and_then_save(given):
        found = plain(given)
        if manager.is_main and saved.exists():
            saved.rename(tmp_path / saved.name)
        return found

    saved, plain = manager.save_checkpoint(tmp_path / ".aside", {"step": 1}), find._find
    monkeypatch.setattr(find, "_find", find_and_then_save)
    manager.load_checkpoint(tmp_path, state := {"step": 0}, missing_ok=True)
    assert state == {"step": 1}


def test_a_killed_save_is_passed_over_and_a_lost_file_is_not(runtime, tmp_path):
    first = runtime.save_checkpoint(tmp_path, {"step": 1})
    claim = directory.Claim.make(directory.Listing(locate(tmp_path, 1)))
    (claim.checkpoint / "manifest.json").create(b'{"format')
    assert runtime.load_checkpoint(tmp_path, {}) == first
    third = runtime.save_checkpoint(tmp_path, {"step": 3})
    assert names(tmp_path) == [first.name, third.name]
    for file in third.iterdir():
        file.unlink()
    with pytest.raises(CheckpointError, match=r"00000003/manifest\.json is missing"):
        runtime.load_checkpoint(tmp_path, {}, missing_ok=True)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_keep_spares_the_newest_finite_checkpoint(runtime, tmp_path, as_dict, bad):
    model = nn.Linear(2, 2)
    state = {"model": model.state_dict() if as_dict else model, "best": torch.tensor(torch.inf)}
    for value, left in [(1, [1]), (2, [1, 2]), (bad, [2, 3]), (bad, [2, 3, 4]), (bad, [2, 4, 5])]:
        model.bias.data[0] = value
        runtime.save_checkpoint(tmp_path, state, keep=2)
        assert numbers(tmp_path) == left
    model.bias.data[0] = 3
    runtime.save_checkpoint(tmp_path, state, keep=2)
    assert numbers(tmp_path) == [5, 6]


@pytest.mark.parametrize(
    "of",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: [dict(model.state_dict())],
        lambda model: types.SimpleNamespace(alpha=model.weight_hh_l0),
    ],
)
def test_keep_finds_parameters_in_any_shape_and_takes_no_mask_for_one(runtime, tmp_path, of):
    (model := nn.LSTM(1, 1)).mask = nn.Module()
    model.mask.register_buffer("bias", torch.tensor([0, -torch.inf]))
    for value in (1, torch.nan):
        model.weight_hh_l0.data[0] = value
        runtime.save_checkpoint(tmp_path, {"model": of(model)}, keep=1)
    assert numbers(tmp_path) == [1, 2]


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.distributed(world_size=2)
def test_keep_spares_the_newest_with_equal_replicas(manager, tmp_path, as_dict):
    manager.broadcast_parameters(model := nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    model[1].running_mean += manager.rank
    held = [model.state_dict(), random.Random(manager.rank)] if as_dict else model
    state = {"model": held, "loss": manager.rank}
    for drift, left in [(0, [1]), (0, [2]), (1, [2, 3]), (1, [2, 4])]:
        model[0].bias.data += drift * manager.rank
        manager.save_checkpoint(tmp_path, state, keep=1)
        assert numbers(tmp_path) == left


def test_keep_spares_what_a_link_points_to(runtime, tmp_path):
    first, second = (runtime.save_checkpoint(tmp_path, {"step": step}) for step in (1, 2))
    (tmp_path / "best").symlink_to(first.name)
    (tmp_path / "index").symlink_to(second / ".metadata")
    for _ in range(2):
        runtime.save_checkpoint(tmp_path, {"step": 3}, keep=1)
    runtime.load_checkpoint(tmp_path / "best", state := {"step": 0})
    assert (numbers(tmp_path), state) == ([1, 2, 4], {"step": 1})


def test_after_a_rollback_the_abandoned_ones_go_first(runtime, tmp_path):
    first, *_ = [runtime.save_checkpoint(tmp_path, {}) for _ in range(3)]
    runtime.load_checkpoint(first, {})
    runtime.save_checkpoint(tmp_path, {}, keep=3)
    assert numbers(tmp_path) == [1, 3, 4]
    runtime.shutdown()  # The next job knows it too.
    runtime.save_checkpoint(tmp_path, {}, keep=3)
    assert numbers(tmp_path) == [1, 4, 5]


@pytest.mark.parametrize(("is_scratch", "left"), [(True, [3, 4]), (False, [1, 4])])
def test_a_look_at_older_weights_is_no_rollback(runtime, tmp_path, is_scratch, left):
    state = {"model": nn.Linear(1, 1)}
    first, *_ = [runtime.save_checkpoint(tmp_path, state) for _ in range(3)]
    runtime.load_checkpoint(first, {"model": nn.Linear(1, 1)} if is_scratch else state)
    runtime.save_checkpoint(tmp_path, state, keep=2)
    assert numbers(tmp_path) == left


def test_a_look_at_an_older_number_or_teacher_is_no_rollback(runtime, tmp_path):
    state = {"model": nn.Linear(1, 1), "teacher": nn.Linear(1, 1), "loss": 0.5}
    first, *_ = [runtime.save_checkpoint(tmp_path, state) for _ in range(3)]
    runtime.load_checkpoint(first, {"loss": 0.0})
    runtime.load_checkpoint(first, {"model": state["teacher"], "loss": 0.0})
    runtime.save_checkpoint(tmp_path, state, keep=2)
    assert numbers(tmp_path) == [3, 4]


def test_a_marker_that_cannot_be_deleted_excuses_no_lost_manifest(runtime, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr(Location, "remove", refuse)
        *_, newest = [runtime.save_checkpoint(tmp_path, {}) for _ in range(2)]
    assert runtime.load_checkpoint(tmp_path, {}) == newest
    (newest / "manifest.json").rename(aside := tmp_path / "aside")
    with pytest.raises(CheckpointError, match=r"00000002/manifest\.json is missing"):
        runtime.load_checkpoint(tmp_path, {})
    aside.rename(newest / "manifest.json")
    last = runtime.save_checkpoint(tmp_path, {}, keep=1)
    assert names(tmp_path) == [last.name]


def test_a_marker_that_was_left_excuses_no_changed_manifest(runtime, tmp_path):
    *_, newest = [runtime.save_checkpoint(tmp_path, {}) for _ in range(2)]
    (tmp_path / f".{newest.name}.writing").touch()
    assert runtime.load_checkpoint(tmp_path, {}) == newest
    (file := newest / "manifest.json").write_text(file.read_text().replace("true", "false"))
    with pytest.raises(CheckpointError, match="does not match its checksum"):
        runtime.load_checkpoint(tmp_path, {})


@pytest.mark.parametrize("code", [errno.EIO, errno.EINVAL])
def test_a_directory_that_cannot_be_synced(runtime, tmp_path, monkeypatch, code):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    runtime.save_checkpoint(tmp_path, {})
    monkeypatch.setattr(os, "fsync", fsync)
    if code == errno.EIO:
        with pytest.raises(CheckpointError, match="Input/output error"):
            runtime.save_checkpoint(tmp_path, {}, keep=1)
    else:
        runtime.save_checkpoint(tmp_path, {}, keep=1)
    assert names(tmp_path) == [f"checkpoint_0000000{1 if code == errno.EIO else 2}"]


def test_a_mount_that_cannot_rename(runtime, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    for name in ("rename", "replace", "link"):
        monkeypatch.setattr(os, name, refuse)
    with logged() as said:
        for step in (1, 2):
            runtime.save_checkpoint(tmp_path, {"step": step}, keep=1)
    runtime.load_checkpoint(tmp_path, state := {"step": 0})
    assert (names(tmp_path), state, said) == (["checkpoint_00000002"], {"step": 2}, [])


def touch(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()


@pytest.mark.parametrize(
    "path",
    [
        "best/.metadata",
        "checkpoint-500/trainer_state.json",
        "run/checkpoint_00000001/manifest.json",
        "checkpoint_00000001.bak/a",
        "checkpoint_00000001.tar",
        "lightning_logs/checkpoints/last.ckpt",
        "model.safetensors",
        "pytorch_model.bin",
        "ckpt_100.pt",
        "step_1000.pt",
        "checkpoint.tar",
        "token_classifier_epoch3.pth",
    ],
)
def test_missing_ok_does_not_start_anew_beside_a_lookalike(runtime, tmp_path, path):
    touch(tmp_path, path)
    with pytest.raises(CheckpointError, match=f"{path.partition('/')[0]}.* looks like one"):
        runtime.load_checkpoint(tmp_path, {}, missing_ok=True)


def test_missing_ok_passes_over_logs_settings_data_and_a_killed_save(runtime, tmp_path):
    touch(tmp_path, "train.log", "config.json", "tokenizer.model", "training_args.bin")
    touch(tmp_path, "train.bin", "data.pt", "logs/events.out.tfevents.1", "checkpoints/notes.txt")
    touch(tmp_path, "data/train.safetensors", "cache/0.pt", "checkpoint_00000001.yaml")
    assert runtime.load_checkpoint(tmp_path / "checkpoint_20300101", {}, missing_ok=True) is None
    for run in (tmp_path, tmp_path / "best"):
        claim = directory.Claim.make(directory.Listing(locate(run, 1)))
        (claim.checkpoint / "__0_0.distcp").create(b"")
    assert runtime.load_checkpoint(tmp_path, {}, missing_ok=True) is None


def test_missing_ok_does_not_pass_over_what_it_cannot_read(runtime, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    for path, words in [("link", "broken link"), ("link/run", "broken link"), (".", "broken link")]:
        with pytest.raises(CheckpointError, match=words):
            runtime.load_checkpoint(tmp_path / path, {}, missing_ok=True)
    with pytest.raises(CheckpointError, match="is missing"):
        runtime.load_checkpoint(tmp_path / "a" / "checkpoint_00000003", {}, missing_ok=True)


@pytest.mark.distributed(world_size=1)
def test_missing_ok_under_a_parent_that_cannot_be_read(manager, tmp_path):
    manager.save_checkpoint(tmp_path / "run", {})
    tmp_path.chmod(0)
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        with pytest.raises(CheckpointError, match="Permission denied"):
            manager.load_checkpoint(tmp_path / "run", {}, missing_ok=True)
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o700)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_url_is_never_taken_for_a_directory(runtime, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    for url in (f"memory://{tmp_path.name}/run", f"file://{tmp_path}/run"):
        saved = runtime.save_checkpoint(kind(f"{url}/"), {"step": 1})
        assert runtime.load_checkpoint(kind(url), {}) == saved == f"{url}/checkpoint_00000001"
    with pytest.raises(ValueError, match="Pass the URL itself"):
        runtime.save_checkpoint(Path("s3://bucket/run").resolve(), {})
    assert names(tmp_path) == ["run"]
