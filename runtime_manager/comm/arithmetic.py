"""What each reduction means: for Python numbers, and in which dtype a tensor is reduced."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

OPS = ("sum", "mean", "max", "min", "product")

_WIDER = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.complex32: torch.complex64,
}
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_INTEGERS = (*_SIGNED, torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FULL = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def _larger(a: Any, b: Any) -> Any:
    return b if b > a or b != b else a


def _smaller(a: Any, b: Any) -> Any:
    return b if b < a or b != b else a


_NUMBER_OPS: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "mean": operator.add,
    "product": operator.mul,
    "max": _larger,
    "min": _smaller,
}


def require_op(op: object) -> str:
    """Names are read in any letter case."""
    name = op.lower() if isinstance(op, str) else None
    if name not in OPS:
        raise ValueError(f"unknown op {op!r}: use one of {', '.join(map(repr, OPS))}")
    return name


def require_weight(weight: Any, op: str) -> float:
    if op != "mean":
        raise ValueError(f'weight needs op="mean", not {op!r}')
    if isinstance(weight, str | bytes) or not hasattr(weight, "__float__"):
        raise TypeError(f"weight must be a number, not {weight!r}")
    number = float(weight.detach() if isinstance(weight, torch.Tensor) else weight)
    if not 0 <= number < math.inf:
        raise ValueError(f"weight must be finite and not negative, but is {weight!r}")
    return number


def reduce_numbers(
    rows: Sequence[Sequence[Any]], op: str, weights: Sequence[float] | None
) -> Sequence[Any]:
    """Reduce one row of numbers from each rank, as Python itself would."""
    count: float = len(rows)
    if weights is not None:
        count = math.fsum(weights)
        rows = [[w * x for x in row] for w, row in zip(weights, rows, strict=True) if w]
    result = rows[0]
    for row in rows[1:]:
        result = list(map(_NUMBER_OPS[op], result, row))
    if op == "mean":
        return [total / count for total in result]
    if len(rows) == 1 and op in ("sum", "product"):
        return [+x for x in result]  # True counts as 1, as it does among several.
    return result


def dtypes_for(dtype: torch.dtype, op: str, accelerated: bool) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to compute in, and that of the result."""
    if op in ("max", "min"):
        if dtype in (torch.uint16, torch.uint32):
            return torch.int64, dtype
        if dtype in (*_INTEGERS, *_FULL, *_WIDER) and not (
            dtype.is_complex or dtype is torch.uint64
        ):
            return dtype, dtype
    elif dtype in _INTEGERS:
        exact = torch.float64 if op == "mean" else torch.int64
        return exact, exact
    elif dtype in _WIDER:
        # Widening doubles the traffic, which on an accelerator is the whole cost.
        narrow = accelerated and op == "sum" and not dtype.is_complex
        return dtype if narrow else _WIDER[dtype], dtype
    elif dtype in _FULL:
        return dtype, dtype
    raise TypeError(f"{op} is not defined for {dtype}; convert the tensor first")


def mean_scale(dtype: torch.dtype, size: int) -> float:
    """A factor for each term of a mean. bfloat16 has float32's range, so its sum could overflow.

    A power of two costs no precision.
    """
    return 0.5 ** (size - 1).bit_length() if dtype is torch.bfloat16 else 1.0
