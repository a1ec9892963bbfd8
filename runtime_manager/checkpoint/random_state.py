"""The random streams of Python, NumPy, torch and a rank's device."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from runtime_manager.checkpoint.entries import map_leaves
from runtime_manager.process.seeding import derive_seed


def capture(device: torch.device) -> dict[str, Any]:
    """The streams' states, as plain data: `torch.load` refuses NumPy's arrays by default."""

    def as_list(route: object, leaf: Any) -> Any:
        return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf

    states = {
        "python": random.getstate(),
        "numpy": map_leaves(as_list, np.random.get_state(legacy=False), np.ndarray),
        "cpu": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        states[device.type] = (
            torch.get_device_module(device).get_rng_state(device).numpy().tobytes()
        )
    return states


def restore(states: dict[str, Any], device: torch.device) -> None:
    if device.type in states.keys() - {"cpu"}:
        torch.get_device_module(device).set_rng_state(_as_tensor(states[device.type]), device)
    elif device.type != "cpu":  # It was saved on another type of device.
        torch.manual_seed(derive_seed(capture(device)[device.type], states))
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(_as_tensor(states["cpu"]))


def reseed(salt: object, device: torch.device) -> None:
    """Seed each stream from its present state and `salt`.

    Ranks that shared a stream, as tensor-parallel peers must, still do, and no others. Without the
    salt, every resumed run would repeat the draws with which the run began.
    """
    seeds = {name: derive_seed(state, salt) for name, state in capture(device).items()}
    if device.type != "cpu":
        torch.manual_seed(seeds[device.type])
    random.seed(seeds["python"])
    np.random.seed(seeds["numpy"])
    torch.default_generator.manual_seed(seeds["cpu"])


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
