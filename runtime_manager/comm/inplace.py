"""What can be overwritten, and overwriting it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime_manager.comm import graph
from runtime_manager.comm.backends.buffers import is_dense, is_expanded
from runtime_manager.comm.reduction_plan import Plan
from runtime_manager.comm.values import as_tensor


def require_overwritable(tensor: Tensor) -> None:
    if is_expanded(tensor):
        raise ValueError("an expanded tensor cannot be overwritten: its elements share memory")
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("an inference tensor can only be overwritten in inference mode")


def require_writable(leaves: list[Any], plan: Plan) -> None:
    if plan.numbers:
        raise TypeError("inplace cannot overwrite a Python number; use the result instead")
    for leaf in leaves:
        if graph.records(leaf):
            raise ValueError(
                "inplace refuses a tensor that requires grad; detach it, or drop inplace"
            )
        if isinstance(leaf, Tensor):
            require_overwritable(leaf)
        elif not leaf.flags.writeable:
            raise ValueError("inplace cannot overwrite a read-only NumPy array")
    for bucket in plan.buckets:
        dtype = bucket.arrays[0].dtype
        if dtype is not bucket.result and (
            plan.op == "mean" or (dtype is torch.bool and plan.op == "sum")
        ):
            raise ValueError(f"inplace keeps the dtype, and {dtype} cannot hold a {plan.op}")


def write_back(leaves: Sequence[Any], results: Sequence[Any]) -> None:
    for leaf, result in zip(leaves, results, strict=True):
        if result.dtype != leaf.dtype:
            wide, dtype = as_tensor(result), as_tensor(leaf).dtype
            if not torch.equal(wide.to(dtype).to(wide.dtype), wide):
                raise ValueError(f"inplace keeps the dtype, and the result overflows {dtype}")
    for leaf, result in zip(leaves, results, strict=True):
        if not isinstance(leaf, Tensor):
            np.copyto(leaf, result, casting="unsafe")
        elif result.data_ptr() != leaf.data_ptr() or not is_dense(leaf):
            leaf.detach().copy_(result)
        elif not leaf.is_inference():  # Written behind autograd's back.
            torch.autograd.graph.increment_version(leaf)
