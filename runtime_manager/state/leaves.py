"""Naming each tensor and setting of modules, optimizers and values."""

from __future__ import annotations

import contextlib
import enum
import itertools
import numbers
import pathlib
from collections.abc import Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager import nested
from runtime_manager.comm import autograd
from runtime_manager.comm.tensors import describe, from_numpy, is_plain
from runtime_manager.compat import torch_fsdp, torch_modules, torch_tensors
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import qualified, registered
from runtime_manager.state.modes import training_modes

Kind = Literal[
    "setting", "mode", "step", "parameter", "buffer", "state", "gradient", "object", "value"
]

_ATOMS = (
    *(type(None), numbers.Number, np.generic, str, bytes, range),
    *(enum.Enum, pathlib.PurePath, torch.dtype),
)


class Leaf(NamedTuple):
    """A tensor or a plain value, with what an error calls it."""

    name: str
    value: Any
    kind: Kind
    parameter: Tensor | None = None  # The one that an optimizer's state belongs to.


class Unreadable(NamedTuple):
    """In place of an object that has no bits to compare."""

    type_name: str
    problem: str = ""  # If it is a container, why it cannot be walked.


def leaves_of_arguments(method: str, targets: Sequence[object]) -> list[Leaf]:
    """Each argument goes by its type's name or its position, which all ranks share."""
    if not targets:
        raise TypeError(f"{method} needs something to check, such as a module.")
    named: dict[str, object] = {}
    for index, target in enumerate(targets):
        own = wrappers.unwrap(target) if isinstance(target, nn.Module) else target
        name = type(own).__name__ if has_state(own) else f"argument {index}"
        name = f"{name} (argument {index})" if name in named else name
        named[name] = list(target) if isinstance(target, Iterator | ValuesView) else target
    leaves = leaves_of(named)
    for name, value, kind, _ in leaves:
        if isinstance(value, Unreadable) and value.problem:
            raise TypeError(f"{method} cannot look into {name}: {value.problem}.")
        if kind == "value" and isinstance(value, Unreadable):  # Else it would pass, unseen.
            raise TypeError(
                f"{method} cannot look into {name}, a {value.type_name}. Pass modules, optimizers, "
                "objects with a state_dict, or tensors, arrays and numbers in any nesting."
            )
    return leaves


def has_state(value: Any) -> bool:
    """Whether this is a module, an optimizer, or another object with their two methods."""
    with contextlib.suppress(AttributeError, KeyError):  # Some dicts look up attributes as keys.
        return (
            callable(value.state_dict)
            and callable(value.load_state_dict)
            and not isinstance(value, type)
        )
    return False


def leaves_of(targets: Mapping[str, object]) -> list[Leaf]:
    """Everything in `targets`, in their order. An optimizer's state has its parameters' names."""
    modules = [target for target in targets.values() if isinstance(target, nn.Module)]
    names = {
        parameter: name
        for module in modules
        for name, parameter in wrappers.parameter_names(module).items()
    }
    leaves: dict[str, Leaf] = {}
    for name, target in targets.items():
        for leaf in _leaves(name, target, "value", names):
            while leaf.name in leaves:  # As under keys that print alike.
                leaf = leaf._replace(name=f"{leaf.name}'")
            leaves[leaf.name] = leaf
    return list(leaves.values())


def _leaves(
    name: str, value: Any, kind: Kind, names: Mapping[Tensor, str], owners: Sequence[object] = ()
) -> Iterator[Leaf]:
    """`owners` are the objects whose state `value` is a part of."""
    try:
        nested.require_tree(value, _children)
    except nested.NestingError as error:
        return iter([Leaf(name, Unreadable(type(value).__name__, str(error)), kind)])
    return _walk(name, value, kind, names, owners)


def _children(value: Any) -> nested.Children | None:
    """As `nested.children`, but any other sequence is read as a list, since none is rebuilt."""
    if type(value) is dict or type(value) is list:
        return nested.children(value)
    if isinstance(value, (Tensor, *_ATOMS)) or has_state(value):
        return None
    return (nested.LIST, (), value) if isinstance(value, Sequence) else nested.children(value)


def _walk(
    name: str, value: Any, kind: Kind, names: Mapping[Tensor, str], owners: Sequence[object]
) -> Iterator[Leaf]:
    if type(value) in nested.SCALARS:  # Asking what else it might be is slow.
        yield Leaf(name, value, kind)
    elif isinstance(value, Tensor):
        yield Leaf(name, autograd.wait(value), kind)
    elif isinstance(value, _ATOMS) or (isinstance(value, list | tuple) and _all_atoms(value)):
        yield Leaf(name, value, kind)
    elif isinstance(value, nn.Module):
        yield from _of_module(name, value)
    elif isinstance(value, Optimizer):
        yield from _of_optimizer(name, value, names)
    elif id(value) in map(id, owners):
        yield Leaf(name, Unreadable(type(value).__name__, "its state has a cycle back to it"), kind)
    elif torch_modules.is_script_object(value):
        yield from _leaves(name, torch_modules.script_state(value), kind, names, [*owners, value])
    elif isinstance(value, np.ndarray):
        data = from_numpy(value) if value.dtype.kind in "biufc" else value.tolist()
        yield from _leaves(name, data, kind, names, [*owners, value])
    elif type(value) is not dict and has_state(value):
        yield from _leaves(name, value.state_dict(), "object", names, [*owners, value])
    elif isinstance(value, Set) and _all_atoms(value):
        yield Leaf(name, sorted(value, key=nested.label_of), kind)
    elif (found := _children(value)) is None or found[0] == nested.SET:
        yield Leaf(name, Unreadable(type(value).__name__), kind)
    else:
        for suffix, item in nested.named(found):
            yield from _walk(name + suffix, item, kind, names, owners)


def _all_atoms(values: Any) -> bool:
    return all(issubclass(kind, _ATOMS) for kind in set(map(type, values)))


def _of_module(name: str, module: nn.Module) -> Iterator[Leaf]:
    wrappers.refuse_fsdp1(module)
    shards = torch_fsdp.fsdp_shards()  # During and after a forward, it has whole copies.
    plain_name = wrappers.prefix_remover(module)
    modes = {plain_name(path): training for path, training in training_modes(module).items()}
    for path, training in modes.items():
        yield Leaf(f"{name}.{qualified(path, 'training')}", training, "mode")
    for entry in registered(module):
        kind: Kind = "parameter" if entry.kind == "parameter" else "buffer"
        yield Leaf(
            f"{name}.{plain_name(entry.names[0])}", shards.get(entry.tensor, entry.tensor), kind
        )
    for path, layer in module.named_modules():
        if torch_modules.is_quantized_layer(layer):
            for key, value in torch_modules.packed_attributes(layer).items():
                where = f"{name}.{qualified(plain_name(path), key)}"
                yield from _leaves(where, value, "parameter", {})


def _of_optimizer(name: str, optimizer: Optimizer, names: Mapping[Tensor, str]) -> Iterator[Leaf]:
    for number, group in enumerate(optimizer.param_groups):
        settings = {key: setting for key, setting in group.items() if key != "params"}
        yield from _leaves(f"{name}.param_groups[{number}]", settings, "setting", {})
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for index, parameter in enumerate(parameters):
        for key, state in optimizer.state.get(parameter, {}).items():
            where = f"{name}.state[{names.get(parameter, index)!r}][{key!r}]"
            for leaf in _leaves(where, state, "step" if key == "step" else "state", {}):
                yield leaf._replace(parameter=parameter)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold this rank's elements of any kind of tensor."""
    if is_dtensor(tensor := autograd.wait(tensor)):
        return plain_parts(torch_tensors.local_tensor(tensor))
    if is_plain(tensor):
        describe(tensor)  # Refuses one whose storage has gone.
        return [tensor.detach().as_subclass(Tensor)]
    if tensor.is_meta or nn.parameter.is_lazy(tensor):
        return []
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    if tensor.is_mkldnn:
        return [tensor.detach().to_dense()]
    if tensor.layout is not torch.strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    flatten = getattr(tensor, "__tensor_flatten__", None)
    held = [getattr(tensor, name) for name in flatten()[0]] if flatten else vars(tensor).values()
    if not (inner := [each for each in held if isinstance(each, Tensor)]):
        raise TypeError(f"a {type(tensor).__name__} does not show the tensors that hold its values")
    return [part for each in inner for part in plain_parts(each)]


def extremes(tensor: Tensor) -> Iterator[Tensor]:
    """The least and the greatest element. They keep a NaN, and need no mask of the whole tensor."""
    for part in plain_parts(tensor):
        if part.is_complex():
            part = torch.view_as_real(part.resolve_conj())
        if part.is_floating_point() and part.numel():
            yield from torch.aminmax(part.float() if part.itemsize == 1 else part)


def read_back(lists: Sequence[Sequence[Tensor]]) -> list[list[Any]]:
    """The numbers in each list of small, flat tensors. It waits only once for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor in itertools.chain(*lists):
        by_device.setdefault(tensor.device, []).append(tensor)
    numbers = {device: iter(torch.hstack(each).tolist()) for device, each in by_device.items()}
    return [[next(numbers[t.device]) for t in each for _ in range(t.numel())] for each in lists]
