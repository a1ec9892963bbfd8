"""The loader and the checkpoints, beside what torch alone gives.

python -m benchmarks.training
"""

from __future__ import annotations

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from benchmarks.memory import beyond_result
from benchmarks.timing import Samples, summary, table
from runtime_manager import DistributedRuntime, launch

ROUNDS = 11
WIDTH, LAYERS = 1024, 48  # 192 MiB of weights, and twice that of AdamW's state.


def take_turns(
    manager: DistributedRuntime,
    contenders: Mapping[str, Callable[[], object]],
    reset: Callable[[], object] = lambda: None,
) -> Samples:
    """Seconds for one call on the slowest rank, in each round after a first that warms up."""
    samples: Samples = {name: [] for name in contenders}
    for index in range(ROUNDS + 1):
        for name in list(contenders)[:: 1 if index % 2 else -1]:
            reset()
            manager.barrier()
            began = time.perf_counter()
            contenders[name]()
            samples[name].append(manager.all_reduce(time.perf_counter() - began, "max"))
    return {name: times[1:] for name, times in samples.items()}


def ratio(over: list[float], under: list[float]) -> str:
    return f"{statistics.median(a / b for a, b in zip(over, under, strict=True)):.2f}×"


def loaders(manager: DistributedRuntime) -> Iterator[list[str]]:
    for samples, batch, workers in [(8192, 1, 0), (65536, 32, 0), (65536, 512, 0), (32768, 32, 1)]:
        dataset = TensorDataset(torch.zeros(samples, 64), torch.zeros(samples))
        sampler = DistributedSampler(dataset, manager.world_size, manager.rank)
        theirs = DataLoader(dataset, batch, sampler=sampler, num_workers=workers)
        size = batch * manager.world_size
        ours = manager.data_loader(dataset, size, shuffle=True, num_workers=workers)
        assert len(ours) == len(theirs)
        pairs = {"ours": ours, "torch": theirs}.items()
        times = take_turns(manager, {name: lambda x=x: sum(1 for _ in x) for name, x in pairs})
        rate = f"{samples / statistics.median(times['ours']):,.0f}"
        yield [str(batch), str(workers), rate, ratio(times["torch"], times["ours"])]


def resuming(manager: DistributedRuntime) -> str:
    def first_batch() -> None:
        loader = manager.data_loader(range(10**7), 64, shuffle=True)
        loader.load_state_dict(loader.state_dict() | {"epoch": 3, "samples": 5 * 10**6})
        next(iter(loader))

    return summary(take_turns(manager, {"ours": first_batch})["ours"])


def stepped(manager: DistributedRuntime, kind: str, width: int, layers: int) -> dict[str, Any]:
    with torch.device("cpu" if manager.is_main else "meta"):
        model: Any = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    if kind == "FSDP":
        manager.wrap_fsdp(model, blocks=[nn.Linear])
    else:
        model = manager.wrap_ddp(manager.place_module(model))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def checkpoints(
    manager: DistributedRuntime, folder: Path, kind: str, width: int, layers: int
) -> Iterator[list[str]]:
    state = stepped(manager, kind, width, layers)

    def bare_state() -> dict[str, Any]:
        return dict(zip(state, get_state_dict(*state.values()), strict=True))

    def bare_load() -> None:
        dcp.load(loaded := bare_state(), checkpoint_id=folder / "bare")
        model, optimizer = loaded.values()
        set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=optimizer)

    saves = {
        "ours": lambda: manager.save_checkpoint(folder / "ours", state),
        "bare": lambda: dcp.save(bare_state(), checkpoint_id=folder / "bare"),
    }
    loads = {"ours": lambda: manager.load_checkpoint(folder / "ours", state), "bare": bare_load}

    def clear() -> None:
        manager.run_on_main(shutil.rmtree, folder, ignore_errors=True)

    results = {"Save": take_turns(manager, saves, clear)}
    clear()
    for save in saves.values():
        save()
    results["Load"] = take_turns(manager, loads)
    for action, times in results.items():
        work = f"{action}, {kind}, {layers} layers of {width}"
        yield [work, summary(times["ours"]), summary(times["bare"]), ratio(*times.values())]


def speed(manager: DistributedRuntime, folder: Path) -> None:
    loader_rows, resume = list(loaders(manager)), resuming(manager)
    shapes = [(kind, *shape) for kind in ("FSDP", "DDP") for shape in ((WIDTH, LAYERS), (64, 200))]
    rows = [row for shape in shapes for row in checkpoints(manager, folder, *shape)]
    if manager.is_main:
        table(
            "Loader", ["Batch a rank", "Workers", "Samples a second", "Against torch"], loader_rows
        )
        print(f"\nFrom data_loader to the first batch, halfway through 10 million: {resume}")
        table("Checkpoints", ["Work", "Our time", "torch's time", "Ours over torch's"], rows)


def memory(manager: DistributedRuntime, folder: Path, save: bool) -> int:
    state = stepped(manager, "FSDP", WIDTH, LAYERS)
    manager.save_checkpoint(folder / "imports", {})
    call = manager.save_checkpoint if save else manager.load_checkpoint
    return beyond_result(manager, lambda: call(folder / "run", state))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        launch(speed, Path(name, "speed"), nproc=2, config={"device": "cpu"})
        rows = []
        for work, save, nproc in [("Save on 2 ranks", True, 2), ("Load that on 3", False, 3)]:
            growth, *_ = launch(memory, Path(name), save, nproc=nproc, config={"device": "cpu"})
            rows.append([work, f"{growth >> 20} MiB"])
    table(f"Memory, for an FSDP model of {LAYERS * WIDTH**2 >> 18} MiB", ["Work", "Growth"], rows)


if __name__ == "__main__":
    main()
