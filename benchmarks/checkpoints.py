"""The checkpoints, beside what torch alone gives.

python -m benchmarks.checkpoints [speed background memory]
"""

from __future__ import annotations

import ctypes
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from benchmarks.memory import beyond_result
from benchmarks.timing import summary, table
from benchmarks.turns import ratio, take_turns
from runtime_manager import DistributedRuntime, launch

WIDTH, LAYERS = 1024, 32  # 403 MB with AdamW's state.
# The second has a tenth of the first's bytes, and the fourth ten times the third's tensors.
SHAPES = (WIDTH, LAYERS), (324, LAYERS), (64, 20), (64, 200)
SAVES = 100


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


def bare(state: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(state, get_state_dict(*state.values()), strict=True))


def blocking(
    manager: DistributedRuntime, folder: Path, kind: str, width: int, layers: int
) -> list[str]:
    state = stepped(manager, kind, width, layers)

    def bare_load() -> None:
        dcp.load(loaded := bare(state), checkpoint_id=folder / "bare")
        model, optimizer = loaded.values()
        set_state_dict(*state.values(), model_state_dict=model, optim_state_dict=optimizer)

    saves = {
        "ours": lambda: manager.save_checkpoint(folder / "ours", state),
        "bare": lambda: dcp.save(bare(state), checkpoint_id=folder / "bare"),
    }
    loads = {"ours": lambda: manager.load_checkpoint(folder / "ours", state), "bare": bare_load}

    def clear() -> None:
        manager.run_on_main(shutil.rmtree, folder, ignore_errors=True)

    results = [take_turns(manager, saves, clear)]
    clear()
    for save in saves.values():
        save()
    results.append(take_turns(manager, loads))
    cells = [cell for times in results for cell in (summary(times["ours"]), ratio(*times.values()))]
    return [f"{kind}, {layers} layers of {width}", *cells]


def speed(manager: DistributedRuntime, folder: Path) -> None:
    rows = [blocking(manager, folder, kind, *shape) for kind in ("FSDP", "DDP") for shape in SHAPES]
    if manager.is_main:
        header = ["Model", "Our save", "Over torch's time", "Our load", "Over torch's time"]
        table("Checkpoints", header, rows)


def share_of(manager: DistributedRuntime, state: dict[str, Any]) -> list[torch.Tensor]:
    """As many bytes as this rank writes."""
    moments = [each for own in state["optimizer"].state.values() for each in own.values()]
    tensors = [each.detach() for each in (*state["model"].parameters(), *moments) if each.ndim]
    rank, size = manager.rank, manager.world_size
    return [x.to_local() if hasattr(x, "to_local") else x.chunk(size)[rank] for x in tensors]


def blocked(manager: DistributedRuntime, folder: Path, kind: str) -> list[str]:
    state = stepped(manager, kind, WIDTH, LAYERS)
    share, futures = share_of(manager, state), []
    stager = DefaultStager(StagingOptions(False, False, False, False))  # Plain memory, no thread.
    kept = [each.clone() for each in share]
    group = torch.distributed.new_group(backend="gloo")

    def async_save() -> None:
        options: Any = {"async_stager": stager, "process_group": group}
        futures.append(dcp.async_save(bare(state), checkpoint_id=folder / "bare", **options))

    def finish() -> None:
        manager.wait_for_checkpoint()
        while futures:
            futures.pop().result()
        manager.run_on_main(shutil.rmtree, folder, ignore_errors=True)

    contenders = {
        "ours": lambda: manager.save_checkpoint(folder / "ours", state, blocking=False),
        "torch": async_save,
        "copy": lambda: [target.copy_(each) for target, each in zip(kept, share, strict=True)],
    }
    times = take_turns(manager, contenders, finish)
    finish()
    ratios = [ratio(times["ours"], times[other]) for other in ("torch", "copy")]
    return [kind, *map(summary, times.values()), *ratios]


def background(manager: DistributedRuntime, folder: Path) -> None:
    rows = [blocked(manager, folder, kind) for kind in ("FSDP", "DDP")]
    if manager.is_main:
        header = ["Wrapper", "Ours", "async_save", "A copy", "Over async_save", "Over the copy"]
        table("How long a background save blocks the loop", header, rows)


def peak(manager: DistributedRuntime, folder: Path, save: bool) -> int:
    state = stepped(manager, "FSDP", WIDTH, LAYERS)
    manager.save_checkpoint(folder / "imports", {})
    call = manager.save_checkpoint if save else manager.load_checkpoint
    return beyond_result(manager, lambda: call(folder / "run", state))


def staged(manager: DistributedRuntime, folder: Path, kind: str) -> list[str]:
    state, sizes = stepped(manager, kind, WIDTH, LAYERS), []
    for index in range(SAVES + 1):
        manager.save_checkpoint(folder / kind, state, keep=1, blocking=not index)
        manager.wait_for_checkpoint()
        ctypes.CDLL(None).malloc_trim(0)  # Or the copy may fit into what training has freed.
        sizes.append(psutil.Process().memory_info().rss)
    share = sum(each.nbytes for each in share_of(manager, state))
    grown = manager.all_reduce([share, *(sizes[at] - sizes[0] for at in (1, 10, SAVES))], "max")
    return [kind, *(f"{each >> 20} MiB" for each in grown)]


def memory(folder: Path) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    options: Any = {"config": {"device": "cpu"}}
    works = [("A blocking save on 2 ranks", True, 2), ("A load of that on 3", False, 3)]
    peaks = [(work, launch(peak, folder, save, nproc=n, **options)[0]) for work, save, n in works]
    yield "Peak memory, under FSDP", ["Work", "Growth"], [[w, f"{n >> 20} MiB"] for w, n in peaks]
    rows = [launch(staged, folder, kind, nproc=2, **options)[0] for kind in ("FSDP", "DDP")]
    header = ["Wrapper", "A rank's share", "After 1", "After 10", f"After {SAVES}"]
    yield "Memory that background saves add", header, rows


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        for part in (each for each in (speed, background) if each.__name__ in parts):
            launch(part, Path(name, "speed"), nproc=2, config={"device": "cpu"})
        for each in memory(Path(name)) if "memory" in parts else ():
            table(*each)


if __name__ == "__main__":
    main(sys.argv[1:] or ["speed", "background", "memory"])
