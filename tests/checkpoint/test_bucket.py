"""Checkpoints in moto's S3 server, through the real s3fs."""

import sys
from pathlib import Path

import fsspec
import pytest
import torch

from runtime_manager import CheckpointError
from tests import bucket, checkpoint_rivals
from tests.checkpoint.helpers import Stamped, values

pytestmark = pytest.mark.slow

PAGE = bucket.KEYS_IN_TESTS


def listing(url):
    (fs := fsspec.filesystem("s3")).invalidate_cache()
    return sorted(path.rpartition("/")[2] for path in fs.ls(url))


def save_and_prune(manager, run):
    stamped = Stamped(manager)
    with pytest.raises(CheckpointError, match="no bucket 'missing'"):
        stamped.load("s3://missing/run", missing_ok=True)
    with pytest.raises(CheckpointError, match="no bucket 'missing'"):
        manager.save_checkpoint("s3://missing/run", {})
    assert stamped.load(run, missing_ok=True) == 0
    large = {"x": torch.arange(2**24 if manager.rank else 1)[::2]}  # An upload in parts.
    for step in (1, 2, 3):
        options = {"keep": 2, "blocking": step == 2, "per_rank": large if step == 3 else None}
        path = manager.save_checkpoint(Path(run), stamped.at(step), **options)
        assert path == f"{run}/checkpoint_0000000{step}"
    manager.load_checkpoint(path, {}, per_rank=(loaded := {"x": None}))
    assert torch.equal(loaded["x"], large["x"])
    return listing(run), listing(path)


def test_a_run_in_a_bucket_resumes_on_other_ranks(ranks, s3):
    run = f"{s3}/a b/run[1]"
    assert values(ranks, save_and_prune, run)[0] == (
        ["checkpoint_00000002", "checkpoint_00000003"],
        [".metadata", "__0_0.distcp", "__1_0.distcp", "manifest.json"],
    )
    assert values(ranks, lambda manager: Stamped(manager).load(run), nproc=3) == [3] * 3


def behind_many_keys(manager, run):
    import torch.distributed.checkpoint as dcp

    fsspec.filesystem("s3").pipe({f"{run}/a{index}.log": b"" for index in range(PAGE + 5)})
    for step in (1, 2):
        path = manager.save_checkpoint(run, {"x": torch.tensor(step)}, keep=1)
    dcp.load(state := {"x": torch.tensor(0)}, checkpoint_id=path, no_dist=True)
    return manager.load_checkpoint(run, {}), listing(run)[PAGE + 5 :], state["x"].item()


def test_a_listing_of_several_pages(ranks, s3):
    (found,) = values(ranks, behind_many_keys, s3, nproc=1)
    assert found == (f"{s3}/checkpoint_00000002", ["checkpoint_00000002"], 2)


def save_through_a_fault(manager, run, orders, fault, modes):
    stamped = Stamped(manager)
    manager.save_checkpoint(run, stamped.at(1))
    for blocking in modes:
        manager.run_on_main(orders.write_text, fault)
        with pytest.raises(CheckpointError, match="cannot write into s3://"):
            manager.save_checkpoint(run, stamped.at(2), keep=1, blocking=blocking)
            manager.wait_for_checkpoint()
        manager.run_on_main(orders.unlink)
        assert stamped.load(run) == 1
    manager.save_checkpoint(run, stamped.at(3), keep=1)
    return stamped.load(run)


@pytest.mark.parametrize(
    ("fault", "modes"), [("errors", [True]), ("stalls", [True, False]), ("goes away", [False])]
)
def test_a_store_that_fails_during_a_save(ranks, s3, s3_server, tmp_path, fault, modes):
    with bucket.proxy(s3_server, orders := tmp_path / "orders") as address:
        options = {"env": bucket.variables(address), "config": {"timeout": 10}}
        assert values(
            ranks, save_through_a_fault, f"{s3}/run", orders, fault, modes, **options
        ) == [3, 3]


def test_an_upload_whose_answer_is_lost_succeeds(ranks, s3, s3_server, tmp_path):
    def save(manager):
        return Stamped(manager).load(manager.save_checkpoint(s3, Stamped(manager).at(1)))

    (orders := tmp_path / "orders").write_text("loses answers")
    with bucket.proxy(s3_server, orders) as address:
        assert values(ranks, save, nproc=1, env=bucket.variables(address)) == [1]


@pytest.mark.parametrize(("url", "extra"), [("s3://a/b", "s3"), ("gs://a/b", "gcs")])
@pytest.mark.distributed(world_size=1)
def test_a_missing_extra_is_named(manager, url, extra):
    sys.modules.update(s3fs=None, gcsfs=None)
    with pytest.raises(CheckpointError, match=rf"\[{extra}\]"):
        manager.load_checkpoint(url, {}, missing_ok=True)


def test_of_two_jobs_every_save_that_succeeded_loads(ranks, s3):
    assert checkpoint_rivals.run(ranks, f"{s3}/run", saves=3)["saved"] >= 1
