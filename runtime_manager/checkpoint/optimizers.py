"""An optimizer's state in a checkpoint, under the names of its parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from runtime_manager.checkpoint.entries import Entry, Route, leaves_by_route
from runtime_manager.checkpoint.records import (
    Saved,
    StoredTensor,
    is_stored_as_tensor,
    require_shape,
)
from runtime_manager.compat import torch_tensors
from runtime_manager.errors import CheckpointError
from runtime_manager.state import wrappers

Modules = Mapping[str, Mapping[str, Tensor]]  # The named parameters of each module in the state.

_UNNAMED = "#"  # Before the position of a parameter that no module in the state has.
# These follow from the devices and wrappers of the present run, not from the saved one's.
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def named_parameters(entries: Iterable[Entry]) -> Modules:
    found = (entry for entry in entries if isinstance(entry.value, nn.Module))
    return {entry.name: wrappers.parameter_names(entry.value) for entry in found}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        wrappers.refuse_hidden_shard(parameter)
    wrappers.refuse_whole_copies(parameters)
    if hasattr(optimizer, "consolidate_state_dict"):
        raise TypeError(
            f"a {type(optimizer).__name__} gives its state to one rank only. Use wrap_fsdp, which "
            "shards a plain optimizer's state"
        )
    return parameters


def _names(optimizer: Optimizer, modules: Modules) -> dict[Tensor, str]:
    """Each parameter's name in its module, after the module's if the optimizer spans several."""
    parameters = _parameters(optimizer)
    qualified: dict[Tensor, str] = {}
    for owner, named in sorted(modules.items()):
        own = {parameter: name for name, parameter in named.items()}
        if all(parameter in own for parameter in parameters):
            return {parameter: own[parameter] for parameter in parameters}
        qualified = {parameter: f"{owner}.{name}" for parameter, name in own.items()} | qualified
    return {p: qualified.get(p, f"{_UNNAMED}{index}") for index, p in enumerate(parameters)}


def _by_index(optimizer: Optimizer, state: dict[str, Any]) -> dict[int, Tensor]:
    """The parameter that each number in the optimizer's state dict stands for."""
    indices = (index for group in state["param_groups"] for index in group["params"])
    return dict(zip(indices, _parameters(optimizer), strict=True))


def state_of(optimizer: Optimizer, modules: Modules) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict with names for numbers, and the details that a load is checked against.

    torch's `get_state_dict` would step a fresh optimizer, which changes the steps that follow.
    """
    names, state = _names(optimizer, modules), optimizer.state_dict()
    name_of = {index: names[p] for index, p in _by_index(optimizer, state).items()}
    named = {
        **state,
        "state": {name_of.get(index, index): own for index, own in state["state"].items()},
        "param_groups": [
            {**group, "params": [name_of[index] for index in group["params"]]}
            for group in state["param_groups"]
        ],
    }
    details = {
        "class": type(optimizer).__name__,
        "settings": sorted(optimizer.defaults),
        "parameters": {name: (list(p.shape), p.dtype) for p, name in names.items()},
    }
    return named, details


def plan_load(
    name: str, optimizer: Optimizer, modules: Modules, saved: Saved
) -> Callable[[], None]:
    """Check that `saved` fits. Return what loads it, once its targets have been read."""
    _require_same_kind(name, optimizer, saved.details)
    names, present = _names(optimizer, modules), optimizer.state_dict()
    parameters = _by_index(optimizer, present)
    saved_names = _pair(name, optimizer, names, saved.value["param_groups"])
    known = saved.details["parameters"]
    rest = {
        **saved.value,
        "state": {k: v for k, v in saved.value["state"].items() if k not in known},
    }
    state = saved.copy_for(rest, present)
    for group, own in zip(state["param_groups"], present["param_groups"], strict=True):
        group.pop("param_names", None)
        group.update({key: own[key] for key in _OF_THIS_RUN if key in own})

    uncast = []
    for index, parameter in parameters.items():
        shape, dtype = known[saved_name := saved_names[parameter]]
        require_shape(f"{name}.state.{saved_name}", shape, parameter)
        if saved_name in saved.value["state"]:
            models = leaves_by_route(present["state"].get(index))
            choose = functools.partial(_target, saved, parameter, models)
            state["state"][index] = saved.fill(saved.value["state"][saved_name], choose)
            if dtype == parameter.dtype:
                uncast.append((parameter, state["state"][index]))

    def load() -> None:
        optimizer.load_state_dict(state)
        for parameter, own in uncast:
            _undo_casts(optimizer.state[parameter], own)

    return load


def _require_same_kind(name: str, optimizer: Optimizer, details: dict[str, Any]) -> None:
    if "class" not in details:
        raise CheckpointError(f"{name!r} is an optimizer here, and was saved as something else.")
    # A class may have been renamed, and a newer torch may have more settings, but not both.
    settings = set(optimizer.defaults).symmetric_difference(details["settings"])
    if details["class"] != type(optimizer).__name__ and settings.difference(_OF_THIS_RUN):
        raise CheckpointError(
            f"{name!r} is a {type(optimizer).__name__} here, and was saved from a "
            f"{details['class']}. Use the same optimizer, or leave it out of what you load."
        )


def _pair(
    name: str, optimizer: Optimizer, names: dict[Tensor, str], saved_groups: list[dict[str, Any]]
) -> dict[Tensor, str]:
    """The name under which each parameter was saved: by name where possible, else by position."""
    sizes = [
        [len(g["params"]) for g in groups] for groups in (optimizer.param_groups, saved_groups)
    ]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"the groups of {name!r} have {sizes[0]} parameters here, and had {sizes[1]} when it "
            "was saved. Build the optimizer in the same way."
        )
    paired: dict[Tensor, str] = {}
    for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=True):
        own = {parameter: names[parameter] for parameter in group["params"]}
        if set(own.values()) == set(saved_group["params"]):
            paired |= own
            continue
        for parameter, saved_name in zip(group["params"], saved_group["params"], strict=True):
            pair = names[parameter], saved_name
            if pair[0] != pair[1] and not any(each.startswith(_UNNAMED) for each in pair):
                raise CheckpointError(
                    f"{name!r} has the parameter {pair[0]!r} where the saved one has {pair[1]!r}. "
                    "Build the optimizer from the same parameters."
                )
            paired[parameter] = saved_name
    return paired


def _target(
    saved: Saved, parameter: Tensor, present: dict[Route, Any], route: Route, stored: StoredTensor
) -> Tensor:
    """Where to read a tensor of a parameter's state: into the present one, if that saves memory."""
    own = present.get(route)
    if own is not None and is_stored_as_tensor(own) and list(own.shape) == stored.shape:
        summed = not isinstance(own, DTensor) or own.placements == tuple(
            torch_tensors.placements_without_sums(own)
        )
        return own if summed and own.dtype == stored.dtype else saved.new_tensor(stored, own)
    if route == ("step",) or not (stored.shape or parameter.ndim == 0):
        return saved.new_tensor(stored)
    if stored.shape == list(parameter.shape) or not isinstance(parameter, DTensor):
        return saved.new_tensor(stored, parameter)
    # State of another shape than its parameter's, as Adafactor has, is whole on every rank.
    whole = torch.empty(stored.shape, dtype=stored.dtype, device=parameter.device)
    return DTensor.from_local(
        whole, parameter.device_mesh, [Replicate()] * parameter.device_mesh.ndim
    )


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """torch casts all state to its parameter's dtype, which rounds float32 moments of bfloat16."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        cast = loaded.get(key)
        if key == "step" or not (isinstance(value, Tensor) and isinstance(cast, Tensor)):
            continue
        if cast.dtype != value.dtype:
            loaded[key] = value.to(cast.device) if value.ndim else value
