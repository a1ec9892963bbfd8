"""The user's `state` as named entries, and a nested value as the leaves that are stored."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from runtime_manager.comm.tree import NUMBER_TYPES, replace_items
from runtime_manager.compat.torch_modules import changes_state_dict
from runtime_manager.state.inventory import registered
from runtime_manager.state.leaves import has_state

# The way to a leaf, as torch's tools read it: a string for a dict's key, an int for a position.
Route = tuple[str | int, ...]

RESERVED = "_runtime_manager"
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple)  # Subclasses may hold more than items.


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

    def inside(holder: Any, route: Route) -> Iterator[Entry]:
        for step, slot in _slots(holder):
            # Stored as one value, a list of modules would come back as copies that nobody trains.
            if _is_open(holder[slot], is_trained):
                yield from inside(holder[slot], (*route, step))
            else:
                name = key_of((*route, step))
                yield Entry(name, (*prefix, *route, step), holder, slot, bool(prefix))

    yield from inside(state, ())


def is_trained(value: object) -> bool:
    """Whether a copy could not stand in for this, as one could for `nn.GELU()` in a config."""
    if isinstance(value, nn.Module):
        return bool(registered(value)) or any(map(changes_state_dict, value.modules()))
    return has_state(value)


def _slots(container: Any) -> Iterator[tuple[str | int, Any]]:
    if isinstance(container, Mapping):
        return ((str(key), key) for key in container)
    return ((index, index) for index in range(len(container)))


def _is_open(value: Any, is_sought: Callable[[object], bool]) -> bool:
    """Whether this is a container with something sought in it, at any depth."""
    if type(value) not in _CONTAINERS:
        return False
    items = value.values() if isinstance(value, dict) else value
    if NUMBER_TYPES.issuperset(map(type, items)):  # Quick on a million of them.
        return False
    return any(is_sought(item) or _is_open(item, is_sought) for item in items)


def map_leaves(
    function: Callable[[Route, Any], Any], value: Any, sought: type = Tensor, route: Route = ()
) -> Any:
    """A copy of `value` with `function(route, leaf)` for each leaf.

    A container is opened only if a `sought` object is in it. Any other is one leaf.
    """
    if not _is_open(value, lambda item: isinstance(item, sought)):
        return function(route, value)
    items = [
        (slot, map_leaves(function, value[slot], sought, (*route, step)))
        for step, slot in _slots(value)
    ]
    return (
        replace_items(value, items)
        if isinstance(value, dict)
        else type(value)(dict(items).values())
    )


def leaves_by_route(value: Any, sought: type = Tensor) -> dict[Route, Any]:
    leaves: dict[Route, Any] = {}
    map_leaves(leaves.__setitem__, value, sought)
    return leaves
