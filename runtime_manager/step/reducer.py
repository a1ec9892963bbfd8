"""Which gradients DDP's reducer has averaged, and averaging those that it leaves out."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Communicator, Signature
from runtime_manager.comm.communicator import EVERY_RANK
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.signature import Origin
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_autograd import EagerHook, after_backward
from runtime_manager.compat.torch_tensors import version
from runtime_manager.errors import error_of_rank, list_names

# How the gradients of a step came about. After "forward", DDP should have averaged them.
Source = Literal["averaged", "no_sync", "accumulate", "forward", "unwrapped"]

_AVERAGING = Origin("averaging the gradients that DDP has left out")
_BACKWARD = Signature("backward()")


class _Listener(Protocol):
    def before_pass(self) -> None:
        """At each forward with gradients and each backward, before it counts."""

    def after_averaging(self) -> None:
        """After each backward that averages, if all ranks are known to be there."""


class Reducer:
    """Follows DDP's reducer, through hooks on the same nodes of the graph as its own.

    A forward outside `no_sync` makes the reducer expect a gradient for each of its parameters, and
    it has averaged them at the end of the backward that brings the last.

    Args:
        parameters: Those of the module, by name.

    Attributes:
        averagings: How many such backwards there have been.
        in_backward: Whether a backward has reached one of the parameters, and not yet ended.
        has_run: Whether any backward has.
        versions: The parameters' versions as the last one began.
        has_new_gradients: Whether there has been a pass since `take_gradients`.
        has_held_back: Whether the user has ever run a forward under `no_sync`.
    """

    def __init__(
        self,
        comm: Communicator,
        ddp: DistributedDataParallel,
        parameters: Mapping[str, Tensor],
        listener: _Listener,
    ) -> None:
        self.ddp = weakref.ref(ddp)
        self.averagings = 0
        self.versions: dict[str, int] = {}
        self.in_backward = self.has_run = self.has_new_gradients = self.has_held_back = False
        self._comm, self._listener = comm, weakref.ref(listener)
        known = set(map(id, torch_ddp.ddp_parameters(ddp)))
        self._all = named = {name: each for name, each in parameters.items() if id(each) in known}
        self._reduced = {name: each for name, each in named.items() if each.requires_grad}
        self._frozen = {name: each for name, each in named.items() if not each.requires_grad}
        self._expected: set[str] = set()
        self._is_half_done = self._is_accumulating = self._has_local_gradients = False
        self._source: Source = "unwrapped"
        self._mark = object()  # On the nodes that have a hook of this object.
        ddp.register_forward_pre_hook(EagerHook(lambda *_: self.require_finished()))
        if not torch_ddp.ddp_reduces_in_python(ddp):  # Compiled autograd calls no hook of a node.
            self._watch(self._reduced)
        ddp.register_forward_hook(EagerHook(self._after_forward))

    def _watch(self, parameters: Mapping[str, Tensor]) -> None:
        for name, parameter in parameters.items():
            if self._mark not in (node := _accumulator(parameter)).metadata:
                node.metadata[self._mark] = True
                node.register_hook(EagerHook(functools.partial(self._after_gradient, name)))

    def averages(self, name: str, parameter: Tensor) -> bool:
        """Whether this parameter is still one that the wrapper's backward averages."""
        if self._frozen.get(name) is parameter or not parameter.requires_grad:
            return True
        is_watched = self.ddp() is None or self._mark in _accumulator(parameter).metadata
        return self._reduced.get(name) is parameter and is_watched

    def take_gradients(self) -> Source:
        """For an optimizer's step. The next one starts afresh."""
        source, self._source, self._has_local_gradients = self._source, "unwrapped", False
        ddp, self.has_new_gradients = self.ddp(), False
        return "no_sync" if source != "averaged" and ddp and self._user_holds_back(ddp) else source

    def require_finished(self) -> None:
        ddp = self.ddp() if self._is_half_done and self._comm.is_enabled else None
        if ddp is not None and torch_ddp.ddp_is_unfinished(ddp):
            self._comm.require_running()  # A failure may have cut the backward short.
            raise error_of_rank(
                self._comm.ranks[self._comm.rank],
                f"backward gave no gradient to {list_names(sorted(self._expected))}, so DDP has "
                "not averaged the others. If the loss does not always depend on them, or you have "
                "frozen them since wrap_ddp, pass find_unused_parameters=True to it. If you have "
                "replaced them, call wrap_ddp again.",
            )

    @contextlib.contextmanager
    def accumulating(self, ddp: DistributedDataParallel) -> Iterator[None]:
        """`no_sync`, for gradients that are meant to be averaged before the step."""
        before, self._is_accumulating = self._is_accumulating, not self._user_holds_back(ddp)
        try:
            with ddp.no_sync():
                yield
        finally:
            self._is_accumulating = before

    def finish_accumulation(self, ddp: DistributedDataParallel) -> None:
        """Average what has been held back, when the last iteration made no backward."""
        if ddp.require_backward_grad_sync and not torch_ddp.ddp_may_join(ddp):
            holds = self._has_local_gradients and self._source in ("accumulate", "no_sync")
            exchange = Communicator.exchange, _BACKWARD, _AVERAGING, (holds,)
            if any(self._comm.run(_AVERAGING.text, *exchange)[0]):
                self._finish(ddp, self._all)

    def _user_holds_back(self, ddp: DistributedDataParallel) -> bool:
        return not (ddp.require_backward_grad_sync or self._is_accumulating)

    def _unfrozen(self) -> dict[str, Tensor]:
        return {name: each for name, each in self._frozen.items() if each.requires_grad}

    def _begin_pass(self) -> None:
        if (listener := self._listener()) is not None and self._comm.is_enabled:
            listener.before_pass()
        self.has_new_gradients = True

    def _after_forward(self, ddp: DistributedDataParallel, args: object, output: object) -> None:
        if not torch.is_grad_enabled():
            return
        self._begin_pass()
        self.in_backward = False  # An error may have ended the last one.
        if not ddp.require_backward_grad_sync:
            self._source = "accumulate" if self._is_accumulating else "no_sync"
            self.has_held_back |= not self._is_accumulating
            return
        self._expected = set(self._reduced)
        self._watch(self._unfrozen())  # Their nodes last only as long as this forward's graph.
        if not (self._has_local_gradients or self._source == "averaged"):
            self._source = "forward"

    def _after_gradient(self, name: str, inputs: object, outputs: object) -> None:
        if not self.in_backward:
            self._begin_pass()
            self.in_backward = self.has_run = self._has_local_gradients = True
            self._is_half_done = bool(self._expected)
            self.versions = dict(zip(self._all, map(version, self._all.values()), strict=True))
            self._source = "unwrapped" if self._source == "averaged" else self._source
            # Twice, so that it comes after DDP's own callback, which waits for the reduction.
            after_backward(functools.partial(after_backward, self._after_backward))
        self._expected.discard(name)

    def _after_backward(self) -> None:
        self.in_backward = False
        if (ddp := self.ddp()) is None or not self._is_half_done:
            return
        may_lack = ddp.find_unused_parameters or ddp.static_graph
        # Otherwise a second backward may bring the rest, unless all of them have been frozen.
        if (
            may_lack
            or not self._expected
            or not any(p.requires_grad for p in self._reduced.values())
        ):
            self._expected, self._is_half_done = set(), False
            self._finish(ddp, self._unfrozen())

    def _finish(self, ddp: DistributedDataParallel, left_out: Mapping[str, Tensor]) -> None:
        self.averagings += 1
        self._source, self._has_local_gradients = "averaged", False
        if (listener := self._listener()) is None or not self._comm.is_enabled:
            return
        if not torch_ddp.ddp_may_join(ddp):  # A rank that has joined does not get here.
            if left_out:
                self._comm.twin.run(_AVERAGING.text, _average_gradients, left_out)
            listener.after_averaging()
        elif left_out:
            raise error_of_rank(
                self._comm.ranks[self._comm.rank],
                f"{list_names(list(left_out))} were frozen at wrap_ddp, and cannot be averaged in "
                "a model that uses Join. Unfreeze them first, and then call wrap_ddp again.",
            )


def _accumulator(parameter: Tensor) -> Any:
    """The node that adds to a parameter's gradient. A change of dtype makes a new one."""
    return get_gradient_edge(parameter).node


def _average_gradients(comm: Communicator, parameters: Mapping[str, Tensor]) -> None:
    """As DDP does with unused parameters: a gradient stays None only if no rank has one."""
    sparse = {name: p.grad.is_sparse for name, p in parameters.items() if p.grad is not None}
    signature = Signature(_BACKWARD.call, ", ".join(parameters))
    (everyone,) = comm.exchange(signature, _AVERAGING, (sparse,))
    gradients = {
        name: torch.zeros_like(each) if each.grad is None else each.grad.detach().to_dense()
        for name, each in parameters.items()
        if any(name in theirs for theirs in everyone)
    }
    all_reduce(comm, _AVERAGING, gradients, "mean", None, True, EVERY_RANK)
    for name, gradient in gradients.items():
        parameter = parameters[name]
        if all(theirs.get(name, True) for theirs in everyone):
            parameter.grad = gradient.to_sparse(1)
        elif sparse.get(name, True):
            parameter.grad = gradient
