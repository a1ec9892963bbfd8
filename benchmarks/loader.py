"""The loader beside torch's, and what its random streams cost.

python -m benchmarks.loader
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from benchmarks.timing import summary, table
from benchmarks.turns import ratio, take_turns
from runtime_manager import DistributedRuntime, launch
from runtime_manager.process import streams


class Cropped(Dataset[tuple[torch.Tensor, int]]):
    """Pictures of CIFAR's size, with its usual random crop and flip."""

    def __init__(self, length: int) -> None:
        self.pictures = torch.zeros(length, 3, 40, 40, dtype=torch.uint8)

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left, flips = torch.randint(8, (3,)).tolist()
        picture = self.pictures[index, :, top : top + 32, left : left + 32]
        return (picture.flip(2) if flips % 2 else picture) / 255, index % 10


def trivial(length: int) -> TensorDataset:
    return TensorDataset(torch.zeros(length, 64), torch.zeros(length))


def loaders(manager: DistributedRuntime) -> Iterator[list[str]]:
    cases: list[tuple[Any, int, int, int, bool]] = [
        *[(Cropped, 16384, batch, 0, micro) for batch in (32, 512) for micro in (False, True)],
        (Cropped, 16384, 32, 1, False),
        (trivial, 8192, 1, 0, False),
        *[(trivial, 65536, batch, 0, micro) for batch in (32, 512) for micro in (False, True)],
        (trivial, 32768, 32, 1, False),
    ]
    for make, samples, batch, workers, micro in cases:
        sampler: Any = DistributedSampler(
            dataset := make(samples), manager.world_size, manager.rank
        )
        theirs = DataLoader(dataset, batch, sampler=sampler, num_workers=workers)
        options: Any = {"num_workers": workers, "micro_batch_size": batch if micro else None}
        ours = manager.data_loader(dataset, batch * manager.world_size, shuffle=True, **options)
        assert len(ours) == len(theirs)
        pairs = {"ours": ours, "torch": theirs}.items()
        times = take_turns(manager, {name: lambda x=x: sum(1 for _ in x) for name, x in pairs})
        rate = f"{samples / statistics.median(times['ours']):,.0f}"
        size = f"{batch}, as a micro-batch" if micro else str(batch)
        yield [
            make.__name__.lower(),
            size,
            str(workers),
            rate,
            ratio(times["torch"], times["ours"]),
        ]


def owning(manager: DistributedRuntime) -> str:
    """The dearest batch, which puts the shared streams aside and gives them back."""

    def batches() -> None:
        for place in range(1000):
            with streams.streams.batch(place):
                pass

    return summary([each / 1000 for each in take_turns(manager, {"ours": batches})["ours"]])


def resuming(manager: DistributedRuntime) -> Iterator[list[str]]:
    def make(**options: Any) -> Any:
        return manager.data_loader(range(10**7), 64, **options)

    def first_batch(state: Any, **options: Any) -> None:
        (loader := make(**options)).load_state_dict(state)
        next(iter(loader))

    sampler = WeightedRandomSampler(torch.arange(1.0, 10**7 + 1), 10**7)  # type: ignore[arg-type]
    shuffled, weighted = (
        make(**options).state_dict() | {"epoch": 3, "samples": 5 * 10**6}
        for options in ({"shuffle": True}, {"sampler": sampler})
    )
    contenders = {
        "Resume a shuffle": lambda: first_batch(shuffled),
        "Resume a weighted sampler": lambda: first_batch(weighted, sampler=sampler),
        "Draw that sampler's epoch": lambda: list(sampler),
    }
    yield from ([name, summary(times)] for name, times in take_turns(manager, contenders).items())


def measure(manager: DistributedRuntime) -> None:
    rows, cost, resumes = list(loaders(manager)), owning(manager), list(resuming(manager))
    if manager.is_main:
        header = ["Dataset", "Batch a rank", "Workers", "Samples a second", "Against torch"]
        table("Loader", header, rows)
        print(f"\nOwning the generators for one batch: {cost}")
        table("To the first batch, halfway through 10 million", ["Work", "Time"], resumes)


if __name__ == "__main__":
    launch(measure, nproc=2, config={"device": "cpu"})
