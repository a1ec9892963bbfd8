"""Taking a nested value apart into leaves and a spec, and putting it together again.

torch's pytree does not fit: the order of a dict's keys changes its spec, and subclasses are leaves.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import numbers
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Size, Tensor

from runtime_manager.comm import autograd
from runtime_manager.comm.tensors import TensorSpec, describe, from_numpy, new

NUMBER = "number"
NUMBER_TYPES = frozenset((float, int, bool, complex))
ARRAY_TYPES = (np.ndarray, np.memmap)  # Other subclasses hold more than their values.

_FIELDS = "<>"  # The brackets of a dataclass.


class TreeSpec(NamedTuple):
    """A container. `keys` are a mapping's, or the fields of a named tuple or dataclass."""

    brackets: str
    keys: tuple[Any, ...]
    children: tuple[Any, ...]


Spec = TensorSpec | TreeSpec | str  # Text is the kind of a leaf that is no tensor.


def flatten(
    value: Any,
    tensors: list[Tensor],
    others: list[Any],
    classify: Callable[[Any], str | None] | None = None,
) -> Spec:
    """Append the tensors and arrays of `value` to one list, and its other leaves to the other.

    `classify` may name the kind of any part, which makes that part a leaf among `others`.
    """
    kind = type(value)
    if kind is Tensor and classify is None:
        tensors.append(value)
        return describe(value)
    if kind in NUMBER_TYPES:
        others.append(value)
        return NUMBER
    if classify is not None and (leaf := classify(value)):
        others.append(value)
        return leaf
    if isinstance(value, Tensor):
        tensors.append(value := value if kind is Tensor else autograd.wait(value))
        return describe(value)
    if kind in ARRAY_TYPES:
        tensors.append(from_numpy(value))
        return describe(tensors[-1])._replace(numpy=True)
    if (opened := _open(value)) is None:
        others.append(_as_number(value))
        return NUMBER
    brackets, keys, items = opened
    if NUMBER_TYPES.issuperset(map(type, items)):
        others += items
        children: tuple[Spec, ...] = (NUMBER,) * len(items)
    else:
        children = tuple([flatten(item, tensors, others, classify) for item in items])
    return new(TreeSpec, (brackets, keys, children))


def unflatten(spec: Spec, value: Any, tensors: Iterator[Any], others: Iterator[Any]) -> Any:
    """A value like `value`, with the same types of container and order of keys, from new leaves."""
    if type(spec) is not TreeSpec:
        if type(spec) is not TensorSpec:
            return next(others)
        tensor = next(tensors)
        return tensor.numpy() if spec.numpy and tensor is not None else tensor
    if spec.children.count(NUMBER) == len(spec.children):
        items = list(islice(others, len(spec.children)))
    else:
        pairs = zip(spec.children, _items(value, spec.brackets, spec.keys), strict=True)
        items = [unflatten(child, item, tensors, others) for child, item in pairs]
    if spec.brackets == "{}":
        return replace_items(value, zip(spec.keys, items))
    if spec.brackets == _FIELDS:
        # Copied, not constructed: `__post_init__` must not run twice, and fields may be frozen.
        result = copy.copy(value)
        for name, item in zip(spec.keys, items, strict=True):
            object.__setattr__(result, name, item)
        return result
    if hasattr(value, "_make"):
        return value._make(items)
    return tuple(items) if type(value) is Size else type(value)(items)


def replace_items(mapping: Any, items: Iterable[tuple[Any, Any]]) -> Any:
    """A copy of a mutable mapping with other values. It keeps what a constructor would lose."""
    result: Any
    if type(mapping) is dict:
        result = mapping.copy()
        result.update(items)
        return result
    result = _copy_mapping(mapping)
    if type(mapping).__dictoffset__ and vars(mapping) is mapping:  # Its items are its attributes.
        object.__setattr__(result, "__dict__", result)
    for key, item in items:
        result[key] = item
    return result


def _copy_mapping(mapping: Any) -> Any:
    kind: Any = type(mapping)
    if hasattr(kind, "__copy__"):
        return copy.copy(mapping)
    is_dict = isinstance(mapping, dict)  # Else a shallow copy might share the original's store.
    values = {} if is_dict else {id(value): value for value in mapping.values()}
    try:
        return copy.copy(mapping) if is_dict else copy.deepcopy(mapping, values)
    except KeyError:  # From a `__getattr__` that looks for `copy`'s optional methods as items.
        result = kind.__new__(kind)
    vars(result).update(vars(mapping) if is_dict else copy.deepcopy(vars(mapping), values))
    for key in mapping if is_dict else ():
        result[key] = mapping[key]
    return result


def _open(value: Any) -> tuple[str, tuple[Any, ...], Sequence[Any]] | None:
    """A container's brackets, keys and items; None for anything else."""
    if isinstance(value, list):
        return "[]", (), value
    if isinstance(value, tuple):
        return "()", getattr(value, "_fields", ()), value
    if isinstance(value, (dict, MutableMapping)):
        keys, get_items = _sorted_keys(tuple(value))
        return "{}", keys, get_items(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        keys = tuple(name for name in names if hasattr(value, name))
        return _FIELDS, keys, _items(value, _FIELDS, keys)
    return None


def _items(value: Any, brackets: str, keys: tuple[Any, ...]) -> Any:
    if brackets == "{}":
        return list(map(value.__getitem__, keys))
    return [getattr(value, name) for name in keys] if brackets == _FIELDS else value


def _as_number(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_) and type(value.item()) in NUMBER_TYPES:
        return value.item()
    kind: Any
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(
        f"a collective cannot take a {type(value).__name__}: a value is a tensor, a NumPy array, a "
        "number, or mappings, dataclasses, lists and tuples of them. For any other object use "
        "all_gather_object."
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


@functools.lru_cache(maxsize=256)
def _sorted_keys(keys: tuple[Any, ...]) -> tuple[tuple[Any, ...], Callable[[Any], Sequence[Any]]]:
    """The keys in an order that all ranks share, and what gets a mapping's items in that order."""
    by_label = {label_of(key): key for key in keys}
    if len(by_label) != len(keys):
        raise TypeError("a dict has different keys that print alike, so they cannot be matched")
    keys = tuple(by_label[label] for label in sorted(by_label))
    return keys, itemgetter(*keys) if len(keys) > 1 else lambda value: _items(value, "{}", keys)


def walk(spec: Spec) -> Iterator[Spec]:
    """Every container and leaf, in the order of `flatten`."""
    yield spec
    for child in spec.children if isinstance(spec, TreeSpec) else ():
        yield from walk(child)


def tensor_specs(spec: Spec) -> list[TensorSpec]:
    return [leaf for leaf in walk(spec) if isinstance(leaf, TensorSpec)]


def render(spec: Spec, render_tensor: Callable[[TensorSpec], str]) -> str:
    if isinstance(spec, str):
        return spec
    if isinstance(spec, TensorSpec):
        return render_tensor(spec)
    items = [render(child, render_tensor) for child in spec.children]
    if spec.keys:
        labels = map(label_of, spec.keys) if spec.brackets == "{}" else spec.keys
        items = [f"{label}: {item}" for label, item in zip(labels, items, strict=True)]
    return spec.brackets[0] + ", ".join(items) + spec.brackets[1]


def classify_array(part: Any) -> str | None:
    """For `flatten`, to have tensors and arrays as they are, unchecked, among the other leaves."""
    return "array" if isinstance(part, Tensor) or type(part) in ARRAY_TYPES else None


def _classify_plain(part: Any) -> str | None:
    if isinstance(part, (dict, list, tuple, numbers.Number, np.bool_)):
        return None
    if kind := classify_array(part):
        return kind
    raise TypeError


def plain_leaves(obj: Any) -> list[Any] | None:
    """The leaves of a value made of dicts, lists and tuples; None for any other object.

    Of what `broadcast` and `scatter` send, only such a value carries a graph.
    """
    if isinstance(obj, Tensor) or type(obj) in NUMBER_TYPES:
        return [obj]
    if not isinstance(obj, (dict, list, tuple)):
        return [obj] if type(obj) in ARRAY_TYPES else None
    leaves: list[Any] = []
    try:
        flatten(obj, [], leaves, _classify_plain)
    except (TypeError, RecursionError):
        return None
    return leaves


def replace_plain_leaves(value: Any, leaves: list[Any]) -> Any:
    return unflatten(flatten(value, [], [], _classify_plain), value, iter(()), iter(leaves))
