"""The primitives of a backend, and how most follow from `all_to_all`."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from runtime_manager.comm.buckets import BUCKET_BYTES, staging_allocator, staging_like
from runtime_manager.comm.tensors import flat_view

# All keep a NaN, and autocast changes none.
_COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}

Columns = tuple[tuple[Any, ...], ...]
Buffers = list[Tensor | None]  # One for each rank.


def fold(rows: Sequence[Tensor], op: str, out: Tensor) -> None:
    """Reduce two or more `rows` into `out`. Rank order gives every rank the same bits."""
    combine = _COMBINE[op]
    combine(rows[0], rows[1], out=out)
    for row in rows[2:]:
        combine(out, row, out=out)


def split(whole: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Consecutive flat parts of a buffer, of so many bytes."""
    return list(flat_view(whole).split_with_sizes([size // whole.itemsize for size in sizes]))


class Backend:
    """The primitives of NCCL and MPI. Each writes into the caller's `recv`.

    Buffers are dense tensors of any shape, without a graph, on the backend's device; None stands
    for an empty one. `sizes` are in bytes, one for each rank. `op` is "sum", "product", "max" or
    "min". A subclass needs `all_gather_bytes` and `all_to_all`, and may override the rest.

    Attributes:
        inline_bytes: Up to here, sending a call's data with its exchange saves time.
        averages: The dtypes for which `op` may also be "mean".
    """

    inline_bytes = 0
    in_shared_memory = False
    averages: frozenset[torch.dtype] = frozenset()

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def all_gather_bytes(self, message: bytes) -> list[bytes] | None:
        """Every rank's message; or None if all are equal. Safe before the ranks agree."""
        raise NotImplementedError

    def all_to_all(self, sends: Buffers, recvs: Buffers) -> None:
        raise NotImplementedError

    def exchange(self, digest: bytes, fields: tuple[Any, ...]) -> Columns | None:
        """For each of `fields`, every rank's value. Returns None if the ranks' digests differ.

        The fields are plain data. A rank that has fewer counts as None in the rest.
        """
        if (messages := self.all_gather_bytes(marshal.dumps(fields[:], 2) + digest)) is None:
            return tuple(zip(*[fields] * self.size))
        for message in messages:
            if not message.endswith(digest):
                return None
        return tuple(zip_longest(*map(marshal.loads, messages)))[: len(fields)]

    def broadcast(self, sends: Sequence[Tensor] | None, recvs: Sequence[Tensor], src: int) -> None:
        """Fill each of `recvs` from `src`'s `sends`, which there may be the same tensors."""
        for index, recv in enumerate(recvs):
            self.all_to_all([sends[index] if sends else None] * self.size, self._only(src, recv))

    def all_gather(self, send: Tensor | None, recv: Tensor, sizes: list[int]) -> None:
        self.all_to_all([send] * self.size, list(split(recv, sizes)))

    def gather(self, send: Tensor | None, recv: Tensor | None, sizes: list[int], dst: int) -> None:
        recvs: Buffers = [None] * self.size if recv is None else list(split(recv, sizes))
        self.all_to_all(self._only(dst, send), recvs)

    def scatter(self, sends: Buffers, recv: Tensor, src: int) -> None:
        """Every rank gets as many bytes."""
        self.all_to_all(sends, self._only(src, recv))

    def reduce_scatter(self, send: Tensor, recv: Tensor | None, sizes: list[int], op: str) -> None:
        parts = split(send, sizes)
        mine = parts[self.rank] if recv is None else flat_view(recv)
        longest = max(map(len, parts))
        step = max(BUCKET_BYTES // self.size // send.itemsize, 1) if send.is_cpu else longest
        for start in range(0, longest, step):
            out = mine[start : start + step]
            staged = staging_allocator(self.size * len(out), out.dtype, out.device)()
            rows = staged.view(self.size, len(out)).unbind()
            self.all_to_all([part[start : start + step] for part in parts], list(rows))
            fold(rows, op, out)

    def all_reduce(self, send: Tensor, recv: Tensor, op: str) -> None:
        """`recv` may be `send`."""
        part, sizes = self._reduce_own_part(send, op)
        self.all_gather(part, recv, sizes)

    def reduce(self, send: Tensor, recv: Tensor | None, op: str, dst: int) -> None:
        part, sizes = self._reduce_own_part(send, op)
        self.gather(part, recv, sizes, dst)

    def premultiply(self, send: Tensor, factors: Sequence[float]) -> Tensor:
        """What to pass to the next reduction, so that each rank's term counts by its factor."""
        factor, term = factors[self.rank], staging_like(send)
        return torch.mul(send, factor, out=term) if factor else term.zero_()  # `* 0` keeps a NaN.

    def divide(self, recv: Tensor, divisor: Tensor) -> None:
        """What turns a sum into a mean, for a dtype that is not among `averages`."""
        recv.div_(divisor)

    def _reduce_own_part(self, send: Tensor, op: str) -> tuple[Tensor, list[int]]:
        parts = flat_view(send).tensor_split(self.size)
        sizes, mine = [part.nbytes for part in parts], staging_like(parts[self.rank])
        self.reduce_scatter(send, mine, sizes, op)
        return mine, sizes

    def _only(self, rank: int, buffer: Tensor | None) -> Buffers:
        return [buffer if index == rank else None for index in range(self.size)]


def copy(send: Tensor | None, recv: Tensor | None) -> None:
    """Copy between buffers of one dtype and length, whatever their shapes."""
    if send is not None and recv is not None and recv is not send:
        recv.copy_(send if send.shape == recv.shape else send.view(recv.shape))
