"""A model under DDP: which of its optimizer steps must leave the replicas equal."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Mapping

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_autograd import after_backward, in_backward, is_capturing
from runtime_manager.errors import list_names
from runtime_manager.state.inventory import registered
from runtime_manager.step.models import WrappedModel, tell_of_compiled_step
from runtime_manager.step.reducer import Reducer, Source

_CAUSES = {
    "unwrapped": (
        "An optimizer stepped on gradients that DDP had not averaged, most likely after a forward "
        "through the unwrapped module. Call the model that wrap_ddp returned."
    ),
    "accumulate": (
        "An optimizer stepped before the loop over accumulate had ended, as after a `break`, and "
        "so before the gradients were averaged. Use `continue` in its place, and step after the "
        "loop."
    ),
    "no_sync": (
        "An optimizer stepped on gradients from under no_sync, and training went on although the "
        "weights were not averaged. Run the last backward of each step outside no_sync, also at "
        "the end of an epoch."
    ),
}

# By the module, since a user who drops the wrapper and trains the module needs the check most.
_of_module: weakref.WeakKeyDictionary[nn.Module, DdpModel] = weakref.WeakKeyDictionary()


def follow(call: Lockstep, ddp: DistributedDataParallel, may_differ: Callable[[], bool]) -> None:
    """Begin to follow a new wrapper. `may_differ` tells if its hook may leave ranks unequal."""
    if (earlier := _of_module.pop(ddp.module, None)) is not None:
        earlier.forget()
    _of_module[ddp.module] = DdpModel(call, ddp, may_differ)


def reducer_of(ddp: DistributedDataParallel) -> Reducer | None:
    model = _of_module.get(ddp.module)
    return model.reducer if model and model.is_running and model.reducer.ddp() is ddp else None


class DdpModel(WrappedModel):
    def __init__(
        self, call: Lockstep, ddp: DistributedDataParallel, may_differ: Callable[[], bool]
    ) -> None:
        ignored = torch_ddp.ignored_by_ddp(ddp.module)
        own = [e for e in registered(ddp.module) if not ignored.isdisjoint(e.names)]
        super().__init__(call, ddp.module, own)
        self.reducer = Reducer(self.comm, ddp, self.parameters(), self)
        self._hook_may_differ = may_differ
        self._steps_in_backward = self._has_searched = False
        self._source: Source = "averaged"  # Of the present step.
        self._cause = ""  # For the latest step that was not averaged.
        self._trainers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._compiled: weakref.ref[Optimizer] | None = None  # One that may have stepped unseen.

    def _may_differ(self) -> bool:
        """Whether even the wrapper's own averaging may leave the replicas apart."""
        ddp = self.reducer.ddp()
        return self._hook_may_differ() or (ddp is not None and torch_ddp.ddp_may_join(ddp))

    def after_compiled_step(self, optimizer: Optimizer) -> None:
        if self._compiled is None or self._held_by(optimizer):
            self._compiled = weakref.ref(optimizer)

    def before_pass(self, is_export: bool = False) -> None:
        """A compiled step is noted only now, since nothing of ours runs within it."""
        tell_of_compiled_step()
        reference, self._compiled = self._compiled, None
        if reference is None or (optimizer := reference()) is None:
            return
        before = dict(self._versions)
        self._note_versions(self.replicated())
        if self._versions == before or not self.reducer.has_new_gradients:
            return
        self._take_gradients()
        is_known = bool(self._held_by(optimizer))
        if is_known and self._source == "averaged":
            self._trainers.add(optimizer)
        # Between steps the weights may differ on purpose, as by noise, so that takes a cause.
        if (self._cause or self._source != "averaged") and not is_capturing():
            adapts = is_export or (is_known and self._only_adapts(optimizer))
            note = functools.partial(self._note_step, self._source, adapts, is_taken=True)
            after_backward(note) if in_backward() else note()

    def after_averaging(self) -> None:
        self._stepping.clear()
        if self.comm.is_checked and not is_capturing():
            self._replicas.after_averaging()
            if self._steps_in_backward:  # Only now are all parameters at the same step.
                self._steps_in_backward = False
                self._replicas.before_step(is_local=self._may_differ(), lengthens_run=False)

    def before_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        if not any(each.grad is not None for each in held.values()):
            return
        if self.reducer.in_backward:
            self._steps_in_backward = True
            return
        self.require_finished()
        if self._begins_step(held):
            self._take_gradients()
            self._note_step(self._source, only_adapts=self._only_adapts(optimizer))
        if self._source == "averaged":
            self._trainers.add(optimizer)

    def _take_gradients(self) -> None:
        self._source = self.reducer.take_gradients()
        if not (self._source == "no_sync" and self._cause):  # That one is the least sure.
            self._cause = _CAUSES.get(self._source, self._cause)

    def _note_step(self, source: Source, only_adapts: bool, is_taken: bool = False) -> None:
        if self.reducer.ddp() is None and self.reducer.averagings:
            is_local = True  # The user has finished with the wrapper.
        else:
            is_local = source == "no_sync" or (source == "averaged" and self._may_differ())
        in_run = not (is_local or source == "averaged" or only_adapts)
        self._replicas.before_step(is_local=is_local, lengthens_run=in_run, is_taken=is_taken)

    def _only_adapts(self, optimizer: Optimizer) -> bool:
        """Whether another optimizer trains the model, as the outer one does in meta-learning."""
        if self._source != "unwrapped":
            return False
        if not (self._trainers or self._has_searched) and self._replicas.is_at_end_of_run:
            self._has_searched = True  # That one may be yet to take its first step.
            ids = set(map(id, self._held_by(optimizer).values()))
            for other in gc.get_objects():
                if issubclass(type(other), Optimizer) and other is not optimizer:
                    groups = vars(other).get("param_groups", ())
                    if any(id(each) in ids for group in groups for each in group["params"]):
                        self._trainers.add(other)
        return bool(self._trainers) and optimizer not in self._trainers

    def require_finished(self) -> None:
        self.reducer.require_finished()

    def require_sound(self) -> None:
        self.before_pass(is_export=True)
        super().require_sound()

    def _at_backward(self) -> Mapping[str, int]:
        return self.reducer.versions

    def _has_trained(self) -> bool:
        # Updates by hand are not seen, and after `no_sync` they may have been local steps.
        by_hand = self.reducer.has_run and not (self.reducer.has_held_back or self._may_differ())
        return super()._has_trained() or by_hand

    def explain(self, names: list[str]) -> str:
        named = self.parameters()
        if new := [n for n in names if n in named and not self.reducer.averages(n, named[n])]:
            return (
                f"DDP does not average {list_names(new)}, which were added, replaced or converted "
                "after wrap_ddp, as by .double() or load_state_dict(assign=True). Call wrap_ddp "
                "again after such a change."
            )
        return self._cause
