"""`all_to_all`, and its general form, by which gradients travel back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm import autograd
from runtime_manager.comm.caches import cached
from runtime_manager.comm.communicator import Communicator
from runtime_manager.comm.ops.routing import Sends, transfer
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import CPU, TensorSpec, describe

_ONLY = operator.itemgetter(0)
_ONLY_TENSORS = {Tensor}
_ANY_TENSORS = Signature("all_to_all()")


@cached
class _Plan:
    def __init__(self, comm: Communicator, specs: tuple[TensorSpec, ...]) -> None:
        if len(specs) != comm.size:
            raise ValueError(f"all_to_all needs {comm.size} tensors, but got {len(specs)}")
        kinds = {spec._replace(shape=(-1,)).render(comm.accelerator_type) for spec in specs}
        self.signature = Signature("all_to_all()", ", ".join(sorted(kinds)))
        self.may_land_elsewhere = {comm.device, *(spec.device for spec in specs)} != {CPU}
        self.sends = Sends(comm, specs, (1,) * comm.size, True, comm.size)


def all_to_all(comm: Communicator, key: object, tensors: Any) -> list[Tensor]:
    if type(tensors) is not list or set(map(type, tensors)) != _ONLY_TENSORS:
        if not isinstance(tensors, list | tuple) or not all(isinstance(t, Tensor) for t in tensors):
            raise TypeError("all_to_all takes a list of tensors, one for each rank")
        tensors = list(map(autograd.wait, tensors))
    plan = _Plan(comm, tuple(map(describe, tensors)))
    received = _send(comm, key, plan.signature, plan.sends, tensors)
    results = list(map(_ONLY, received))
    if plan.may_land_elsewhere:
        return [result.to(tensor.device) for result, tensor in zip(results, tensors)]
    return results


def all_to_all_lists(
    comm: Communicator, key: object, outgoing: Sequence[Sequence[Tensor]]
) -> list[list[Tensor]]:
    """Send each rank any number of tensors, of any kinds."""
    tensors = [autograd.wait(tensor) for tensors in outgoing for tensor in tensors]
    sends = Sends(comm, tuple(map(describe, tensors)), tuple(map(len, outgoing)), True, comm.size)
    return _send(comm, key, _ANY_TENSORS, sends, tensors)


def _send(
    comm: Communicator, key: object, signature: Signature, sends: Sends, tensors: list[Tensor]
) -> list[list[Tensor]]:
    mine = sends.manifest, sends.requires_grad and torch.is_grad_enabled()
    manifests, records = comm.exchange(signature, key, mine, sends.buckets, tensors)
    received = transfer(comm, sends, tensors, manifests)
    if not any(records):
        return received
    counts = list(map(len, received))
    results = [tensor for each in received for tensor in each]
    return regroup(comm.link("all_to_all", key, (counts,), tensors, results), counts)


def regroup(tensors: Sequence[Tensor], counts: Sequence[int]) -> list[list[Tensor]]:
    remaining = iter(tensors)
    return [[next(remaining) for _ in range(count)] for count in counts]
