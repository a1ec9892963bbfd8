"""The loader over `Shards`, beside torch's and torchdata's over files that are split by hand.

python -m benchmarks.streams
"""

from __future__ import annotations

import collections
import functools
import gzip
import itertools
import json
import pickle
import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.timing import summary, table
from benchmarks.turns import ratio, take_turns
from examples.pretrain import read
from runtime_manager import DistributedRuntime, Shards, launch

FILES, DOCUMENTS, BATCH = 64, 60, 32


def write_files(folder: Path) -> None:
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefgh", k=draw.randint(2, 8))) for _ in range(2000)]
    for number in range(FILES):
        texts = (" ".join(draw.choices(words, k=draw.randint(1, 200))) for _ in range(DOCUMENTS))
        lines = "".join(json.dumps({"text": each}) + "\n" for each in texts)
        (folder / f"{number:02}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


class SplitByHand(IterableDataset[Tensor]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[Tensor]:
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers] if worker else self.paths:
            yield from read(path)


def exhaust(steps: Any) -> None:
    collections.deque(steps, 0)


def speeds(manager: DistributedRuntime, paths: list[Path]) -> Iterator[list[str]]:
    own = SplitByHand(paths[manager.rank :: manager.world_size])
    samples = manager.all_reduce(sum(1 for _ in own))
    for workers, shuffle in (0, False), (0, True), (1, False), (2, False):
        options: Any = {"micro_batch_size": BATCH, "shuffle": shuffle, "num_workers": workers}
        loaders = {
            "ours": manager.data_loader(Shards(paths, read), BATCH * manager.world_size, **options),
            "torch": DataLoader(own, BATCH, num_workers=workers),
            "torchdata": StatefulDataLoader(own, BATCH, num_workers=workers),
        }
        times = take_turns(manager, {n: functools.partial(exhaust, x) for n, x in loaders.items()})
        rate = f"{samples / statistics.median(times['ours']):,.0f}"
        ratios = (ratio(times[name], times["ours"]) for name in ("torch", "torchdata"))
        yield [str(workers), "Yes" if shuffle else "No", rate, *ratios]


def read_any(paths: list[Path], name: str) -> Iterator[Tensor]:
    return read(paths[int(Path(name).stem) % len(paths)])


def many_shards(manager: DistributedRuntime, paths: list[Path]) -> Iterator[list[str]]:
    """100,000 names, which stand for the same few files."""
    names = [f"/corpus/{number:06}.gz" for number in range(100_000)]

    def make() -> Any:
        shards = Shards(names, functools.partial(read_any, paths))
        return manager.data_loader(shards, 2 * BATCH, micro_batch_size=BATCH, shuffle=True)

    def first_step(state: Any = None) -> None:
        loader = make()
        state and loader.load_state_dict(state)
        next(iter(loader))

    loader, memory, process = make(), [], psutil.Process()
    for tenth in range(1, 11):
        exhaust(loader.steps(tenth * 100_000 // (2 * BATCH)))
        memory.append(process.memory_info().rss / 2**20)
    late = loader.state_dict()
    late["shards"]["cursors"] = [(0, 1500, 300)] * 64  # Of 1,562 shards of about 570 samples.
    own = paths[manager.rank :: manager.world_size]
    contenders = {
        "From `Shards` to the first step": first_step,
        "The same, resumed near the epoch's end": lambda: first_step(late),
        "Reading a rank's 32 open shards into lists": lambda: [list(read(each)) for each in own],
    }
    yield from ([name, summary(times)] for name, times in take_turns(manager, contenders).items())
    yield ["The state, pickled", f"{len(pickle.dumps(late)):,} bytes"]
    yield ["Memory at each 100,000 samples, MiB", " ".join(f"{each:.0f}" for each in memory)]


def mixing(manager: DistributedRuntime) -> Iterator[list[str]]:
    """Each shard holds one class, and a step has 256 samples."""
    size, length = 256, 512
    for count, interleave in (16, None), (16, 16), (256, None), (1024, None), (1024, 256):
        shards = Shards(
            range(count), lambda each: itertools.repeat(each, length), interleave=interleave
        )
        loader = manager.data_loader(
            shards, size, micro_batch_size=size // 2, shuffle=True, collate_fn=set
        )
        steps = [
            set().union(*itertools.chain(*manager.all_gather_object(list(x))))
            for x in loader.steps(100)
        ]
        labels, draw = [each for each in range(count) for _ in range(length)], random.Random(0)
        full = statistics.mean(len(set(draw.sample(labels, size))) for _ in range(100))
        lanes = len(loader.state_dict()["shards"]["cursors"])
        setting = f"{lanes}" + ", the default" * (interleave is None)
        yield [f"{count:,}", setting, f"{statistics.mean(map(len, steps)):.0f}", f"{full:.0f}"]


def measure(manager: DistributedRuntime, folder: Path) -> None:
    def show(title: str, header: str, rows: Iterator[list[str]]) -> None:
        if (found := list(rows)) and manager.is_main:
            table(title, header.split(", "), found)

    paths = sorted(folder.iterdir())
    header = "Workers, Shuffled, Samples a second, Against torch, Against torchdata"
    show("Streams", header, speeds(manager, paths))
    show("100,000 shards", "Work, Result", many_shards(manager, paths))
    show("Classes in a step", "Shards, `interleave`, Classes, In a full shuffle", mixing(manager))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name))
        launch(measure, Path(name), nproc=2, config={"device": "cpu"})
