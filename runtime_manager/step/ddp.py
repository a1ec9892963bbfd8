"""Following DDP's step: which gradients it has averaged, and averaging those that it has not."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from runtime_manager.comm import Communicator, Lockstep, Signature
from runtime_manager.comm.communicator import EVERY_RANK
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.signature import Origin
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_autograd import EagerHook, after_backward, is_capturing
from runtime_manager.errors import list_names
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import registered
from runtime_manager.step.models import WrappedModel

_AVERAGING = Origin("averaging the gradients that DDP has left out")
_WHICH = Signature("backward()")

# By the module, since a user who drops the wrapper and trains the module needs the check most.
_of_module: weakref.WeakKeyDictionary[nn.Module, DdpModel] = weakref.WeakKeyDictionary()


def follow(call: Lockstep, ddp: DistributedDataParallel, may_differ: Callable[[], bool]) -> None:
    """Begin to follow a new wrapper. `may_differ` tells if its hook may leave ranks unequal."""
    if (earlier := _of_module.pop(ddp.module, None)) is not None:
        earlier.forget()
    _of_module[ddp.module] = DdpModel(call, ddp, may_differ)


def model_of(ddp: DistributedDataParallel) -> DdpModel | None:
    model = _of_module.get(ddp.module)
    return model if model is not None and model.is_running and model.wraps(ddp) else None


class DdpModel(WrappedModel):
    """Mirrors DDP's reducer, through hooks on the same nodes of the graph as its own.

    A forward outside `no_sync` makes the reducer expect a gradient for each of its parameters, and
    it has averaged them at the end of the backward that brings the last.

    Attributes:
        averagings: How many such backward passes there have been.
    """

    def __init__(
        self, call: Lockstep, ddp: DistributedDataParallel, may_differ: Callable[[], bool]
    ) -> None:
        plain_name, ignored = (
            wrappers.prefix_remover(ddp.module),
            torch_ddp.ignored_by_ddp(ddp.module),
        )
        own = [e for e in registered(ddp.module) if not ignored.isdisjoint(e.names)]
        names = [plain_name(name) for e in own if e.kind == "parameter" for name in e.names]
        super().__init__(call, ddp.module, names)
        self._ddp, self._may_differ = weakref.ref(ddp), may_differ
        known = set(map(id, torch_ddp.ddp_parameters(ddp)))
        named = {name: each for name, each in self.parameters().items() if id(each) in known}
        self._reduced = {name: each for name, each in named.items() if each.requires_grad}
        self._frozen = {name: each for name, each in named.items() if not each.requires_grad}
        self.averagings = 0
        self._expected: set[str] = set()
        self._in_backward = self._has_gradients = self._is_partial = False
        self._gradients = ""  # "local" or "averaged", if any have come since the last step.
        self._is_accumulating = self._steps_in_backward = self._has_held_back = False
        self._held_back_by = ""  # "no_sync" or "accumulate", since the last averaging or step.
        self._cause = ""  # Of the latest step that was not averaged.
        self._trainers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Seen in averaged steps.
        self._step_is_averaged = False
        ddp.register_forward_pre_hook(EagerHook(lambda *_: self.require_finished()))
        ddp.register_forward_hook(EagerHook(self._after_forward))
        if torch_ddp.ddp_reduces_in_python(ddp):  # Compiled autograd calls no hook of a node.
            return
        for name, parameter in self._reduced.items():
            node = _accumulator(parameter)
            node.register_hook(EagerHook(functools.partial(self._after_gradient, name)))
            node.metadata[self.name] = True

    def wraps(self, ddp: DistributedDataParallel) -> bool:
        return self._ddp() is ddp

    # Forward and backward

    @contextlib.contextmanager
    def accumulating(self, ddp: DistributedDataParallel) -> Iterator[None]:
        """`no_sync`, for gradients that are meant to be averaged before the step."""
        before, self._is_accumulating = self._is_accumulating, not self._is_held_back_by_user(ddp)
        try:
            with ddp.no_sync():
                yield
        finally:
            self._is_accumulating = before

    def _is_held_back_by_user(self, ddp: DistributedDataParallel) -> bool:
        return not (ddp.require_backward_grad_sync or self._is_accumulating)

    def _after_forward(self, ddp: DistributedDataParallel, args: object, output: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._in_backward = False  # An error may have ended the last one.
        if ddp.require_backward_grad_sync:
            self._expected = set(self._reduced)
            self._held_back_by = self._held_back_by if self._gradients == "local" else ""
        else:
            self._held_back_by = "accumulate" if self._is_accumulating else "no_sync"
            self._has_held_back |= not self._is_accumulating

    def _after_gradient(self, name: str, inputs: object, outputs: object) -> None:
        if not self._in_backward:
            self._in_backward = self._has_gradients = True
            self._gradients, self._is_partial = "local", bool(self._expected)
            # Twice, so that it comes after DDP's own callback, which waits for the reduction.
            after_backward(functools.partial(after_backward, self._after_backward))
        self._expected.discard(name)

    def _after_backward(self) -> None:
        self._in_backward = False
        if (ddp := self._ddp()) is None or not (self._is_partial and self.is_running):
            return
        if self._expected and not (ddp.find_unused_parameters or ddp.static_graph):
            return  # A second backward may bring the rest.
        self._expected, self._is_partial = set(), False
        unfrozen = {name: each for name, each in self._frozen.items() if each.requires_grad}
        if not torch_ddp.ddp_may_join(ddp):
            self._average(unfrozen)
        elif unfrozen:
            raise self._error(
                f"{list_names(list(unfrozen))} were frozen at wrap_ddp, and cannot be averaged "
                "in a model that uses Join. Unfreeze them first, and then call wrap_ddp again."
            )

    def finish_accumulation(self, ddp: DistributedDataParallel) -> None:
        """Average what `accumulate` has held back, when its last iteration made no backward."""
        if ddp.require_backward_grad_sync and not torch_ddp.ddp_may_join(ddp):
            ours = _WHICH, _AVERAGING, (self._gradients == "local" and bool(self._held_back_by),)
            if any(self.comm.run(_AVERAGING.text, Communicator.exchange, *ours)[0]):
                self._average(self._reduced | self._frozen)

    def _average(self, parameters: Mapping[str, Tensor]) -> None:
        """Finish an averaging with these parameters' gradients. Collective."""
        if parameters:
            self.comm.twin.run(_AVERAGING.text, _average_gradients, parameters)
        self.averagings += 1
        self._gradients, self._held_back_by = "averaged", ""
        self._stepping.clear()
        if self.comm.is_checked and not is_capturing():
            self._replicas.after_averaging()
            if self._steps_in_backward:  # Only now are all parameters at the same step.
                self._steps_in_backward = False
                self._replicas.before_step(is_local=self._may_differ(), lengthens_run=False)

    def require_finished(self) -> None:
        ddp = self._ddp()
        if self._is_partial and self.is_running and ddp and torch_ddp.ddp_is_unfinished(ddp):
            raise self._error(
                f"backward gave no gradient to {list_names(sorted(self._expected))}, so DDP has "
                "not averaged the others. If the loss does not always depend on them, or you have "
                "frozen them since wrap_ddp, pass find_unused_parameters=True to it. If you have "
                "replaced them, call wrap_ddp again."
            )

    # The step

    def before_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        if not any(each.grad is not None for each in held.values()):
            return
        if self._in_backward:
            self._steps_in_backward = True
            return
        self.require_finished()
        if self._begins_step(held):
            self._step_is_averaged = self._gradients == "averaged"
            self._begin_step(optimizer)
        if self._step_is_averaged:
            self._trainers.add(optimizer)

    def _begin_step(self, optimizer: Optimizer) -> None:
        if (ddp := self._ddp()) is None:
            is_local = self.averagings > 0  # The user has finished with the wrapper.
        elif self._step_is_averaged:
            is_local = self._may_differ()
        else:
            asked = self._held_back_by == "no_sync" or self._is_held_back_by_user(ddp)
            is_local = asked or torch_ddp.ddp_may_join(ddp)
        if not (self._step_is_averaged or is_local):
            self._cause = self._held_back_by or "unwrapped"
        # Beside the optimizer that trains the model, another may adapt it for as long as it likes.
        trains = optimizer in self._trainers or not self._trainers
        lengthens_run = trains and not self._step_is_averaged
        self._gradients = self._held_back_by = ""
        self._replicas.before_step(is_local=is_local, lengthens_run=lengthens_run)

    def _has_trained(self) -> bool:
        # Updates by hand are not seen, and after `no_sync` they may have been local steps.
        joins = (ddp := self._ddp()) is not None and torch_ddp.ddp_may_join(ddp)
        by_hand = self._has_gradients and not (self._has_held_back or self._may_differ() or joins)
        return super()._has_trained() or by_hand

    def _explain(self, names: list[str]) -> str:
        named = self.parameters()
        if unknown := [name for name in names if name in named and self._is_new(name, named[name])]:
            return (
                f"DDP does not average {list_names(unknown)}, which were added, replaced or "
                "converted after wrap_ddp, as by .double() or load_state_dict(assign=True). Call "
                "wrap_ddp again after such a change."
            )
        return _CAUSES.get(self._cause, "")

    def _is_new(self, name: str, parameter: Tensor) -> bool:
        if self._frozen.get(name) is parameter or not parameter.requires_grad:
            return False
        is_hooked = self._ddp() is None or self.name in _accumulator(parameter).metadata
        return self._reduced.get(name) is not parameter or not is_hooked


def _accumulator(parameter: Tensor) -> Any:
    """The node that adds to a parameter's gradient. A change of dtype makes a new one."""
    return get_gradient_edge(parameter).node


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
}


def _average_gradients(comm: Communicator, parameters: Mapping[str, Tensor]) -> None:
    """As DDP does with unused parameters: a gradient stays None only if no rank has one."""
    dense = {n: p.grad.layout is torch.strided for n, p in parameters.items() if p.grad is not None}
    (everyone,) = comm.exchange(Signature(_WHICH.call, ", ".join(parameters)), _AVERAGING, (dense,))
    gradients = []
    for name, parameter in parameters.items():
        if {theirs[name] for theirs in everyone if name in theirs} == {True}:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad.detach())
    all_reduce(comm, _AVERAGING, gradients, "mean", None, True, EVERY_RANK)
