"""A typed training script. It is checked, and never run."""

from pathlib import Path

import torch
from torch import Tensor, nn
from typing_extensions import assert_type

from runtime_manager import DistributedLoader, DistributedRuntime, StragglerReport, launch


def train(manager: DistributedRuntime) -> float:
    model = manager.wrap_fsdp(nn.Linear(8, 1))
    assert_type(model, nn.Linear)
    loader = manager.data_loader(torch.ones(9, 8), 4, micro_batch_size=2, num_workers=1)
    assert_type(loader, DistributedLoader)
    for step in loader:
        share = list[Tensor](step)
        for batch, scale in manager.accumulate(model, share, weight=len):
            assert_type(manager.to_device(batch), Tensor)
            assert_type(scale, float)
    loaded = manager.load_checkpoint("run", {"model": model}, missing_ok=True)
    assert_type(loaded, Path | str | None)  # A string for a URL.
    assert_type(manager.straggler_report(), StragglerReport)
    return manager.clip_grad_norm_(model, 1.0).item()


with DistributedRuntime(seed=0, timeout="2m", stop_signals=["SIGTERM"]) as runtime:
    train(runtime)
assert_type(launch(train, nproc=2), list[float])
