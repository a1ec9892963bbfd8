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
_PLAIN = frozenset((dict, list, tuple))  # Asking what else these might be is slow.
_DICTS = (dict, UserDict, ChainMap)  # These are opened even if they have a `to`, which may do less.


def to_device(
    item: Any, device: torch.device, non_blocking: bool = False, depth: int = 0, seen: Any = None
) -> Any:
    """Return `item` with its tensors on `device`. Types are kept, and `item` is not changed.

    `depth` and `seen` are for its calls of itself, as `nested.enter` takes them.
    """
    if type(item) is Tensor and not non_blocking:  # The keyword would add a fifth.
        return item.to(device)
    if type(item) not in _PLAIN and isinstance(item, _TENSORS):
        # A copy to the CPU that is not waited for could be read before it has arrived.
        return item.to(device, non_blocking=non_blocking and device.type != "cpu")
    if type(item) in nested.SCALARS:
        return item
    found = nested.children(item) if type(item) in _PLAIN else _children(item)
    if found is None:
        # An object's own `to` often works in place, and may not take `non_blocking`.
        return copy.copy(item).to(device) if _has_to(item) else item
    if seen:
        nested.enter(item, depth, seen, _children)
    elif not depth and not torch.compiler.is_compiling():  # It cannot trace `id`.
        seen = {id(item): item}
    kind, keys, items = found
    moved = []
    for each in items:  # Before Python 3.12, a comprehension is slower.
        moved.append(to_device(each, device, non_blocking, depth + 1, seen))
    if kind in (nested.TUPLE, nested.SET) and all(map(operator.is_, moved, items)):
        return item
    return nested.rebuild(item, kind, keys, moved)


def _has_to(item: object) -> bool:
    """Whether this has a `to` that is meant for batches, as a batch of graphs does."""
    return callable(getattr(type(item), "to", None)) and not isinstance(item, nn.Module)


def _children(item: Any) -> nested.Children | None:
    is_other_mapping = isinstance(item, Mapping) and not isinstance(item, _DICTS)
    if isinstance(item, (nn.Module, *_TENSORS)) or (is_other_mapping and _has_to(item)):
        return None
    if is_other_mapping and not isinstance(item, MutableMapping) and hasattr(item, "__dict__"):
        return nested.attributes(item, vars(item))  # The only way into one that is read-only.
    found = nested.children(item)
    if found is not None and found[0] == nested.FIELDS:  # `__post_init__` may have set others.
        return nested.attributes(item, {*found[1], *getattr(item, "__dict__", ())})
    return found
