"""The user's `state` as named entries, and a nested value as the leaves that are stored."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from runtime_manager import nested
from runtime_manager.compat.torch_modules import changes_state_dict
from runtime_manager.state.inventory import registered
from runtime_manager.state.leaves import has_state

# The way to a leaf, as torch's tools read it: a string for a dict's key, an int for a position.
Route = tuple[str | int, ...]

RESERVED = "_runtime_manager"
# The format takes only these apart. Any other container may hold more than its items.
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)


class Entry(NamedTuple):
    """One module, optimizer, other object with a state, or plain value, at `holder[slot]`."""

    name: str
    route: Route
    holder: Any
    slot: Any
    per_rank: bool

    @property
    def value(self) -> Any:
        return self.holder[self.slot]


def key_of(route: Route) -> str:
    return ".".join(map(str, route))


def record_route(entry: Entry) -> Route:
    return RESERVED, "records", key_of(entry.route)


def rank_route(rank: int) -> Route:
    return RESERVED, "ranks", str(rank)


def own_entry(entry: Entry, rank: int) -> Entry:
    """Where a rank stores what of an entry of `state` is its own."""
    return entry._replace(route=(*rank_route(rank), RESERVED, *entry.route), per_rank=True)


def is_of_one_rank(key: str) -> bool:
    """Whether the item is stored as that rank holds it, even if it is a shard."""
    return key.startswith(f"{RESERVED}.ranks.")


def random_route(rank: int) -> Route:
    return RESERVED, "random", str(rank)


def entries_of(state: object, per_rank: object, rank: int) -> list[Entry]:
    entries = list(_entries("state", state, ()))
    if per_rank is not None:
        entries += _entries("per_rank", per_rank, rank_route(rank))
    if len({key_of(entry.route) for entry in entries}) < len(entries):
        raise ValueError("two parts of the state have one name, since a key has a dot in it.")
    return entries


def _entries(argument: str, state: object, prefix: Route) -> Iterator[Entry]:
    if not isinstance(state, Mapping):
        raise TypeError(
            f'{argument} must be a dict, as in {{"model": model}}, not a {type(state).__name__}.'
        )
    for key in state:
        if not isinstance(key, str) or key.startswith(RESERVED):
            raise TypeError(f"the keys of {argument} must be strings of your own, not {key!r}.")
        # Stored as one value, a list of modules would come back as copies that nobody trains.
        yield from _inside(state, key, (str(key),), prefix, _opener(state[key], is_trained))


def _inside(
    holder: Any, slot: Any, route: Route, prefix: Route, opener: nested.Opener
) -> Iterator[Entry]:
    if (found := opener(holder[slot])) is None:
        yield Entry(key_of(route), (*prefix, *route), holder, slot, bool(prefix))
    for step, inner in _slots(found) if found else ():
        yield from _inside(holder[slot], inner, (*route, step), prefix, opener)


def is_trained(value: object) -> bool:
    """Whether a copy could not stand in for this, as one could for `nn.GELU()` in a config."""
    if isinstance(value, nn.Module):
        return bool(registered(value)) or any(map(changes_state_dict, value.modules()))
    return has_state(value)


def attributes_of(value: Any) -> nested.Children | None:
    """Any object as a container of what pickle would store of it by default."""
    if isinstance(value, type | ModuleType | FunctionType):
        return None
    held = dict(vars(value)) if type(value).__dictoffset__ else {}
    for kind in type(value).__mro__ if hasattr(type(value), "__slots__") else ():
        for name, slot in vars(kind).items():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    held[name] = slot.__get__(value)
    return (nested.FIELDS, tuple(held), list(held.values())) if held else None


def contents_of(value: Any) -> nested.Children | None:
    """The items of a container, or else the attributes of an object."""
    if isinstance(value, Tensor):
        return None
    is_container = isinstance(value, dict | list | tuple | set | frozenset | deque)
    return nested.children(value) if is_container else attributes_of(value)


def _slots(found: nested.Children) -> Iterator[tuple[str | int, Any]]:
    """For each item of a container, its step in a route, and its key or index."""
    kind, keys, items = found
    return (
        zip(map(str, keys), keys, strict=True)
        if kind == nested.MAPPING
        else enumerate(range(len(items)))
    )


def _children(value: Any) -> nested.Children | None:
    return nested.children(value) if type(value) in _CONTAINERS else None


def _opener(value: Any, is_sought: Callable[[object], bool]) -> nested.Opener:
    """What opens the containers of `value` that have something sought in them, at any depth."""

    def if_sought(part: Any) -> nested.Children | None:
        found = _children(part)
        return found if found and any(map(is_sought, nested.parts(part, _children))) else None

    def unless_in_cycle(part: Any) -> nested.Children | None:
        in_cycle = any(each is part for each in nested.parts(part, _children))
        return None if in_cycle else if_sought(part)

    try:
        nested.require_tree(value, if_sought)
    except nested.CycleError:  # Routes cannot describe it, but one pickle can.
        nested.require_tree(value, unless_in_cycle)
        return unless_in_cycle
    return if_sought


def map_leaves(
    function: Callable[[Route, Any], Any],
    value: Any,
    sought: type | None = Tensor,
    route: Route = (),
) -> Any:
    """A copy of `value` with `function(route, leaf)` for each leaf.

    A container is one leaf unless a `sought` object is in it. With None, all are opened.
    """
    opener = _opener(value, lambda part: isinstance(part, sought)) if sought else _children
    return _map(function, value, route, opener)


def _map(
    function: Callable[[Route, Any], Any], value: Any, route: Route, opener: nested.Opener
) -> Any:
    if (found := opener(value)) is None:
        return function(route, value)
    items = [_map(function, value[slot], (*route, step), opener) for step, slot in _slots(found)]
    return nested.rebuild(value, found[0], found[1], items)


def leaves_by_route(value: Any, sought: type | None = Tensor) -> dict[Route, Any]:
    leaves: dict[Route, Any] = {}
    map_leaves(leaves.__setitem__, value, sought)
    return leaves
