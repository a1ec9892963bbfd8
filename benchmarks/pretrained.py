"""Loading and exporting a Llama of 1 GB under FSDP, beside `from_pretrained` on each rank.

python -m benchmarks.pretrained
"""

from __future__ import annotations

import ctypes
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, logging

from benchmarks.memory import status
from benchmarks.timing import summary, table
from runtime_manager import DistributedRuntime, launch

CONFIG = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 13}
FILE, ROUNDS = 200_000_000, 7


def ours(manager: DistributedRuntime, folder: Path) -> Any:
    with manager.empty_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return manager.wrap_fsdp(model, blocks="LlamaDecoderLayer", weights=folder)


def on_each_rank(manager: DistributedRuntime, folder: Path) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    return model


def measured(manager: DistributedRuntime, call: Callable[[], Any]) -> tuple[float, int]:
    """The slowest rank's time, and the most that a rank's peak memory grows by."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    manager.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    before, began = status("VmRSS"), time.perf_counter()
    call()
    seconds = manager.all_reduce(time.perf_counter() - began, "max")
    return seconds, manager.all_reduce(status("VmHWM") - before, "max")


def in_turns(manager: DistributedRuntime, *calls: Callable[[], Any]) -> Iterator[list[str]]:
    # The first round imports, and fills the system's cache of the files.
    _, *rounds = ([measured(manager, call) for call in calls] for _ in range(ROUNDS + 1))
    for results in zip(*rounds, strict=True):
        seconds, growths = zip(*results, strict=True)
        yield [summary(seconds), f"{max(growths) / 1e6:,.0f} MB"]


def measure(manager: DistributedRuntime, folder: Path) -> None:
    logging.disable_progress_bar()
    base, model = folder / "base", ours(manager, folder / "base")
    sizes = [each.numel() * each.itemsize / 1e6 for each in model.parameters()]
    limit = f"{sum(sizes) / manager.world_size + max(sizes):,.0f} MB"
    first, second = in_turns(
        manager, lambda: ours(manager, base), lambda: on_each_rank(manager, base)
    )
    rows = [["`weights=`", *first, limit], ["`from_pretrained`", *second, ""]]
    export = lambda: manager.export_safetensors(folder / "out", model, max_shard_size=FILE)  # noqa: E731
    rows.append(["`export_safetensors`", *next(in_turns(manager, export)), f"{FILE / 1e6:.0f} MB"])
    if manager.is_main:
        title = f"{sum(sizes):,.0f} MB on {manager.world_size} ranks"
        table(title, ["Call", "Time", "Growth of memory", "Aim"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        with torch.device("meta"):
            llama = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=16_000, **CONFIG))
        for parameter in llama.to_empty(device="cpu").parameters():
            parameter.detach().uniform_(-0.02, 0.02)
        llama.save_pretrained(f"{name}/base", max_shard_size=FILE)
        del llama
        for ranks in (2, 4):
            launch(measure, Path(name), nproc=ranks, config={"device": "cpu"})
