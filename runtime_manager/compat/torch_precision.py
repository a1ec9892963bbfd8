"""torch's private API for float32 precision and determinism."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch


def get_fp32_precision(backend: str, op: str) -> str:
    """Return the effective value of one `fp32_precision` setting."""
    return torch._C._get_fp32_precision_getter(backend, op)


def set_fp32_precision(backend: str, op: str, value: str) -> None:
    """Set one setting. No public name reaches oneDNN's parent: its property sets the root."""
    torch._C._set_fp32_precision_setter(backend, op, value)


@contextlib.contextmanager
def old_precision_api() -> Iterator[None]:
    """Silence the notice that torch 2.9 alone gives on use of the old TF32 flags."""
    if torch.__version__ >= "2.10":
        yield
        return
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Please use the new API settings")
        yield


@contextlib.contextmanager
def keep_compiler_determinism() -> Iterator[None]:
    """Restore the compiler's flag that `torch.use_deterministic_algorithms` also overwrites."""
    import torch._inductor.config as config

    before = getattr(config, "deterministic", None)
    try:
        yield
    finally:
        if before is not None:
            config.deterministic = before
