"""Each collective from 4 B to 64 MiB, on two ranks, against mpi4py on Open MPI.

python -m benchmarks.mpi [--seed 0] [--only TEXT] [--plot FILE]

It needs Open MPI (Debian's openmpi-bin), mpi4py and, for the plot, matplotlib.

A size is that of each rank's input, which stays in the cache, and is never a power of two. Both
sides take and return torch tensors, from the same allocator and with huge pages, so MPI's times
include `.numpy()`. A round's time is that of its slowest rank. `workloads` says where the two
sides' work differs.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import os
import random
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import workloads
from benchmarks.timing import duration, race, table
from runtime_manager import DistributedRuntime

DTYPES = torch.float32, torch.int64
BANDS = [4**power for power in range(2, 14)]  # One size is drawn between each two of these.
RANGES = {"Under 16 KiB": 16 << 10, "To 1 MiB": 1 << 20, "To 64 MiB": 64 << 20}
IN_PARTS = "`reduce_scatter`", "`scatter`", "`all_to_all`"
ROUNDS = 11


class Row(NamedTuple):
    name: str
    dtype: torch.dtype
    nbytes: int
    ours: float
    mpi: float
    ratio: float
    copy: float

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.ratio:.2f}× at {self.nbytes:,} B of {dtype}"


def lengths(rng: random.Random, dtype: torch.dtype) -> Iterator[int]:
    """One element, and then even numbers, since MPI's quickest calls need equal parts."""
    yield 1
    for low, high in itertools.pairwise(BANDS):
        pairs = math.ceil(low * (high / low) ** rng.random() / dtype.itemsize / 2)
        yield 2 * (pairs + (pairs.bit_count() == 1))


def measure(manager: DistributedRuntime, work: workloads.Work) -> tuple[float, float, float]:
    """Both times, and the median of the rounds' ratios, since the machine's speed jumps."""
    contenders = {"ours": work.ours(manager), "MPI": work.mpi}
    for name, call in contenders.items():
        assert work.is_right(call), f"{name} is wrong in {work.name}"
    ours, mpi = race(manager, contenders, ROUNDS).values()
    return median(ours), median(mpi), median(b / a for a, b in zip(ours, mpi, strict=True))


def sweep(manager: DistributedRuntime, mpi: Any, seed: int, only: str) -> Iterator[Row]:
    rng = random.Random(seed)
    for dtype in DTYPES:
        for length in lengths(rng, dtype):
            nbytes = length * dtype.itemsize
            copy = functools.partial(np.copyto, *np.ones((2, nbytes), np.uint8))
            limit = median(race(manager, {"copy": copy}, ROUNDS)["copy"])
            for work in workloads.tensor_work(manager, mpi, length, dtype):
                if only in work.name and (length > 1 or work.name not in IN_PARTS):
                    yield Row(work.name, dtype, nbytes, *measure(manager, work), limit)


def summarise(name: str, rows: list[Row]) -> list[object]:
    def mean(some: Iterable[Row]) -> str:
        return f"{geometric_mean(row.ratio for row in some):.2f}×"

    limits = itertools.pairwise([0, *RANGES.values()])
    parts = [mean(row for row in rows if low <= row.nbytes < high) for low, high in limits]
    return [name, *parts, mean(rows), min(rows, key=lambda row: row.ratio)]


def plot(by_name: dict[str, list[Row]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 7), layout="constrained")
    panels = figure.subplots(3, 3, sharex=True, sharey=True).flat
    for panel, (name, rows) in zip(panels, by_name.items(), strict=False):
        rows = sorted(rows, key=lambda row: row.nbytes)
        sizes = [row.nbytes for row in rows]
        panel.loglog(sizes, [row.ours for row in rows], ".-", label="runtime_manager")
        panel.loglog(sizes, [row.mpi for row in rows], ".-", label="mpi4py on Open MPI")
        panel.loglog(sizes, [row.copy for row in rows], ":k", label="A plain copy of the input")
        panel.set_title(name.replace("`", ""))
        panel.grid(alpha=0.3)
    figure.axes[0].legend(fontsize="small")
    figure.supxlabel("Bytes of input on each rank")
    figure.supylabel("Seconds a call")
    figure.savefig(path, metadata={"Software": None})


def as_rank(args: argparse.Namespace) -> None:
    import mpi4py

    mpi4py.rc.thread_level = "funneled"  # Its default takes a lock in each call.
    from mpi4py import MPI

    with DistributedRuntime(device="cpu") as manager:
        rows = list(sweep(manager, MPI, args.seed, args.only))
        others = [(w.name, measure(manager, w)) for w in workloads.small_work(manager, MPI)]
        if not manager.is_main:
            return
    by_name = {row.name: [each for each in rows if each.name == row.name] for row in rows}
    if args.rows:
        cells = [[row.name, duration(row.ours), duration(row.mpi), row] for row in rows]
        table("Every row", ["Collective", "Ours", "MPI", "Speed against MPI"], cells)
    cells = [summarise(*each) for each in (*by_name.items(), (f"All {len(rows)} rows", rows))]
    table("Speed against MPI", ["Collective", *RANGES, "All sizes", "Worst row"], cells)
    cells = [[name, duration(ours), f"{ratio:.2f}×"] for name, (ours, _, ratio) in others]
    table("Calls without a tensor", ["Call", "Ours", "Speed against MPI"], cells)
    if args.plot:
        plot(by_name, args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the sizes")
    parser.add_argument("--only", default="", help="run the collectives whose name has this text")
    parser.add_argument("--rows", action="store_true", help="print every row too")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return as_rank(args)
    mpirun = shutil.which("mpirun.openmpi") or shutil.which("mpirun")
    if mpirun is None:
        sys.exit("this needs Open MPI: on Debian, apt-get install openmpi-bin")
    options = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    options += ["--allow-run-as-root"] * (os.geteuid() == 0)
    # We ask for huge pages for large results. This gives them to MPI's, and to its own buffers.
    options += ["-x", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"]
    rank = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    subprocess.run([mpirun, "-n", "2", *options, *rank], check=True)


if __name__ == "__main__":
    main()
