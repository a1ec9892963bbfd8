"""Seeds: the user's, each rank's, and those that follow from other data."""

from __future__ import annotations

import hashlib
import numbers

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


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on all of `parts`, which are plain data."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4], "little")


def require_seed(seed: object) -> int:
    if (
        isinstance(seed, bool)
        or not isinstance(seed, numbers.Integral)
        or not 0 <= int(seed) < _SEEDS
    ):
        raise ConfigError(f"The seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    return int(seed)
