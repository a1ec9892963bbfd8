"""Tensors as bytes, and back. Works for every dtype, also those that NumPy or gloo lack."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")
BUCKET_BYTES = 16 << 20
_SCRATCH_VIEWS = 64
_ALIGNMENT = 16  # The widest element, complex128.
# All addresses from 1. Slicing it is three times as fast as `string_at`, which also stops at 2 GiB.
MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1)).cast("B")

Form = tuple[torch.dtype, tuple[int, ...]]  # With the shape.
_Rows = tuple[list[tuple[int, memoryview]], list[Tensor]]


def padded(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor's memory is exactly its values, in order."""
    return (
        tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
        # Autograd's lazy zeros have no memory.
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


def is_expanded(tensor: Tensor) -> bool:
    """Whether elements share memory, so that the tensor cannot be written."""
    return not tensor.is_contiguous() and any(
        stride == 0 and length > 1
        for stride, length in zip(tensor.stride(), tensor.shape, strict=True)
    )


def dense(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """The values as a dense tensor without a graph: the same memory if it qualifies."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if (dtype is None or tensor.dtype is dtype) and tensor.device == device and is_dense(tensor):
        return tensor
    return fresh(tensor, device, dtype)


def fresh(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A dense copy without a graph."""
    copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)
    return copy.copy_(tensor.detach())


def byte_view(tensor: Tensor) -> Tensor:
    """A dense tensor's memory as flat uint8."""
    # A contiguous tensor of one element or none may have any stride, which `view` refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensor: Tensor) -> bytes:
    """Copy a dense CPU tensor. Not through `numpy()`, which makes its storage unresizable."""
    start = tensor.data_ptr() - 1
    return MEMORY[start : start + tensor.nbytes].tobytes()


def from_bytes(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device=CPU)
    if len(data) != tensor.nbytes:
        raise ValueError(
            f"a peer sent {len(data)} bytes where {tensor.nbytes} were due; "
            "set check_collectives=True to see how the calls differ"
        )
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


class Scratch:
    """Shows small payloads as tensors, which it keeps: making one costs more than reducing it."""

    def __init__(self) -> None:
        self._memory = bytearray()
        self._views: dict[object, _Rows] = {}

    def rows(self, messages: Sequence[bytes], start: int, stop: int, form: Form) -> list[Tensor]:
        """Those bytes of each message as a tensor, valid until the next call."""
        views, rows = self._views.get(form) or self._carve(len(messages), stop - start, *form)
        for rank, view in views:
            view[:] = messages[rank][start:stop]
        return rows

    def _carve(self, count: int, nbytes: int, dtype: torch.dtype, shape: tuple[int, ...]) -> _Rows:
        stride = padded(nbytes)
        if len(self._memory) < count * stride or len(self._views) == _SCRATCH_VIEWS:
            self._memory = bytearray(max(count * stride, len(self._memory)))
            self._views.clear()
        memory = memoryview(self._memory)
        views = [memory[row * stride : row * stride + nbytes] for row in range(count)]
        with torch.inference_mode(False):  # The tensors outlive the caller's mode.
            rows = [torch.frombuffer(view, dtype=dtype).view(shape) for view in views]
        self._views[dtype, shape] = found = list(enumerate(views)), rows
        return found


def pack(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The bytes of dense tensors in one buffer, each padded so that it can be viewed again."""
    if len(tensors) == 1 and tensors[0].nbytes == padded(tensors[0].nbytes):
        return byte_view(tensors[0])
    buffer = torch.empty(sum(padded(t.nbytes) for t in tensors), dtype=torch.uint8, device=device)
    for tensor, part in zip(tensors, parts(buffer, [t.nbytes for t in tensors]), strict=True):
        part.copy_(byte_view(tensor))
    return buffer


def parts(buffer: Tensor, sizes: Sequence[int]) -> Iterator[Tensor]:
    """The byte views of what `pack` put in `buffer`."""
    offset = 0
    for size in sizes:
        yield buffer[offset : offset + size]
        offset += padded(size)


def buckets(sizes: Sequence[int], capacity: int = BUCKET_BYTES) -> Iterator[range]:
    """Runs of indices whose sizes fit `capacity` together. A larger item is alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > capacity:
            yield range(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield range(start, len(sizes))
