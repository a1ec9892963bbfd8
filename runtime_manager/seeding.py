"""Seed Python, NumPy and torch, with one stream for all ranks or one each."""

from __future__ import annotations

import hashlib
import numbers
import random

import numpy as np
import torch

from runtime_manager.errors import ConfigError

# NumPy takes no more, and torch's CPU generator drops the higher bits in silence.
_SEEDS = 2**32


def seed_for_rank(seed: int, rank: int) -> int:
    """Return the seed of `rank`'s stream, which for rank 0 is `seed` itself.

    Ranks are an odd step apart, so no two of a job meet. The step is a hash of the seed, so the
    ranks of different seeds meet only by chance, where `seed + rank` would all the time.
    """
    step = int.from_bytes(hashlib.sha256(seed.to_bytes(4, "little")).digest()[:4], "little") | 1
    return (seed + rank * step) % _SEEDS


def seed_everything(seed: int, rank: int = 0) -> None:
    """Seed Python, NumPy and torch on every device with `rank`'s stream of `seed`."""
    given: object = seed
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 0 <= seed < _SEEDS:
        raise ConfigError(f"The seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    seed = seed_for_rank(int(seed), rank)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
