"""torch's private API for modules, their state dicts and TorchScript."""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

EXTRA_STATE_KEY = nn.modules.module._EXTRA_STATE_KEY_SUFFIX
CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"  # The child of torch's `checkpoint_wrapper`.
_QUANTIZATION = frozenset(("scale", "zero_point", "output_scale", "output_zero_point", "weight"))


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside a `torch.compile` wrapper; None if `module` is not one."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and isinstance(module, frames.OptimizedModule):
        return cast(nn.Module, module._orig_mod)
    return None


def convert_tensors(module: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    """Like `Module.to_empty`, which FSDP follows, but free to leave some tensors as they are."""
    module._apply(convert)


def unsaved(module: nn.Module) -> set[int]:
    """The ids of the buffers that its state dict leaves out, under all their names."""
    saved, others = set[int](), set[int]()
    for layer in module.modules():
        for name, each in layer.named_buffers(recurse=False, remove_duplicate=False):
            (others if name in layer._non_persistent_buffers_set else saved).add(id(each))
    return others - saved


def set_parameters(layer: nn.Module, tensors: dict[str, Any]) -> None:
    """Assigning them would refuse any that is computed from a parameter."""
    layer._parameters.update(tensors)


def replace_method(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    """For this object alone, with the same signature. `around` gets the method first."""
    method = getattr(module, name)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    setattr(module, name, call)


def is_scripted(module: nn.Module) -> bool:
    """TorchScript is being removed."""
    return isinstance(module, getattr(sys.modules.get("torch.jit"), "ScriptModule", ()))


def overrides(module: nn.Module, method: str) -> bool:
    """Whether the class has its own version of a method of `nn.Module`."""
    return getattr(type(module), method) is not getattr(nn.Module, method)


def saves_own_keys(module: nn.Module) -> bool:
    """Whether the module writes its part of a state dict itself, as quantized layers do."""
    return overrides(module, "_save_to_state_dict")


def changes_state_dict(module: nn.Module) -> bool:
    """Whether the module may put more than its parameters and buffers into a state dict."""
    if overrides(module, "get_extra_state") or overrides(module, "state_dict"):
        return True
    return saves_own_keys(module) or bool(module._state_dict_hooks)


def loads_own_keys(module: nn.Module) -> bool:
    """Whether the module may read any key under its prefix from a state dict."""
    if overrides(module, "_load_from_state_dict") or overrides(module, "load_state_dict"):
        return True
    return bool(module._load_state_dict_pre_hooks)


def copy_versions(source: Any, target: Any, rename: Callable[[str], str]) -> None:
    """Give a state dict another's layer versions, without which some layers read an old format."""
    target._metadata = {rename(path): v for path, v in getattr(source, "_metadata", {}).items()}


def is_state_dict(value: object) -> bool:
    """Whether a module's `state_dict` has made this mapping, or the one that it is a copy of."""
    return type(value) is collections.OrderedDict and hasattr(value, "_metadata")


def is_initialised(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def attributes_of(module: Any) -> dict[str, Any]:
    """`vars(module)`, for a TorchScript module too, which keeps its attributes in C++."""
    if is_scripted(module):
        return dict(torch._C._jit_debug_module_iterators(module._c)["named_attributes"])  # type: ignore[attr-defined]
    return dict(vars(module))


def is_quantized_layer(module: Any) -> bool:
    """Whether the module is, derives from or was compiled from one of torch's quantized layers."""
    if is_scripted(module):
        return ".torch.ao.nn." in module._c.qualified_name
    return any(kind.__module__.startswith("torch.ao.nn.") for kind in type(module).__mro__)


def is_script_object(value: object) -> bool:
    """Whether this is an instance of a C++ class, such as a quantized layer's packed weight."""
    return type(value) is getattr(torch, "ScriptObject", None)


def packed_attributes(module: nn.Module) -> dict[str, Any]:
    """The C++ objects and the scales that take the place of a quantized layer's parameters."""
    names = _QUANTIZATION if is_quantized_layer(module) else ()
    found = {
        name: value
        for name, value in attributes_of(module).items()
        if name in names or is_script_object(value)
    }
    if found:  # TorchScript lists these among its attributes.
        for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers("", False)):
            found.pop(name, None)
    return found


def script_state(value: Any) -> Any:
    """What pickle would save of an instance of a C++ class; None if it cannot be pickled."""
    return value.__getstate__()[0] if value._has_method("__getstate__") else None


def graph_constants(module: Any) -> Iterator[Any]:
    """Yield the tensors, objects and flags that tracing or freezing has built into `forward`."""
    if module._c._has_method("forward"):
        graph = module.inlined_graph  # Its nodes are valid only while it is held.
        for node in graph.findAllNodes("prim::Constant"):
            if node.output().type().kind() in ("TensorType", "ClassType", "BoolType"):
                yield node.output().toIValue()
        yield from (node.t("value") for node in graph.findAllNodes("prim::ConstantMKLDNNTensor"))
