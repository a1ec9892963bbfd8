"""Checked collectives against mpi4py on Open MPI, raw gloo, and an earlier commit of ours.

python -m benchmarks.collectives [--only TEXT] [--jobs mpi crowded gloo] [--against COMMIT]

The job "mpi" needs Open MPI (Debian's openmpi-bin) and `pip install mpi4py`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterable
from typing import Any

from benchmarks import release, workloads
from benchmarks.timing import race, summary, table
from runtime_manager import DistributedRuntime, launch

OURS, MPI, GLOO, EARLIER = "Ours", "MPI", "gloo", "Earlier"
JOBS = {
    "mpi": ("Two ranks", 2, {}),
    "crowded": ("Four ranks", 4, {}),
    "gloo": ("Two ranks, `shared_memory=False`", 2, {"shared_memory": False}),
}


def compare(manager: DistributedRuntime, job: str, only: str, folder: str, mpi: Any = None) -> None:
    title, _, config = JOBS[job]
    with contextlib.ExitStack() as stack:
        runtimes = {OURS: manager}
        if folder:
            runtimes[EARLIER] = stack.enter_context(release.runtime(folder, device="cpu", **config))
        for name, works, peer in (
            (title, workloads.primitives(manager, mpi), mpi),
            (f"{title}, further work", workloads.further_work(manager), None),
        ):
            report(manager, name, (work for work in works if only in work.name), runtimes, peer)


def report(
    manager: DistributedRuntime,
    title: str,
    works: Iterable[workloads.Work],
    runtimes: dict[str, Any],
    mpi: Any,
) -> None:
    peers = [MPI] * bool(mpi) + [GLOO] + [EARLIER] * (EARLIER in runtimes)
    rows, ratios = [], []
    for work in works:
        contenders = {name: work.ours(runtime) for name, runtime in runtimes.items()}
        contenders |= {GLOO: work.gloo} | ({MPI: work.mpi} if mpi else {})
        for name, call in contenders.items():
            assert work.is_right(call), f"{name} is wrong in {work.name}"
        samples = race(manager, contenders)
        medians = {name: statistics.median(times) for name, times in samples.items()}
        ratios.append([medians[peer] / medians[OURS] for peer in peers])
        rows.append([work.name, summary(samples[OURS]), *(f"{r:.3g}×" for r in ratios[-1])])
    if rows and manager.is_main:
        means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
        rows.append(["Geometric mean", "", *(f"{mean:.3g}×" for mean in means)])
        table(title, ["Work", "Our time", *(f"Speed against {peer}" for peer in peers)], rows)


def under_mpirun(only: str, folder: str) -> None:
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if mpirun is None:
        sys.exit("the job 'mpi' needs Open MPI: on Debian, apt-get install openmpi-bin")
    options = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    rank = [sys.executable, "-m", __spec__.name, f"--only={only}", f"--as-rank={folder}"]
    subprocess.run([mpirun, "-n", "2", *options, *rank], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--against", metavar="COMMIT", help="time that commit's runtime too")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_rank is not None:
        from mpi4py import MPI as mpi

        with DistributedRuntime(device="cpu") as manager:
            return compare(manager, "mpi", args.only, args.as_rank, mpi)
    with release.checked_out(args.against) as folder:
        for job in args.jobs:
            _, nproc, config = JOBS[job]
            if job == "mpi":
                under_mpirun(args.only, folder)
            else:
                launch(
                    compare, job, args.only, folder, nproc=nproc, config={"device": "cpu", **config}
                )


if __name__ == "__main__":
    main()
