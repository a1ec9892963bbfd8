"""Taking a collective's value apart into leaves and a spec, and putting it together again."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from itertools import islice, repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from torch import Size, Tensor

from runtime_manager import nested
from runtime_manager.comm import autograd
from runtime_manager.comm.caches import cached
from runtime_manager.comm.tensors import TensorSpec, describe, from_numpy, new
from runtime_manager.nested import FIELDS, MAPPING, SET, children, label_of, rebuild

NUMBER = "number"
NUMBER_TYPES = frozenset((float, int, bool, complex))
ARRAY_TYPES = (np.ndarray, np.memmap)  # Other subclasses hold more than their values.
_NEVER_PLAIN = nested.SCALARS - NUMBER_TYPES  # Text, bytes and None make a value an object.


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
    depth: int = 0,
    seen: Any = None,
) -> Spec:
    """Append the tensors and arrays of `value` to one list, and its other leaves to the other.

    `classify` may name the kind of any part, which makes that part a leaf among `others`.
    `depth` and `seen` are for its calls of itself, as `nested.enter` takes them.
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
    if kind is not dict and kind is not list:  # Asking if these are tensors is slow.
        if isinstance(value, Tensor):
            tensors.append(value := value if kind is Tensor else autograd.wait(value))
            return describe(value)
        if kind in ARRAY_TYPES:
            tensors.append(from_numpy(value))
            return describe(tensors[-1])._replace(numpy=True)
    if (found := children(value)) is None or found[0] == SET:
        others.append(_as_number(value))
        return NUMBER
    if depth:
        nested.enter(value, depth, seen)
    brackets, keys, items = found
    if brackets == MAPPING:
        if kind is not dict and not isinstance(value, MutableMapping):
            raise _not_a_value(value)
        keys, get_items = _sorted_keys(keys)
        items = get_items(value)
    if NUMBER_TYPES.issuperset(map(type, items)):
        others.extend(items)
        specs: tuple[Spec, ...] = (NUMBER,) * len(items)
    else:
        depth, seen = depth + 1, seen if depth else {id(value): value}
        specs = tuple([flatten(x, tensors, others, classify, depth, seen) for x in items])
    return new(TreeSpec, (brackets, keys, specs))


def unflatten(spec: Spec, value: Any, tensors: Iterator[Any], others: Iterator[Any]) -> Any:
    """A value like `value`, with the same types of container and order of keys, from new leaves."""
    if type(spec) is not TreeSpec:
        if type(spec) is not TensorSpec:
            return next(others)
        tensor = next(tensors)
        return tensor.numpy() if spec.numpy and tensor is not None else tensor
    brackets, keys, specs = spec
    if specs.count(NUMBER) == len(specs):
        items = list(islice(others, len(specs)))
    else:
        old = value
        if brackets == MAPPING:
            old = map(value.__getitem__, keys)
        elif brackets == FIELDS:
            old = map(getattr, repeat(value), keys)
        items = []
        for child, item in zip(specs, old):  # Before Python 3.12, a comprehension is slower.
            items.append(unflatten(child, item, tensors, others))
    return tuple(items) if type(value) is Size else rebuild(value, brackets, keys, items)


def _as_number(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_) and type(value.item()) in NUMBER_TYPES:
        return value.item()
    kind: Any
    for kind in (int, float, complex):
        if isinstance(value, kind):
            return kind(value)
    raise _not_a_value(value)


def _not_a_value(value: object) -> TypeError:
    return TypeError(
        f"a collective cannot take a {type(value).__name__}: a value is a tensor, a NumPy array, a "
        "number, or mappings, dataclasses, lists and tuples of them. For any other object use "
        "all_gather_object."
    )


@cached
def _sorted_keys(keys: tuple[Any, ...]) -> tuple[tuple[Any, ...], Callable[[Any], Sequence[Any]]]:
    """The keys in an order that all ranks share, and what gets a mapping's items in that order."""
    by_label = {label_of(key): key for key in keys}
    if len(by_label) != len(keys):
        raise TypeError("a dict has different keys that print alike, so they cannot be matched")
    keys = tuple(by_label[label] for label in sorted(by_label))
    return keys, itemgetter(*keys) if len(keys) > 1 else lambda value: [value[key] for key in keys]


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
        labels = map(label_of, spec.keys) if spec.brackets == MAPPING else spec.keys
        items = [f"{label}: {item}" for label, item in zip(labels, items, strict=True)]
    return spec.brackets[0] + ", ".join(items) + spec.brackets[1]


def classify_array(part: Any) -> str | None:
    """For `flatten`, to have tensors and arrays as they are, unchecked, among the other leaves."""
    return "array" if isinstance(part, Tensor) or type(part) in ARRAY_TYPES else None


def _classify_plain(part: Any) -> str | None:
    """Raises at the first sign of an object, before a large dict's keys have been sorted."""
    if isinstance(part, (dict, list, tuple)):
        kinds = map(type, dict.values(part) if isinstance(part, dict) else part)
        if _NEVER_PLAIN.isdisjoint(kinds):
            return None
    elif (kind := classify_array(part)) or isinstance(part, (numbers.Number, np.bool_)):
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
    except TypeError:  # Also for a cycle, which pickle keeps.
        return None
    return leaves


def replace_plain_leaves(value: Any, leaves: list[Any]) -> Any:
    return unflatten(flatten(value, [], [], classify_array), value, iter(()), iter(leaves))
