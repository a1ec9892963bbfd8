"""What precision and placement need of torch's private API, or that differs by version."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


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


def swap_contents(tensor: Tensor, other: Tensor) -> None:
    """Exchange the data, device and autograd state of two tensors, to or from meta too.

    `tensor` keeps its identity, class, attributes and hooks. `torch.utils.swap_tensors` would
    exchange those, and refuses a tensor that has a view or, as in every RNN, a weak reference.
    """
    torch._C._swap_tensor_impl(tensor, other)
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        # Assigning the hooks again attaches them to the new contents.
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Like `Module.to_empty`, which FSDP follows, but free to leave some tensors as they are."""
    module._apply(convert)


def is_dtensor(tensor: Tensor) -> bool:
    """Recognise a DTensor without the cost of importing its package."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)
