"""How one entry is stored: its leaves as torch's items, and a record that puts them together.

torch fills only the keys that it is given, so on its own it would not bring back a list that has
grown, or the state of an optimizer that has not stepped yet. The record says what there is.
"""

from __future__ import annotations

import io
import pickle
import re
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from runtime_manager.checkpoint.entries import (
    RESERVED,
    Entry,
    Route,
    is_of_one_rank,
    is_trained,
    key_of,
    leaves_by_route,
    map_leaves,
    record_route,
)
from runtime_manager.checkpoint.memory import Tie, Ties, is_stored_as_tensor
from runtime_manager.checkpoint.reader import Reader
from runtime_manager.checkpoint.trust import Trust
from runtime_manager.comm import autograd
from runtime_manager.comm.tensors import require_storage
from runtime_manager.compat.torch_tensors import is_sharded, local_tensor, placements_without_sums
from runtime_manager.errors import CheckpointError
from runtime_manager.state import wrappers
from runtime_manager.state.leaves import has_state

_OF_RANK = re.compile(rf"^{RESERVED}\.ranks\.\d+\.({RESERVED}\.)?")


class Record(TypedDict):
    skeleton: Any  # The value's containers, with the key of an item in place of each leaf.
    tensors: dict[str, tuple[list[int], torch.dtype, bool]]  # The fields of `StoredTensor`.
    ties: dict[str, tuple[str, ...]]  # The fields of `Tie`, where there is one. Not in format 1.
    details: dict[str, Any]  # What a module or an optimizer is checked against.


class StoredTensor(NamedTuple):
    key: str
    shape: list[int]
    dtype: torch.dtype
    accelerated: bool


class Items:
    """All that a rank could write, by key: tensors, and pickles of the other leaves.

    Attributes:
        routes: Where torch's tools put each item, when they make a nested dict of them.
        refused: The names of what a load with `trust` would not build.
    """

    def __init__(self, trust: Trust, ties: Ties) -> None:
        self.refused: set[str] = set()
        self._trust, self._ties = trust, ties
        self.values: dict[str, Tensor | io.BytesIO] = {}
        self.routes: dict[str, Route] = {}

    def add(self, route: Route, leaf: object, is_plain_value: bool = False) -> str:
        key = self._new_key(route)
        self.values[key] = leaf if is_stored_as_tensor(leaf) else self._pickle(leaf, is_plain_value)  # type: ignore[assignment]
        return key

    def _new_key(self, route: Route) -> str:
        key = key_of(route)
        while key in self.routes:  # As for the keys 1 and "1".
            key += "'"
        self.routes[key] = route
        return key

    def add_entry(self, entry: Entry, value: object, details: dict[str, Any], whole: bool) -> None:
        """Add the tensors of `value` and, if `whole`, its other leaves and its record too."""
        tensors, ties = {}, dict[str, tuple[str, ...]]()
        # Modules and optimizers are filled in place, and so keep their ties.
        has_ties = whole and not isinstance(entry.value, nn.Module | Optimizer)

        def add_leaf(route: Route, leaf: Any) -> str:
            if isinstance(leaf, Tensor):
                wrappers.refuse_hidden_shard(leaf := autograd.wait(leaf))
            if not is_stored_as_tensor(leaf):
                return (
                    self.add(route, leaf, not has_state(entry.value))
                    if whole
                    else self._new_key(route)
                )
            require_storage(local_tensor(leaf))
            if leaf.is_neg():  # A load's cast between float16 and float32 would lose its sign.
                leaf = leaf.resolve_neg()
            stored = local_tensor(leaf) if entry.per_rank else leaf
            key = self.add(route, stored.detach() if stored.requires_grad else stored)
            tensors[key] = list(leaf.shape), leaf.dtype, not leaf.is_cpu
            if has_ties and (tie := self._ties.find(key, leaf)) != Tie.none(key):
                ties[key] = tuple(tie)
            return key

        skeleton = map_leaves(add_leaf, value, route=entry.route)
        if whole:
            record = Record(skeleton=skeleton, tensors=tensors, ties=ties, details=details)
            self.add(record_route(entry), record)

    def _pickle(self, leaf: object, is_plain_value: bool) -> io.BytesIO:
        return _pickle(leaf, is_plain_value, self._note_refusal)

    def _note_refusal(self, obj: Any) -> Any:
        """Return how pickle reduces `obj`, where that had to be found out."""
        reduced, refused = self._trust.reduce_and_check(obj)
        self.refused.update(refused)
        return reduced


def _pickle(leaf: object, is_plain_value: bool, check: Callable[[Any], Any]) -> io.BytesIO:
    """A plain value is one that a load replaces with a copy."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if is_plain_value and isinstance(obj, nn.Module | Optimizer) and is_trained(obj):
                raise pickle.PicklingError(
                    f"it has a {type(obj).__name__} inside an object, and loading would make a "
                    "copy of it that nothing trains. Put it into the state itself, or into a dict "
                    "or list there"
                )
            if isinstance(obj, Tensor) and (isinstance(obj, DTensor) or is_sharded(obj)):
                raise pickle.PicklingError(
                    f"it has a {type(obj).__name__} inside an object, of which only one rank's "
                    "part would be saved. Keep DTensors in dicts and lists, or give the object "
                    "state_dict and load_state_dict"
                )
            return check(obj)

    module = types.SimpleNamespace(Pickler=Pickler, __name__="pickle")
    torch.save(leaf, buffer := io.BytesIO(), pickle_module=module)
    return buffer


class Saved:
    """An entry of a checkpoint, read but for its tensors.

    Attributes:
        value: The entry, with a `StoredTensor` in place of each tensor.
        tensors: Those.
    """

    def __init__(self, reader: Reader, entry: Entry) -> None:
        record: Record = reader.read_object(record_route(entry))
        skeleton, tensors = record["skeleton"], record["tensors"]
        keys = leaves_by_route(skeleton, None).values()
        leaves = reader.read_objects(key for key in keys if key not in tensors)
        leaves |= {key: StoredTensor(key, *fields) for key, fields in tensors.items()}
        self.value: Any = map_leaves(lambda _, key: leaves[key], skeleton, None)
        self.details: dict[str, Any] = record["details"]
        self.tensors = [each for each in leaves.values() if isinstance(each, StoredTensor)]
        self._reader, self._ties = reader, record.get("ties", {})
        self._made: dict[Hashable, Tensor] = {}

    def tie_of(self, stored: StoredTensor) -> Tie:
        return Tie(*self._ties.get(stored.key, Tie.none(stored.key)))

    def fill(self, value: Any, choose: Callable[[Route, StoredTensor], Tensor]) -> Any:
        """Return a part of `self.value`, with `choose`'s tensor in place of each stored one.

        Those tensors become the reader's targets, and have their values once it has read them.
        """

        def target_for(route: Route, leaf: object) -> object:
            if not isinstance(leaf, StoredTensor):
                return leaf
            chosen = choose(route, leaf)
            target = (local_tensor(chosen) if is_of_one_rank(leaf.key) else chosen).detach()
            # A shard of `per_rank` is stored as it is, so it must be cut in the same way.
            for saved, given in (leaf.shape, chosen), (self._reader.shape(leaf.key), target):
                require_shape(shown_key(leaf.key), saved, given)
            require_storage(local_tensor(target))
            if target.is_neg() and target.dtype != leaf.dtype:  # torch's cast may lose the sign.
                raise ValueError(f"{shown_key(leaf.key)!r} is a negated view. Clone it first")
            self._reader.targets[leaf.key] = target
            return chosen

        return map_leaves(target_for, value, StoredTensor)

    def copy_for(self, value: Any, present: Any) -> Any:
        """`fill` with new tensors, which are sharded and placed as those of `present` are."""
        models = leaves_by_route(present)
        by_shape = {tuple(x.shape): x for x in models.values() if isinstance(x, DTensor)}

        def choose(route: Route, stored: StoredTensor) -> Tensor:
            # A fresh optimizer inside the user's own object has no moments to go by, only weights.
            similar = (
                by_shape.get(tuple(stored.shape)) if self._reader.is_sharded(stored.key) else None
            )
            return self.new_tensor(stored, models.get(route, similar))

        return self.fill(value, choose)

    def new_tensor(self, stored: StoredTensor, like: object = None) -> Tensor:
        """Those that were one tensor at the save are one again."""
        made = self._empty(stored, like)
        place = made.device, getattr(made, "placements", None)
        return self._made.setdefault((self.tie_of(stored).elements, place), made)

    def _empty(self, stored: StoredTensor, like: object) -> Tensor:
        if isinstance(like, DTensor):
            if (placements := placements_without_sums(like)) == list(like.placements):
                return torch.empty_like(like, dtype=stored.dtype)  # Offloaded, if that is.
            return DTensor.from_local(
                torch.empty_like(local_tensor(like), dtype=stored.dtype),
                like.device_mesh,
                placements,
                shape=like.shape,
                stride=like.stride(),
            )
        device = self._reader.device if stored.accelerated else torch.device("cpu")
        if is_stored_as_tensor(like) and isinstance(like, Tensor):
            is_same = list(like.shape) == stored.shape and like.dtype == stored.dtype
            device = like.device if is_same or not like.is_cpu else device
        return torch.empty(stored.shape, dtype=stored.dtype, device=device)


def shown_key(key: str) -> str:
    """What the user calls an item, even one that is stored for one rank."""
    return _OF_RANK.sub("", key)


def require_shape(name: str, saved: Any, given: Tensor) -> None:
    if list(saved) != list(given.shape):
        raise CheckpointError(
            f"{name!r} has the shape {list(saved)} in the checkpoint, and {list(given.shape)} "
            "here. Build it as it was when it was saved."
        )
