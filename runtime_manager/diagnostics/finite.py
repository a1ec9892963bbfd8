"""`check_finite`: the ranks and the leaves that hold a NaN or an infinity."""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from runtime_manager.comm import Lockstep, lockstep
from runtime_manager.errors import NonFiniteError, group_ranks, name_ranks
from runtime_manager.state.inventory import is_running_statistic
from runtime_manager.state.leaves import Leaf, extremes, leaves_of_arguments, read_back

_NAN, _INFINITY = "NaN", "an infinity"
_SENT, _SHOWN = 8, 4  # After a bad step every tensor has one, and the first few tell the most.
# In which a NaN spreads.
_ORDER = ("value", "setting", "object", "parameter", "buffer", "gradient", "state")


@lockstep
def check_finite(call: Lockstep, targets: Sequence[object]) -> None:
    leaves = list(_with_gradients(leaves_of_arguments("check_finite", targets)))
    leaves.sort(key=lambda leaf: _ORDER.index(leaf.kind))
    found = _find(leaves)
    reports = dict(zip(call.comm.ranks, call.all_gather((len(found), found[:_SENT])), strict=True))
    if ranks := [rank for rank, (count, _) in reports.items() if count]:
        sides = group_ranks(
            (rank, each) for rank, (_, theirs) in reports.items() for each in theirs
        )
        most = max(count for count, _ in reports.values())
        raise call.comm.raised_by_all(
            NonFiniteError(_describe(sides, ranks, most, call.comm.size), ranks)
        )


def _with_gradients(leaves: Sequence[Leaf]) -> Iterator[Leaf]:
    for leaf in leaves:
        if leaf.kind in _ORDER:
            yield leaf
        if isinstance(leaf.value, Tensor) and leaf.value.is_leaf and leaf.value.grad is not None:
            yield Leaf(f"{leaf.name}.grad", leaf.value.grad, "gradient")


def _find(leaves: Sequence[Leaf]) -> list[tuple[str, str, str]]:
    """The name, the fault and the kind of each leaf that has one. It waits once for each device."""
    tensors = [value for _, value, _, _ in leaves if isinstance(value, Tensor)]
    read = iter(read_back([list(extremes(tensor)) for tensor in tensors]))
    found: list[tuple[str, str, str]] = []
    for name, value, kind, _ in leaves:
        if isinstance(value, Tensor):
            numbers = next(read)
        else:
            items = value if isinstance(value, (list, tuple)) else [value]
            numbers = [item for item in items if isinstance(item, (float, complex, np.inexact))]
        if any(map(cmath.isnan, numbers)):
            found.append((name, _NAN, kind))
        elif any(map(cmath.isinf, numbers)) and not _may_be_infinite(name, value, kind):
            found.append((name, _INFINITY, kind))
    return found


def _may_be_infinite(name: str, value: object, kind: str) -> bool:
    """As a mask is, or a scheduler's best loss."""
    if kind == "buffer":
        return not is_running_statistic(name)
    return kind != "value" and not isinstance(value, Tensor)


def _describe(
    sides: dict[tuple[str, str, str], list[int]], ranks: list[int], most: int, size: int
) -> str:
    # What the fewest ranks have is the nearest to the source.
    ordered = sorted(sides, key=lambda each: (_ORDER.index(each[2]), len(sides[each])))
    lines = [f"check_finite found numbers that are not finite on {name_ranks(ranks)}"]
    lines += [f"  {name_ranks(sides[each])}: {each[0]} has {each[1]}" for each in ordered[:_SHOWN]]
    if (more := max(most, len(ordered)) - _SHOWN) > 0:
        lines.append(f"  and at least {more} more")
    kind, where = ordered[0][2], sides[ordered[0]]
    if kind in ("value", "setting", "object"):
        origin = f"It seems to begin on {name_ranks(where)}. " if len(where) < size else ""
        advice = (
            f"{origin}Look for a bad or empty batch, a division by zero, the log of zero, or an "
            "overflow in half precision."
        )
    elif kind == "gradient":
        advice = (
            "Averaging spreads one rank's gradients to all. To find where it begins, check the "
            "loss and the batch too. With a GradScaler, an overflow now and then is normal."
        )
    else:
        advice = (
            "An earlier step has stored it. To find where it begins, check the loss and the "
            "gradients before each optimizer step."
        )
    return "\n".join([*lines, advice])
