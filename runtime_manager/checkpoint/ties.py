"""Filling a load's targets, some of which may be the same memory under several names."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from runtime_manager.checkpoint.entries import is_of_one_rank
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.records import memory_of, shown_key
from runtime_manager.compat.torch_tensors import local_tensor
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state.inventory import ModuleTensor, overlapping


def fill_targets(reader: Reader) -> None:
    """What was saved for this rank comes last, and so replaces the main rank's values."""
    for is_own in (False, True):
        _fill(reader, {k: x for k, x in reader.targets.items() if is_of_one_rank(k) == is_own})


def are_equal(present: Tensor, other: Tensor) -> bool:
    """Whether `present` is what a copy of `other` would make it."""
    kept = local_tensor(present)
    cast = local_tensor(other).to(kept)
    return torch.equal(cast, kept) or bool(((cast == kept) | (cast.isnan() & kept.isnan())).all())


def _fill(reader: Reader, targets: dict[str, Tensor]) -> None:
    groups = overlapping(ModuleTensor([k], local_tensor(x), "tensor") for k, x in targets.items())
    ties = [group for group in groups if len(group) > 1]
    repeated, checked = set(), set()
    for group in ties:
        first: dict[Hashable, str] = {}
        again = {x.name for x in group if first.setdefault(memory_of(x.tensor), x.name) != x.name}
        repeated |= again
        # Where they overlap only in part, each may have overwritten some of another.
        checked |= again if len(first) == 1 else {x.name for x in group}
    unequal = set()

    def fill(key: str, target: Tensor, stored: Tensor) -> None:
        target.copy_(stored)

    def check(key: str, target: Tensor, stored: Tensor) -> None:
        if not are_equal(target, stored):
            unequal.add(key)

    reader.read_tensors({key: x for key, x in targets.items() if key not in repeated}, fill)
    reader.read_tensors({key: targets[key] for key in checked}, check)
    for group in ties:
        if not unequal.isdisjoint(names := [each.name for each in group]):
            raise CheckpointError(
                f"{list_names(list(map(shown_key, names)))} are tied here, and were saved unequal. "
                "Untie them, or leave one out of the load."
            )
