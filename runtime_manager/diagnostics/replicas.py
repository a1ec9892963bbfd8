"""`check_replicas`: raise if the ranks' copies of a model, an optimizer or a value differ."""

from __future__ import annotations

from collections.abc import Sequence

from runtime_manager.comm import Lockstep, lockstep
from runtime_manager.compat import torch_ddp
from runtime_manager.errors import MismatchError
from runtime_manager.state.inventory import ignored_by_ddp
from runtime_manager.state.leaves import leaves_of_arguments
from runtime_manager.state.replicas import compare


@lockstep
def check_replicas(call: Lockstep, targets: Sequence[object], buffers: bool) -> None:
    own = {id(each.tensor) for each in ignored_by_ddp(targets)}
    leaves = [
        leaf
        for leaf in leaves_of_arguments("check_replicas", targets)
        if (buffers or leaf.kind != "buffer")
        and own.isdisjoint((id(leaf.value), id(leaf.parameter)))
        and not any(map(torch_ddp.is_marked_as_ignored, (leaf.value, leaf.parameter)))
    ]
    if (comparison := compare(leaves, call.comm.ranks, call.all_gather)).differences:
        error = MismatchError(f"check_replicas found that {comparison}", comparison.ranks)
        raise call.comm.raised_by_all(error)
