"""The opening that `place_module` and `wrap_fsdp` share: who is on meta, and what to fill."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import nn

from runtime_manager.comm import Lockstep
from runtime_manager.compat.torch_modules import is_scripted
from runtime_manager.errors import PlacementError, list_names
from runtime_manager.modules.initialise import Init, initialise
from runtime_manager.state.inventory import (
    ModuleTensor,
    refuse_unfillable,
    refuse_unplaceable,
    survey,
)


@dataclass(frozen=True)
class Source:
    """The rank whose values all get, and the plain attributes that some rank has on meta."""

    rank: int
    is_here: bool
    any_meta: bool
    attributes: frozenset[str]
    on_accelerator: frozenset[str]
    allow_dtensors: bool

    @classmethod
    def agree(
        cls,
        call: Lockstep,
        module: object,
        src: int,
        init: object,
        allow_dtensors: bool = False,
    ) -> Source:
        """Check the arguments, and combine what every rank holds."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
        if init is not None and not callable(init):
            raise TypeError(f"init must be a function that fills the module, not {init!r}.")
        entries = survey(module)
        refuse_unplaceable((entry for entry in entries if entry.is_registered), allow_dtensors)
        plain = [e for e in entries if not e.is_registered and not e.tensor.is_cpu]
        src = call.comm.require_rank("src", src)
        call.require_same("src", f"src={src}")
        on_meta = any(entry.tensor.is_meta for entry in entries)
        types = {entry.name: entry.tensor.device.type for entry in plain}
        metas, all_types = zip(*call.all_gather((on_meta, types)), strict=True)
        return cls(
            src,
            src == call.comm.rank,
            any(metas),
            frozenset(n for theirs in all_types for n, kind in theirs.items() if kind == "meta"),
            frozenset(n for n, kind in all_types[src].items() if kind != "meta"),
            allow_dtensors,
        )

    def tensors(self, module: nn.Module, init: Init | None) -> list[ModuleTensor]:
        """Return all that is to be filled, or raise if it cannot be. Changes nothing."""
        entries = survey(module, self.attributes)
        refuse_unfillable(entries, self.allow_dtensors)
        for submodule in module.modules():
            scripted = is_scripted(submodule)
            if scripted and any(entry.tensor.is_meta for entry in survey(submodule)):
                raise PlacementError(
                    "A TorchScript module cannot leave meta in place. Script it after this call."
                )
        if init is None and (empty := self._lacks(entries)):
            raise PlacementError(
                f"src has no values to send for {list_names(empty)}, which it holds on meta. "
                "Build or load the module off meta on that rank, or pass init=, a function "
                "that fills it there."
            )
        return entries

    def fill(
        self, module: nn.Module, entries: list[ModuleTensor], init: Init | None, undo: ExitStack
    ) -> list[ModuleTensor]:
        """Run `init` if this rank is the source and on meta. Return the tensors after it."""
        if init is None or not self._lacks(entries):
            return entries
        return initialise(module, init, self.attributes, undo)

    def device_for(self, entry: ModuleTensor, device: torch.device) -> torch.device:
        """Return `device`, or the CPU for a plain attribute that `Module.to` would leave there."""
        moves = entry.is_registered or entry.name in self.on_accelerator
        return device if moves else torch.device("cpu")

    def _lacks(self, entries: list[ModuleTensor]) -> list[str]:
        return [entry.name for entry in entries if self.is_here and entry.tensor.is_meta]
