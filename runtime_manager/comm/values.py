"""Taking a nested value apart into leaves and a description, and putting it together again."""

from __future__ import annotations

import copy
import numbers
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime_manager.compat.torch_api import is_transformed

NUMBER = "number"
NUMBER_TYPES = frozenset((float, int, bool, complex))


class Array(NamedTuple):
    """A tensor or NumPy array, as far as ranks must agree on it. A length of -1 may differ."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    accelerated: bool
    numpy: bool


class Nest(NamedTuple):
    """A dict, list or tuple. `keys` are those of a dict, or the fields of a named tuple."""

    brackets: str
    keys: tuple[str, ...]
    children: tuple[Any, ...]


Structure = Array | Nest | str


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


def require_plain(tensor: Tensor) -> None:
    if is_transformed(tensor):
        problem = "a tensor under torch.func or forward-mode AD; use backward or autograd.grad"
    elif is_plain(tensor):
        return
    elif tensor.is_meta:
        problem = "a meta tensor, which has no values; use place_module to materialise a model"
    elif tensor.layout is not torch.strided and not tensor.is_nested:
        problem = f"a sparse tensor ({tensor.layout}); call .to_dense() first"
    elif tensor.is_nested or tensor.is_quantized:
        problem = "a nested or quantized tensor; convert it to a plain one first"
    else:
        problem = f"a {type(tensor).__name__}; pass a plain tensor (of a DTensor, .to_local())"
    raise TypeError(f"a collective cannot take {problem}")


def flatten(value: Any, leaves: list[Any], describe: Callable[[Any], Array]) -> Structure:
    """Append the numbers, tensors and arrays of `value` to `leaves`, dicts in order of key."""
    if type(value) in NUMBER_TYPES:
        leaves.append(value)
        return NUMBER
    if isinstance(value, Tensor) or type(value) in (np.ndarray, np.memmap):
        leaves.append(value)
        return describe(value)
    if isinstance(value, dict):
        keys, labels = ordered_keys(value)
        return Nest("{}", labels, tuple([flatten(value[key], leaves, describe) for key in keys]))
    if isinstance(value, list | tuple):
        children = tuple([flatten(item, leaves, describe) for item in value])
        if isinstance(value, list):
            return Nest("[]", (), children)
        return Nest("()", getattr(value, "_fields", ()), children)
    if isinstance(value, np.number | np.bool_) and type(value.item()) in NUMBER_TYPES:
        return flatten(value.item(), leaves, describe)
    kind: Any
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return flatten(kind(value), leaves, describe)
    raise TypeError(
        f"a collective cannot take a {type(value).__name__}: a value is a tensor, a NumPy array, a "
        "number, or dicts, lists and tuples of them. For any other object use all_gather_object."
    )


def label_of(key: object) -> str:
    """A key as text that is the same on all ranks wherever the keys are equal."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(label_of, key))},)"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(label_of, key)))}}}"
    if isinstance(key, numbers.Integral):
        return str(int(key))
    if isinstance(key, numbers.Real) and (number := float(key)) == key:
        return str(int(number) if number.is_integer() else number)
    return repr(key)


def ordered_keys(keys: Collection[Any]) -> tuple[list[Any], tuple[str, ...]]:
    by_label = {label_of(key): key for key in keys}
    if len(by_label) != len(keys):
        raise TypeError("a dict has different keys that print alike, so they cannot be matched")
    labels = sorted(by_label)
    return [by_label[label] for label in labels], tuple(labels)


def rebuild(value: Any, leaves: Iterator[Any]) -> Any:
    """A value shaped like `value`, of the same container types and key order, from new leaves."""
    if isinstance(value, dict):
        result = copy.copy(value)
        for key in ordered_keys(value)[0]:
            result[key] = rebuild(value[key], leaves)
        return result
    if isinstance(value, list | tuple):
        items = [rebuild(item, leaves) for item in value]
        if hasattr(value, "_make"):
            return value._make(items)
        if isinstance(value, torch.Size):
            return tuple(items)
        return type(value)(items)
    return next(leaves)


def leaves_of(structure: Structure) -> Iterator[Array | str]:
    if isinstance(structure, Nest):
        for child in structure.children:
            yield from leaves_of(child)
    else:
        yield structure


def render(structure: Structure) -> str:
    if isinstance(structure, str):
        return structure
    if isinstance(structure, Array):
        lengths = ", ".join("*" if length < 0 else str(length) for length in structure.shape)
        text = f"{str(structure.dtype).removeprefix('torch.')}[{lengths}]"
        return "numpy " * structure.numpy + text + " on the accelerator" * structure.accelerated
    items = [render(child) for child in structure.children]
    if structure.keys:
        items = [f"{key}: {item}" for key, item in zip(structure.keys, items, strict=True)]
    return structure.brackets[0] + ", ".join(items) + structure.brackets[1]


def as_tensor(leaf: Any) -> Tensor:
    """The leaf itself, or a copy of a NumPy array, whose strides and byte order torch may lack."""
    if isinstance(leaf, Tensor):
        return leaf
    return torch.from_numpy(np.array(leaf, dtype=leaf.dtype.newbyteorder("="), order="C"))


def describe_leaf(leaf: Any, accelerator: str | None) -> Array:
    if isinstance(leaf, Tensor):
        require_plain(leaf)
        accelerated = accelerator is not None and leaf.device.type == accelerator
        return Array(leaf.dtype, tuple(leaf.shape), accelerated, False)
    try:
        dtype = as_tensor(np.empty(0, leaf.dtype)).dtype
    except TypeError:
        raise TypeError(
            f"a collective cannot take a NumPy array of {leaf.dtype}; use all_gather_object"
        ) from None
    return Array(dtype, leaf.shape, False, True)
