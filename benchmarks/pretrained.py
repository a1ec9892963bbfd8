"""Loading and exporting a Llama of 1 GB under FSDP, beside `from_pretrained` on each rank.

python -m benchmarks.pretrained
"""

from __future__ import annotations

import ctypes
import gc
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, logging

from benchmarks.memory import status
from benchmarks.timing import table
from runtime_manager import DistributedRuntime, launch

CONFIG = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 13}
FILE, ROUNDS = 200_000_000, 5


def ours(manager: DistributedRuntime, folder: Path) -> Any:
    with manager.empty_parameters():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    return manager.wrap_fsdp(model, blocks="LlamaDecoderLayer", weights=folder)


def on_each_rank(manager: DistributedRuntime, folder: Path) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder)
    for unit in (*model.model.layers, model):
        fully_shard(unit)
    return model


def measured(manager: DistributedRuntime, call: Callable[[], Any]) -> list[str]:
    """The slowest rank's time, and the most that a rank's peak memory grows by."""
    seconds, growths = [], []
    for _ in range(ROUNDS + 1):  # The first one imports, and fills the system's cache of the files.
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        manager.barrier()
        Path("/proc/self/clear_refs").write_text("5")
        before, began = status("VmRSS"), time.perf_counter()
        call()
        seconds.append(manager.all_reduce(time.perf_counter() - began, "max"))
        growths.append(manager.all_reduce(status("VmHWM") - before, "max"))
    return [f"{statistics.median(seconds[1:]):.2f} s", f"{max(growths[1:]) / 1e6:,.0f} MB"]


def measure(manager: DistributedRuntime, folder: Path) -> None:
    logging.disable_progress_bar()
    base, model = folder / "base", ours(manager, folder / "base")
    sizes = [each.numel() * each.itemsize / 1e6 for each in model.parameters()]
    limit = f"{sum(sizes) / manager.world_size + max(sizes):,.0f} MB"
    rows = [
        ["`weights=`", *measured(manager, lambda: ours(manager, base)), limit],
        ["`from_pretrained`", *measured(manager, lambda: on_each_rank(manager, base)), ""],
    ]
    export = lambda: manager.export_safetensors(folder / "out", model, max_shard_size=FILE)  # noqa: E731
    rows.append(["`export_safetensors`", *measured(manager, export), f"{FILE / 1e6:.0f} MB"])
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
