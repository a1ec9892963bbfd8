"""Describing a tensor or NumPy array, and looking at its memory."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime_manager.compat import torch_autograd, torch_tensors

CPU = torch.device("cpu")

# Neither complex nor quantized, which saves two questions to a tensor.
_REAL = frozenset(
    dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype) and not (dtype.is_complex or "torch.q" in str(dtype))
)

# `new(Type, fields)` makes a named tuple in a third of the time that its own constructor takes.
new = tuple.__new__


class TensorSpec(NamedTuple):
    """All that a plan needs to know of a tensor, so that a plan can be cached by it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    dense: bool = True  # Its memory is exactly its values, in order.
    requires_grad: bool = False
    numpy: bool = False

    def allocator(self) -> Callable[[], Tensor]:
        """Makes a new dense tensor like this at each call, in less time than `torch.empty`."""
        shape, strides = tuple(self.shape), dense_strides(self.shape)
        if self.device == CPU:
            return partial(torch_tensors.empty_strided_cpu, shape, strides, self.dtype)
        return partial(_template(self.dtype, self.device).new_empty_strided, shape, strides)

    def render(self, accelerator: str | None) -> str:
        """What ranks must agree on, as text. A length of -1 may differ."""
        lengths = ", ".join("*" if length < 0 else str(length) for length in self.shape)
        place = " on the accelerator" if self.device.type == accelerator else ""
        return f"{'numpy ' * self.numpy}{dtype_name(self.dtype)}[{lengths}]{place}"


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))


def allocate(allocators: Iterable[Callable[[], Tensor]]) -> list[Tensor]:
    tensors = []
    for make in allocators:  # For a few, a comprehension takes twice as long before Python 3.12.
        tensors.append(make())
    return tensors


@cache
def _template(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode_spec(spec: TensorSpec, accelerator: str | None) -> tuple[Any, ...]:
    """Plain data, for a peer. With `accelerator`, any other device counts as the CPU."""
    on_device = spec.device.type == accelerator if accelerator else spec.device != CPU
    return dtype_name(spec.dtype), tuple(spec.shape), on_device, spec.dense, spec.numpy


def decode_spec(data: Any, device: torch.device, landed: bool = False) -> TensorSpec:
    """A peer's tensor, with this rank's `device` for the peer's; if `landed`, a new one like it."""
    name, shape, on_device, dense, numpy = data
    device = device if on_device else CPU
    return TensorSpec(getattr(torch, name), shape, device, dense or landed, False, numpy)


def require_dim(dim: Any, ndim: int) -> int:
    if not -ndim <= operator.index(dim) < ndim:
        raise ValueError(f"dim={dim} is out of range for a tensor of {ndim} dimensions")
    return operator.index(dim) % ndim


def describe(tensor: Tensor) -> TensorSpec:
    """Return the tensor's spec, or raise TypeError if its values cannot be read from memory."""
    if torch_autograd.may_be_intercepted():
        require_eager(tensor)
    dtype, device = tensor.dtype, CPU if tensor.is_cpu else tensor.device
    try:
        dense, shape = tensor.is_contiguous(), tensor.shape
        plain = dense and device is CPU and type(tensor) is Tensor and dtype in _REAL
    except RuntimeError:  # Some kinds of sparse and nested tensor have no such thing.
        plain = False
    if not (plain or is_plain(tensor)):
        raise TypeError(f"a collective cannot take {_what_is_special(tensor)}")
    if reach := tensor.nbytes:
        if not dense:
            steps = zip(shape, tensor.stride(), strict=True)
            reach = (1 + sum([(n - 1) * step for n, step in steps])) * tensor.itemsize
        if offset := tensor.storage_offset():
            reach += int(offset) * tensor.itemsize
        if reach > tensor.untyped_storage().nbytes():
            raise TypeError(
                "a collective cannot take a tensor whose storage has been freed or shrunk, as an "
                "FSDP weight's is after its reshard; clone it while it is whole"
            )
        # Autograd's lazy zeros have no memory.
        if tensor.is_neg() or not tensor.data_ptr() or (not plain and tensor.is_conj()):
            dense = False
    return new(TensorSpec, (dtype, shape, device, dense, tensor.requires_grad, False))


def require_storage(tensor: Tensor) -> None:
    """For a tensor that torch will read, and that may therefore be of any kind."""
    if is_plain(tensor):
        describe(tensor)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's values simply lie in its memory."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and (
            type(tensor) is Tensor
            or (
                type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
                and not torch.nn.parameter.is_lazy(tensor)
            )
        )
    )


def require_eager(tensor: Tensor | None = None) -> None:
    """Refuse what would not see the other ranks' data arrive, and so get a wrong result."""
    if tensor is not None and torch_autograd.is_transformed(tensor):
        raise TypeError(
            "a collective cannot take a tensor under torch.func or forward-mode AD; "
            "use backward or autograd.grad"
        )
    if tracer := torch_autograd.active_tracer():
        raise TypeError(
            f"a collective cannot move tensors under {tracer}, which would not see them move. "
            "Keep it out of the traced code, or use torch.compile"
        )


def _what_is_special(tensor: Tensor) -> str:
    if tensor.is_meta:
        return "a meta tensor, which has no values; use place_module to materialise a model"
    if tensor.layout is not torch.strided and not tensor.is_nested:
        return f"a sparse tensor ({tensor.layout}); call .to_dense() first"
    if tensor.is_nested or tensor.is_quantized:
        return "a nested or quantized tensor; convert it to a plain one first"
    return f"a {type(tensor).__name__}; pass a plain tensor (of a DTensor, .to_local())"


def from_numpy(array: np.ndarray[Any, Any]) -> Tensor:
    """The array's memory as a tensor, or a copy if torch lacks its strides or byte order.

    The memory may be read-only, and must then not be written.
    """
    whole_steps = all(step >= 0 and step % (array.itemsize or 1) == 0 for step in array.strides)
    try:
        if not (whole_steps and array.flags.aligned and array.dtype.isnative):
            array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
        elif not array.flags.writeable:  # torch warns of that, so it is shown as writable.
            interface = {**array.__array_interface__, "data": (array.ctypes.data, False)}
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return torch.from_numpy(array)
    except TypeError:
        raise TypeError(
            f"a collective cannot take a NumPy array of {array.dtype}; use all_gather_object"
        ) from None


def to_bytes(tensor: Tensor) -> bytes:
    """Copy a small dense CPU tensor. Not through `numpy()`, which makes its storage unresizable."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def byte_view(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as flat uint8."""
    return flat_view(tensor).view(torch.uint8)


def flat_view(tensor: Tensor) -> Tensor:
    # A contiguous tensor of one element or none may have any stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,))


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share memory, so that the tensor cannot be written."""
    return not tensor.is_contiguous() and any(
        stride == 0 and length > 1
        for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


def require_writable(tensors: Iterable[Tensor], known_dense: bool = False) -> None:
    for tensor in tensors:
        if not known_dense and is_expanded(tensor):
            raise ValueError("an expanded tensor cannot be overwritten: its elements share memory")
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            raise ValueError("an inference tensor can only be overwritten in inference mode")
