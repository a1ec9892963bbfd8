"""Writes the files beside it. They come from commit 7ef8db5, and must not be made anew."""

import pickle
from pathlib import Path

import torch

import runtime_manager
from runtime_manager import DistributedRuntime, RuntimeConfig

HERE = Path(__file__).parent


def save(manager):
    model = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.constant_(model.weight, 3)
    model.manager = manager
    ddp = manager.wrap_ddp(model)
    if manager.is_main:
        torch.save(ddp, HERE / f"ddp_of_{manager.world_size}.pt")


if __name__ == "__main__":
    manager = DistributedRuntime()
    names = [name for name in runtime_manager.__all__ if name.endswith("Error")]
    objects = {
        "class": DistributedRuntime,
        "manager": manager,
        "methods": [manager.worker_init_fn, manager.all_reduce, manager.start],
        "log_filter": manager.log_filter,
        "pin": manager.pinned_fp32(),
        "config": RuntimeConfig(timeout=90, seed=1, stop_signals=["SIGTERM"]),
        "errors": {name: getattr(runtime_manager, name)("text", [2, 1]) for name in names},
    }
    (HERE / "objects.pickle").write_bytes(pickle.dumps(objects))
    for nproc in (1, 2):
        runtime_manager.launch(save, nproc=nproc)
