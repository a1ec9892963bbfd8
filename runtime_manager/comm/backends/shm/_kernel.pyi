"""The native kernel of the shared-memory backend, built from `module.c` and `kernel.c`."""

from collections.abc import Callable
from typing import Any, final

from torch import Tensor

REDUCERS: tuple[str, ...]
"""Names such as "sum float32". A `reducer` argument is an index into them."""

def seconds_waited() -> float:
    """How long this process has waited for peers, in the waits that outlasted a spin."""

@final
class Kernel:
    """One rank's end of one group's collectives.

    Tensors must be dense and on the CPU: only their `data_ptr()` and `nbytes` are read. Sizes are
    in bytes. A length that differs from another, or from what a peer sends, is a ValueError.
    After any error the ranks are out of step, and the kernel must not be used again.

    Args:
        descriptor: A file that all the ranks have open, and that is zero where the slots are.
        offsets: Where each rank's two slots begin in it.
        slot_size: The size of one slot.
        rank: This rank's index in `offsets`.
        oversubscribed: Whether ranks outnumber cores, so that spinning would hold a peer up.
        check: Called every 20 ms of a wait. What it or a signal handler raises ends the call.
    """

    def __new__(
        cls,
        descriptor: int,
        offsets: list[int],
        slot_size: int,
        rank: int,
        oversubscribed: bool,
        check: Callable[[], object],
        /,
    ) -> Kernel: ...
    def all_gather_bytes(self, message: bytes, /) -> list[bytes] | None:
        """Every rank's message. None says that all are equal."""
    def exchange(
        self, digest: bytes, fields: tuple[Any, ...], /
    ) -> tuple[tuple[Any, ...], ...] | None:
        """As `Backend.exchange`."""
    def all_reduce(self, send: Tensor, recv: Tensor, reducer: int, /) -> None: ...
    def reduce(self, send: Tensor, recv: Tensor | None, reducer: int, dst: int, /) -> None: ...
    def reduce_scatter(
        self, send: Tensor, recv: Tensor | None, sizes: list[int], reducer: int, /
    ) -> None: ...
    def gather(self, send: Tensor | None, recv: Tensor | None, sizes: list[int], /) -> None:
        """Concatenate the ranks' `send` on each rank that gives a `recv`."""
    def broadcast(self, send: Tensor | None, recv: Tensor, src: int, /) -> None: ...
    def all_to_all(self, sends: list[Tensor | None], recvs: list[Tensor | None], /) -> None: ...
