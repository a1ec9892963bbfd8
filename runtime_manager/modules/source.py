"""What `place_module` and `wrap_fsdp` share: who is on meta, and what to fill."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import nn

from runtime_manager.comm import Lockstep
from runtime_manager.compat import transformers
from runtime_manager.compat.torch_modules import is_scripted
from runtime_manager.errors import PlacementError, list_names
from runtime_manager.modules.initialise import Init, initialise
from runtime_manager.modules.state import copying_state
from runtime_manager.state import inventory, modes
from runtime_manager.state.inventory import ModuleTensor, survey


class Weights(Protocol):
    """Stored values for the `names` of a module, which each rank reads for itself."""

    names: set[str]

    def untie(self, undo: ExitStack) -> None: ...

    def fill(self) -> None: ...


class Filling(NamedTuple):
    """The user's arguments that say where a module's values come from."""

    src: int
    init: Init | None
    weights: Callable[[Lockstep, nn.Module], Weights] | None


class Source:
    """The rank whose values a module gets. Making it checks the arguments, and is collective.

    Attributes:
        must_fill: Whether there are stored weights, or some rank has a tensor on meta.
    """

    def __init__(
        self,
        call: Lockstep,
        module: nn.Module,
        filling: Filling,
        allow_dtensors: bool = False,
    ) -> None:
        src, init, weights = filling
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, not a {type(module).__name__}.")
        if init is not None and not callable(init):
            raise TypeError(f"init must be a function that fills the module, not {init!r}.")
        entries = survey(module)
        inventory.refuse_unplaceable((e for e in entries if e.is_registered), allow_dtensors)
        plain = [e for e in entries if not e.is_registered and not e.tensor.is_cpu]
        self.rank = call.comm.require_rank("src", src)
        self.is_here = self.rank == call.comm.rank
        call.require_same("src and weights", f"src={self.rank}" + ", weights=..." * bool(weights))
        on_meta = any(entry.tensor.is_meta for entry in entries)
        types = {entry.name: entry.tensor.device.type for entry in plain}
        metas, all_types = zip(*call.all_gather((on_meta, types)), strict=True)
        self.must_fill = any(metas) or bool(weights)
        # The plain attributes that some rank has on meta, and those on the source's accelerator.
        self._attributes = {n for theirs in all_types for n in theirs if theirs[n] == "meta"}
        self._on_accelerator = {n for n, kind in all_types[self.rank].items() if kind != "meta"}
        self._call, self._module, self._init = call, module, init
        self._allow_dtensors = allow_dtensors
        self._weights = weights(call, module) if weights else None

    def tensors(self) -> list[ModuleTensor]:
        """Return all that is to be filled, or raise if it cannot be. Changes nothing."""
        entries = survey(self._module, self._attributes)
        inventory.refuse_unfillable(entries, self._allow_dtensors)
        for submodule in self._module.modules():
            scripted = is_scripted(submodule)
            if scripted and any(entry.tensor.is_meta for entry in survey(submodule)):
                raise PlacementError(
                    "A TorchScript module cannot leave meta in place. Script it after this call."
                )
        if self._init is None and (empty := self._lacks(entries)):
            if self._weights:
                raise PlacementError(
                    f"the stored weights lack {list_names(empty)}, which the module has on meta. "
                    "Check that they are of this model. For a new head, an adapter or a table that "
                    "the model computes, pass init=, a function that fills those. Buffers have "
                    "values under empty_parameters(), unless they are made from a parameter."
                )
            raise PlacementError(
                f"src has no values to send for {list_names(empty)}, which it holds on meta. "
                "Build or load the module off meta on that rank, or pass init=, a function "
                "that fills it there."
            )
        return entries

    @contextmanager
    def filling(
        self, entries: list[ModuleTensor]
    ) -> Iterator[tuple[list[ModuleTensor], ExitStack]]:
        """Run `init` if need be, and copy the source's state around a block that fills the tensors.

        The block gets the tensors as `init` left them, and a stack that is closed only on an error.
        """
        call, module = self._call, self._module
        # Tensors made in inference mode could never be trained.
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as undo:
            if self._weights:
                self._weights.untie(undo)
                entries = survey(module, self._attributes)
            if self._init is not None and (empty := self._lacks(entries)):
                entries = initialise(module, self._init, set(empty), self._attributes, undo)
            with copying_state(call, module, entries, self.rank):
                # Only here, since `init` and a module's `train` may each freeze parameters.
                undo.callback(modes.set_trainable, module, own := modes.trainable(module))
                modes.set_trainable(module, call.broadcast(own, self.rank))
                self._copy_generation_configs()
                yield entries, undo
                if self._weights:
                    self._weights.fill()
            undo.pop_all()

    def _copy_generation_configs(self) -> None:
        """A model that is built from its config has not read that file."""
        models = transformers.models_in(self._module)
        own = {path: x.generation_config for path, x in models.items() if x.can_generate()}
        for path, config in self._call.broadcast(own, self.rank).items():
            if not self.is_here:
                transformers.set_generation_config(models[path], config)

    def sent(self, entries: Iterable[ModuleTensor]) -> list[ModuleTensor]:
        """Those that get the source's values, since they are not stored."""
        stored = self._weights.names if self._weights else set()
        return [entry for entry in entries if stored.isdisjoint(entry.names)]

    def device_for(self, entry: ModuleTensor, device: torch.device) -> torch.device:
        """Return `device`, or the CPU for a plain attribute that `Module.to` would leave there."""
        moves = entry.is_registered or entry.name in self._on_accelerator
        return device if moves else torch.device("cpu")

    def _lacks(self, entries: list[ModuleTensor]) -> list[str]:
        return [entry.name for entry in self.sent(entries) if self.is_here and entry.tensor.is_meta]
