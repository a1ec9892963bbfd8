"""Where torch blocks, as its Python frames show it. Each private name has a test."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from runtime_manager.compat.cpython import variables

_TORCH = os.path.dirname(torch.__file__)
_C10D = dist.distributed_c10d.__file__
_DDP = os.path.join(_TORCH, "nn", "parallel", "distributed.py")
_OPERATORS = os.path.join(_TORCH, "_ops.py")
_MAY_WAIT = tuple(
    os.path.join(_TORCH, package)
    for package in ("distributed", "autograd", "cuda", "accelerator", "nn/parallel")
)

Future = torch._C.Future  # `Work.get_future` returns this base of `torch.futures.Future`.


@contextlib.contextmanager
def wrapping(kind: type, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replace a method of a native class with `wrap(method)`.

    The wrapper must have the method's name. By that, pybind11 tells it from an override.
    """
    original, wrapper = vars(kind)[name], wrap(getattr(kind, name))
    setattr(kind, name, wrapper)
    try:
        yield
    finally:
        if vars(kind)[name] is wrapper:
            setattr(kind, name, original)


def source_of(work: dist.Work) -> int:
    """Whom a finished receive from any source was from, as a rank of its group."""
    return work._source_rank()


def may_wait(frame: FrameType) -> bool:
    """Whether this is code of torch's that waits for peers, among other things."""
    return frame.f_code.co_filename.startswith(_MAY_WAIT) or waits_for_collective(frame)


def in_c10d(frame: FrameType) -> bool:
    """Whether this is one of torch.distributed's functions, which do nothing else for long."""
    return frame.f_code.co_filename == _C10D


def waits_for_collective(frame: FrameType) -> bool:
    """Whether this waits for a functional collective, as DTensor and compiled code do."""
    if frame.f_code.co_filename != _OPERATORS:
        return False
    # Not by its attribute: the object may be half made, and its `__getattr__` would then recurse.
    # On Python 3.10, the `__dict__` of a half-made module is None.
    attributes = getattr(variables(frame).get("self"), "__dict__", None) or {}
    return "wait_tensor" in str(attributes.get("__name__"))


def in_ddp(frame: FrameType) -> bool:
    """Whether DDP's native code may be waiting below this frame, in forward or in backward."""
    return frame.f_code.co_filename == _DDP or frame.f_code.co_name == "_engine_run_backward"


def synchronizes(frame: FrameType) -> bool:
    """Whether this waits for all the work of a device, and not only for one stream or event."""
    code = frame.f_code
    whole_device = code.co_name == "synchronize" and code.co_varnames[:1] == ("device",)
    return whole_device and code.co_filename.startswith(_MAY_WAIT)


def group_being_made(frame: FrameType | None) -> tuple[str, list[int]] | None:
    """The name and the ranks of the group that this frame connects, unless it is the default."""
    while frame and in_c10d(frame) and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back  # From torch 2.14, a function for each backend lies between.
    if frame is None or not in_c10d(frame):
        return None
    if frame.f_back is None or frame.f_back.f_code.co_name == "init_process_group":
        return None
    return str(variables(frame)["group_name"]), list(variables(frame)["global_ranks_in_group"])
