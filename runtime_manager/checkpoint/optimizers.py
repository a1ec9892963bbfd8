"""An optimizer's state in a checkpoint, under the names of its parameters."""

from __future__ import annotations

import functools
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate
from torch.optim import Optimizer

from runtime_manager.checkpoint.entries import Route, leaves_by_route
from runtime_manager.checkpoint.memory import is_stored_as_tensor
from runtime_manager.checkpoint.parameters import (
    Modules,
    added_groups,
    name_each,
    named_as_saved,
    names_in,
    pair,
    parameters_of,
)
from runtime_manager.checkpoint.records import Saved, StoredTensor, require_shape
from runtime_manager.compat import torch_tensors
from runtime_manager.errors import CheckpointError, list_names

logger = logging.getLogger("runtime_manager")

# These follow from the devices and wrappers of the present run, not from the saved one's.
_OF_THIS_RUN = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def _by_index(optimizer: Optimizer, state: dict[str, Any]) -> dict[int, Tensor]:
    """The parameter that each number in the optimizer's state dict stands for."""
    indices = (index for group in state["param_groups"] for index in group["params"])
    return dict(zip(indices, parameters_of(optimizer), strict=True))


def state_of(optimizer: Optimizer, modules: Modules) -> tuple[dict[str, Any], dict[str, Any]]:
    """The state dict with names for numbers, and the details that a load is checked against.

    torch's `get_state_dict` would step a fresh optimizer, which changes the steps that follow.
    """
    names, state = names_in(optimizer, modules), optimizer.state_dict()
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
        "trainable": [name for p, name in names.items() if p.requires_grad],
    }
    return named, details


def plan_load(
    name: str,
    optimizer: Optimizer,
    modules: Modules,
    earlier: Mapping[str, nn.Module],
    saved: Saved,
) -> Callable[[], None]:
    """Check that `saved` fits. Return what loads it, once its targets have been read.

    Args:
        modules: Those in the state.
        earlier: Those of the job's earlier saves and loads.
    """
    _require_same_kind(name, optimizer, saved.details)
    present, saved_groups = optimizer.state_dict(), saved.value["param_groups"]
    parameters, known = _by_index(optimizer, present), saved.details["parameters"]
    modules = named_as_saved(list(parameters.values()), modules, earlier, known)
    added = added_groups(name, optimizer, modules, saved_groups)
    numbers = itertools.count(max(parameters, default=-1) + 1)
    for group in added:
        parameters |= (new := {next(numbers): each for each in group.values()})
        own = {**optimizer.defaults, "params": list(new)}
        is_named = "param_names" in optimizer.param_groups[0]
        present["param_groups"].append(own | ({"param_names": list(group)} if is_named else {}))
    groups = [[parameters[index] for index in group["params"]] for group in present["param_groups"]]
    saved_names = pair(name, groups, name_each(list(parameters.values()), modules), saved_groups)
    rest = {
        **saved.value,
        "state": {k: v for k, v in saved.value["state"].items() if k not in known},
    }
    state = saved.copy_for(rest, present)
    counts_on_cpu: set[int] = set()
    for group, own in zip(state["param_groups"], present["param_groups"], strict=True):
        group.pop("param_names", None)
        group.update({key: own[key] for key in _OF_THIS_RUN if key in own})
        if "capturable" in own or "fused" in own:  # torch moves the count only the other way.
            counts_on_cpu.update(() if own.get("capturable") or own.get("fused") else own["params"])

    uncast = []
    for index, parameter in parameters.items():
        shape, dtype = known[saved_name := saved_names[parameter]]
        require_shape(f"{name}.state.{saved_name}", shape, parameter)
        if saved_name in saved.value["state"]:
            models = leaves_by_route(present["state"].get(index))
            choose = functools.partial(_target, saved, parameter, models, index in counts_on_cpu)
            state["state"][index] = saved.fill(saved.value["state"][saved_name], choose)
            if dtype == parameter.dtype:
                uncast.append((parameter, state["state"][index]))
    # Format 1 does not tell which parameters were frozen.
    trained = set(saved.details.get("trainable", (key for group in added for key in group)))
    frozen = {key: p for p, key in saved_names.items() if key in trained and not p.requires_grad}

    def load() -> None:
        for group in added:
            is_named = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group(
                {"params": list(group.items() if is_named else group.values())}
            )
        optimizer.load_state_dict(state)
        for parameter, own in uncast:
            _undo_casts(optimizer.state[parameter], own)
        for parameter in frozen.values():
            parameter.requires_grad_()
        if others := [key for key in frozen if not any(key in group for group in added)]:
            logger.info("load_checkpoint has unfrozen %s, as at the save", list_names(others))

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


def _target(
    saved: Saved,
    parameter: Tensor,
    present: dict[Route, Any],
    counts_on_cpu: bool,
    route: Route,
    stored: StoredTensor,
) -> Tensor:
    """Where to read a tensor of a parameter's state: into the present one, if that saves memory."""
    if route == ("step",) and counts_on_cpu:  # Else each step would wait for the device to read it.
        return saved.new_tensor(stored._replace(accelerated=False))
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
    mesh = parameter.device_mesh
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim).to(parameter.device)


def _undo_casts(loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """torch casts all state to its parameter's dtype, which rounds float32 moments of bfloat16."""
    for key, value in saved.items() if isinstance(saved, dict) else ():
        cast = loaded.get(key)
        if key == "step" or not (isinstance(value, Tensor) and isinstance(cast, Tensor)):
            continue
        if cast.dtype != value.dtype:
            loaded[key] = value.to(cast.device) if value.ndim else value
