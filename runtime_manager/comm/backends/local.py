"""The transport of a group of one."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


class LocalTransport:
    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def all_reduce(self, source: Tensor, out: Tensor, op: str) -> None:
        if out is not source:
            out.copy_(source)

    def broadcast(self, tensors: Sequence[Tensor], src: int) -> None:
        pass

    def all_gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        return [data]

    def all_to_all(self, data: Tensor, sent: Sequence[int], due: Sequence[int]) -> list[Tensor]:
        return [data]
