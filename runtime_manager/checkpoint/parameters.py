"""The names of an optimizer's parameters, and pairing those with the saved ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager.checkpoint.memory import is_stored_as_tensor, memory_of
from runtime_manager.checkpoint.modules import in_process
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state import wrappers

Modules = Mapping[str, Mapping[str, Tensor]]  # The named parameters of each module in the state.

_UNNAMED = "#"  # Before the position of a parameter that no module in the state has.


def named_parameters(values: Mapping[str, object]) -> Modules:
    """Those of the modules, and those of the optimizers that only a dict of tensors names."""
    found = ((name, each) for name, each in values.items() if isinstance(each, nn.Module))
    named = {name: wrappers.parameter_names(module) for name, module in found}
    seen = {each for own in named.values() for each in own.values()}
    groups = (
        g for each in values.values() if isinstance(each, Optimizer) for g in each.param_groups
    )
    rest = (each for group in groups for each in group["params"] if each not in seen)
    unnamed = {memory_of(each): each for each in rest if is_stored_as_tensor(each)}
    for name, value in sorted(values.items()) if unnamed else ():
        tensors = value.items() if isinstance(value, dict) else ()
        pairs = ((str(key), memory_of(each)) for key, each in tensors if is_stored_as_tensor(each))
        if own := {key: unnamed.pop(memory) for key, memory in pairs if memory in unnamed}:
            named[name] = own
    return named


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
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


def names_in(optimizer: Optimizer, modules: Modules) -> dict[Tensor, str]:
    return name_each(parameters_of(optimizer), modules)


def name_each(parameters: Sequence[Tensor], modules: Modules) -> dict[Tensor, str]:
    """Each parameter's name in its module, after the module's if they are of several."""
    qualified: dict[Tensor, str] = {}
    for owner, named in sorted(modules.items()):
        own = {parameter: name for name, parameter in named.items()}
        if all(parameter in own for parameter in parameters):
            return {parameter: own[parameter] for parameter in parameters}
        qualified = {parameter: f"{owner}.{name}" for parameter, name in own.items()} | qualified
    return {p: qualified.get(p, f"{_UNNAMED}{index}") for index, p in enumerate(parameters)}


def named_as_saved(
    parameters: list[Tensor],
    modules: Modules,
    earlier: Mapping[str, nn.Module],
    saved: Mapping[str, Any],
) -> Modules:
    """Modules in which the parameters have their saved names, even if the state has none such."""
    is_named = not any(
        each.startswith(_UNNAMED) for each in name_each(parameters, modules).values()
    )
    if is_named or all(each.startswith(_UNNAMED) for each in saved):
        return modules
    remembered = {**named_parameters(earlier), **modules}
    fallback: Modules = remembered
    for candidate in itertools.chain([remembered], _modules_in_process(parameters)):
        names = [x for x in name_each(parameters, candidate).values() if not x.startswith(_UNNAMED)]
        if names and saved.keys() >= set(names):
            return candidate
        fallback = candidate if len(candidate) > 1 else fallback
    _refuse_other_order(parameters, fallback, list(saved))
    return modules


def _modules_in_process(parameters: list[Tensor]) -> Iterator[Modules]:
    """Each module that has all the parameters, from the outermost in; then all that have any."""
    roots = [wrappers.parameter_names(root) for root in in_process()]
    wanted = set(parameters)
    for named in roots:
        own = [name.split(".")[:-1] for name, each in named.items() if each in wanted]
        around = (
            [d for d in range(len(own[0]) + 1) if all(x[:d] == own[0][:d] for x in own)]
            if own
            else []
        )
        for depth in around if len(own) == len(wanted) else ():
            prefix = "".join(f"{part}." for part in own[0][:depth])
            yield {
                "": {n.removeprefix(prefix): p for n, p in named.items() if n.startswith(prefix)}
            }
    yield {
        str(at): named for at, named in enumerate(roots) if not wanted.isdisjoint(named.values())
    }


def _refuse_other_order(parameters: list[Tensor], modules: Modules, saved: list[str]) -> None:
    """They will be paired by position, which the last parts of their names must not contradict."""
    names = {each: name for named in modules.values() for name, each in named.items()}

    def agree(own: str, other: str) -> bool:
        return f".{other}".endswith(f".{own}") or f".{own}".endswith(f".{other.partition('.')[2]}")

    for own, other in zip(map(names.get, parameters), saved, strict=False):
        if own and not agree(own, other) and any(agree(own, each) for each in saved):
            raise CheckpointError(
                f"the optimizer has the parameter {own!r} where the saved one has {other!r}. Load "
                "it together with its modules, so that they can be matched by name."
            )


def added_groups(
    name: str, optimizer: Optimizer, modules: Modules, saved_groups: list[dict[str, Any]]
) -> list[dict[str, Tensor]]:
    """The parameters, by saved name, of the groups that the saved optimizer had gained."""
    if not (extra := saved_groups[len(optimizer.param_groups) :]):
        return []
    held, wanted = (
        set(parameters_of(optimizer)),
        [key for group in extra for key in group["params"]],
    )
    qualified = {f"{owner}.{n}": p for owner, named in modules.items() for n, p in named.items()}
    for named in (
        *(each for _, each in sorted(modules.items()) if held <= {*each.values()}),
        qualified,
    ):
        if all(key in named and named[key] not in held for key in wanted):
            return [{key: named[key] for key in group["params"]} for group in extra]
    raise CheckpointError(
        f"{name!r} has {len(optimizer.param_groups)} groups here, and had {len(saved_groups)} when "
        f"it was saved. Add those of {list_names(wanted)} before the load, or have their module in "
        "the state at both the save and the load."
    )


def pair(
    name: str,
    groups: list[list[Tensor]],
    names: dict[Tensor, str],
    saved_groups: list[dict[str, Any]],
) -> dict[Tensor, str]:
    """The name under which each parameter was saved: by name where possible, else by position."""
    sizes = list(map(len, groups)), [len(group["params"]) for group in saved_groups]
    if sizes[0] != sizes[1]:
        raise CheckpointError(
            f"the groups of {name!r} have {sizes[0]} parameters here, and had {sizes[1]} when it "
            "was saved. Build the optimizer in the same way."
        )
    paired: dict[Tensor, str] = {}
    for group, saved_group in zip(groups, saved_groups, strict=True):
        own = {parameter: names[parameter] for parameter in group}
        if set(own.values()) == set(saved_group["params"]):
            paired |= own
            continue
        for parameter, saved_name in zip(group, saved_group["params"], strict=True):
            both = names[parameter], saved_name
            if both[0] != both[1] and not any(each.startswith(_UNNAMED) for each in both):
                raise CheckpointError(
                    f"{name!r} has the parameter {both[0]!r} where the saved one has {both[1]!r}. "
                    "Build the optimizer from the same parameters."
                )
            paired[parameter] = saved_name
    return paired
