"""Following FSDP's forward and backward passes, through each group of its parameters."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from runtime_manager.comm import Communicator, Group, communicator_of
from runtime_manager.compat import torch_fsdp, torch_tensors
from runtime_manager.compat.torch_autograd import EagerHook, after_backward, in_backward
from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.errors import list_names
from runtime_manager.step.held_back import HeldBack
from runtime_manager.step.models import WrappedModel, tell_of_compiled_step
from runtime_manager.step.order import Collective, Order, Steps
from runtime_manager.step.shared_memory import SharedMemory
from runtime_manager.step.statistics import RunningStatistics
from runtime_manager.step.whole_copies import WholeCopies

_MOST_KEPT = 16  # With experts, the parameters that have a gradient may differ at every step.

_orders: dict[Communicator, Order] = {}


def _order_of(group: Group) -> Order:
    if (comm := communicator_of(group).twin) not in _orders:
        _orders[comm] = Order(comm)
        comm.on_close(functools.partial(_orders.pop, comm, None))
    return _orders[comm]


class Passes:
    """The hooks of a module that has just been sharded. They keep this object and `model` alive.

    Args:
        group_of: Finds the group of a process group.
        reshards: Whether to reshard the root after a forward that has no backward.

    Attributes:
        thread: The one that made the last forward.
        is_suspended: Whether another keeps the ranks' all-gathers in step, so that no pass begins.
    """

    def __init__(
        self, model: WrappedModel, module: nn.Module, group_of: Callable[[Any], Any], reshards: bool
    ) -> None:
        self.model, self.steps, self.thread = model, Steps(), threading.get_ident()
        self._reshards = reshards
        self._statistics = RunningStatistics(model.comm.twin, module)
        self._in_forward = self._awaits_end = self.is_suspended = False
        title = f"model {next(_order_of(model.group).model_numbers)}"
        names = {id(each): name for name, each in model.parameters().items()}
        self.units = [
            Unit(self, title, group, names, group_of) for group in torch_fsdp.param_groups(module)
        ]
        self._of_root = [unit for unit in self.units if unit.group.is_root]
        self._orders = list(dict.fromkeys(each for unit in self.units for each in unit.orders))
        self.spans_groups = any(each.comm.size < model.comm.size for each in self._orders)
        module.register_forward_hook(EagerHook(self._after_root_forward))
        module.register_state_dict_pre_hook(lambda *_: self.settle(self.units, may_wait=True))
        module.register_load_state_dict_post_hook(lambda *_: self.steps.clear())

    @property
    def is_in_pass(self) -> bool:
        return self._in_forward or self._awaits_end or in_backward()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """All ranks enter it together."""
        self.settle(self.units, may_wait=True)
        self.begin_forward()
        self.begin_all_gather()
        self.end_pass()
        self.is_suspended = True
        try:
            yield
        finally:
            self.is_suspended = False

    def begin_forward(self) -> None:
        if not self._in_forward:
            tell_of_compiled_step()
            self._in_forward, self._awaits_end, self.thread = True, False, threading.get_ident()
            self._statistics.before_forward()

    def begin_all_gather(self) -> None:
        if self._in_forward and self.model.is_running and self.model.comm.size > 1:
            self._statistics.before_all_gather()

    def begin_backward(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            self.steps.note_backward()
            after_backward(self.end_pass)  # FSDP has just queued its own.

    def end_pass(self) -> None:
        self._in_forward = self._awaits_end = False
        for order in self._orders if self.model.is_running else ():
            order.end_pass()

    def _after_root_forward(self, root: Any, args: object, output: object) -> None:
        if not (in_backward() or self.is_suspended):
            for unit in filter(self.will_reshard, self._of_root):
                unit.group.reshard()
            self.end_pass()

    def will_reshard(self, unit: Unit) -> bool:
        """torch keeps the root whole until backward, and an evaluation has none."""
        is_gathered = unit.group.is_root and not unit.was_whole
        return self._reshards and is_gathered and not torch.is_grad_enabled()

    def settle(self, units: Collection[Unit], ends: bool = True, may_wait: bool = False) -> None:
        lost = [name for unit in units for name in unit.copies.settle(ends=ends, may_wait=may_wait)]
        if lost and self.model.comm.is_checked and self.model.is_running:
            raise self.model.error(
                f"{list_names(lost)} were changed in the whole copies that FSDP keeps after a "
                "forward and then throws away, so the shards lack those changes. Call reshard() on "
                "the model and each of its blocks before you change its parameters."
            )


class Unit:
    """Listens to one group of parameters that FSDP gathers and reduces together."""

    def __init__(
        self,
        passes: Passes,
        title: str,
        group: ParamGroup,
        names: Mapping[int, str],
        group_of: Callable[[Any], Any],
    ) -> None:
        self._passes, self._title, self.group = passes, title, group
        self._names = [names[id(each)] for each in group.shards()]
        self.names = frozenset(self._names)
        self.copies = WholeCopies(group, self._names, passes.model.comm.is_checked)
        self.held_back = HeldBack(passes.model, group, self._names)
        self.was_whole = False  # Before its last forward, as after `unshard`.
        self._gradients: tuple[bool, ...] = ()
        self._hooked: set[int] = set()
        self._collectives: dict[tuple[str, tuple[bool, ...]], Collective] = {}
        self._sharded_over, self._replicated_over = (
            _order_of(group_of(each))
            if each and each.size() > 1 and passes.model.comm.is_checked
            else None
            for each in group.process_groups()
        )
        self.orders = list(filter(None, (self._sharded_over, self._replicated_over)))
        group.listen(self)
        self._memory = None
        if self._sharded_over and passes.model.comm.device.type == "cpu":
            self._memory = SharedMemory(group.name, self._sharded_over.comm)
            group.set_custom_collectives(self._memory.all_gather, self._memory.reduce_scatter)

    def copies_among(self, ids: set[int]) -> list[str]:
        return [n for n, c in zip(self._names, self.group.copies(), strict=False) if id(c) in ids]

    def before_forward(self) -> None:
        if not (in_backward() or self._passes.is_suspended):
            self._passes.settle([self], ends=False)
            self._passes.begin_forward()
            self.was_whole = self.group.is_whole

    def after_forward(self) -> None:
        if torch.is_grad_enabled():
            self._lend_hooks()
        if not (in_backward() or self._passes.is_suspended):
            if self.group.stays_whole and not self._passes.will_reshard(self):
                self.copies.after_forward()
            if self.group.is_outermost:
                self._passes.end_pass()

    def before_backward(self) -> None:
        self._passes.settle([self])
        self._passes.begin_backward()

    def after_backward(self) -> None:
        self._passes.settle([self])
        self.held_back.after_backward()
        self._gradients = self.group.has_gradients() if self.orders else ()

    def before_all_gather(self) -> None:
        if self._passes.is_in_pass:  # The user's own `unshard` may be one that must not wait.
            self._passes.begin_all_gather()
            self._announce(self._sharded_over, "all-gather", (True,) * len(self._names))

    def before_reduce(self) -> None:
        self.copies.note_reduction()
        reduced = self.group.reduced(self._gradients)
        self._announce(self._sharded_over, "reduce-scatter", reduced)
        if self.group.all_reduces:
            self._announce(self._replicated_over, "all-reduce", reduced)

    def _announce(self, order: Order | None, kind: str, which: tuple[bool, ...]) -> None:
        if order is None or not self._passes.model.is_running:
            return
        if (collective := self._collectives.get((kind, which))) is None:
            parts = list(zip(self._names, self.group.shards(), which, strict=True))
            text = f"{self._title}: {kind} of {self.group.name}"
            if left_out := [name for name, _, is_in in parts if not is_in]:
                text += f" without {', '.join(map(repr, left_out))}"
            sizes = tuple((each.shape, each.dtype) for _, each, is_in in parts if is_in)
            collective = Collective(text, hash((self._title, kind, sizes)), self._passes.steps)
            if len(self._collectives) > _MOST_KEPT:
                self._collectives.clear()
            self._collectives[kind, which] = collective
        memory = self._memory if order is self._sharded_over else None
        can_share = memory is not None and self.group.has_custom_collectives
        all_can_share = order.before(collective, self._passes.spans_groups, can_share)
        if memory is not None:
            memory.expect(all_can_share)
        if not self._passes.is_in_pass:  # As in a pipeline, which reduces after its last backward.
            order.end_pass()

    def _lend_hooks(self) -> None:
        """Backward reaches only the copies, so it would never call the shards' hooks."""
        for index, shard in enumerate(self.group.shards()):
            is_new = torch_tensors.gradient_hooks(shard) and index not in self._hooked
            if is_new and (copy := self.group.copies()[index]).requires_grad:
                copy.register_hook(functools.partial(_call_hooks, shard))
                self._hooked.add(index)


def _call_hooks(shard: Tensor, gradient: Tensor) -> Tensor:
    result = gradient
    for hook in torch_tensors.gradient_hooks(shard):
        result = result if (changed := hook(result)) is None else changed
    return result.to(gradient.dtype)
