"""Two jobs save into one directory again and again, and every save that succeeded must load.

    python -m tests.checkpoint_rivals [--saves 200]

A job that is refused loads, and so may save again.
"""

import argparse
import collections
import os
import random
import tempfile
import time

import fsspec

from runtime_manager import CheckpointError, DistributedRuntime
from tests import bucket
from tests.checkpoint.helpers import Stamped, values
from tests.ranks import RankServer


def job(run, first, saves, start):
    saved, draw = {}, random.Random(first)
    with DistributedRuntime(device="cpu", timeout=120) as manager:
        stamped = Stamped(manager)
        stamped.load(run, missing_ok=True)
        time.sleep(max(start - time.time(), 0))
        for step in range(first, first + saves):
            began = time.monotonic()
            try:
                path = manager.save_checkpoint(run, stamped.at(step), blocking=step % 2)
                manager.wait_for_checkpoint()
                saved[step] = path
            except CheckpointError as error:
                assert "another job" in str(error), error
                stamped.load(run, missing_ok=True)
            time.sleep(draw.random() * (time.monotonic() - began))
    return saved


def load_all(manager, saved):
    stamped = Stamped(manager)
    return {stamped.load(path): path for path in saved.values()}


def fill(manager, path):
    fsspec.filesystem("s3").pipe({f"{path}/a{index}.log": b"" for index in range(1100)})


def run(ranks, path, saves):
    start, limit = time.time() + 2, 60 + 3 * saves
    with (
        ranks.start(job, path, 1, saves, start, nproc=2, quick_exit=True) as one,
        ranks.start(job, path, 1 + saves, saves, start, nproc=2, quick_exit=True) as other,
    ):
        assert one.wait(limit) and other.wait(limit)
        outcomes = [*one.finish(), *other.finish()]
    assert not [each.traceback for each in outcomes if each.failed]
    saved = outcomes[0].value | outcomes[2].value
    assert values(ranks, load_all, saved, nproc=1) == [saved]
    fewer = min(len(each.value) for each in outcomes)
    return collections.Counter(
        saved=len(saved), refused=2 * saves - len(saved), by_the_slower=fewer
    )


if __name__ == "__main__":
    from tests import checkpoint_rivals  # So that the ranks import the functions by name.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=200)
    saves = parser.parse_args().saves
    with bucket.server() as address, tempfile.TemporaryDirectory() as name:
        os.environ.update(bucket.variables(address))
        with RankServer() as server:
            for path in (name, bucket.make_bucket(address)):
                print(f"{path}: {dict(checkpoint_rivals.run(server, path, saves))}", flush=True)
            values(server, checkpoint_rivals.fill, path := bucket.make_bucket(address), nproc=1)
            print(f"Beside 1,100 other keys: {dict(checkpoint_rivals.run(server, path, 3))}")
