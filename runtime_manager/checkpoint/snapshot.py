"""The first step of a save: reading the user's objects, and choosing what each rank writes."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runtime_manager.checkpoint import modules, optimizers
from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.entries import Entry, Route, leaves_by_route, random_route
from runtime_manager.checkpoint.records import Items, is_stored_as_tensor, memory_of
from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_tensors
from runtime_manager.errors import CheckpointError
from runtime_manager.process.streams import streams
from runtime_manager.state import replicas, wrappers
from runtime_manager.state.leaves import Unreadable, has_state, leaves_of

logger = logging.getLogger("runtime_manager")


class Snapshot(NamedTuple):
    """What one rank offers to write. Its tensors are the user's own, and not copies."""

    items: dict[str, Any]  # Tensors and pickles, by key.
    routes: dict[str, Route]
    balance: bool  # Whether any rank that offers an item may write it, and not only the lowest.


def take_snapshot(call: Lockstep, entries: Sequence[Entry]) -> Snapshot:
    common = Items()  # Of `state`. The main rank has all of it, and the others have its tensors.
    own = Items()  # Of `per_rank`, and the random state.
    own.add(random_route(call.comm.rank), streams.state())
    outlines: dict[str, str] = {}  # What the ranks must agree on.
    replicated: dict[str, object] = {}  # What should be equal on all ranks.
    named = optimizers.named_parameters(entries)
    for entry in entries:
        with explained(f"cannot save {entry.name!r}"):
            value = replica = entry.value
            details: dict[str, Any] = {}
            outline: dict[str, str] = {}
            if isinstance(value, nn.Module):
                outline = modules.outline_of(value := modules.state_of(value))
                details = {"ties": modules.ties_of(value)}
            elif isinstance(value, Optimizer):
                value, details = optimizers.state_of(value, named)
            elif has_state(value):
                value = replica = value.state_dict()
            else:
                wrappers.refuse_whole_copies(leaves_by_route(value).values())
            if entry.per_rank:
                own.add_entry(entry, value, details, whole=True)
                continue
            common.add_entry(entry, value, details, whole=call.group.is_main)
            outlines.update({f"{entry.name}.{key}": each for key, each in outline.items()})
            replicated[entry.name] = replica
    for key, item in common.values.items():
        if isinstance(item, DTensor):
            outlines[key] = f"{item.dtype} {list(item.shape)}, a DTensor"
    advice = "What differs by rank, such as a pipeline stage, belongs in per_rank."
    call.require_same_tensors(outlines, 0, CheckpointError, advice)
    return _share_out(call, common, own, replicated)


def _share_out(
    call: Lockstep, common: Items, own: Items, replicated: dict[str, object]
) -> Snapshot:
    """Choose the items that this rank offers to write.

    What is not sharded must be the main rank's. Where the replicas are equal, that holds whoever
    writes them, so the ranks can share the work.
    """
    leaves = leaves_of(replicated)
    leaves = [x for x in leaves if x.kind != "buffer" and not isinstance(x.value, Unreadable)]
    # A plain tensor is saved as the main rank's, even if it is the state of a sharded parameter.
    leaves = [leaf._replace(parameter=None) for leaf in leaves]
    comparison = replicas.compare(leaves, call.comm.ranks, call.all_gather)
    if comparison.differences and call.group.is_main:
        logger.warning(
            "save_checkpoint saves the main rank's values, but %s What is meant to differ belongs "
            "in per_rank.",
            comparison,
        )
    checked = {memory_of(leaf.value) for leaf in leaves if is_stored_as_tensor(leaf.value)}
    equal = set() if comparison.differences else checked
    offered, balance = dict(own.values), True
    for key, item in sorted(common.values.items()):
        is_equal = isinstance(item, Tensor) and memory_of(item) in equal
        if isinstance(item, DTensor):
            offered[key], balance = torch_tensors.summed(item), balance and is_equal
        elif call.group.is_main or is_equal:
            offered[key] = item
    return Snapshot(offered, common.routes | own.routes, balance)
