"""The checkpoints, beside what torch alone gives.

python -m benchmarks.checkpoints
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.memory import beyond_result
from benchmarks.timing import summary, table
from benchmarks.turns import ratio, take_turns
from runtime_manager import DistributedRuntime, launch

WIDTH, LAYERS = 1024, 48  # 192 MiB of weights, and twice that of AdamW's state.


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
    shapes = [(kind, *shape) for kind in ("FSDP", "DDP") for shape in ((WIDTH, LAYERS), (64, 200))]
    rows = [row for shape in shapes for row in checkpoints(manager, folder, *shape)]
    if manager.is_main:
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
