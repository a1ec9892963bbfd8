"""Caching the plans of operations, in bounded memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from runtime_manager.comm.tensors import TensorSpec

_T = TypeVar("_T")

_CACHED_LEAVES = 1 << 15  # A plan takes about 1 kB for each.
_LEAST_PLANS = 16  # However large, so that a loop of a few calls never plans again.


def cached_plan(plan: Callable[..., _T]) -> Callable[..., _T]:
    """For what plans an operation from its specs, since a loop repeats its calls.

    Only a miss counts towards the bound on memory, so a hit runs no Python.
    """
    plans = leaves = 0  # Since the cache was last cleared.

    @functools.lru_cache(maxsize=256)
    @functools.wraps(plan, updated=())
    def cached(*args: Any) -> _T:
        nonlocal plans, leaves
        if plans >= _LEAST_PLANS and leaves > _CACHED_LEAVES:
            cached.cache_clear()
            plans = leaves = 0
        plans, leaves = plans + 1, leaves + _count_leaves(args)
        return plan(*args)

    return cached


def _count_leaves(part: object) -> int:
    """Roughly, in a plan's arguments. Bytes are the specs of a peer."""
    if isinstance(part, tuple) and type(part) is not TensorSpec:
        return sum(map(_count_leaves, part))
    return len(part) // 32 if type(part) is bytes else 1
