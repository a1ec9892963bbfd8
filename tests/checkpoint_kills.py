"""Kills a random rank at a random moment of a save, and checks that the next job loses nothing.

    python -m tests.checkpoint_kills [--kills 200] [--seed 0]

Each job loads what the one before it left, on another number of ranks, and saves until one of its
ranks is killed. Every tensor is filled with the step's number, so a mixed checkpoint shows.
"""

import argparse
import collections
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import nn

from runtime_manager import DistributedRuntime, PeerError
from tests.ranks import RankServer

KEEP = 2


def arm(delay):
    threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()


def arm_at_file_operation(count):
    """A timer would hardly ever hit the few microseconds between two renames or deletions."""
    remaining = iter(range(count))

    def hook(event, args):
        if (
            event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir")
            and next(remaining, None) is None
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def job(folder, victim, moment, by_timer):
    run, log = folder / "run", folder / "returned"
    try:
        with DistributedRuntime(device="cpu", timeout=60) as manager:
            model = manager.wrap_fsdp(nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))))
            state = {"model": model, "step": 0}

            def holds_its_step():
                return all((p.to_local() == state["step"]).all() for p in model.parameters())

            # Every checkpoint that has a visible name is whole, and the newest is loaded last.
            for checkpoint in sorted(run.glob("checkpoint_*")):
                manager.load_checkpoint(checkpoint, state)
                assert holds_its_step(), checkpoint
            manager.load_checkpoint(run, state, missing_ok=True)
            returned = max(map(int, log.read_text().split()))
            assert returned <= state["step"] <= returned + 1, (returned, state["step"])
            manager.barrier()

            def save():
                state["step"] += 1
                with torch.no_grad():
                    for parameter in model.parameters():
                        parameter.fill_(state["step"])
                began = time.perf_counter()
                manager.save_checkpoint(run, state, keep=KEEP)
                with log.open("a") as file:
                    print(state["step"], file=file)
                return time.perf_counter() - began

            seconds = [save(), save()][-1]
            assert len(list(run.iterdir())) == KEEP  # What the kill left has been cleared.
            manager.barrier()
            if victim is None:
                return "finished"
            if manager.rank == victim:
                arm(moment * seconds) if by_timer else arm_at_file_operation(int(moment * 12))
            while True:
                save()
    except PeerError as error:
        return error.ranks


def run(ranks, folder, kills, seed):
    """Return how often a kill left each kind of directory behind."""
    draw, left = random.Random(seed), collections.Counter()
    (folder / "returned").write_text("0\n")
    for _ in range(kills):
        nproc, by_timer = draw.randint(2, 3), draw.random() < 0.7
        victim = draw.randrange(nproc) if by_timer else 0  # Only the main rank renames and deletes.
        outcomes = ranks.run(
            job, folder, victim, draw.random(), by_timer, nproc=nproc, quick_exit=True
        )
        assert outcomes.pop(victim).exit_code == -signal.SIGKILL, outcomes
        assert [outcome.value for outcome in outcomes] == [(victim,)] * (nproc - 1), outcomes
        hidden = sorted(path.suffix[1:] for path in (folder / "run").glob(".*"))
        left[hidden[0] if hidden else "nothing"] += 1
    (last,) = ranks.run(job, folder, None, 0, True, nproc=1, quick_exit=True)
    assert last.value == "finished", last
    return left


if __name__ == "__main__":
    from tests import checkpoint_kills  # So that the ranks import the functions by name.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with RankServer() as server, tempfile.TemporaryDirectory() as name:
        report = checkpoint_kills.run(server, Path(name), options.kills, options.seed)
    print(f"{options.kills} kills, nothing lost. Left behind for the next save: {dict(report)}")
