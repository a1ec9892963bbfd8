"""Generated training programs, on real ranks against one process: `python -m tests.programs`."""

import argparse
import collections
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from hypothesis.errors import Flaky

from tests.programs.search import search
from tests.programs.training import Job
from tests.ranks import RankServer
from tests.simulator import build

PER_SEED = 250  # A failure ends its seed's programs, and the next seed may find another.


def run_seeds(counts, args):
    """Idle ranks use some CPU too, so each seed draws from only two kinds of job."""
    outcomes = collections.Counter()
    with RankServer() as server:
        for seed, count in counts:
            device, shared_memory = args.devices[seed % len(args.devices)], seed % 7 != 6
            sizes = 2, 2, (3, 4, 3, 1, 4)[seed % 5]
            precision = "bf16" if seed % 9 == 8 else None
            try:
                jobs = [Job(device, size, shared_memory, precision) for size in sizes]
                outcomes += (found := search(server, jobs, count, seed, not args.no_shrink))
                print(f"Seed {seed}: {found.total()} passed", flush=True)
            except (AssertionError, Flaky) as error:
                outcomes["failure"] += 1
                print(f"\nSeed {seed}:", *getattr(error, "exceptions", [error]), flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="the first of the seeds")
    parser.add_argument("--devices", nargs="+", default=["cpu", "cpu", "cpu", "sim"])
    parser.add_argument("--at-once", type=int, default=3)
    parser.add_argument("--no-shrink", action="store_true", help="shrinking may take minutes")
    args = parser.parse_args()
    if "sim" in args.devices:
        build.build()
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # DDP would warn of every unneeded option.
    sizes = (min(PER_SEED, args.programs - done) for done in range(0, args.programs, PER_SEED))
    counts, began = list(enumerate(sizes, args.seed)), time.monotonic()
    with ProcessPoolExecutor(args.at_once, multiprocessing.get_context("spawn")) as pool:
        shares = [counts[index :: args.at_once] for index in range(args.at_once)]
        results = pool.map(run_seeds, shares, [args] * args.at_once)
        outcomes = sum(results, collections.Counter())
    failures = outcomes.pop("failure", 0)
    print(
        f"{outcomes.total()} programs passed in {time.monotonic() - began:.0f} s: "
        f"{outcomes['healthy']} were healthy; of the others, {outcomes['right']} gave the right "
        f"weights and {outcomes['error']} an error on every rank. {failures} seeds had a failure."
    )
    sys.exit(bool(failures))
