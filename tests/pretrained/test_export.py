"""`export_safetensors`, of models in plain torch."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

from runtime_manager import CheckpointError, DistributedRuntime
from runtime_manager.pretrained.folder import commit, staging
from tests.devices import on_every_device
from tests.pretrained.models import Block, Model


def read(folder):
    """As `from_pretrained` does."""
    names = ["model.safetensors"]
    if not (folder / names[0]).exists():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        names = set(index["weight_map"].values())
    return {k: x for name in names for k, x in safetensors.torch.load_file(folder / name).items()}


def is_of(folder, seed, dtype=torch.float32):
    found, expected = read(folder), Model(seed).to(dtype).state_dict()
    return found.keys() == expected.keys() and all(
        x.dtype == dtype and torch.equal(x, expected[key]) for key, x in found.items()
    )


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_an_export_replaces_the_earlier_one_and_no_other_file(manager, tmp_path):
    manager.run_on_main((tmp_path / "tokenizer.json").touch)
    sizes = "5GB", 400, "0.4 kB", "1KiB", 10**6
    for seed, (size, count) in enumerate(zip(sizes, (1, 6, 6, 2, 1), strict=True)):
        model = manager.place_module(Model(seed))
        model = manager.wrap_ddp(model) if seed % 2 else manager.wrap_fsdp(model, blocks=Block)
        assert manager.export_safetensors(tmp_path, model, max_shard_size=size) == tmp_path
        assert is_of(tmp_path, seed) and len(os.listdir(tmp_path)) == 1 + count + (count > 1)
    manager.export_safetensors(tmp_path, model, dtype=torch.bfloat16)
    assert is_of(tmp_path, seed, torch.bfloat16)


@pytest.mark.parametrize("sizes", [*itertools.product([1000, 10**6], repeat=2)], ids=str)
def test_at_each_step_of_an_export_a_reader_finds_the_old_or_the_new(
    runtime, tmp_path, monkeypatch, sizes
):
    runtime.export_safetensors(tmp_path, Model(0), max_shard_size=sizes[0])
    seen = []
    for owner, name in ((os, "replace"), (Path, "unlink")):

        def watched(*args, call=getattr(owner, name), **kwargs):  # noqa: B008
            call(*args, **kwargs)
            seen.append([seed for seed in (0, 1) if is_of(tmp_path, seed)])

        monkeypatch.setattr(owner, name, watched)
    runtime.export_safetensors(tmp_path, Model(1), max_shard_size=sizes[1])
    assert seen == sorted(seen) and all(seen) and seen[-1] == [1]


@pytest.mark.distributed(world_size=2)
def test_a_failure_is_on_all_ranks_and_leaves_the_earlier_export(manager, tmp_path):
    manager.export_safetensors(tmp_path, Model(0), max_shard_size=1000)
    before, save, calls = (
        sorted(os.listdir(tmp_path)),
        safetensors.torch.save_file,
        itertools.count(),
    )

    def until_full(*args):
        if next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*args)

    safetensors.torch.save_file = until_full
    with pytest.raises(CheckpointError, match=r"cannot export to .*the disk is full"):
        manager.export_safetensors(tmp_path, manager.wrap_fsdp(Model(1)), max_shard_size=1000)
    manager.barrier()
    assert is_of(tmp_path, 0) and sorted(os.listdir(tmp_path)) == before


def export_and_die(folder, owner, name, survived):
    with DistributedRuntime(device="cpu") as manager:
        model, call, calls = manager.wrap_fsdp(Model(1)), getattr(owner, name), itertools.count()

        def fatal(*args, **kwargs):
            if next(calls) == survived:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        setattr(owner, name, fatal)
        manager.export_safetensors(folder, model, max_shard_size=400)


@pytest.mark.slow
def test_a_kill_leaves_one_whole_export_and_the_next_clears_up(ranks, runtime, tmp_path):
    for *moment, seed in (
        (safetensors.torch, "save_file", 2, 0),
        (os, "replace", 3, 0),
        (Path, "unlink", 1, 1),
    ):
        runtime.export_safetensors(tmp_path, Model(0), max_shard_size=400)
        assert len(os.listdir(tmp_path)) == 7
        with ranks.start(export_and_die, tmp_path, *moment, nproc=2, print_errors=False) as job:
            job.wait(30)
            killed, other = job.finish()
        assert killed.exit_code == -signal.SIGKILL and other.error.ranks == (0,)
        assert is_of(tmp_path, seed)


@on_every_device
@pytest.mark.slow
@pytest.mark.distributed(world_size=4)
def test_replicas_of_shards_are_written_once(manager, tmp_path):
    meshes = manager.device_mesh(replicate=2, shard=2), manager.device_mesh(replicate=4, shard=1)
    for seed, mesh in enumerate(meshes):
        manager.export_safetensors(tmp_path, manager.wrap_fsdp(Model(seed), mesh=mesh))
        assert is_of(tmp_path, seed)


class WithExtraState(torch.nn.Module):
    def get_extra_state(self):
        return {"step": 1}


def test_what_is_refused(runtime, tmp_path):
    with pytest.raises(CheckpointError, match="only plain tensors, and not '_extra_state'"):
        runtime.export_safetensors(tmp_path, WithExtraState())
    with pytest.raises(ValueError, match="max_shard_size must be"):
        runtime.export_safetensors(tmp_path, Model(), max_shard_size="large")
    with pytest.raises(TypeError, match="dtype must be"):
        runtime.export_safetensors(tmp_path, Model(), dtype="bf16")
    with pytest.raises(ValueError, match="on a disk"):
        runtime.export_safetensors("memory://run", Model())


def export_with(folder, version, names, base="someone/base"):
    with staging(folder) as staged:
        for name in names:
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(json.dumps({"base_model_name_or_path": base, "is": version}))
        commit(staged, folder)


WHOLE = "config.json", "generation_config.json", "model.safetensors"
ADAPTER = "adapter_config.json", "adapter_model.safetensors"
EXPORTS = WHOLE, WHOLE[2:], ADAPTER, (*ADAPTER, *(f"second/{name}" for name in ADAPTER))


def versions(folder):
    paths = {name: folder / name for name in itertools.chain(*EXPORTS)}
    found = {name: json.loads(path.read_text()) for name, path in paths.items() if path.is_file()}
    return {name: each["is"] for name, each in found.items()}


@pytest.mark.parametrize(
    ("old", "new"),
    [(a, b) for a in EXPORTS for b in EXPORTS if not (a == WHOLE[2:] and ADAPTER[0] in b)],
)
def test_weights_and_configs_change_together_wherever_a_kill_comes(tmp_path, monkeypatch, old, new):
    folder, kills = tmp_path / "model", []
    export_with(folder, 0, old)
    with monkeypatch.context() as patches:
        for owner, name in ((os, "replace"), (Path, "unlink")):

            def watched(*args, call=getattr(owner, name), **kwargs):  # noqa: B008
                call(*args, **kwargs)
                kills.append(shutil.copytree(folder, tmp_path / str(len(kills)), symlinks=True))

            patches.setattr(owner, name, watched)
        export_with(folder, 1, new)
    assert versions(folder) == dict.fromkeys(new, 1)
    for left in (*kills, folder):
        found = versions(left)
        assert found in (dict.fromkeys(old, 0), dict.fromkeys(new, 1))
        with staging(left):  # The next export, which fails.
            pass
        assert versions(left) == found and not any(map(Path.is_symlink, left.rglob("*")))


def test_an_export_needs_no_links_and_spares_a_config_of_the_user_s(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EPERM, "no links")))
    for version, names in enumerate((WHOLE, *EXPORTS[::-1])):
        export_with(tmp_path, version, names)
        assert versions(tmp_path) == dict.fromkeys(names, version)
    (tmp_path / "config.json").write_text('{"is": 7}')
    export_with(tmp_path, 8, WHOLE[2:])
    assert versions(tmp_path) == {"config.json": 7, "model.safetensors": 8}


def test_an_adapter_deletes_no_model_that_may_be_its_base_or_that_is_no_export(tmp_path):
    folder, linked = tmp_path / "model", tmp_path / "linked"
    linked.mkdir()
    (linked / "config.json").symlink_to(folder / "config.json")
    for base in (None, "", "model", str(folder), str(tmp_path), str(linked), "no export"):
        export_with(folder, 0, WHOLE)
        if base == "no export":
            (folder / ".export.json").write_text("null")
        export_with(folder, 1, ADAPTER, base)
        assert versions(folder) == dict.fromkeys(WHOLE, 0) | dict.fromkeys(ADAPTER, 1), base


def test_an_adapter_spares_the_weights_of_a_plain_module(tmp_path):
    export_with(tmp_path, 0, WHOLE[2:])
    export_with(tmp_path, 1, ADAPTER)
    assert versions(tmp_path) == {WHOLE[2]: 0} | dict.fromkeys(ADAPTER, 1)


def test_a_further_adapter_that_was_changed_or_moved_stays_whole(tmp_path):
    second = {f"second/{name}" for name in ADAPTER}
    export_with(tmp_path, 0, EXPORTS[-1])
    (tmp_path / "second/adapter_model.safetensors").write_text('{"is": 5}')
    export_with(tmp_path, 1, ADAPTER)
    assert second <= versions(tmp_path).keys()
    export_with(tmp_path, 2, EXPORTS[-1])
    (tmp_path / "second").symlink_to((tmp_path / "second").rename(tmp_path / "archive"))
    export_with(tmp_path, 3, ADAPTER)
    with pytest.raises(OSError, match="in the way of second/"):
        export_with(tmp_path, 4, EXPORTS[-1])
    assert versions(tmp_path) == dict.fromkeys(second, 2) | dict.fromkeys(ADAPTER, 3)


@pytest.mark.parametrize("survived", range(6))
def test_a_full_disk_during_the_switch_leaves_the_earlier_export(tmp_path, monkeypatch, survived):
    export_with(folder := tmp_path / "model", 0, WHOLE)
    blob = (folder / WHOLE[2]).rename(tmp_path / "blob")  # As in Hugging Face's cache.
    (folder / WHOLE[2]).symlink_to("../blob")
    link, calls = Path.symlink_to, itertools.count()

    def until_full(*args):
        if next(calls) == survived:
            raise OSError(errno.ENOSPC, "No space left on device")
        link(*args)

    monkeypatch.setattr(Path, "symlink_to", until_full)
    with pytest.raises(OSError, match="No space"):
        export_with(folder, 1, WHOLE)
    assert versions(folder) == dict.fromkeys(WHOLE, 0) and blob.exists()
