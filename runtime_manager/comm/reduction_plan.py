"""How a value of a given structure is reduced. Worked out once, since a loop repeats its calls."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

from runtime_manager.comm.arithmetic import dtypes_for, require_op
from runtime_manager.comm.backends.buffers import Form, buckets
from runtime_manager.comm.calls import Call, signature
from runtime_manager.comm.values import (
    NUMBER,
    Array,
    Nest,
    Structure,
    leaves_of,
    ordered_keys,
)


@dataclass(frozen=True)
class Bucket:
    """Tensors of one dtype that travel as one. A lone tensor keeps its shape."""

    indices: tuple[int, ...]
    arrays: tuple[Array, ...]
    lengths: tuple[int, ...]
    shape: tuple[int, ...]
    working: torch.dtype
    result: torch.dtype
    accelerated: bool
    inline: tuple[int, int] | None  # Where its bytes lie in the agreement, if they ride there.

    @functools.cached_property
    def form(self) -> Form:
        return self.working, self.shape


@dataclass(frozen=True)
class Plan:
    call: Call
    op: str
    numbers: tuple[int, ...]
    buckets: tuple[Bucket, ...]
    inline_bytes: int


@functools.lru_cache(maxsize=1024, typed=True)
def plan_reduction(
    method: str,
    key: object,
    op: object,
    structure: Structure,
    weighted: bool,
    dst: int | None,
    inline_bytes: int,
) -> Plan:
    op = require_op(op)
    numbers = []
    kinds: dict[tuple[torch.dtype, bool], list[tuple[int, Array]]] = {}
    for index, leaf in enumerate(leaves_of(structure)):
        if isinstance(leaf, Array):
            kinds.setdefault((leaf.dtype, leaf.accelerated), []).append((index, leaf))
        else:
            numbers.append(index)
    planned, used = [], 0
    for (dtype, accelerated), members in kinds.items():
        working, result = dtypes_for(dtype, op, accelerated)
        for run in buckets([math.prod(array.shape) * working.itemsize for _, array in members]):
            indices, arrays = zip(*members[run.start : run.stop], strict=True)
            lengths = tuple(math.prod(array.shape) for array in arrays)
            nbytes = sum(lengths) * working.itemsize
            inline = None
            if not accelerated and 0 < nbytes <= inline_bytes - used:
                inline = used, used + nbytes
                used += nbytes
            shape = arrays[0].shape if len(arrays) == 1 else (sum(lengths),)
            planned.append(
                Bucket(indices, arrays, lengths, shape, working, result, accelerated, inline)
            )
    options = op + ", weighted" * weighted + ("" if dst is None else f", dst={dst}")
    call = signature(method, key, options, structure)
    return Plan(call, op, tuple(numbers), tuple(planned), used)


@functools.lru_cache(maxsize=1024, typed=True)
def plan_dict(
    method: str, key: object, op: object, keys: tuple[Any, ...], weighted: bool, dst: int | None
) -> tuple[Plan, list[Any]]:
    """For a flat dict of numbers: the plan, and the keys in the order of the leaves."""
    order, labels = ordered_keys(keys)
    structure = Nest("{}", labels, (NUMBER,) * len(keys))
    return plan_reduction(method, key, op, structure, weighted, dst, 0), order


@functools.lru_cache(maxsize=1024, typed=True)
def plan_tensor(
    method: str, key: object, op: object, dtype: torch.dtype, shape: torch.Size, inline_bytes: int
) -> Plan | None:
    """For one tensor on the CPU. None if it is reduced in another dtype."""
    structure = Array(dtype, tuple(shape), accelerated=False, numpy=False)
    plan = plan_reduction(method, key, op, structure, False, None, inline_bytes)
    return plan if plan.buckets[0].working is dtype else None
