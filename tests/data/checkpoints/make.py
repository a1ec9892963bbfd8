"""Writes a checkpoint of the present format, which every later release must open.

Those that are here must not be made anew.
"""

import random
from pathlib import Path

import numpy as np
import torch

import runtime_manager
from runtime_manager.checkpoint.manifest import FORMAT_VERSION

DATA = torch.arange(30.0).view(10, 3).sin()


def build(manager):
    model = manager.wrap_fsdp(torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "loader": manager.data_loader(DATA, 4, micro_batch_size=1, shuffle=True),
        "step": 0,
        "losses": {},
    }


def train(manager, state, step):
    for batch, scale in manager.accumulate(state["model"], step, weight=len):
        (state["model"](manager.to_device(batch)).square().mean() * scale).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()


def finish(manager, state):
    """Train to the epoch's end, and return the weights."""
    for step in state["loader"]:
        train(manager, state, step)
    return [parameter.detach().full_tensor().cpu() for parameter in state["model"].parameters()]


def draws():
    return random.random(), float(np.random.rand()), torch.rand(()).item()


def save(manager, folder):
    state = build(manager)
    steps = iter(state["loader"])
    train(manager, state, next(steps))
    state |= {"step": 1, "losses": {1: [0.5, torch.tensor(0.25)]}}
    own = {"generator": np.random.default_rng(manager.rank)}  # From format 2 on.
    manager.save_checkpoint(folder, state | own, per_rank={"position": 10 + manager.rank})
    expected = {"draws": manager.all_gather_object(draws())}
    expected["weights"] = finish(manager, state | {"loader": steps})
    if manager.is_main:
        torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    config = {"seed": 0, "seed_per_rank": True, "device": "cpu"}
    folder = Path(__file__).with_name(f"format_{FORMAT_VERSION}")
    assert not folder.exists()
    runtime_manager.launch(save, folder, nproc=2, config=config)
