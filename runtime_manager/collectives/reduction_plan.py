"""How a value of a given structure is reduced. Worked out once, since a loop repeats its calls."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch

from runtime_manager.collectives.arithmetic import dtypes_for, require_op
from runtime_manager.collectives.calls import Call, signature
from runtime_manager.collectives.values import Array, Structure, leaves_of
from runtime_manager.transport.buffers import buckets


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
    inline: bool


@dataclass(frozen=True)
class Plan:
    call: Call
    op: str
    numbers: tuple[int, ...]
    buckets: tuple[Bucket, ...]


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
    planned = []
    for (dtype, accelerated), members in kinds.items():
        working, result = dtypes_for(dtype, op, accelerated)
        for run in buckets([math.prod(array.shape) * working.itemsize for _, array in members]):
            indices, arrays = zip(*members[run.start : run.stop], strict=True)
            lengths = tuple(math.prod(array.shape) for array in arrays)
            nbytes = sum(lengths) * working.itemsize
            inline = not accelerated and nbytes <= inline_bytes
            inline_bytes -= nbytes * inline
            shape = arrays[0].shape if len(arrays) == 1 else (sum(lengths),)
            planned.append(
                Bucket(indices, arrays, lengths, shape, working, result, accelerated, inline)
            )
    options = op + ", weighted" * weighted + ("" if dst is None else f", dst={dst}")
    return Plan(signature(method, key, options, structure), op, tuple(numbers), tuple(planned))
