"""A process group written in Python, which stands in for one that has been destroyed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class ClosedGroup(dist.ProcessGroup):
    """Raises `make_error()` where DDP or FSDP needs a peer. With one rank, they never do."""

    def __init__(self, rank: int, size: int, make_error: Callable[[], Exception]) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._has_peers = size > 1
        self._make_error = make_error

    def size(self) -> int:
        """FSDP, and DDP's code in Python, ask this just before they communicate."""
        if self._has_peers:
            raise self._make_error()
        return 1

    def allreduce(self, tensors: list[Tensor], *options: Any) -> Any:  # type: ignore[override]
        self.size()
        done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        done.set_result(tensors)
        return torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]

    broadcast = allreduce  # type: ignore[assignment]

    def _reduce_scatter_base(self, output: Tensor, given: Tensor, *options: Any) -> Any:
        """torch 2.9's FSDP reduces on one rank too."""
        return self.allreduce([output.copy_(given)])

    def __eq__(self, other: object) -> bool:
        # torch.distributed's functions begin with this test, and then find no such group.
        if other is dist.GroupMember.NON_GROUP_MEMBER:
            self.size()
        return self is other

    __hash__ = object.__hash__
