"""What each call of ProcessGroupNCCL accepts, and what it sends to whom.

Each method follows the one that its docstring names, in c10d/ProcessGroupNCCL.cpp. What that
method leaves unchecked, and NCCL would get wrong, raises `UndefinedBehaviour` here.
"""

from typing import NamedTuple

import torch

from tests.simulator.build import load
from tests.simulator.communicator import Kernel

# c10d/NCCLUtils.hpp, ncclDataType. Only recent GPUs reduce float8, so it is merely moved here.
_REDUCIBLE = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}
_FLOAT8 = {torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz}


class UndefinedBehaviour(AssertionError):
    pass


class Plan(NamedTuple):
    """One call. It takes one sequence number, however many kernels it has."""

    name: str
    title: str  # In the flight recorder.
    inputs: list
    device: torch.device
    kernels: list


class Collectives:
    def __init__(self, rank, size):
        self._rank, self._size, self._everyone = rank, size, range(size)

    def all_reduce(self, tensors, op):
        """allreduce."""
        tensor = _checked(_real(_single(tensors), op))
        kernels = [self._all_reduce(tensor, op)]
        return Plan("all_reduce", "all_reduce", tensors, tensor.device, kernels)

    def all_reduce_coalesced(self, tensors, op):
        """allreduce_coalesced."""
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise TypeError("Tensors must have identical type")
        kernels = [self._all_reduce(tensor, op) for tensor in tensors]
        return Plan("all_reduce", "allreduce_coalesced", tensors, tensors[0].device, kernels)

    def barrier(self, device):
        """barrier, which is an all-reduce of one float."""
        kernels = [self._all_reduce(torch.zeros(1, device=device), torch.distributed.ReduceOp.SUM)]
        return Plan("barrier", "all_reduce_barrier", [], device, kernels)

    def reduce(self, tensors, op, root):
        """reduce."""
        tensor = _checked(_real(_single(tensors), op))
        kernels = [self._reduce(tensor, tensor, op, root)]
        return Plan("reduce", "reduce", tensors, tensor.device, kernels)

    def broadcast(self, tensors, root):
        """broadcast."""
        tensor = _checked(_real(_single(tensors)))
        kernels = [self._broadcast(tensor, tensor, root)]
        return Plan("broadcast", "broadcast", tensors, tensor.device, kernels)

    def all_gather(self, outs, ins):
        """allgather. Outputs of one shape are copied to; others get a broadcast each."""
        mine = _checked(_single(ins))
        _assume_alike(mine, outs, self._size)
        if _same_shapes(outs):
            kernels = [self._all_gather([load().on_host(out) for out in outs], mine)]
            return Plan("all_gather", "all_gather", ins, mine.device, kernels)
        _check_same_numel(outs[self._rank], mine, "_broadcast_oop")
        kernels = [
            self._broadcast(out, mine if root == self._rank else out, root)
            for root, out in enumerate(outs)
        ]
        return Plan("all_gather", "ALLGATHER_coalesced", ins, mine.device, kernels)

    def all_gather_base(self, outs, ins):
        """_allgather_base, and allgather_into_tensor_coalesced."""
        kernels = [
            self._all_gather(self._blocks(_checked(out), _checked(mine)), mine)
            for out, mine in zip(outs, ins, strict=True)
        ]
        return Plan("all_gather", "_all_gather_base", ins, ins[0].device, kernels)

    def reduce_scatter(self, outs, ins, op):
        """reduce_scatter. Inputs of one shape are copied from; others get a reduce each."""
        mine = _checked(_single(outs))
        _assume_alike(mine, ins, self._size)
        if _same_shapes(ins):
            kernels = [self._reduce_scatter(mine, [load().on_host(part) for part in ins], op)]
            return Plan("reduce_scatter", "reduce_scatter", ins, mine.device, kernels)
        _check_same_numel(mine, ins[self._rank], "_reduce_oop")
        kernels = [
            self._reduce(mine if root == self._rank else part, part, op, root)
            for root, part in enumerate(ins)
        ]
        return Plan("reduce_scatter", "REDUCE_SCATTER_coalesced", ins, mine.device, kernels)

    def reduce_scatter_base(self, outs, ins, op):
        """_reduce_scatter_base, and reduce_scatter_tensor_coalesced."""
        kernels = [
            self._reduce_scatter(mine, self._blocks(whole, mine), op)
            for mine, whole in zip(outs, ins, strict=True)
        ]
        return Plan("reduce_scatter", "_reduce_scatter_base", ins, ins[0].device, kernels)

    def gather(self, outs, ins, root):
        """gather."""
        mine = _checked(_single(ins))
        outs = self._root_list("gather", outs, mine, root)
        kernel = Kernel(("gather", mine.dtype, root), {root: _memory(mine)}, _by_rank(outs))
        return Plan("gather", "gather", ins, mine.device, [kernel])

    def scatter(self, outs, ins, root):
        """scatter."""
        mine = _single(outs)
        ins = self._root_list("scatter", ins, mine, root)
        kernel = Kernel(("scatter", mine.dtype, root), _by_rank(ins), {root: _memory(mine)})
        return Plan("scatter", "scatter", ins, mine.device, [kernel])

    def all_to_all(self, outs, ins):
        """alltoall."""
        if len({_checked(tensor).device for tensor in outs + ins}) > 1:
            raise RuntimeError("Tensors must be on the same device")
        _assume(len(outs) == len(ins) == self._size, "lists of the wrong length")
        kernel = Kernel(("all_to_all",), _by_rank(ins), _by_rank(outs))
        return Plan("all_to_all", "all_to_all", ins, ins[0].device, [kernel])

    def all_to_all_base(self, out, mine, out_sizes, in_sizes):
        """alltoall_base."""
        sends, receives = self._rows(mine, in_sizes), self._rows(out, out_sizes)
        kernel = Kernel(("all_to_all",), sends, receives)
        return Plan("all_to_all", "all_to_all", [mine], mine.device, [kernel])

    def transfer(self, name, tensors, peer, peer_in_communicator):
        """send and recv."""
        tensor = _single(tensors)
        moved = {peer_in_communicator: _memory(tensor)}
        sides, arrow = ((moved, {}), "->") if name == "send" else (({}, moved), "<-")
        title = f"{name} {self._rank}{arrow}{peer}"
        return Plan(name, title, tensors, tensor.device, [Kernel(("send",), *sides)])

    def _to_all(self, memory):
        return dict.fromkeys(self._everyone, memory)

    def _all_reduce(self, tensor, op):
        both, op = self._to_all(_memory(tensor)), _op(op, tensor.dtype)
        return Kernel(("all_reduce", tensor.dtype, op), both, both, op)

    def _reduce(self, out, mine, op, root):
        op = _op(op, mine.dtype)
        receives = self._to_all(_memory(out)) if root == self._rank else {}
        return Kernel(("reduce", mine.dtype, op, root), {root: _memory(mine)}, receives, op)

    def _broadcast(self, out, mine, root):
        sends = self._to_all(_memory(mine)) if root == self._rank else {}
        return Kernel(("broadcast", mine.dtype, root), sends, {root: _memory(out)})

    def _all_gather(self, parts, mine):
        receives = dict(enumerate(parts))
        return Kernel(("all_gather", mine.dtype), self._to_all(_memory(mine)), receives)

    def _reduce_scatter(self, mine, parts, op):
        op, sends = _op(op, mine.dtype), dict(enumerate(parts))
        return Kernel(("reduce_scatter", mine.dtype, op), sends, self._to_all(_memory(mine)), op)

    def _blocks(self, whole, part):
        if whole.dtype != part.dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if whole.numel() != part.numel() * self._size:
            raise ValueError("one tensor's size must be world_size times the other's")
        return _memory(whole).split([part.numel()] * self._size)

    def _rows(self, tensor, sizes):
        """c10d/Utils.hpp, checkSplitSizes and computeLengthsAndOffsets."""
        sizes = sizes or [len(tensor) // self._size] * self._size
        if len(sizes) != self._size or sum(sizes) != len(tensor):
            raise RuntimeError("Split sizes doesn't match total dim 0 size")
        row = tensor.numel() // max(len(tensor), 1)
        return dict(enumerate(_memory(_checked(tensor)).split([size * row for size in sizes])))

    def _root_list(self, name, lists, like, root):
        problem = None
        if root not in self._everyone:
            problem = f"invalid root rank: {root}"
        elif root != self._rank:
            problem = lists and "requires an empty list on non-root"
        elif [len(tensors) for tensors in lists] != [self._size]:
            problem = f"requires a single-element list containing a list with {self._size} tensors"
        elif any((t.dtype, t.shape) != (like.dtype, like.shape) for t in lists[0]):
            problem = "invalid tensor type or size"
        if problem:
            raise ValueError(f"ProcessGroupNCCL::{name}: {problem}")
        return lists[0] if lists else []


def _single(tensors):
    if len(tensors) != 1:
        raise RuntimeError("Expecting one tensor only but got multiple.")
    return tensors[0]


def _real(tensor, op=None):
    if not tensor.is_complex():
        return tensor
    if op is not None and op.name not in ("SUM", "AVG"):
        raise RuntimeError(f"NCCL does not support {op.name} on complex tensors")
    return torch.view_as_real(tensor)


def _checked(tensor):
    """check_gpu_single_tensor."""
    if tensor.device.type != "sim" or tensor.is_sparse:
        raise ValueError("Tensors must be CUDA and dense")
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    if not any(tensor.is_contiguous(memory_format=layout) for layout in formats):
        raise ValueError("Tensors must be contiguous")
    return tensor


def _check_same_numel(out, mine, name):
    if out.numel() != mine.numel():
        raise ValueError(f"Tensor input and output of {name} must have the same number of elements")


def _op(op, dtype):
    """getNcclReduceOp. torch's sum of booleans is their maximum already."""
    if dtype in _FLOAT8:
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if op.name == "AVG" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op.name in ("BAND", "BOR", "BXOR"):
        raise ValueError(f"Cannot use ReduceOp.{op.name} with NCCL")
    if op.name == "PREMUL_SUM":
        raise NotImplementedError("the simulator lacks PREMUL_SUM")
    return op.name


def _memory(tensor):
    """The tensor as NCCL is given it: an address, a count and a type."""
    if tensor.dtype not in _REDUCIBLE and tensor.dtype not in _FLOAT8:
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}"
        )
    _assume(tensor.device.type == "sim", "a tensor that is not on the device")
    host = load().on_host(tensor)
    if not host.is_contiguous():
        order = sorted(range(host.dim()), key=host.stride, reverse=True)
        _assume(host.permute(order).is_contiguous(), "a tensor with gaps or overlaps")
    return host.as_strided((host.numel(),), (1,))


def _by_rank(tensors):
    return dict(enumerate(map(_memory, tensors)))


def _same_shapes(tensors):
    return all(tensor.shape == tensors[0].shape for tensor in tensors)


def _assume_alike(mine, tensors, size):
    _assume(len(tensors) == size, "a list of the wrong length")
    alike = all((t.dtype, t.device) == (mine.dtype, mine.device) for t in tensors)
    _assume(alike, "tensors of several types or devices")


def _assume(condition, otherwise):
    if not condition:
        raise UndefinedBehaviour(f"NCCL would be given {otherwise}")
