"""Checked collectives against torch.distributed, Accelerate, Lightning Fabric and Ignite.

python -m benchmarks.collectives [--only TEXT] [--jobs default crowded torch] [--plot FILE]
"""

from __future__ import annotations

import argparse
import itertools
import statistics

from benchmarks import workloads
from benchmarks.timing import Samples, race, summary, table
from benchmarks.workloads import OURS, RAW, Peers
from runtime_manager import DistributedRuntime, launch

SIZES = [4**power for power in range(1, 14)]
JOBS = {
    "default": ("Two ranks, default settings", 2, {}),
    "crowded": ("Four ranks on the two cores", 4, {}),
    "torch": ("Two ranks, `shared_memory=False`", 2, {"shared_memory": False}),
}


def compare(manager: DistributedRuntime, job: str, only: str) -> list[tuple[str, float, Samples]]:
    peers, results = Peers(manager), []
    works = itertools.chain(
        workloads.small_work(manager, peers), workloads.large_work(manager, peers)
    )
    if job != "torch":
        works = itertools.chain(
            works, [workloads.rank_work(manager, peers)], workloads.training_work(manager)
        )
    for work in works:
        if only not in work.name:
            continue
        contenders, target = work.contenders, work.target if job == "default" else 1
        if job == "torch":
            contenders = {name: contenders[name] for name in (OURS, RAW)}
            target = 0.9 if work.large else 0.75
        for name, call in contenders.items():
            assert work.is_right(call), f"{name} is wrong in {work.name}"
        results.append((work.name, target, race(manager, contenders)))
    return results


def row(name: str, target: float, samples: Samples) -> list[str]:
    medians = {who: statistics.median(times) for who, times in samples.items()}
    ours = medians.pop(OURS)
    best = min(medians, key=medians.__getitem__)
    ratio = medians[best] / ours
    verdict = f"{target:g}×" + ("" if ratio >= target else ", **missed**")
    return [name, summary(samples[OURS]), summary(samples[best]), best, f"{ratio:.3g}×", verdict]


def sweep(manager: DistributedRuntime) -> dict[str, list[float]]:
    peers, curves = Peers(manager), {OURS: [], RAW: []}
    for nbytes in SIZES:
        work = workloads.tensor_work(manager, peers, "", 0, nbytes, inplace=True)
        contenders = {name: work.contenders[name] for name in curves}
        assert all(map(work.is_right, contenders.values()))
        for name, times in race(manager, contenders).items():
            curves[name].append(statistics.median(times))
    return curves


def plot(path: str) -> None:
    from matplotlib.figure import Figure

    shared = launch(sweep, nproc=2, config={"device": "cpu"})[0]
    fallback = launch(sweep, nproc=2, config={"device": "cpu", "shared_memory": False})[0]
    figure = Figure((6.4, 3.8), layout="tight")
    axes = figure.subplots()
    for label, times in (
        ("torch.distributed (gloo), unchecked", shared[RAW]),
        ("runtime_manager, shared_memory=False", fallback[OURS]),
        ("runtime_manager", shared[OURS]),
    ):
        axes.loglog(SIZES, [seconds * 1e6 for seconds in times], marker=".", label=label)
    axes.set(xlabel="bytes", ylabel="µs a call (median)", title="all_reduce in place, two ranks")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name has this text")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--plot", help="draw time against size into this file")
    args = parser.parse_args()
    for job in args.jobs:
        title, nproc, config = JOBS[job]
        results = launch(compare, job, args.only, nproc=nproc, config={"device": "cpu", **config})[
            0
        ]
        header = ["Work", "Ours", "Fastest other", "Which", "Ratio", "Target"]
        table(title, header, itertools.starmap(row, results))
    if args.plot:
        plot(args.plot)


if __name__ == "__main__":
    main()
