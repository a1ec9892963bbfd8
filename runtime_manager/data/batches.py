"""Move the tensors of a batch to a device, whatever holds them."""

from __future__ import annotations

import copy
import dataclasses
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch.nn.utils.rnn import PackedSequence

from runtime_manager.comm.tree import replace_items


def to_device(item: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """Return `item` with its tensors on `device`. Types are kept, and `item` is not changed."""
    if isinstance(item, torch.Tensor):
        # A copy to the CPU that is not waited for could be read before it has arrived.
        return item.to(device, non_blocking=non_blocking and device.type != "cpu")
    if item is None or isinstance(item, (str, bytes, int, float, type, torch.nn.Module)):
        return item
    if isinstance(item, PackedSequence):  # a named tuple whose batch_sizes must stay on the CPU
        return cast(Any, item).to(device, non_blocking=non_blocking and device.type != "cpu")
    if type(item) is dict:  # without `copy`, which torch.compile cannot trace
        return {key: to_device(value, device, non_blocking) for key, value in item.items()}
    if type(item) is list:
        return [to_device(value, device, non_blocking) for value in item]
    if isinstance(item, (dict, UserDict, ChainMap)):
        values = {key: to_device(value, device, non_blocking) for key, value in item.items()}
        try:
            # A copy keeps what a constructor would lose: a default factory, a tokenizer's offsets.
            return replace_items(item, values.items())
        except (TypeError, NotImplementedError):  # immutable
            return type(item)(values)
    if dataclasses.is_dataclass(item) or isinstance(item, SimpleNamespace):
        return _move_attributes(item, device, non_blocking)
    if isinstance(item, (list, deque, UserList)):
        moved = copy.copy(item)
        moved.clear()
        moved.extend(to_device(value, device, non_blocking) for value in item)
        return moved
    if isinstance(item, (tuple, set, frozenset)):
        members = [to_device(value, device, non_blocking) for value in item]
        if all(new is old for new, old in zip(members, item, strict=True)):
            return item
        return getattr(type(item), "_make", type(item))(members)
    if callable(getattr(type(item), "to", None)):  # graph batches and the like: often in place
        return copy.copy(item).to(device)  # Blocking: not every `to` takes the option.
    return _move_mapping(item, device, non_blocking) if isinstance(item, Mapping) else item


def _move_mapping(mapping: Any, device: torch.device, non_blocking: bool) -> Any:
    """Never assign to a copy: one of an unknown mapping may share its store with the original."""
    values = {key: to_device(value, device, non_blocking) for key, value in mapping.items()}
    try:
        return type(mapping)(values)
    except TypeError:
        if not hasattr(mapping, "__dict__"):
            raise
    return _move_attributes(mapping, device, non_blocking)


def _move_attributes(holder: Any, device: torch.device, non_blocking: bool) -> Any:
    """Copy rather than construct: `__post_init__` must not run twice, and fields may be frozen."""
    names = dict.fromkeys(getattr(holder, "__dict__", ()))
    if dataclasses.is_dataclass(holder):
        names.update(dict.fromkeys(field.name for field in dataclasses.fields(holder)))
    moved = copy.copy(holder)
    for name in names:
        if hasattr(holder, name):
            object.__setattr__(moved, name, to_device(getattr(holder, name), device, non_blocking))
    return moved
