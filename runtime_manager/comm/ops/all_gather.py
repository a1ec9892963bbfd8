"""`all_gather` and `gather`.

Ranks may differ in lengths, and one that has nothing need not know the others' shape or dtype. So
the digest covers only the nesting. The tensors' specs are metadata, which every rank compares.
"""

from __future__ import annotations

import itertools
import marshal
import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime_manager import nested
from runtime_manager.comm import tree
from runtime_manager.comm.buckets import ALONE_BYTES, Bucket, Index, in_rounds, join, make_buckets
from runtime_manager.comm.caches import cached
from runtime_manager.comm.communicator import EVERY_RANK, Communicator
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import TensorSpec, decode_spec, encode_spec, require_dim

_NONE, _STRINGS = "None", "strings"


def _classify(part: Any) -> str | None:
    if type(part) is list or type(part) is tuple:
        return _STRINGS if all(isinstance(item, str) for item in part) else None
    return _NONE if part is None else None


def _is_placeholder(spec: TensorSpec) -> bool:
    """`torch.tensor([])`, which fits any tensor."""
    return spec.shape == (0,) and spec.dtype is torch.get_default_dtype() and not spec.numpy


@cached
class _Plan:
    """What this rank's own value settles.

    Attributes:
        described: The spec and the axis of each tensor, for the peers.
        recording: The positions of the tensors that record a graph.
    """

    def __init__(
        self, comm: Communicator, spec: tree.Spec, dim: int, pad_value: Any, dst: int | None
    ) -> None:
        for part in (part for part in tree.walk(spec) if isinstance(part, tree.TreeSpec)):
            if part.brackets == nested.LIST and all(
                child == tree.NUMBER for child in part.children
            ):
                raise TypeError(
                    "a list of bare numbers could mean one value or many: use all_gather_object "
                    "for a list from each rank, or make it a tensor to concatenate"
                )
        self.spec, self.pad_value, self.dst = spec, pad_value, dst
        self.name = "all_gather" if dst is None else "gather"
        self.keeps = dst in (None, comm.rank)
        self.inputs = tree.tensor_specs(spec)
        self.kinds = [part for part in tree.walk(spec) if isinstance(part, str)]
        self.recording = tuple(i for i, leaf in enumerate(self.inputs) if leaf.requires_grad)
        axes: list[int | None] = []
        for leaf in self.inputs:
            if _is_placeholder(leaf):
                axes.append(None)
            else:
                axes.append(require_dim(dim, len(leaf.shape)) if leaf.shape else 0)
                _require_pad_value(pad_value, leaf)
        described = [encode_spec(leaf, comm.accelerator_type) for leaf in self.inputs]
        self.described = marshal.dumps([*zip(described, axes, strict=True)], 2)

        options = [f"dst={dst}"] * (dst is not None)
        options += [f"pad_value={nested.label_of(pad_value)}"] * (pad_value is not None)
        texts = [self.render(comm, *pair) for pair in zip(self.inputs, axes, strict=True)]
        nesting = tree.render(spec, lambda leaf: "tensor").encode(errors="backslashreplace")
        self.signature = Signature(f"{self.name}({', '.join(options)})", self.text(texts), nesting)
        wires = [comm.wire(leaf.dtype, leaf.device) for leaf in self.inputs]
        self.sends = [(dst, b) for b in make_buckets(self.inputs, wires, sharers=comm.size)]

    def render(self, comm: Communicator, leaf: TensorSpec, axis: int | None) -> str:
        """What must be the same of one tensor on all ranks."""
        padded = self.pad_value is not None
        shape = [-1 if padded or index == axis else n for index, n in enumerate(leaf.shape)]
        text = leaf._replace(shape=tuple(shape)).render(comm.accelerator_type)
        return f"{text} along {axis}" if padded else text

    def text(self, texts: list[str]) -> str:
        remaining = iter(texts)
        return tree.render(self.spec, lambda leaf: next(remaining))


def _require_pad_value(value: Any, leaf: TensorSpec) -> None:
    if value is None:
        return
    if not isinstance(value, int | float | complex):
        raise TypeError(f"pad_value must be a number, not {value!r}")
    if len(leaf.shape) < 2:  # It has no dimension to pad.
        return
    dtype = leaf.dtype
    try:
        # Two elements, since torch fills one without a check for overflow.
        held = torch.empty(2, dtype=dtype, device="cpu").fill_(value)[0].item()
    except (RuntimeError, TypeError, OverflowError):
        held = None
    if held is None or not (held == value or dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"pad_value={value!r} does not fit a tensor of {dtype}")


class _Disagreement(Exception):
    """The ranks' tensors do not fit together. Its text describes this rank's."""


@cached
class _Layout:
    """Where each rank's tensors go in the results, and by which transfers.

    Attributes:
        windows: For each result, the index of each rank's part.
        steps: What this rank sends, the bucket that all sends make, and each one's size. That
            bucket's positions count the results and then, if `staged`, the windows, rank by rank.
    """

    def __init__(self, comm: Communicator, plan: _Plan, described: tuple[bytes, ...]) -> None:
        by_rank = [
            [(decode_spec(spec, comm.device), axis) for spec, axis in marshal.loads(data)]
            for data in described
        ]
        columns = list(zip(*by_rank, strict=True))
        patterns = [_pattern(column) for column in columns]
        texts = [[plan.render(comm, *pair) for pair in column] for column in patterns]
        if any(len(set(column)) > 1 for column in texts):
            raise _Disagreement(plan.text([column[comm.rank] for column in texts]))

        self.results: list[TensorSpec] = []
        self.windows: list[list[Index]] = []
        self.axes: list[int] = []
        self.padded: list[int] = []
        self.steps: list[tuple[Bucket | None, Bucket, list[int]]] = []
        # For the results that are not filled in one transfer: each rank's inputs, then this one's.
        nothing = TensorSpec(torch.uint8, (0,), comm.device)
        staged = [[nothing] * len(columns) for _ in range(comm.size + 1)]
        wires = []
        for index, (column, pattern) in enumerate(zip(columns, patterns, strict=True)):
            (like, axis), own = pattern[0], plan.inputs[index]
            shapes = [spec.shape if given is not None else None for spec, given in column]
            shape = self._add_windows(shapes, axis or 0)
            device = like.device if _is_placeholder(own) and axis is not None else own.device
            self.results.append(result := TensorSpec(like.dtype, shape, device))
            wires.append(wire := comm.wire(like.dtype, like.device))
            sizes = [math.prod(spec.shape) * like.dtype.itemsize for spec, _ in column]
            padded = sum(sizes) != math.prod(shape) * like.dtype.itemsize
            self.padded += [index] * padded
            end_to_end = not padded and math.prod(shape[: axis or 0]) == 1
            alone = max(sizes) >= (ALONE_BYTES if len(columns) > 1 else 1)
            if end_to_end and alone and all(spec.dense for spec, _ in column):
                send = Bucket.whole(index, own, wire) if sizes[comm.rank] else None
                self.steps.append((send, Bucket.whole(index, result, wire), sizes))
                continue
            for specs, spec in zip(staged, [*(spec for spec, _ in column), own], strict=True):
                specs[index] = spec
        firsts = [*range(len(columns), len(columns) * (comm.size + 1), len(columns) or 1), 0]
        buckets = [
            make_buckets(specs, wires, first=first, sharers=comm.size)
            for specs, first in zip(staged, firsts, strict=False)
        ]
        rounds = in_rounds(buckets)
        self.staged = bool(rounds)
        self.steps += [(step[-1], *join(step[:-1])) for step in rounds]
        self.steps.sort(key=lambda step: not step[1].accelerated)
        self.allocators = [result.allocator() for result in self.results if plan.keeps]
        self.nbytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.results)

    def _add_windows(self, shapes: list[tuple[int, ...] | None], axis: int) -> tuple[int, ...]:
        """Lay the ranks' shapes (None for a placeholder) end to end, and return the whole."""
        given = [shape or (1,) for shape in shapes if shape is not None] or [(0,)]
        whole = [max(lengths) for lengths in zip(*given, strict=True)]
        windows, whole[axis] = [], 0
        for shape in shapes:
            start = whole[axis]
            if shape == ():
                window: list[int | slice] = [start]
                whole[axis] += 1
            else:
                window = [slice(length) for length in shape or [0] * len(whole)]
                whole[axis] += shape[axis] if shape else 0
                window[axis] = slice(start, whole[axis])
            windows.append(tuple(window))
        self.windows.append(windows)
        self.axes.append(axis)
        return tuple(whole)


def _pattern(column: Any) -> list[tuple[TensorSpec, int | None]]:
    """One tensor's spec and axis on each rank, with a real one for each placeholder."""
    real = next((pair for pair in column if pair[1] is not None), column[0])
    return [real if axis is None else (spec, axis) for spec, axis in column]


def all_gather(
    comm: Communicator, key: object, value: Any, dim: int, pad_value: Any, dst: Any
) -> Any:
    dst = None if dst is EVERY_RANK else comm.require_rank("dst", dst)
    tensors: list[Tensor] = []
    others: list[Any] = []
    spec = tree.flatten(value, tensors, others, _classify)
    if pad_value is not None and isinstance(pad_value, np.generic):
        pad_value = pad_value.item()
    plan = _Plan(comm, spec, dim if type(dim) is int else operator.index(dim), pad_value, dst)
    if _STRINGS in plan.kinds:  # Of plain strings, since a subclass would not travel.
        others = [type(x)(map(str.__str__, x)) if type(x) in (list, tuple) else x for x in others]
    recording = plan.recording if plan.recording and torch.is_grad_enabled() else ()

    mine = plan.described, others, recording
    described, rows, recordings = comm.exchange(plan.signature, key, mine, plan.sends, tensors)
    results: list[Any] = tensors
    if tensors:
        try:
            layout = _Layout(comm, plan, described)
        except _Disagreement as disagreement:
            comm.raise_mismatch(str(disagreement))
        results = _transfer(comm, plan, layout, tensors, pad_value)

    records = any(recordings)
    for index in sorted(set().union(*recordings)) if records else ():
        tensor, result = tensors[index], results[index]
        if result is None:
            result = layout.results[index]._replace(shape=(0,)).allocator()()
        known = dst, layout.axes[index], layout.windows[index], tensor.shape
        (results[index],) = comm.link(plan.name, key, known, [tensor], [result], index)
    if plan.keeps:
        joined = map(_join, plan.kinds, others, *rows) if others else iter(())
        return tree.unflatten(spec, value, iter(results), joined)
    return tree.unflatten(spec, value, iter(results), itertools.repeat(None)) if records else None


def _transfer(
    comm: Communicator, plan: _Plan, layout: _Layout, tensors: list[Tensor], pad_value: Any
) -> list[Any]:
    results = targets = comm.allocate(layout.allocators, layout.nbytes)
    if plan.keeps and (layout.staged or layout.padded):
        for index in layout.padded:
            results[index].fill_(pad_value)  # The plan's is only equal to it, as 0.0 is to -0.0.
        by_rank = zip(*layout.windows, strict=True)
        targets = results + [r[w] for each in by_rank for r, w in zip(results, each, strict=True)]
    for source, target, sizes in layout.steps:
        backend = comm.backend(target.accelerated)
        send = source.pack(tensors) if source else None
        recv = target.buffer(targets) if plan.keeps else None
        if plan.dst is None:
            backend.all_gather(send, recv, sizes)  # type: ignore[arg-type]
        else:
            backend.gather(send, recv, sizes, plan.dst)
        if recv is not None and not target.direct:
            target.unpack(recv, targets)
    return results if plan.keeps else [None] * len(tensors)


def _join(kind: str, own: Any, *leaves: Any) -> Any:
    if kind == _STRINGS:
        return type(own or next(filter(None, leaves), own))(itertools.chain(*leaves))
    return None if kind == _NONE else list(leaves)
