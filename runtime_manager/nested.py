"""What a container is, how its children are listed, and how it is rebuilt from new ones.

Collectives, `to_device`, checkpoints and the checks all read nested values through this. torch's
pytree does not fit: subclasses of dict and list, and dataclasses, are leaves to it.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import numbers
from collections import UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

# The kinds of container. Signatures show all but a set, between these brackets.
LIST, TUPLE, MAPPING, FIELDS, SET = "[]", "()", "{}", "<>", "set"

# A container's kind, its keys or the names of its fields if it has any, and its items.
Children = tuple[str, tuple[Any, ...], Collection[Any]]
Opener = Callable[[Any], Children | None]  # `children`, or one that takes more things for leaves.

SCALARS = frozenset((float, int, bool, complex, str, bytes, type(None)))

_MAX_DEPTH = 256  # A walk takes two of Python's 1,000 frames for each level.
# Of items that a walk meets again, since their container is shared. `x = [x, x]` doubles them.
_MAX_REPEATS = 1 << 25
_CONTAINER_COST = 32  # A walk takes as long for a container as for so many numbers.


class NestingError(TypeError):
    """A walk over the value would never end, or would take all of the stack or the memory."""


class CycleError(NestingError):
    """A container holds itself, at some depth."""


def children(value: Any) -> Children | None:
    """What a container holds, or None for a leaf."""
    if type(value) is dict:
        return MAPPING, tuple(value), value.values()
    if isinstance(value, list):
        return LIST, (), value
    if isinstance(value, tuple):
        return TUPLE, getattr(value, "_fields", ()), value
    if isinstance(value, Mapping):
        return MAPPING, (keys := tuple(value)), [value[key] for key in keys]
    if isinstance(value, (deque, UserList)):
        return LIST, (), value
    if isinstance(value, (set, frozenset)):
        return SET, (), value
    if dataclasses.is_dataclass(type(value)):
        return attributes(value, [field.name for field in dataclasses.fields(value)])
    return attributes(value, sorted(vars(value))) if isinstance(value, SimpleNamespace) else None


def attributes(value: object, names: Iterable[str]) -> Children:
    """An object as a container of those of the named attributes that it has."""
    present = tuple(name for name in names if hasattr(value, name))
    return FIELDS, present, [getattr(value, name) for name in present]


def named(found: Children) -> Iterator[tuple[str, Any]]:
    """Each item, after what is added to its container's name to reach it, such as `['loss']`."""
    kind, keys, items = found
    if kind == FIELDS:
        return zip((f".{name}" for name in keys), items)
    slots = keys if kind == MAPPING else range(len(items))
    return zip((f"[{label_of(slot)}]" for slot in slots), items)


def rebuild(value: Any, kind: str, keys: Iterable[Any], items: list[Any]) -> Any:
    """A container like `value`, with `items` under `keys`.

    Where it can, it copies `value`. A constructor would lose a default factory or a tokenizer's
    offsets, and would run `__post_init__` twice.
    """
    if type(value) is dict:
        result = value.copy()
        result.update(zip(keys, items))
        return result
    if type(value) is list:
        return items
    if kind in (TUPLE, SET):
        return getattr(type(value), "_make", type(value))(items)
    if kind == FIELDS:
        result = copy.copy(value)
        for name, item in zip(keys, items):
            object.__setattr__(result, name, item)  # A field may be frozen.
        return result
    with contextlib.suppress(TypeError, NotImplementedError):  # From one that is immutable.
        if kind == LIST:
            (sequence := copy.copy(value)).clear()
            sequence.extend(items)
            return sequence
        if isinstance(value, MutableMapping):
            result = _copy_mapping(value)
            for key, item in zip(keys, items):
                result[key] = item
            return result
    return type(value)(items if kind == LIST else dict(zip(keys, items)))


def _copy_mapping(mapping: Any) -> Any:
    kind: Any = type(mapping)
    # A shallow copy of any other mapping might share the original's store.
    shallow = isinstance(mapping, dict) or hasattr(kind, "__copy__")
    values = {} if shallow else {id(value): value for value in mapping.values()}
    try:
        result = copy.copy(mapping) if shallow else copy.deepcopy(mapping, values)
    except KeyError:  # From a `__getattr__` that looks for `copy`'s optional methods as items.
        result = kind.__new__(kind)
        vars(result).update(vars(mapping) if shallow else copy.deepcopy(vars(mapping), values))
        for key in mapping if shallow else ():
            result[key] = mapping[key]
    if kind.__dictoffset__ and vars(mapping) is mapping:  # Its items are its attributes.
        object.__setattr__(result, "__dict__", result)
    return result


def parts(value: Any, opener: Opener = children) -> Iterator[Any]:
    """The containers and leaves inside `value`, at any depth, less the scalars.

    It opens each container once, so it takes any value.
    """
    opened, pending = {id(value): value}, [value]  # Held, so that no id is used again.
    while pending:
        for item in _less_scalars(opener(pending.pop())):
            yield item
            if id(item) not in opened:
                opened[id(item)] = item
                pending.append(item)


def are_scalars(items: Iterable[Any]) -> bool:
    """Whether a walk can pass over all of these. It is quick on a million of them."""
    return SCALARS.issuperset(map(type, items))


def _less_scalars(found: Children | None) -> list[Any]:
    if found is None or are_scalars(found[2]):
        return []
    return [item for item in found[2] if type(item) not in SCALARS]


def require_tree(value: Any, opener: Opener = children) -> None:
    """Raise `NestingError` unless a walk can follow every path. It opens each container once."""
    known: dict[int, tuple[Any, int, int]] = {}  # Each container, its items in all, and its height.
    repeats = 0

    def measure(part: Any, depth: int) -> tuple[Any, int, int]:
        nonlocal repeats
        if (measured := known.get(id(part))) is None:
            if (found := opener(part)) is None:
                return part, 0, 0
            known[id(part)] = part, -1, 1  # Until it has been measured.
            size, height = _CONTAINER_COST + len(found[2]), 1
            for item in _less_scalars(found) if depth < _MAX_DEPTH else ():
                _, more, below = measure(item, depth + 1)
                size, height = size + more, max(height, below + 1)
            measured = known[id(part)] = part, size, height
        elif measured[1] < 0:
            raise CycleError(
                f"a {type(part).__name__} in the value has a cycle; leave out the way back to it"
            )
        elif (repeats := repeats + measured[1]) > _MAX_REPEATS:
            raise NestingError(
                "the value has the same containers in too many places; pass each once"
            )
        if depth + measured[2] > _MAX_DEPTH:
            raise NestingError(
                f"the value is nested more than {_MAX_DEPTH} containers deep; flatten it"
            )
        return measured

    try:
        measure(value, 0)
    finally:
        known.clear()  # `measure` refers to itself, and would keep the value until a collection.


def enter(container: Any, depth: int, seen: dict[int, Any], opener: Opener = children) -> None:
    """`require_tree` for a walk that must be quick: it runs once a container comes up twice.

    The walk calls this for each container below the top. `seen` begins as `{id(top): top}`, and is
    empty once the whole value has been checked.
    """
    if id(container) in seen or (seen and depth >= _MAX_DEPTH):
        require_tree(next(iter(seen.values())), opener)
        seen.clear()
    elif seen:
        seen[id(container)] = container


def label_of(key: object) -> str:
    """A key as text that is the same on all ranks wherever the keys are equal."""
    if isinstance(key, str):
        return str.__repr__(key)
    if isinstance(key, (int, numbers.Integral)):  # Asking only the second is slow.
        return str(int(key))
    if isinstance(key, tuple):
        return f"({', '.join(map(label_of, key))},)"
    if isinstance(key, frozenset):
        return f"{{{', '.join(sorted(map(label_of, key)))}}}"
    if isinstance(key, numbers.Real) and (number := float(key)) == key:
        return str(int(number) if number.is_integer() else number)
    return repr(key)
