"""Reading, setting and seeding the generators of Python, NumPy, torch and a device."""

from __future__ import annotations

import hashlib
import random
import struct
from typing import Any

import numpy as np
import torch

from runtime_manager.compat.numpy_random import PutAside, put_aside

CPU = torch.device("cpu")
KINDS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random

# By "python", "numpy", "cpu" and the device's type. Checkpoints store it, so it is plain data.
States = dict[str, Any]


def capture(device: torch.device, *, will_seed: bool = False) -> States:
    """If you `will_seed` them next, it is quicker, and only `as_plain` makes plain data of it."""
    states = {
        "python": random.getstate(),
        "numpy": (will_seed and put_aside()) or as_plain(np.random.get_state(legacy=False)),
        "cpu": torch.get_rng_state().numpy().tobytes(),
    }
    if device.type != "cpu":
        module = torch.get_device_module(device)
        states[device.type] = module.get_rng_state(device).numpy().tobytes()
    return states


def restore(states: States, device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(as_tensor(states[device.type]), device)
    random.setstate(states["python"])
    of_numpy = states["numpy"]
    of_numpy.restore() if isinstance(of_numpy, PutAside) else np.random.set_state(of_numpy)
    torch.set_rng_state(as_tensor(states["cpu"]))


def seed(place: object, device: torch.device) -> None:
    """Seed them from plain data. Each gets its own seed, since three have the same algorithm.

    `torch.manual_seed` would take fifty times as long, and seed every device.
    """
    digest = hashlib.blake2b(repr(place).encode(), digest_size=24).digest()
    for_python, for_device, for_numpy, for_cpu = struct.unpack("<QQII", digest)
    if device.type != "cpu":
        with torch.accelerator.device_index(device.index):
            torch.get_device_module(device).manual_seed(for_device)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_cpu)


def is_generator(value: object) -> bool:
    return issubclass(type(value), KINDS)


def state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return as_plain(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return as_plain(generator.get_state(legacy=False))
    return generator.getstate()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(as_tensor(state))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate(state)


def seed_one(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        set_state(generator, type(generator.bit_generator)(seed).state)
    else:
        generator.seed(seed)


def as_plain(state: Any) -> Any:
    """NumPy's state with lists for its arrays, which it also takes back ten times as fast."""
    if isinstance(state, PutAside):
        return state.state()
    if isinstance(state, dict):
        return {key: as_plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
