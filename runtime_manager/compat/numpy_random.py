"""Putting NumPy's global generator aside, as each batch must, in a tenth of `get_state`'s time."""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator


class PutAside(NamedTuple):
    """The memory of an MT19937: 624 words of key, and the position in it."""

    live: memoryview
    saved: bytes
    normal: float | None  # Normal numbers come in pairs, and the second is kept elsewhere.

    def state(self) -> dict[str, Any]:
        """As `get_state(legacy=False)` gives it, with a list for the key."""
        *key, position = np.frombuffer(self.saved, np.uint32).tolist()
        return {
            "bit_generator": "MT19937",
            "state": {"key": key, "pos": position},
            "has_gauss": int(self.normal is not None),
            "gauss": self.normal or 0.0,
        }

    def restore(self) -> None:
        if self.normal is None and self.live is _memory(get_bit_generator()):
            np.random.seed(0)  # This drops a normal number that has been kept since.
            self.live[:] = self.saved
        else:
            np.random.set_state(self.state())


def put_aside() -> PutAside | None:
    """None for another algorithm. It draws a number, so seed the generator next."""
    if (live := _memory(get_bit_generator())) is None:
        return None
    saved, normal = bytes(live), np.random.standard_normal()
    return PutAside(live, saved, normal if bytes(live) == saved else None)


@functools.lru_cache(maxsize=1)  # Its key keeps that memory alive.
def _memory(bits: np.random.BitGenerator) -> memoryview | None:
    if type(bits) is not np.random.MT19937:
        return None
    return memoryview((ctypes.c_uint32 * 625).from_address(bits.ctypes.state_address)).cast("B")
