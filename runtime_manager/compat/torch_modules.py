"""What is private to torch in modules, TorchScript, subclasses, DDP and FSDP. Each has a test."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runtime_manager.compat.torch_api import ignored_by_ddp, is_dtensor, is_scripted, swap_contents

EXTRA_STATE_KEY = nn.modules.module._EXTRA_STATE_KEY_SUFFIX

CHECKPOINT_WRAPPED = "_checkpoint_wrapped_module"  # The child of torch's `checkpoint_wrapper`.

_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


# State dicts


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


# TorchScript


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


def graph_constants(module: Any) -> Iterator[Any]:
    """Yield the tensors, objects and flags that tracing or freezing has built into `forward`."""
    if module._c._has_method("forward"):
        graph = module.inlined_graph  # Its nodes are valid only while it is held.
        for node in graph.findAllNodes("prim::Constant"):
            if node.output().type().kind() in ("TensorType", "ClassType", "BoolType"):
                yield node.output().toIValue()


# Tensors


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, outside autograd; any other tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def sharded_dims(layout: Any) -> list[int]:
    """The dimensions of a DTensor's mesh along which ranks hold different elements.

    It takes a `hidden_layout` too. `is_shard` would miss the placement of a tensor that is cut
    twice, which newer versions of torch do not derive from `Shard`.
    """
    return [
        dim
        for dim, placement in enumerate(layout.placements)
        if not (placement.is_replicate() or placement.is_partial())
        and layout.device_mesh.size(dim) > 1
    ]


def summed(tensor: Any) -> Tensor:
    """Add up a DTensor of which ranks hold terms, which is collective. Return any other as is."""
    if not (is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements)):
        return cast(Tensor, tensor)
    return cast(Tensor, tensor.detach().redistribute(placements=placements_without_sums(tensor)))


def placements_without_sums(tensor: Any) -> list[Any]:
    from torch.distributed.tensor import Replicate

    return [Replicate() if each.is_partial() else each for each in tensor.placements]


def swap_data(tensor: Any, other: Any) -> None:
    """`swap_contents`, for two DTensors of one layout too."""
    swap_contents(tensor, other)
    if is_dtensor(tensor):
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor


def is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a subclass with no memory of its own, whose values are in its attributes."""
    if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__:
        return False
    try:
        with torch._C.DisableTorchFunctionSubclass():
            return not tensor.untyped_storage().data_ptr()
    except RuntimeError:  # "invalid python storage"
        return True


# DDP


def flatten_as_ddp(tensor: Tensor) -> None:
    """Do to a tensor what DDP does before it broadcasts, which a subclass may not support."""
    torch._utils._flatten_dense_tensors([tensor.detach()] * 2)


@contextlib.contextmanager
def hidden_from_ddp(module: nn.Module, names: Collection[str]) -> Iterator[None]:
    """Make a DDP that is constructed in the block leave these parameters and buffers alone."""
    with contextlib.ExitStack() as undo:
        if names:
            if hasattr(module, _IGNORED_BY_DDP):
                undo.callback(setattr, module, _IGNORED_BY_DDP, getattr(module, _IGNORED_BY_DDP))
            else:
                undo.callback(delattr, module, _IGNORED_BY_DDP)
            setattr(module, _IGNORED_BY_DDP, sorted({*ignored_by_ddp(module), *names}))
        yield


def ddp_parameters(ddp: Any) -> list[Tensor]:
    """The parameters that DDP averages, even those that have since left the module."""
    return list(ddp._module_parameters)


def is_marked_as_ignored(value: object) -> bool:
    """Whether this is a tensor that torch's own helper has told DDP to leave to each rank."""
    return bool(isinstance(value, Tensor) and getattr(value, "_ddp_ignored", False))


def hidden_layout(parameter: Tensor) -> Any:
    """The mesh and placements of a DTensor that DDP has replaced with its local part; else None."""
    return getattr(parameter, "_st_info", None)


def unlist_comm_hook(ddp: Any) -> None:
    """Keep DDP's latest hook out of its pickles. Its reducer still calls the hook."""
    ddp._comm_hooks.pop()


def free_group_after_reducer(attributes: dict[str, Any]) -> None:
    """If these are a DDP module's attributes, make its group's Python object outlive its reducer.

    Freeing a gloo group joins its threads, which need the GIL to let go of their last work. The
    Python object releases the GIL for that. The reducer does not, and as the last owner deadlocks.
    """
    for name in ("reducer", "logger"):  # The logger owns the reducer too.
        if type(owner := attributes.get(name)) in (dist.Reducer, dist.Logger):
            weakref.finalize(owner, lambda group: None, attributes.get("process_group"))


def before_buffer_broadcast(ddp: Any, callback: Callable[[], None]) -> None:
    """Call `callback` whenever DDP is about to broadcast its buffers, on a joined rank too."""
    ddp._default_broadcast_coalesced = _BufferBroadcast(ddp, callback)


class _BufferBroadcast:
    def __init__(self, ddp: Any, callback: Callable[[], None]) -> None:
        self._ddp = weakref.ref(ddp)
        self._method = type(ddp)._default_broadcast_coalesced
        self._callback = torch.compiler.disable(callback)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._callback()
        self._method(self._ddp(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self._method, self._ddp())  # A copy loads with torch alone.


# FSDP


def fsdp_units(module: nn.Module) -> list[Any]:
    """The submodules that `fully_shard` was applied to, found without importing it."""
    package = sys.modules.get("torch.distributed.fsdp")
    return [m for m in module.modules() if isinstance(m, package.FSDPModule)] if package else []


def is_fsdp1(module: nn.Module) -> bool:
    package = sys.modules.get("torch.distributed.fsdp")
    return package is not None and isinstance(module, package.FullyShardedDataParallel)


def fsdp_shards() -> dict[Tensor, Tensor]:
    """For each whole copy of a parameter that FSDP has made in this process, the real parameter."""
    package = sys.modules.get("torch.distributed._composable_state")
    known = list(package._module_state_mapping) if package else []
    return {
        stand_in: parameter.sharded_param
        for group in _groups_of(unit for unit in known if hasattr(type(unit), "_get_fsdp_state"))
        for parameter in group.fsdp_params
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(parameter, name, None)) is not None
    }


def _fsdp_parameter_groups(module: nn.Module) -> list[Any]:
    return _groups_of(fsdp_units(module))


def _groups_of(units: Iterable[Any]) -> list[Any]:
    groups: list[Any] = []
    for state in (unit._get_fsdp_state() for unit in units):
        several = getattr(state, "_fsdp_param_groups", None)  # An older torch has one or None.
        groups += [state._fsdp_param_group] if several is None else several
    return list(dict.fromkeys(filter(None, groups)))


def fsdp_meshes(module: nn.Module) -> list[Any]:
    """The meshes over which FSDP averages the module's gradients."""
    meshes = (group.mesh_info.mesh for group in _fsdp_parameter_groups(module))
    return list({id(mesh): mesh for mesh in meshes}.values())


@contextlib.contextmanager
def fsdp_no_sync(module: nn.Module) -> Iterator[None]:
    """`set_requires_gradient_sync(False)` for a block. FSDP has no way to read that setting."""
    with contextlib.ExitStack() as restore:
        for group in _fsdp_parameter_groups(module):
            for name in ("reduce_grads", "all_reduce_grads"):
                restore.callback(setattr, group, name, getattr(group, name))
                setattr(group, name, False)
        yield


def before_fsdp_collectives(module: nn.Module, callback: Callable[[str, Any], None]) -> None:
    """Call `callback(name, process_group)` before each all-gather and reduce-scatter of a model.

    A collective that the user has replaced, or replaces later, is left alone.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives

    def announced(base: Any, name: str) -> Any:
        class Announced(base):  # type: ignore[misc]  # FSDP's setters ask for its own classes.
            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                if not torch.compiler.is_compiling():
                    callback(name, kwargs["group"])
                return super().__call__(*args, **kwargs)

        return Announced()

    for attribute, base, name in (
        ("_all_gather_comm", _fsdp_collectives.DefaultAllGather, "all-gather"),
        ("_reduce_scatter_comm", _fsdp_collectives.DefaultReduceScatter, "reduce-scatter"),
    ):
        replacement = announced(base, name)
        for group in _fsdp_parameter_groups(module):
            if type(getattr(group, attribute, None)) is base:
                setattr(group, attribute, replacement)
