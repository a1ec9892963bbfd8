"""The backend of a group of one."""

from __future__ import annotations

from torch import Tensor

from runtime_manager.comm.backends.base import Backend, Buffers, copy


class LocalBackend(Backend):
    def __init__(self) -> None:
        super().__init__(0, 1)

    def sequence_number(self) -> int:
        return 0

    def all_gather_bytes(self, message: bytes) -> None:
        return None

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        copy(sends[0], recvs[0])

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        copy(send, recv)

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        copy(send, recv)

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        copy(send, recv)
