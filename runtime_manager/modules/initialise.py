"""Run the user's `init` on a meta module, and prove that it filled every tensor.

New memory is filled with a marker first. Whatever still shows it afterwards was not written.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from runtime_manager.comm.tensors import CPU, byte_view
from runtime_manager.compat.torch_tensors import is_dtensor, local_tensor
from runtime_manager.errors import (
    CollectiveTimeoutError,
    MismatchError,
    PeerError,
    PlacementError,
    list_names,
)
from runtime_manager.modules.memory import relocate
from runtime_manager.state.inventory import ModuleTensor, describe, put_back, registered, survey

Init = Callable[[Any], object]

_ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty)
_SCAN_ELEMENTS = 2**20


def initialise(
    module: nn.Module, init: Init, lacking: set[str], attributes: Collection[str], undo: ExitStack
) -> list[ModuleTensor]:
    """Fill the `lacking` tensors, which are on meta, on the CPU. Return all the module's tensors.

    Values so depend neither on the device nor on a later cast. Closing `undo` returns to meta.
    """
    entries = survey(module, attributes)
    before = describe(entries)
    empty = [entry for entry in entries if entry.name in lacking]
    stored = {entry.name for entry in entries if entry.tensor.is_meta} - lacking
    relocate(empty, lambda entry: (_device_for(entry.tensor), entry.tensor.dtype), undo)
    for entry in empty:
        _mark(entry.tensor)

    undo.callback(put_back, module, entries)
    try:
        with _MarkNewMemory(), torch.no_grad():
            init(module)
    except (MismatchError, PeerError, CollectiveTimeoutError):
        raise
    except Exception as error:
        raise PlacementError(f"init raised {type(error).__name__}: {error}") from error
    _adopt_replacements(module, entries)

    entries = survey(module, attributes)
    after = describe(entries)
    for name in sorted(before.keys() | after.keys()):
        if before.get(name) != after.get(name):
            raise _changed(name, before.get(name, "absent"), after.get(name, "absent"))
    names = {entry.name for entry in empty if entry.kind != "derived"}
    unfilled = [
        entry.name
        for entry in entries
        if entry.name not in stored
        if entry.tensor.is_meta or (entry.name in names and _is_unfilled(entry))
    ]
    if unfilled:
        raise PlacementError(
            f"init left {list_names(unfilled)} unfilled, in whole or in part. It must write every "
            "tensor that was on meta, buffers too: a state dict lacks the non-persistent ones."
        )
    return entries


def _device_for(tensor: Any) -> torch.device:
    """Only on its mesh's device does each part of a DTensor get random numbers of its own."""
    return torch.device(tensor.device_mesh.device_type) if is_dtensor(tensor) else CPU


def _changed(name: str, before: str, after: str) -> PlacementError:
    return PlacementError(
        f"init changed {name!r} from [{before}] to [{after}], which the other ranks cannot "
        "follow. Let init only fill values; build, cast and tie the module before this call."
    )


def _adopt_replacements(module: nn.Module, entries: list[ModuleTensor]) -> None:
    """Where init assigned a new tensor, take its values but keep the object that others hold."""
    present = {name: entry.tensor for entry in registered(module) for name in entry.names}
    taken: dict[int, ModuleTensor] = {}
    for entry in entries:
        found = [present[name] for name in entry.names if name in present]
        for tensor in found:
            if (other := taken.setdefault(id(tensor), entry)) is not entry:
                raise _changed(entry.name, "a tensor of its own", f"tied to {other.name}")
        new = [tensor for tensor in found if tensor is not entry.tensor]
        if not new:
            continue
        for tensor in new:
            if tensor.is_meta or tensor.shape != entry.tensor.shape:
                given = f"shape {list(tensor.shape)} on {tensor.device}"
                raise _changed(entry.name, f"shape {list(entry.tensor.shape)}", given)
            if tensor.is_complex() and not entry.tensor.is_complex():
                raise _changed(entry.name, "real", "complex")
        # `load_state_dict(assign=True)` gives each name of a tie its own, equal, tensor.
        written = new if len(new) == len(found) or _is_unfilled(entry) else found
        if not all(_same_values(written[0], tensor) for tensor in written[1:]):
            raise _changed(entry.name, f"tied as {' = '.join(entry.names)}", "different values")
        entry.tensor.detach().copy_(new[0].detach())
    put_back(module, entries)


def _same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(_bytes(first).cpu(), _bytes(second).cpu())


def _bytes(tensor: Tensor) -> Tensor:
    return byte_view(local_tensor(tensor).detach().resolve_conj().resolve_neg().contiguous())


def _marker(dtype: torch.dtype) -> int:
    """All ones is a NaN in floats, which survives arithmetic; in integers it is a common -1."""
    return 0xFF if dtype.is_floating_point or dtype.is_complex else 0xA5


def _mark(tensor: Tensor) -> None:
    tensor = local_tensor(tensor)
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    whole.fill_(_marker(tensor.dtype))


def _is_unfilled(entry: ModuleTensor) -> bool:
    tensor, dtype = local_tensor(entry.tensor).detach(), entry.tensor.dtype
    if tensor.numel() == 0:
        return False
    inexact = dtype.is_floating_point or dtype.is_complex
    # Any value may be meant in one short integer, but hardly 8 bytes of the marker in a row.
    run = dtype.itemsize if inexact or dtype == torch.bool else min(8, tensor.nbytes)
    for part in tensor.reshape(-1).split(_SCAN_ELEMENTS):
        if inexact and not part.isnan().any():
            continue
        if inexact and entry.kind == "parameter":  # A buffer may hold a NaN of the user's own.
            return True
        marked = _bytes(part) == _marker(dtype)
        if len(marked) >= run and marked.unfold(0, run, dtype.itemsize).all(1).any():
            return True
    return False


class _MarkNewMemory(TorchFunctionMode):
    """Marks what init allocates itself, as it does if it calls `Module.to_empty`."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        fresh = func in _ALLOCATORS and "out" not in (kwargs or {})
        if fresh and result.layout == torch.strided and not result.is_meta:
            _mark(result)
        return result
