"""A model under FSDP: which optimizers may step on its shards, and when."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager.comm import Lockstep, Signature
from runtime_manager.compat.torch_autograd import in_backward
from runtime_manager.errors import list_names
from runtime_manager.state.inventory import ModuleTensor
from runtime_manager.step.models import Held, WrappedModel, tell_of_compiled_step
from runtime_manager.step.order import require_same_steps
from runtime_manager.step.passes import Passes, Unit

_EXPORT = Signature("full_state_dict(the steps)")
_LEAVE_NO_SYNC = "Run the last backward of each step outside no_sync."
_RETURN_TENSORS = (
    "FSDP notices only a backward through a tensor that the model has returned, alone or in "
    "tuples, lists and dicts. Compute the loss from such a tensor."
)
_BROKEN = (
    "an optimizer steps on a model whose forward or backward a MismatchError has cut short, so its "
    "gradients are incomplete. Build the model again, and load a checkpoint."
)


class FsdpModel(WrappedModel):
    """A module that has just been sharded.

    Args:
        replaced: The parameters that the shards have taken the place of, by name.
        group_of, reshards: For `Passes`.
    """

    def __init__(
        self,
        call: Lockstep,
        module: nn.Module,
        ignored: Collection[ModuleTensor],
        group_of: Callable[[Any], Any],
        replaced: Mapping[str, Tensor],
        reshards: bool,
    ) -> None:
        super().__init__(call, module, ignored)
        self._replaced = weakref.WeakValueDictionary(replaced)
        self._passes = Passes(self, module, group_of, reshards)

    @property
    def is_in_pass(self) -> bool:
        return self._passes.is_in_pass

    def without_passes(self) -> AbstractContextManager[None]:
        return self._passes.suspended()

    def before_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        units = self._units_of(held)
        if units and self._passes.steps.is_broken:
            raise self.error(_BROKEN)
        if not in_backward():
            self._passes.settle(units)
            for unit in units:
                unit.group.reshard()  # Whole copies would miss this step.
            self._refuse_held_back(held, units)
        for unit in units:
            unit.copies.note_step()
        # Steps in a background thread would be counted at different moments on different ranks.
        if in_backward() or threading.get_ident() == self._passes.thread:
            self._count_step(optimizer, held)

    def after_compiled_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        self._refuse_held_back(held, self._units_of(held))

    def _units_of(self, held: Held) -> list[Unit]:
        return [unit for unit in self._passes.units if not held.keys().isdisjoint(unit.names)]

    def _refuse_held_back(self, held: Held, units: list[Unit]) -> None:
        if waiting := [name for unit in units for name in unit.held_back.names() if name in held]:
            is_intended = any(unit.held_back.is_intended for unit in units)
            raise self.error(
                f"an optimizer steps while FSDP holds back the gradients of {list_names(waiting)}, "
                f"so it does not see them. {_LEAVE_NO_SYNC if is_intended else _RETURN_TENSORS}"
            )

    def _count_step(self, optimizer: Optimizer, held: Held) -> None:
        stepping = {name: each for name, each in held.items() if each.grad is not None}
        added = [name for name, each in stepping.items() if self._is_replicated(name, each)]
        if len(added) < len(stepping):
            ids = set(map(id, held.values()))
            ours = (g for g in optimizer.param_groups if not ids.isdisjoint(map(id, g["params"])))
            rates = (group.get("lr") for group in ours)
            self._passes.steps.add(tuple(float(each) for each in rates if _is_on_host(each)))
        if added and self.comm.size > 1 and not in_backward() and self._begins_step(added):
            self._replicas.before_step(is_local=False, lengthens_run=True)

    def _find_held(self, ids: set[int]) -> Held:
        if old := [name for name, each in self._replaced.items() if id(each) in ids]:
            raise self.error(
                f"an optimizer holds {list_names(old)} as they were before wrap_fsdp, which has "
                "replaced them with shards, so it trains nothing. Make it after wrap_fsdp."
            )
        if copies := [name for unit in self._passes.units for name in unit.copies_among(ids)]:
            raise self.error(
                f"an optimizer holds FSDP's whole copies of {list_names(copies)}, and not their "
                "shards, so it does not train them. Make it before the first forward, or call "
                "reshard() on the model and each of its blocks first."
            )
        return super()._find_held(ids)

    def explain(self, names: list[str]) -> str:
        return "FSDP does not average what was added after wrap_fsdp. Add it before that call."

    def require_finished(self) -> None:
        self._passes.end_pass()
        tell_of_compiled_step()

    def require_sound(self) -> None:
        self._passes.steps.publish()
        self.comm.run("full_state_dict", require_same_steps, _EXPORT, [self._passes.steps])
        super().require_sound()


def _is_on_host(number: object) -> TypeGuard[float]:
    if isinstance(number, Tensor):
        return number.is_cpu and number.numel() == 1
    return isinstance(number, numbers.Real)
