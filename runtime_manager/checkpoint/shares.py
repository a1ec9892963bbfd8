"""Which rank writes which item, so that each copies and writes about as much as any other."""

from __future__ import annotations

import heapq
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from runtime_manager.checkpoint.memory import memory_of
from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_tensors
from runtime_manager.state import replicas
from runtime_manager.state.fingerprints import digest


def share_out(call: Lockstep, items: dict[str, Any], equal: set[Hashable]) -> dict[str, Any]:
    """Choose the items of `state` that this rank writes.

    The ranks that hold the same part of some tensors split those that are equal among them. The
    lowest writes the others, so what is not sharded is the main rank's.
    """
    chosen = {}
    layouts: dict[Any, list[tuple[str, Tensor, bool]]] = {}
    for key, item in sorted(items.items()):
        is_equal = isinstance(item, Tensor) and memory_of(item) in equal
        if isinstance(item, DTensor):
            item = torch_tensors.summed(item)
            layouts.setdefault(replicas.layout_of(item), []).append((key, item, is_equal))
        elif is_equal:
            layouts.setdefault(None, []).append((key, item, True))
        elif call.group.is_main:
            chosen[key] = item
    parts = {}
    for layout, held in layouts.items():
        if layout is None or layout[0].get_coordinate() is not None:
            place = layout and (layout[0].shape, layout[1], replicas.place_in(layout))
            parts[digest((place, [(key, is_equal) for key, _, is_equal in held]))] = held
    everyone = call.all_gather(list(parts))
    for part, held in parts.items():
        loads = [(0, rank) for rank, theirs in enumerate(everyone) if part in theirs]
        lowest = loads[0][1]
        for key, item, is_equal in sorted(held, key=lambda each: -each[1].numel()):
            load, rank = loads[0] if is_equal else (0, lowest)
            if is_equal:
                heapq.heapreplace(loads, (load + item.numel() * item.itemsize, rank))
            if rank == call.comm.rank:
                chosen[key] = item
    return chosen
