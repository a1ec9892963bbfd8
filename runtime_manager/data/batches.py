"""Moving the tensors of a batch to a device, whatever holds them."""

from __future__ import annotations

import copy
import operator
from collections import ChainMap, UserDict
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from runtime_manager import nested

# A packed sequence is a named tuple, but its batch sizes must stay on the CPU.
_TENSORS: Any = (Tensor, PackedSequence)
_DICTS = (dict, UserDict, ChainMap)  # These are opened even if they have a `to`, which may do less.


def to_device(batch: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """Return `batch` with its tensors on `device`. Types are kept, and `batch` is not changed."""
    # A copy to the CPU that is not waited for could be read before it has arrived.
    non_blocking = non_blocking and device.type != "cpu"
    seen = {} if torch.compiler.is_compiling() else {id(batch): batch}  # It cannot trace `id`.
    try:
        return _move(batch, device, non_blocking, _children, 0, seen)
    except nested.NestingError:  # It does no harm in a part that has nothing to move.
        nested.require_tree(batch, _children_to_move)
        return _move(batch, device, non_blocking, _children_to_move, 0, {})


def _move(
    item: Any,
    device: torch.device,
    non_blocking: bool,
    opener: nested.Opener,
    depth: int,
    seen: dict[int, Any],
) -> Any:
    if isinstance(item, _TENSORS):
        return item.to(device, non_blocking=non_blocking)
    if type(item) in nested.SCALARS:
        return item
    if (found := opener(item)) is None:
        # An object's own `to` often works in place, and may not take `non_blocking`.
        return copy.copy(item).to(device) if _has_to(item) else item
    if depth and seen:
        nested.enter(item, depth, seen, opener)
    kind, keys, items = found
    moved = [_move(each, device, non_blocking, opener, depth + 1, seen) for each in items]
    if kind in (nested.TUPLE, nested.SET) and all(map(operator.is_, moved, items)):
        return item
    return nested.rebuild(item, kind, keys, moved)


def _has_to(item: object) -> bool:
    """Whether this has a `to` that is meant for batches, as a batch of graphs does."""
    return callable(getattr(type(item), "to", None)) and not isinstance(item, nn.Module)


def _children(item: Any) -> nested.Children | None:
    if type(item) is dict or type(item) is list:
        return nested.children(item)
    is_other_mapping = isinstance(item, Mapping) and not isinstance(item, _DICTS)
    if isinstance(item, (nn.Module, *_TENSORS)) or (is_other_mapping and _has_to(item)):
        return None
    if is_other_mapping and not isinstance(item, MutableMapping) and hasattr(item, "__dict__"):
        return nested.attributes(item, vars(item))  # The only way into one that is read-only.
    found = nested.children(item)
    if found is not None and found[0] == nested.FIELDS:  # `__post_init__` may have set others.
        return nested.attributes(item, {*found[1], *getattr(item, "__dict__", ())})
    return found


def _children_to_move(item: Any) -> nested.Children | None:
    return _children(item) if any(map(_has_to, nested.parts(item, _children))) else None
