"""Caching what a loop would work out again for each call, such as plans, in bounded memory.

All caches share one bound, since an entry of one may hold an entry of another. When what they have
taken in passes it, the next miss empties them all. So they hold at most that and one call's plans.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from runtime_manager.comm.tensors import TensorSpec

_T = TypeVar("_T")

_MOST_BYTES = 32 << 20
_caches: list[Any] = []
_taken = 0  # Bytes, since the caches were last emptied.


def cached(function: Callable[..., _T], typed: bool = False) -> Callable[..., _T]:
    """`lru_cache` under the shared bound. Only a miss is counted, so a hit runs no Python."""

    @functools.lru_cache(maxsize=256, typed=typed)
    @functools.wraps(function, updated=())
    def compute(*args: Any) -> _T:
        global _taken
        if _taken > _MOST_BYTES:
            _taken = 0
            for cache in _caches:
                cache.cache_clear()
        for argument in args:
            _taken += _estimate(argument)
        return function(*args)

    _caches.append(compute)
    return compute


def count(nbytes: int) -> None:
    """Count memory that an entry holds. What grows with its arguments is counted already."""
    global _taken
    _taken += nbytes


def _estimate(argument: object) -> int:
    """The bytes of an argument, and of what is made from it."""
    total, parts = 0, [argument]
    while parts:  # A deep spec would exceed Python 3.10's limit of recursion.
        if type(part := parts.pop()) is TensorSpec:
            total += 512
        elif isinstance(part, (tuple, frozenset)):
            total += 64
            parts += part
        elif type(part) is bytes:  # A peer's specs, which take far more once they are decoded.
            total += 16 * len(part)
        elif isinstance(part, str):  # Once more for its text in a signature.
            total += 2 * sys.getsizeof(part)
        else:
            total += 128 + getattr(part, "nbytes", 0)  # A tensor can be a dict's key.
    return total
