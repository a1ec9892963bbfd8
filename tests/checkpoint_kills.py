"""Kills a random rank at a random moment of a save, and checks that the next job loses nothing.

    python -m tests.checkpoint_kills [--kills 200] [--seed 0] [--only disk background bucket]

Each job loads what the one before it left, on another number of ranks, and saves until one of its
ranks is killed. In the bucket, half of the jobs save in the background.
"""

import argparse
import collections
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import fsspec

from runtime_manager import DistributedRuntime, PeerError
from runtime_manager.checkpoint.storage import Store
from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES
from tests import bucket
from tests.checkpoint.helpers import Stamped
from tests.ranks import RankServer

KEEP = 2


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def count_requests():
    """A timer would hardly ever hit the few microseconds between two deletions."""
    plain, counts = Store.request, {"made": 0, "last": -1}

    def request(*args, **kwargs):
        counts["made"] += 1
        return die() if counts["made"] == counts["last"] else plain(*args, **kwargs)

    Store.request = request
    return counts


def names(run):
    fs, path = fsspec.url_to_fs(run)
    fs.invalidate_cache()
    return sorted(each.rpartition("/")[2] for each in fs.ls(path)) if fs.exists(path) else []


def job(run, log, victim, moment, by_timer, blocking):
    try:
        with DistributedRuntime(device="cpu", timeout=60) as manager:
            stamped, left = Stamped(manager, 256), manager.run_on_main(names, run)
            marked = [name.split(".")[1] for name in left if name.startswith(".")]
            for name in (each for each in left if each[0] != "." and each not in marked):
                stamped.load(f"{run}/{name}")  # Every one that has no marker is whole.
            step = stamped.load(run, missing_ok=True)
            returned = max(map(int, log.read_text().split()))
            assert returned <= step <= returned + 1, (returned, step)
            manager.barrier()
            steps, counts = itertools.count(step + 1), count_requests()

            def save():
                step, began, before = next(steps), time.perf_counter(), counts["made"]
                manager.save_checkpoint(run, stamped.at(step), keep=KEEP, blocking=blocking)
                stamped.at(-1)
                manager.wait_for_checkpoint()
                with log.open("a") as file:
                    print(step, file=file)
                return time.perf_counter() - began, counts["made"] - before

            seconds, requests = [save(), save()][-1]
            assert len(manager.run_on_main(names, run)) == KEEP  # What the kill left has gone.
            if victim is None:
                return left, ()
            if manager.rank == victim and by_timer:
                threading.Timer(moment * seconds, die).start()
            elif manager.rank == victim:
                counts["last"] = counts["made"] + 1 + int(moment * requests)
            while True:
                save()
    except PeerError as error:
        return left, error.ranks


def run(ranks, folder, path, kills, seed, blocking):
    """Return how often a kill left each kind of marker. With None, `blocking` is drawn."""
    draw, report = random.Random(seed), collections.Counter()
    (log := folder / "returned").write_text("0\n")
    for index in range(kills + 1):
        nproc, by_timer = draw.randint(2, 3), draw.random() < 0.6
        victim = draw.randrange(nproc) if by_timer else 0  # Only the main rank commits and deletes.
        victim = None if index == kills else victim
        mode = draw.random() < 0.5 if blocking is None else blocking
        arguments = str(path), log, victim, draw.random(), by_timer, mode
        outcomes = ranks.run(job, *arguments, nproc=nproc, timeout=120, quick_exit=True)
        if victim is not None:
            assert outcomes.pop(victim).exit_code == -signal.SIGKILL, outcomes
        assert not any(outcome.failed or outcome.unfinished for outcome in outcomes), outcomes
        assert {each.value[1] for each in outcomes} == {() if victim is None else (victim,)}
        markers = sorted(name.split(".")[2] for name in outcomes[0].value[0] if name[0] == ".")
        report[markers[0] if markers else "nothing"] += bool(index)
    return report


if __name__ == "__main__":
    from tests import checkpoint_kills  # So that the ranks import the functions by name.

    modes = {"disk": True, "background": False, "bucket": None}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=modes, default=list(modes))
    options = parser.parse_args()
    preloaded = [*RUNTIME_MODULES, *TRAINING_MODULES, "runtime_manager.checkpoint", "s3fs"]
    with bucket.server() as address, RankServer(preloaded) as server:
        os.environ.update(bucket.variables(address))
        for kind in options.only:
            with tempfile.TemporaryDirectory() as name:
                path = f"{bucket.make_bucket(address) if kind == 'bucket' else name}/run"
                arguments = Path(name), path, options.kills, options.seed, modes[kind]
                report = dict(checkpoint_kills.run(server, *arguments))
            print(
                f"{kind}: {options.kills} kills, nothing lost. Markers left: {report}", flush=True
            )
