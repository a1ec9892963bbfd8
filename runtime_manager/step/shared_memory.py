"""FSDP's all-gathers and reduce-scatters through shared memory, for CPU ranks of one host.

A collective that went this way on one rank and by gloo on another would hang. So the ranks settle
that in the exchange which checks it, and any that is not checked is left to torch.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch.distributed import ReduceOp

from runtime_manager.comm import Communicator, Signature
from runtime_manager.comm.ops.reduce_scatter import reduce_scatter
from runtime_manager.comm.signature import Origin

_NAME = "FSDP"


class SharedMemory:
    """For `ParamGroup.set_custom_collectives`. `comm` has the ranks that hold the shards."""

    def __init__(self, name: str, comm: Communicator) -> None:
        self._comm, self._is_agreed = comm, False
        self._gathering = Origin(f"{_NAME}'s all-gather of {name}")
        self._reducing = Origin(f"{_NAME}'s reduce-scatter of {name}")

    def expect(self, is_agreed: bool) -> None:
        """Whether FSDP will call it for the next collective on all ranks."""
        self._is_agreed = is_agreed and self._comm.in_shared_memory

    def all_gather(self, whole: Tensor, part: Tensor) -> bool:
        is_ours, self._is_agreed = self._is_agreed and whole.is_cpu, False
        if is_ours:
            self._comm.run(_NAME, _all_gather, self._gathering, whole, part)
        return is_ours

    def reduce_scatter(self, part: Tensor, whole: Tensor, op: Any) -> bool:
        name = "mean" if op == ReduceOp.AVG else "sum" if op == ReduceOp.SUM else None
        is_ours, self._is_agreed = self._is_agreed and whole.is_cpu and name is not None, False
        if is_ours:
            self._comm.run(_NAME, reduce_scatter, self._reducing, whole, name, 0, None, part)
        return is_ours


def _all_gather(comm: Communicator, key: Origin, whole: Tensor, part: Tensor) -> None:
    """`part` lies in its place within `whole` already."""
    comm.exchange(_signature(part.nbytes), key)
    comm.backend(False).all_gather(part, whole, [part.nbytes] * comm.size)


@functools.lru_cache(maxsize=256)
def _signature(nbytes: int) -> Signature:
    return Signature("all_gather()", f"{nbytes} bytes")
