"""Loading a plain value: which of its tensors and generators are filled, and which replaced."""

from __future__ import annotations

import collections
import copy
import functools
import logging
import operator
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from runtime_manager import nested
from runtime_manager.checkpoint import ties
from runtime_manager.checkpoint.entries import Entry, contents_of
from runtime_manager.checkpoint.memory import is_stored_as_tensor
from runtime_manager.checkpoint.records import Saved, StoredTensor
from runtime_manager.checkpoint.sharing import Sharing
from runtime_manager.compat import torch_modules
from runtime_manager.compat.torch_tensors import increment_version, local_tensor
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.process import generators
from runtime_manager.state import wrappers

logger = logging.getLogger("runtime_manager")

_Path = tuple[Hashable, ...]
_PASS_IT = "Put the module itself into the state, and not its state dict."


def leaves_by_path(value: Any) -> dict[_Path, Any]:
    """The tensors and generators in containers and in objects' attributes, at any depth."""
    leaves, opened = {}, set()
    pending: collections.deque[tuple[_Path, Any]] = collections.deque([((), value)])
    while pending:
        path, part = pending.popleft()
        if isinstance(part, Tensor | StoredTensor) or generators.is_generator(part):
            leaves[path] = part
        elif id(part) not in opened and (found := contents_of(part)):
            opened.add(id(part))
            kind, keys, items = found
            if kind != nested.SET and not nested.are_scalars(items):
                steps = keys if kind in (nested.MAPPING, nested.FIELDS) else range(len(items))
                pending += (((*path, step), x) for step, x in zip(steps, items, strict=True))
    return leaves


def trains(tensor: Tensor) -> bool:
    """An optimizer may hold such a tensor, and would not notice a new one in its place."""
    return isinstance(tensor, nn.Parameter) or (tensor.is_leaf and tensor.requires_grad)


class ValueLoad:
    """Making one checks that `saved` fits. Call it once all objects have been loaded."""

    def __init__(self, entry: Entry, saved: Saved, sharing: Sharing, strict: bool) -> None:
        self._entry, self._saved, self._sharing = entry, saved, sharing
        self._targets: dict[str, Tensor] = {}  # By key.
        # Each of these has what is present, and what is read apart for it.
        self._copies: list[tuple[Any, Any]] = []
        self._of_objects: list[tuple[Tensor, Tensor]] = []
        self._misfits: dict[_Path, str] = {}
        self._present = present = leaves_by_path(entry.value)
        stored = leaves_by_path(saved.value)
        wrappers.refuse_whole_copies(present.values())
        for path, own in present.items():
            if isinstance(own, Tensor):
                self._plan_tensor(path, own, stored.get(path))
            elif generators.is_generator(other := stored.get(path)):
                generators.set_state(copy.deepcopy(own), state := generators.state_of(other))
                if sharing.generators.setdefault(id(own), state) == state:
                    self._copies.append((own, other))
        self._check_state_dicts(stored)
        self._check_misfits(strict)
        like = {x.key: present.get(p) for p, x in stored.items() if isinstance(x, StoredTensor)}

        def target(_: object, x: StoredTensor) -> Tensor:
            is_chosen = x.key in self._targets
            return self._targets[x.key] if is_chosen else saved.new_tensor(x, like.get(x.key))

        self._value = saved.fill(saved.value, target)
        kept = [self._value, *(own for own, _ in (*self._copies, *self._of_objects))]
        if not (any(each is entry.value for each in kept) or hasattr(entry.holder, "__setitem__")):
            raise TypeError(
                f"it is in a {type(entry.holder).__name__}, which cannot take a new value"
            )

    def __call__(self) -> None:
        kept = []
        self._refuse_half_a_module()
        for own, other in self._of_objects:
            if not self._sharing.is_still_of_object(own):  # That one had only a copy to replace.
                self._copies.append((own, other))
            elif trains(own) and ties.are_equal(own, other):
                kept.append((own, other))
        for own, other in self._copies:
            if isinstance(own, Tensor):
                own.copy_(other)
            else:
                generators.set_state(own, generators.state_of(other))
        # So that FSDP's checks see that the shards have changed.
        increment_version([each for each in self._targets.values() if isinstance(each, DTensor)])
        value = self._value
        if kept := kept + self._copies:  # The present objects take the saved ones' places.
            memo = {id(each): each for each in leaves_by_path(value).values()}
            value = copy.deepcopy(value, memo | {id(other): own for own, other in kept})
        if self._keep_misfits(value) and value is not self._entry.value:
            operator.setitem(self._entry.holder, self._entry.slot, value)

    def _refuse_half_a_module(self) -> None:
        """What it shares with an object is replaced, which the rest of its module would not see."""
        tensors = (each for each in self._present.values() if isinstance(each, Tensor))
        # A shard may be empty, and then shares memory with nothing.
        others = (x for x in tensors if local_tensor(x).numel() and not self._sharing.owners_of(x))
        if not (self._of_objects and any(map(self._sharing.is_of_module, others))):
            return
        for own, other in self._of_objects:
            if self._sharing.is_still_of_object(own) and not ties.are_equal(own, other):
                path = next(path for path, each in self._present.items() if each is own)
                owners = list_names(sorted(self._sharing.owners_of(own)))
                raise ValueError(
                    f"{self._name(path)!r} is tied to {owners} here, and they were saved unequal. "
                    "Untie them, or leave one out of the load"
                )

    def _name(self, path: _Path) -> str:
        return ".".join([self._entry.name, *map(str, path)])

    def _plan_tensor(self, path: _Path, own: Tensor, stored: Any) -> None:
        sharing, name = self._sharing, self._name(path)
        is_tensor = isinstance(stored, StoredTensor | Tensor)
        has_shape = (
            is_tensor and not nn.parameter.is_lazy(own) and (*own.shape,) == (*stored.shape,)
        )
        is_fillable = trains(own) or _can_be_filled(own)
        if owners := sharing.owners_of(own):
            if has_shape and is_fillable:
                owner = isinstance(stored, StoredTensor) and self._saved.tie_of(stored).owner
                # A part of an object that each rank has saved too replaces the main rank's values.
                pairs = (
                    self._copies if self._entry.per_rank and owner in owners else self._of_objects
                )
                pairs.append((own, self._apart(stored, own)))
            return
        is_plain_fit = has_shape and is_fillable and own.dtype == stored.dtype
        if not (
            (is_plain_fit and not sharing.is_newly_shared(own))
            or trains(own)
            or sharing.is_of_module(own)
        ):
            return
        if not is_tensor:
            self._misfits[path] = f"the checkpoint has no tensor for {name!r}"
        elif not is_fillable or own.is_meta or nn.parameter.is_lazy(own):
            raise ValueError(f"{name!r} is a module's, and has no memory to fill. {_PASS_IT}")
        elif not has_shape:
            self._misfits[path] = (
                f"{name!r} has the shape {list(stored.shape)} in the checkpoint, and "
                f"{list(own.shape)} here"
            )
        elif not (isinstance(stored, StoredTensor) and is_stored_as_tensor(own)):
            self._copies.append((own, self._apart(stored, None)))
        else:
            self._targets[stored.key] = own

    def _apart(self, stored: Any, like: Tensor | None) -> Tensor:
        if isinstance(stored, StoredTensor):
            return self._targets.setdefault(stored.key, self._saved.new_tensor(stored, like))
        return stored  # type: ignore[no-any-return]

    def _check_state_dicts(self, stored: dict[_Path, Any]) -> None:
        """Find what of a module's state would not reach the module through its state dict."""
        dicts: dict[_Path, list[Any]] = {}
        for path, own in self._present.items():
            if path and isinstance(own, Tensor) and not self._sharing.owners_of(own):
                dicts.setdefault(path[:-1], []).append(own)
        lacking: dict[_Path, list[_Path]] = {}
        for path in stored.keys() - self._present.keys():
            lacking.setdefault(path[:-1], []).append(path)
        for path, tensors in dicts.items():
            if not isinstance(held := functools.reduce(_step, path, self._entry.value), Mapping):
                continue
            copies = [key for key in held if str(key).endswith(torch_modules.EXTRA_STATE_KEY)]
            is_whole = torch_modules.is_state_dict(held)
            is_of_module = self._sharing.is_of_module
            if not ((copies or is_whole or path in lacking) and any(map(is_of_module, tensors))):
                continue
            if copies := copies + [key for key in held if is_whole and not is_of_module(held[key])]:
                name = self._name((*path, copies[0]))
                raise ValueError(f"{name!r} is only a copy of a module's state. {_PASS_IT}")
            for each in sorted(lacking.get(path, ()), key=self._name):
                self._misfits[each] = f"the checkpoint has {self._name(each)!r}, which this lacks"

    def _check_misfits(self, strict: bool) -> None:
        if not self._misfits:
            return
        faults = "; ".join(list(self._misfits.values())[:3])
        if not (self._targets or self._copies):
            raise CheckpointError(
                f"nothing in the checkpoint fits {self._entry.name!r}: {faults}. Build it as it "
                "was when it was saved. If a wrapper has changed the names, pass the module itself."
            )
        if strict:
            raise CheckpointError(
                f"{faults}. Build it as it was when it was saved, or pass strict=False to load "
                "what fits."
            )
        names = list_names(list(map(self._name, self._misfits)), 20)
        logger.warning("load_checkpoint has left out what does not fit: %s.", names)

    def _keep_misfits(self, value: Any) -> bool:
        """Leave them as they are, or a later save would store the old ones. False if it cannot."""
        for path in self._misfits:
            try:
                held = functools.reduce(_step, path[:-1], value)
            except (LookupError, TypeError, ValueError):
                return False
            if not isinstance(held, MutableMapping):
                return False
            if path in self._present:
                held[path[-1]] = self._present[path]
            else:
                del held[path[-1]]
        return True


def _step(value: Any, step: Any) -> Any:
    kind, keys, items = contents_of(value) or (nested.LIST, (), ())
    return list(items)[keys.index(step)] if kind == nested.FIELDS else value[step]


def _can_be_filled(tensor: Tensor) -> bool:
    if not is_stored_as_tensor(tensor) or tensor.requires_grad or tensor.is_inference():
        return False
    if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
        return False
    local = local_tensor(tensor)
    is_expanded = any(n > 1 and not at for n, at in zip(local.shape, local.stride(), strict=True))
    return not (is_expanded or local.is_meta or local.is_neg() or local.is_conj())
