"""What every transport offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

# All keep a NaN, and autocast changes none.
COMBINE: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def fold(rows: Sequence[Tensor], op: str, out: Tensor) -> None:
    """Reduce two or more `rows` into `out`. Rank order gives every rank the same bits."""
    combine = COMBINE[op]
    combine(rows[0], rows[1], out=out)
    for row in rows[2:]:
        combine(out, row, out=out)


class Transport(Protocol):
    """Tensors are contiguous, record no graph, and are on the transport's own device."""

    def exchange(self, message: bytes) -> list[bytes]:
        """Return every rank's message. Lengths may differ, so this is safe before agreement."""

    def all_reduce(self, source: Tensor, out: Tensor, op: str) -> None:
        """Reduce flat tensors by one of `COMBINE`. `out` may be `source`."""

    def broadcast(self, tensors: Sequence[Tensor], src: int) -> None:
        """Overwrite `tensors` with `src`'s, in bounded memory."""

    def all_gather(self, data: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Return every rank's bytes, of the given sizes."""

    def all_to_all(self, data: Tensor, sent: Sequence[int], due: Sequence[int]) -> list[Tensor]:
        """Split `data` by `sent`, a part for each rank; return parts of the sizes `due`."""
