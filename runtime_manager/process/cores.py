"""Dividing a host's cores among its ranks."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cores_digest() -> str:
    """Equal for the ranks of a host that compete for the same cores."""
    return hashlib.blake2b(repr(sorted(usable_cores())).encode(), digest_size=4).hexdigest()


def _may_have_second_threads() -> bool:
    try:
        return Path("/sys/devices/system/cpu/smt/active").read_text().strip() != "0"
    except OSError:
        return True


@contextmanager
def share_cores(sharers: int) -> Iterator[None]:
    """Give torch this rank's share of the cores, unless the user chose a thread count."""
    before, cores, machine = torch.get_num_threads(), len(usable_cores()), os.cpu_count() or 1
    chosen = any(
        os.environ.get(name, "").strip() for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    )
    # Torch's default is the number of cores, with or without their second threads.
    halves = (cores // 2, machine // 2) if _may_have_second_threads() else ()
    chosen = chosen or before not in (cores, machine, *halves)
    share = max(1, min(before, cores) // sharers)
    if chosen or share == before:
        yield
        return
    torch.set_num_threads(share)
    try:
        yield
    finally:
        if torch.get_num_threads() == share:
            torch.set_num_threads(before)
