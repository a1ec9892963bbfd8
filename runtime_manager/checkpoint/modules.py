"""A module's state in a checkpoint, under the keys that it would have with no wrappers."""

from __future__ import annotations

import gc
import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from runtime_manager.checkpoint.memory import is_stored_as_tensor
from runtime_manager.checkpoint.records import Saved, StoredTensor, require_shape
from runtime_manager.compat import torch_modules
from runtime_manager.errors import CheckpointError, list_names
from runtime_manager.state import wrappers
from runtime_manager.step.models import running

logger = logging.getLogger("runtime_manager")


def state_of(module: nn.Module) -> dict[str, Any]:
    """The state dict, without the wrappers' prefixes."""
    state, plain_name = _state_dict(module), wrappers.prefix_remover(module)
    renamed = OrderedDict((plain_name(key), value) for key, value in state.items())
    torch_modules.copy_versions(state, renamed, plain_name)
    return renamed


def outline_of(state: dict[str, Any]) -> dict[str, str]:
    """What all ranks' state dicts must have in common."""
    return {
        key: f"{value.dtype} {list(value.shape)}" if _has_fixed_shape(key, value) else "present"
        for key, value in state.items()
    }


def _state_dict(module: nn.Module) -> dict[str, Any]:
    wrappers.refuse_unsupported(module)
    state = module.state_dict()
    for key, value in state.items():
        if isinstance(value, Tensor) and value.is_meta:
            raise ValueError(f"{key!r} is on meta. Call place_module or wrap_fsdp first")
    return state


def _has_fixed_shape(key: str, value: object) -> bool:
    is_extra = key.endswith(torch_modules.EXTRA_STATE_KEY)
    return isinstance(value, Tensor) and not (is_extra or nn.parameter.is_lazy(value))


def in_process() -> list[nn.Module]:
    """Every module that is inside no other. The search takes a fraction of a second."""
    found = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    found += filter(None, (model.module() for model in running()))  # `gc.freeze` hides objects.
    whole = {id(each): each for each in found if torch_modules.is_initialised(each)}
    inner = {id(child) for each in whole.values() for child in each.children()}
    return [each for key, each in whole.items() if key not in inner]


def plan_load(
    name: str, module: nn.Module, saved: Saved, strict: bool, apart: bool
) -> Callable[[], object]:
    """Check that `saved` fits. Return what loads it, once its targets have been read.

    The targets are the module's own tensors, unless they are to be read `apart`.
    """
    state, plain_name = _state_dict(module), wrappers.prefix_remover(module)
    keys = {plain_name(key): key for key in state}
    if not isinstance(saved.value, dict):
        raise CheckpointError(f"{name!r} is a module here, and was saved as something else.")
    resizable = _resizable_buffers(module)
    fixed = {key for key, each in state.items() if _has_fixed_shape(key, each)} - resizable
    reshaped = {
        plain: stored.shape
        for plain, key in keys.items()
        if key in fixed and isinstance(stored := saved.value.get(plain), StoredTensor | Tensor)
        if list(stored.shape) != list(state[key].shape)
    }
    faults = _unmatched(name, keys, saved.value)
    if strict and faults:
        raise CheckpointError(
            f"{', and '.join(faults)}. Build the module as it was when saved, or pass strict=False "
            "to load what fits."
        )
    for plain, shape in reshaped.items() if strict else ():
        require_shape(f"{name}.{plain}", shape, state[keys[plain]])
    if reshaped:
        faults.append(f"the shapes of {list_names([f'{name}.{k}' for k in reshaped], 20)} differ")
    for plain in [each for each in keys if each in reshaped or each not in saved.value]:
        del state[keys.pop(plain)]
    if faults and not keys:
        raise CheckpointError(f"nothing in the checkpoint fits {name!r}: {', and '.join(faults)}.")
    for plain, key in keys.items():
        present, stored = state[key], saved.value[plain]
        if key in fixed and is_stored_as_tensor(present) and not apart:
            saved.fill(stored, lambda *_, target=present: target)
            state[key] = present if isinstance(stored, StoredTensor) else stored
        else:
            state[key] = saved.copy_for(stored, present)

    def load() -> None:
        # Most tensors are in place by now, but hooks and extra state still need this call.
        module.load_state_dict(state, strict=False)
        if faults:
            logger.warning("load_checkpoint has left out what does not fit: %s.", "; ".join(faults))

    return load


def _unmatched(name: str, keys: dict[str, str], saved: dict[str, Any]) -> list[str]:
    return [
        f"{who} has {list_names([f'{name}.{key}' for key in extra], 20)}, which {other} lacks"
        for who, other, extra in (
            ("the module", "the checkpoint", [key for key in keys if key not in saved]),
            ("the checkpoint", "the module", [key for key in saved if key not in keys]),
        )
        if extra
    ]


def _resizable_buffers(module: nn.Module) -> set[str]:
    """Those of layers that load themselves, as quantization's observers do to change shape."""
    return {
        name
        for path, owner in module.named_modules(remove_duplicate=False)
        if torch_modules.overrides(owner, "_load_from_state_dict")
        and not type(owner).__module__.startswith("torch.nn.")
        for name, _ in owner.named_buffers(path, recurse=False)
    }
