"""Filling a load's targets, some of which may be the same memory under several names."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from runtime_manager.checkpoint.entries import Route, is_of_one_rank, key_of, leaves_by_route
from runtime_manager.checkpoint.memory import is_stored_as_tensor, memory_of
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.records import shown_key
from runtime_manager.compat.torch_tensors import local_tensor
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state.inventory import ModuleTensor, overlapping


def fill_targets(reader: Reader, is_main: bool) -> None:
    """What was saved for this rank comes last, and so replaces the main rank's values.

    On the main rank the two are equal, unless they have been tied only since the save.
    """
    if is_main:
        _fill(reader, reader.targets)
        return
    for is_own in (False, True):
        _fill(reader, {k: x for k, x in reader.targets.items() if is_of_one_rank(k) == is_own})


def load_object(owner: Any, earlier: Any, state: Any) -> None:
    """Call its `load_state_dict`. `earlier` is its state dict from before, if it has weights."""
    ties, saved = _ties_in(earlier), leaves_by_route(state) if earlier is not None else {}
    unequal = {
        pair
        for pair in ties
        if all(is_stored_as_tensor(saved.get(route)) for route in pair)
        if saved[pair[0]].shape != saved[pair[1]].shape
        or not are_equal(*map(saved.__getitem__, pair))
    }
    owner.load_state_dict(state)
    if unequal and (merged := unequal & _ties_in(owner.state_dict())):
        raise ValueError(_unequal(map(key_of, min(merged, key=str))))


def _ties_in(state: Any) -> set[tuple[Route, Route]]:
    first: dict[Hashable, Route] = {}
    tensors = (pair for pair in leaves_by_route(state).items() if is_stored_as_tensor(pair[1]))
    pairs = ((first.setdefault(memory_of(each), route), route) for route, each in tensors)
    return {pair for pair in pairs if pair[0] != pair[1]}


def _unequal(names: Iterable[str]) -> str:
    return (
        f"{list_names(list(names))} are tied here, and were saved unequal. Untie them, or leave "
        "one out of the load."
    )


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
            raise CheckpointError(_unequal(map(shown_key, names)))
