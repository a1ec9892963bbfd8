"""Pickling an object with its tensors lifted out.

Pickle would send a view's whole storage, and put a tensor on the sender's GPU in every receiver.
"""

from __future__ import annotations

import collections
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from runtime_manager.comm.values import is_plain

_ATOMS = frozenset((type(None), bool, int, float, str, bytes))


def _lifted(index: int) -> Tensor:
    raise pickle.UnpicklingError("this pickle needs the tensors that were lifted out of it")


def _parameter(data: Tensor, requires_grad: bool) -> nn.Parameter:
    return nn.Parameter(data, requires_grad)


def _attributes(tensor: Tensor) -> tuple[Any, ...]:
    """The rest of a reduce value. `Tensor.__setstate__` reads an old format, so it is bypassed."""
    return vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _named_tuple(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)(*items)


class _Pickler(pickle.Pickler):
    tensors: list[Tensor]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, Tensor):
            if kind is Tensor and is_plain(obj):
                self.tensors.append(obj)
                return _lifted, (len(self.tensors) - 1,), *_attributes(obj)
            if kind is nn.Parameter and is_plain(obj):
                return _parameter, (obj.detach(), obj.requires_grad), *_attributes(obj)
            if not (obj.is_cpu or obj.is_meta):
                raise pickle.PicklingError(
                    f"this {kind.__name__} would land on {obj.device} in every rank; "
                    "move it to the CPU first"
                )
        elif isinstance(obj, tuple) and hasattr(kind, "_fields") and not _is_importable(kind):
            return _named_tuple, (kind.__name__, kind._fields, tuple(obj))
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


def dumps(obj: Any) -> tuple[bytes, list[Tensor]]:
    if type(obj) in _ATOMS:
        return pickle.dumps(obj, 5), []
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.tensors = []
    try:
        pickler.dump(obj)
    except AttributeError as error:  # For a lambda, and Python 3.13's text does not say "pickle".
        raise pickle.PicklingError(f"cannot pickle it: {error}") from error
    return file.getvalue(), pickler.tensors


def loads(data: bytes, tensors: Sequence[Tensor]) -> Any:
    if not tensors:
        return pickle.loads(data)
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.tensors = tensors
    return unpickler.load()
