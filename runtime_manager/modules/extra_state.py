"""What a module's state dict holds besides its parameters and buffers.

That is `get_extra_state`, the packed weights and scales of quantized layers, and what hooks add.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from runtime_manager import nested
from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat import torch_modules
from runtime_manager.compat.torch_modules import EXTRA_STATE_KEY, overrides
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.errors import PlacementError, list_names
from runtime_manager.modules.non_dense import is_non_dense
from runtime_manager.state.inventory import qualified, registered


def declared_keys(module: nn.Module, method: str = "get_extra_state") -> list[str]:
    """Return the keys of the submodules that define `method`, without calling it."""
    named = module.named_modules(remove_duplicate=False)
    return [qualified(path, EXTRA_STATE_KEY) for path, owner in named if overrides(owner, method)]


def extra_state(module: nn.Module) -> dict[str, Any]:
    if not any(map(torch_modules.changes_state_dict, module.modules())):
        return {}
    entries = registered(module)
    names = {name for entry in entries for name in entry.names}
    storages = {entry.tensor.untyped_storage() for entry in entries if is_plain(entry.tensor)}

    def is_renamed(value: object) -> bool:
        """Whether this is a parameter or buffer, under a name that a hook gave it."""
        return isinstance(value, Tensor) and (
            is_dtensor(value) or (is_plain(value) and value.untyped_storage() in storages)
        )

    return {
        key: value
        for key, value in module.state_dict().items()
        if key.endswith(EXTRA_STATE_KEY) or not (key in names or is_renamed(value))
    }


def refuse_unloadable(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Refuse what differs from this module's own, and has no code that would load it.

    A tensor that a hook adds may be computed from the weights, so it is compared only after them.
    """
    if not state:
        return
    settable = set(declared_keys(module, "set_extra_state"))
    prefixes = tuple(
        qualified(path, "")
        for path, owner in module.named_modules(remove_duplicate=False)
        if torch_modules.loads_own_keys(owner)
    )
    unloadable = [
        key
        for key, value in state.items()
        if (key.endswith(EXTRA_STATE_KEY) or not isinstance(value, Tensor))
        and not (key in settable or key.startswith(prefixes))
    ]
    if unloadable:
        _require_equal(unloadable, module.state_dict(), state)


def load_extra_state(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Load `state` into a module whose parameters and buffers are filled already."""
    if not state:
        return
    own = module.state_dict()
    # `set_extra_state` may compute something from the new weights, so it is always called.
    changed = {
        key: value
        for key, value in state.items()
        if key.endswith(EXTRA_STATE_KEY)
        or not (is_dtensor(own.get(key, 0)) or (key in own and _equal(own[key], value)))
    }
    if not changed:
        return
    before = dict(own)
    # A loader may expect every key. Left out are those that a hook has rounded, and non-dense
    # tensors, which may have no `copy_`.
    for entry in registered(module):
        for name in own.keys() & entry.names:
            if getattr(own[name], "dtype", None) != entry.tensor.dtype or is_non_dense(
                entry.tensor
            ):
                del own[name]
    own.update(changed)
    lenient = "strict" in inspect.signature(module.load_state_dict).parameters
    try:
        result = module.load_state_dict(own, **({"strict": False} if lenient else {}))
    except Exception as error:
        raise PlacementError(
            f"loading src's {list_names(list(changed))} raised {type(error).__name__}: {error}"
        ) from error
    unread = getattr(result, "unexpected_keys", ())
    _require_equal([key for key in unread if key in changed], before, state)


def _require_equal(keys: list[str], own: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    if differing := [key for key in keys if not (key in own and _equal(own[key], state[key]))]:
        raise PlacementError(
            f"src has other values for {list_names(differing)}, which the module saves but cannot "
            "load. Define set_extra_state or a hook that loads them, or set them on every rank."
        )


def _equal(first: Any, second: Any, met: dict[tuple[int, int], Any] | None = None) -> bool:
    """Whether two values are known to be the same. `met` keeps it from going round a cycle."""
    if type(first) is not type(second):
        return False
    mine, theirs, met = nested.children(first), nested.children(second), met or {}
    if mine and theirs and mine[0] not in (nested.SET, nested.FIELDS):
        if (id(first), id(second)) in met:
            return True
        met[id(first), id(second)] = first, second
        left, right = (dict(zip(f[1] or count(), f[2], strict=False)) for f in (mine, theirs))
        return left.keys() == right.keys() and all(_equal(left[k], right[k], met) for k in left)
    try:
        if isinstance(first, Tensor):
            return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
        return pickle.dumps(first) == pickle.dumps(second) or bool(first == second)
    except Exception:  # Meta tensors, arrays and C++ objects have no plain answer.
        return False
