"""The private API of torch's DistributedDataParallel."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from runtime_manager.compat.torch_autograd import in_backward

_IGNORED_BY_DDP = "_ddp_params_and_buffers_to_ignore"


def ddp_averages_active_ranks(ddp: nn.Module) -> bool:
    """Whether `join(divide_by_initial_world_size=False)` is in force."""
    return not getattr(ddp, "_divide_by_initial_world_size", True)


def ddp_reduces_in_python(ddp: nn.Module) -> bool:
    """Whether compiled autograd reduces the gradients, which calls hooks another way."""
    return bool(getattr(ddp, "_use_python_reducer", False))


def ddp_may_join(ddp: Any) -> bool:
    """Whether the model has been given to a `Join`. torch does not tell when that block ends."""
    return bool(ddp._join_config.enable)


def ddp_is_unfinished(ddp: Any) -> bool:
    """Whether the reducer has had some of its gradients, and waits for the rest."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def ddp_has_hook(ddp: Any) -> bool:
    return "comm_hook" in ddp._get_ddp_logging_data()


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, _IGNORED_BY_DDP, ()))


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


def replace_group(ddp: Any, replacement: Callable[[Any], Any]) -> None:
    # A signal handler may get here within backward, whose thread holds the reducer's lock.
    if not in_backward() and (group := replacement(ddp.process_group)) is not ddp.process_group:
        ddp.process_group = group
        ddp.reducer._update_process_group(group)


def forget_backward(ddp: Any) -> None:
    """After an error in backward, the reducer's hooks fail any later one over its parameters."""
    ddp.reducer._reset_state()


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
