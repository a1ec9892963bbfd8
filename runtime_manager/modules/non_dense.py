"""State that is neither a dense tensor's memory nor in a state dict.

That is the contents of sparse and quantized tensors, the attributes of tensor subclasses, and what
quantized layers and TorchScript modules hold without saving it.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from runtime_manager import nested
from runtime_manager.comm.tensors import dtype_name
from runtime_manager.compat import torch_modules, torch_tensors
from runtime_manager.compat.torch_modules import is_scripted
from runtime_manager.compat.torch_tensors import is_dtensor, swap_contents
from runtime_manager.state.fingerprints import describe_values, digest
from runtime_manager.state.inventory import ModuleTensor, qualified
from runtime_manager.state.leaves import leaves_of

# torch's quantized activations leave these out of their state dicts.
_DATA = (Tensor, np.ndarray, numbers.Number, str, torch.dtype, type(None))


def is_non_dense(tensor: Tensor) -> bool:
    """Whether the tensor has no dense memory to overwrite, and can be filled here."""
    if tensor.is_meta or tensor.is_nested or is_dtensor(tensor):
        return False
    if torch_tensors.is_wrapper(tensor):
        return any(isinstance(value, Tensor) for value in _subclass_attributes(tensor).values())
    return _is_sparse_or_quantized(tensor)


def holders(module: nn.Module, entries: Iterable[ModuleTensor]) -> dict[str, Tensor | nn.Module]:
    """Return, by name, the tensors among `entries` and the submodules that have such state."""
    found: dict[str, Tensor | nn.Module] = {}
    for entry in entries:
        tensor = entry.tensor
        subclass = type(tensor) not in (Tensor, nn.Parameter) and not is_dtensor(tensor)
        if subclass or _is_sparse_or_quantized(tensor):
            found[entry.name] = tensor
    for path, submodule in module.named_modules():
        if _unsaved_attributes(submodule):
            found[path] = submodule
    return found


def describe(holder: Tensor | nn.Module) -> str:
    """What must agree between ranks, for `write` to work."""
    if isinstance(holder, nn.Module):
        return f"a module that holds {', '.join(sorted(_unsaved_attributes(holder)))}"
    shape = f"{dtype_name(holder.dtype)}{list(holder.shape)}"
    return f"{type(holder).__name__} {shape} in {holder.layout}"


def read(holder: Tensor | nn.Module) -> Tensor | dict[str, Any]:
    if isinstance(holder, nn.Module):
        return _unsaved_attributes(holder)
    if _is_sparse_or_quantized(holder):
        return holder.detach().cpu()
    return {
        name: value.detach().cpu() if isinstance(value, Tensor) else value
        for name, value in _subclass_attributes(holder).items()
    }


def write(holder: Tensor | nn.Module, state: Tensor | Mapping[str, Any]) -> None:
    """Give `holder` what `read` returned for its counterpart on another rank."""
    if isinstance(state, Tensor):
        assert isinstance(holder, Tensor)
        # Not `copy_`: the number of elements that a sparse tensor stores may differ.
        swap_contents(holder, state.to(holder.device).requires_grad_(holder.requires_grad))
        return
    for name, value in state.items():
        if isinstance(value, Tensor) and isinstance(holder, Tensor):
            old = getattr(holder, name, None)
            value = value.to(
                (old if isinstance(old, Tensor) and not old.is_meta else holder).device
            )
        setattr(holder, name, value)


def describe_graphs(module: nn.Module, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield a digest of each traced graph's constants, which can be compared but not set.

    Tracing makes a constant of a training mode, and freezing of the weights too. The code is left
    out, since in a healthy job it may name the rank's device, or the length of its own example.
    """
    if is_scripted(module):  # Its graph holds those of its children.
        yield qualified(path, "forward"), _describe_constants(torch_modules.graph_constants(module))
        return
    if isinstance(module, fx.GraphModule):
        arguments = (a for node in module.graph.nodes for a in (*node.args, *node.kwargs.values()))
        flags = (argument for argument in arguments if isinstance(argument, bool))
        yield qualified(path, "forward"), _describe_constants(flags)
    for name, child in module.named_children():
        yield from describe_graphs(child, qualified(path, name))


def _describe_constants(constants: Iterable[Any]) -> str:
    leaves = leaves_of({"constants": _unpacked([*constants])})
    text = digest(describe_values([leaf.value for leaf in leaves]))
    return f"graph constants {text[:8]} (trace or freeze it after this call)"


def _unpacked(value: Any) -> Any:
    """With the state of each C++ object, such as a packed weight, in that object's place."""
    if torch_modules.is_script_object(value):
        return _unpacked(value.__getstate__())
    return list(map(_unpacked, value)) if isinstance(value, (list, tuple)) else value


def _is_sparse_or_quantized(tensor: Tensor) -> bool:
    return tensor.is_quantized or (tensor.layout is not torch.strided and not tensor.is_mkldnn)


def _subclass_attributes(tensor: Tensor) -> dict[str, Any]:
    """The attributes, such as a scale, that give a subclass's data its meaning."""
    attributes = dict(vars(tensor))
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # They may be in `__slots__`.
        attributes.update((name, getattr(tensor, name)) for name in flatten()[0])
    return {n: v for n, v in attributes.items() if _is_data(v)}


def _is_data(value: object) -> bool:
    """Not a function, a module or an optimizer, which belong to this rank."""
    parts = value, *nested.parts(value)
    return all(isinstance(part, _DATA) or nested.children(part) for part in parts)


def _unsaved_attributes(module: nn.Module) -> dict[str, Any]:
    if torch_modules.saves_own_keys(module) and not is_scripted(module):
        return {}
    return torch_modules.packed_attributes(module)
