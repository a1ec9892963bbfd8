"""Records of calls, by which one that repeats reaches the kernel in one step.

Often all that an operation comes to is one transfer, from the user's tensors into the result. That
transfer is recorded under the number of its call. When the same arguments come again, with tensors
that differ only in their values, it is made at once, and the number travels with the data. If all
ranks give one number, each does its part of a call on which they have already agreed. If not,
nothing has moved, and the operation runs as usual.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from runtime_manager.comm.backends.shm.backend import SharedMemoryBackend, Transfer
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import CPU, TensorSpec, is_plain
from runtime_manager.compat import torch_tensors

if TYPE_CHECKING:
    from runtime_manager.comm.communicator import Communicator

_T = TypeVar("_T")

_MOST_INDICES = 512
_MOST_OF_ONE_INDEX = 4  # As for a matrix and its transpose.
_CONSTANTS = frozenset((type(None), bool, int, str, object))


class _Record(NamedTuple):
    """It holds no tensor. `repeats.c` reads the fields by their positions."""

    guard: Any  # For a tensor, or a list of them for a list, or None for None.
    allocator: Any  # Likewise, of the result. None for a call in place.
    sends: bool
    signature: Signature
    method: Callable[..., bool]
    rest: tuple[Any, ...]  # The method's arguments after its buffers. The last is the number.
    option_types: tuple[type, ...]


class Repeats:
    """The records of one communicator.

    Attributes:
        prepare: Takes an operation, a key, options and a value, as `_kernel.prepare_repeat` does.
    """

    def __init__(self, backend: SharedMemoryBackend) -> None:
        from runtime_manager.comm.backends.shm import _kernel

        self._backend = backend
        self._records: dict[tuple[Any, ...], tuple[_Record, ...]] = {}
        self.prepare = partial(_kernel.prepare_repeat, self._records, Tensor)

    def run_and_record(
        self,
        comm: Communicator,
        operation: Callable[..., _T],
        key: object,
        value: Any,
        options: tuple[Any, ...],
    ) -> _T:
        """Run the operation as usual. Keep its transfer, if that was all it did."""
        number = comm.calls + 1
        self._backend.start_recording()
        try:
            result = operation(comm, key, value, *options)
        finally:
            transfer = self._backend.stop_recording()
        if transfer is None or comm.call is None or comm.calls != number:
            return result
        if _is_whole_call(transfer, value, result) and _can_guard(key, options, value, result):
            record = _Record(
                _guard(value),
                None if value is result is not None else _allocator(result),
                transfer.send is not None,
                comm.call,
                transfer.method,
                (*transfer.options, number),
                tuple(map(type, options)),
            )
            first = value[0] if type(value) is list else value
            self._add((operation, key, options, None if first is None else first.nbytes), record)
        return result

    def _add(self, index: tuple[Any, ...], record: _Record) -> None:
        """`repeats.c` builds the same index, to look it up."""
        if len(self._records) >= _MOST_INDICES:
            self._records.clear()
        self._records[index] = record, *self._records.get(index, ())[: _MOST_OF_ONE_INDEX - 1]


def _is_whole_call(transfer: Transfer, value: Any, result: Any) -> bool:
    """Whether it went from the user's own tensors, or from none, straight into the result."""
    if transfer.send is not None and not _is_same(transfer.send, value):
        return False
    return result is None if transfer.recv is None else _is_same(transfer.recv, result)


def _can_guard(key: object, options: tuple[Any, ...], value: Any, result: Any) -> bool:
    """Whether a later call that passes for this one is sure to do the same."""
    if not ((key is None or type(key) is str) and _CONSTANTS.issuperset(map(type, options))):
        return False
    if value is None:
        return True
    if not _are_bare(value if type(value) is list else [value]):
        return False
    # A guard could not tell a normal tensor in this mode from an inference tensor outside it.
    return not (value is result and torch.is_inference_mode_enabled()) or value.is_inference()


def _is_same(buffer: Any, value: Any) -> bool:
    if type(buffer) is list and type(value) is list:
        return len(buffer) == len(value) and all(map(_is_same, buffer, value))
    return buffer is value or (buffer is None and type(value) is Tensor and not value.numel())


def _are_bare(values: list[Any]) -> bool:
    for each in values:
        if type(each) is not Tensor or each.requires_grad or vars(each) or not is_plain(each):
            return False
    return bool(values)


def _guard(value: Any) -> Any:
    if type(value) is list:
        return list(map(_guard, value))
    return None if value is None else (torch_tensors.guard(value), value.itemsize, value.nbytes)


def _allocator(result: Any) -> Any:
    if type(result) is list:
        return list(map(_allocator, result))
    return type(None) if result is None else TensorSpec(result.dtype, result.shape, CPU).allocator()
