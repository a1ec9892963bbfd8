"""Packing tensors into the dense buffers that backends move, in bounded memory.

Small tensors share a buffer, a large one travels alone, and a very large one travels in blocks,
unless its caller knows that no rank stages it. The division depends only on what ranks agree on, so
a sender and a receiver find the same one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime_manager.comm import caches
from runtime_manager.comm.tensors import CPU, TensorSpec, dense_strides

BUCKET_BYTES = 4 << 20
DEVICE_BUCKET_BYTES = 16 << 20

ALONE_BYTES = 256 << 10  # From here, packing a tensor with others costs more than a message.
_MOST_BLOCKS = 1 << 12  # Bounds the plan for an expanded tensor that is larger than any memory.

Index = tuple[int | slice, ...]


class Wire(NamedTuple):
    """The dtype in which a tensor travels, and the device on which its backend needs it."""

    dtype: torch.dtype
    device: torch.device

    def order(self) -> tuple[bool, str]:
        """The accelerator goes first, so that a call which it refuses has moved nothing."""
        return self.device == CPU, str(self.dtype)


class Piece(NamedTuple):
    """A tensor, by its position in a list, or one block of it."""

    position: int
    block: Index
    shape: tuple[int, ...]
    dense: bool


def staging_allocator(
    length: int, dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Makes a flat buffer that lives for one step of a call."""
    if device != CPU or (nbytes := length * dtype.itemsize) < ALONE_BYTES:
        return TensorSpec(dtype, (length,), device).allocator()
    # glibc does not reuse the aligned blocks that torch asks for, so a dozen would stay resident.
    return lambda: torch.frombuffer(np.empty(nbytes, np.uint8), dtype=dtype)


def staging_like(buffer: Tensor) -> Tensor:
    """An empty buffer like a dense one, for one step of a call."""
    if not buffer.is_cpu or buffer.nbytes < ALONE_BYTES:
        return torch.empty_like(buffer)
    return staging_allocator(buffer.numel(), buffer.dtype, CPU)().view(buffer.shape)


class Bucket:
    """Pieces that travel as one buffer.

    `spec` describes the tensor of a lone piece. If that can be the buffer itself, the bucket is
    `direct`: it is sent and filled without a copy.
    """

    def __init__(self, pieces: Sequence[Piece], wire: Wire, spec: TensorSpec | None = None) -> None:
        self.pieces = pieces
        self.wire = wire
        self.direct = spec is not None and spec.dense and (spec.dtype, spec.device) == wire
        self.accelerated = wire.device != CPU
        self.lengths = [math.prod(piece.shape) for piece in pieces]
        self.nbytes = sum(self.lengths) * wire.dtype.itemsize
        self._strides = [dense_strides(piece.shape) for piece in pieces]
        self._allocate = staging_allocator(sum(self.lengths), *wire)
        # Else a piece may be a negated view, whose sign `copy_` loses between float16 and float32.
        self._dense = all(piece.dense for piece in pieces)
        # That of the tensor which is the buffer as it is, with no need even to index or detach it.
        as_it_is = self.direct and spec and not (pieces[0].block or spec.requires_grad)
        self.position = pieces[0].position if as_it_is else None
        caches.count(1024 + 256 * len(pieces))  # A plan has a bucket for each block of a tensor.

    @classmethod
    def whole(cls, position: int, spec: TensorSpec, wire: Wire) -> Bucket:
        return cls([Piece(position, (), tuple(spec.shape), spec.dense)], wire, spec)

    def buffer(self, tensors: Sequence[Tensor]) -> Tensor:
        """Where to receive the pieces of `tensors`. `unpack` must follow."""
        if self.position is not None:
            return tensors[self.position]
        if not self.direct:
            return self._allocate()
        return tensors[self.pieces[0].position].detach()[self.pieces[0].block]

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        if self.position is not None:
            return tensors[self.position]
        buffer = self.buffer(tensors)
        if not self.direct:
            for part, piece in self._pairs(buffer, tensors):
                part.copy_(piece if self._dense else piece.resolve_neg())
        return buffer

    def unpack(self, buffer: Tensor, tensors: Sequence[Tensor]) -> None:
        if not self.direct:
            for part, piece in self._pairs(buffer, tensors):
                piece.copy_(part if self._dense else part.to(piece.dtype))

    def _pairs(self, buffer: Tensor, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        # One `as_strided` takes half the time of a split and a view.
        offset, layout = buffer.storage_offset(), (self.pieces, self._strides, self.lengths)
        for (position, block, shape, _), strides, length in zip(*layout):
            tensor = tensors[position]
            if tensor.requires_grad:
                tensor = tensor.detach()
            yield buffer.as_strided(shape, strides, offset), tensor[block] if block else tensor
            offset += length


def make_buckets(
    specs: Sequence[TensorSpec],
    wires: Sequence[Wire],
    *,
    first: int = 0,
    sharers: int = 1,
    alone: int = ALONE_BYTES,
    whole: Sequence[bool] = (),
) -> list[Bucket]:
    """Divide tensors into buckets, those on the accelerator first.

    Args:
        specs: The tensors, which have the positions from `first` on.
        wires: How each travels.
        sharers: How many such buckets exist at once, and share the bound on memory.
        alone: The size in bytes from which a tensor is not packed with others.
        whole: For each tensor, whether it is not cut into blocks, however large.
    """
    kinds: dict[Wire, list[int]] = {}
    for index, wire in enumerate(wires):
        if 0 not in specs[index].shape:
            kinds.setdefault(wire, []).append(index)
    buckets = []
    for wire in sorted(kinds, key=Wire.order):
        limit = BUCKET_BYTES if wire.device == CPU else DEVICE_BUCKET_BYTES
        capacity = max(limit // sharers, ALONE_BYTES)
        room = capacity // wire.dtype.itemsize
        groups, small = [], []
        for index in kinds[wire]:
            shape, dense = tuple(specs[index].shape), specs[index].dense
            if math.prod(shape) * wire.dtype.itemsize < min(alone, capacity):
                small.append(Piece(first + index, (), shape, dense))
            else:
                # On an accelerator, each further call would cost more than the memory saves.
                cut = wire.device == CPU and not (whole and whole[index])
                blocks = _blocks(shape, room) if cut else [((), shape)]
                groups += [[Piece(first + index, *block, dense)] for block in blocks]
        groups += [small[run] for run in runs([math.prod(piece.shape) for piece in small], room)]
        for pieces in groups:
            spec = specs[pieces[0].position - first] if len(pieces) == 1 else None
            buckets.append(Bucket(pieces, wire, spec))
    return buckets


def _blocks(shape: tuple[int, ...], room: int) -> Iterator[tuple[Index, tuple[int, ...]]]:
    """The index and shape of blocks of at most `room` elements, contiguous if their tensor is."""
    if math.prod(shape) <= room:
        yield (), shape
        return
    room = max(room, math.prod(shape) // _MOST_BLOCKS)
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= room)
    step = room // math.prod(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            stop = min(start + step, shape[axis])
            yield (*outer, slice(start, stop)), (stop - start, *shape[axis + 1 :])


def join(buckets: Sequence[Bucket | None]) -> tuple[Bucket, list[int]]:
    """Buckets of one wire, one for each rank, end to end; and the size of each, in bytes."""
    present = [bucket for bucket in buckets if bucket]
    pieces = [piece for bucket in present for piece in bucket.pieces]
    sizes = [bucket.nbytes if bucket else 0 for bucket in buckets]
    return Bucket(pieces, present[0].wire), sizes


def in_rounds(by_rank: Sequence[Sequence[Bucket]]) -> list[tuple[Bucket | None, ...]]:
    """Take one bucket of each rank at a time, all of one wire."""
    rounds: list[tuple[Bucket | None, ...]] = []
    for wire in sorted({bucket.wire for buckets in by_rank for bucket in buckets}, key=Wire.order):
        rounds += itertools.zip_longest(*([b for b in each if b.wire == wire] for each in by_rank))
    return rounds


def runs(sizes: Sequence[int], capacity: int = BUCKET_BYTES) -> Iterator[slice]:
    """Consecutive items whose sizes fit `capacity` together. A larger item is alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if index > start and total + size > capacity:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))
