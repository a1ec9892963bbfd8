"""Pickling an object with its tensors and large arrays lifted out, to travel without a copy.

Pickle would send a view's whole storage, and put a tensor on the sender's GPU in every receiver.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import io
import pickle
import sys
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from runtime_manager.comm import autograd
from runtime_manager.comm.buckets import runs
from runtime_manager.comm.tensors import describe, from_numpy, is_plain, require_eager
from runtime_manager.compat import torch_autograd, torch_tensors

_PROTOCOL = 5  # The first that hands out an array's memory.
_OUT_OF_BAND = 64 << 10
_PART_BYTES = 32 << 20  # Of a long pickle, of which the receiver frees one at a time.
_ATOMS = frozenset((type(None), bool, int, float, complex))
ONE_TENSOR = b""  # In place of the pickle of a bare tensor.
_EVERYWHERE = frozenset(("builtins", "collections", "numpy", "torch", "runtime_manager"))
# glibc keeps what is freed in the middle of its heap, until this gives it back to the system.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def _lifted(index: int) -> Tensor:
    raise pickle.UnpicklingError("this pickle needs the tensors that were lifted out of it")


def _attributes(tensor: Tensor) -> tuple[Any, ...]:
    """The rest of a reduce value. `Tensor.__setstate__` reads an old format, so it is bypassed."""
    return vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)(*items)


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]
    may_fail = False

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, Tensor):
            return self._reduce_tensor(autograd.wait(obj))
        if isinstance(obj, tuple) and hasattr(kind, "_fields") and not _is_importable(kind):
            return _named_tuple, (kind.__name__, kind._fields, tuple(obj))
        if isinstance(obj, type | types.FunctionType):
            self.may_fail |= str(obj.__module__).partition(".")[0] not in _EVERYWHERE
        return NotImplemented

    def _reduce_tensor(self, tensor: Tensor) -> Any:
        kind = type(tensor)
        if torch_autograd.may_be_intercepted():
            require_eager(tensor)
        if torch_tensors.is_sharded(tensor):
            raise pickle.PicklingError(
                f"this {kind.__name__} holds only this rank's part, which the others would take "
                "for their own. Send its full_tensor(), or load sharded state on every rank with "
                "torch.distributed.checkpoint"
            )
        if is_plain(tensor):
            if kind is Tensor:
                self.tensors.append(tensor)
                return _lifted, (len(self.tensors) - 1,), *_attributes(tensor)
            if kind is nn.Parameter:
                return nn.Parameter, (tensor.detach(), tensor.requires_grad), *_attributes(tensor)
            describe(tensor)  # Refuses one whose storage has gone.
        if not (tensor.is_cpu or tensor.is_meta):
            raise pickle.PicklingError(
                f"this {kind.__name__} would land on {tensor.device} in every rank; "
                "move it to the CPU first"
            )
        return NotImplemented


def _is_importable(kind: type) -> bool:
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is kind


class _Unpickler(pickle.Unpickler):
    tensors: Sequence[Tensor]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _lifted else found


def _stays_inside(arrays: list[Tensor], buffer: pickle.PickleBuffer) -> bool:
    if (memory := buffer.raw()).nbytes >= _OUT_OF_BAND:
        arrays.insert(0, from_numpy(np.asarray(memory)))
    return memory.nbytes < _OUT_OF_BAND


def dumps(obj: Any, longest: int) -> tuple[bytes | int, list[Tensor], bool]:
    """Return the pickle, the tensors that go with it, and whether loading runs foreign code.

    The tensors are the object's own, then its arrays' memory, latest first. A pickle of more than
    `longest` bytes follows them in parts, and the number of those stands in its place.
    """
    if type(obj) in _ATOMS:
        return pickle.dumps(obj, _PROTOCOL), [], False
    arrays: list[Tensor] = []
    frames: list[bytes] = []  # Pickle writes a long `bytes` as it is, so this copies none.
    file = types.SimpleNamespace(write=frames.append)
    pickler = _Pickler(file, _PROTOCOL, True, functools.partial(_stays_inside, arrays))
    pickler.tensors = []
    try:
        pickler.dump(obj)
    except AttributeError as error:  # For a lambda, and Python 3.13's text does not say "pickle".
        raise pickle.PicklingError(f"cannot pickle it: {error}") from error
    if sum(map(len, frames)) <= longest:
        return b"".join(frames), pickler.tensors + arrays, pickler.may_fail
    parts: list[Tensor] = []
    for run in runs(list(map(len, frames)), _PART_BYTES):
        data = np.frombuffer(b"".join(frames[run]), np.uint8)
        parts += from_numpy(data).chunk(len(data) // _PART_BYTES or 1)
    return len(parts), pickler.tensors + arrays + parts, pickler.may_fail


def loads(data: bytes | int, tensors: list[Tensor]) -> Any:
    """The object, from what `dumps` returned. It takes the pickle's parts out of `tensors`."""
    file: Any
    if isinstance(data, int):
        file = io.BufferedReader(_Reader(tensors[-data:]))
        del tensors[-data:]
    elif not tensors:
        return pickle.loads(data)
    elif data == ONE_TENSOR:
        return tensors[0]
    else:
        file = io.BytesIO(data)
    unpickler = _Unpickler(file, buffers=(tensor.numpy() for tensor in reversed(tensors)))
    unpickler.tensors = tensors
    return unpickler.load()


class _Reader(io.RawIOBase):
    """A file over parts, which frees each once it is read, as the object grows."""

    def __init__(self, parts: list[Tensor]) -> None:
        self._parts = collections.deque(part.numpy().data for part in parts)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        part = self._parts.popleft() if self._parts else memoryview(b"")
        count = min(len(buffer), len(part))
        buffer[:count] = part[:count]
        if count < len(part):
            self._parts.appendleft(part[count:])
        elif self._parts and _malloc_trim:
            del part
            _malloc_trim(0)
        return count
