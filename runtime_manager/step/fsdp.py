"""Following FSDP's step: its collectives, its whole copies, and the optimizers of its shards."""

from __future__ import annotations

import functools
import numbers
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from runtime_manager.comm import Communicator, Group, Lockstep, Signature, communicator_of
from runtime_manager.compat import torch_fsdp, torch_tensors
from runtime_manager.compat.torch_autograd import EagerHook, after_backward, in_backward
from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.errors import list_names
from runtime_manager.step.models import Held, WrappedModel
from runtime_manager.step.order import Collective, Order, Steps, require_same_steps
from runtime_manager.step.statistics import RunningStatistics
from runtime_manager.step.whole_copies import WholeCopies

_EXPORT = Signature("full_state_dict(the steps)")
_MOST_KEPT = 16  # With experts, the parameters that have a gradient may differ at every step.
_BROKEN = (
    "an optimizer steps on a model whose forward or backward a MismatchError has cut short, so its "
    "gradients are incomplete. Build the model again, and load a checkpoint."
)

_orders: dict[Communicator, Order] = {}


def _order_of(group: Group) -> Order:
    if (comm := communicator_of(group).twin) not in _orders:
        _orders[comm] = Order(comm)
        comm.on_close(functools.partial(_orders.pop, comm, None))
    return _orders[comm]


class FsdpModel(WrappedModel):
    """The hooks of a module that has just been sharded. They keep this object alive.

    Args:
        group_of: Finds the group of a process group.
        replaced: The parameters that the shards have taken the place of, by name.
        reshards: Whether to reshard the root after a forward that has no backward.
    """

    def __init__(
        self,
        call: Lockstep,
        module: nn.Module,
        ignored: Collection[str],
        group_of: Callable[[Any], Group],
        replaced: Mapping[str, Tensor],
        reshards: bool,
    ) -> None:
        super().__init__(call, module, ignored)
        self.steps = Steps()
        self._replaced = weakref.WeakValueDictionary(replaced)
        self._reshards = reshards
        self._statistics = RunningStatistics(self.comm.twin, module)
        self._thread = threading.get_ident()
        self._in_forward = self._awaits_end = False
        title = f"model {next(_order_of(call.group).model_numbers)}"
        names = {id(each): name for name, each in self.parameters().items()}
        self._units = [
            _Unit(self, title, group, names, group_of) for group in torch_fsdp.param_groups(module)
        ]
        self._of_root = [unit for unit in self._units if unit.group.is_root]
        self._orders = list(dict.fromkeys(each for unit in self._units for each in unit.orders))
        self.spans_groups = any(each.comm.size < self.comm.size for each in self._orders)
        module.register_forward_hook(EagerHook(self._after_root_forward))
        module.register_state_dict_pre_hook(lambda *_: self.settle(self._units, may_wait=True))
        module.register_load_state_dict_post_hook(lambda *_: self.steps.clear())

    # Forward and backward

    @property
    def is_in_pass(self) -> bool:
        return self._in_forward or self._awaits_end or in_backward()

    def begin_forward(self) -> None:
        if not self._in_forward:
            self._in_forward, self._awaits_end, self._thread = True, False, threading.get_ident()
            self._statistics.before_forward()

    def begin_all_gather(self) -> None:
        if self._in_forward and self.is_running and self.comm.size > 1:
            self._statistics.before_all_gather()

    def begin_backward(self) -> None:
        if not self._awaits_end:
            self._awaits_end = True
            self.steps.note_backward()
            after_backward(self.end_pass)  # FSDP has just queued its own.

    def end_pass(self) -> None:
        self._in_forward = self._awaits_end = False
        for order in self._orders if self.is_running else ():
            order.end_pass()

    def _after_root_forward(self, root: Any, args: object, output: object) -> None:
        if not in_backward():
            for unit in filter(self.will_reshard, self._of_root):
                unit.group.reshard()
            self.end_pass()

    def will_reshard(self, unit: _Unit) -> bool:
        """torch keeps the root whole until backward, and an evaluation has none."""
        is_gathered = unit.group.is_root and not unit.was_whole
        return self._reshards and is_gathered and not torch.is_grad_enabled()

    def settle(self, units: Collection[_Unit], ends: bool = True, may_wait: bool = False) -> None:
        lost = [name for unit in units for name in unit.copies.settle(ends=ends, may_wait=may_wait)]
        if lost and self.comm.is_checked and self.is_running:
            raise self._error(
                f"{list_names(lost)} were changed in the whole copies that FSDP keeps after a "
                "forward and then throws away, so the shards lack those changes. Call reshard() on "
                "the model and each of its blocks before you change its parameters."
            )

    # The step

    def before_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        units = [unit for unit in self._units if not unit.names.isdisjoint(held)] if held else []
        if units and self.steps.is_broken:
            raise self._error(_BROKEN)
        if not in_backward():
            self.settle(units)
            for unit in units:
                unit.group.reshard()  # Whole copies would miss this step.
            if waiting := [name for unit in units for name in unit.held_back() if name in held]:
                raise self._error(
                    f"an optimizer steps while FSDP holds back the gradients of "
                    f"{list_names(waiting)}, so it does not see them. Run the last backward of "
                    "each step outside no_sync."
                )
        for unit in units:
            unit.copies.note_step()
        # Steps in a background thread would be counted at different moments on different ranks.
        if in_backward() or threading.get_ident() == self._thread:
            self._count_step(optimizer, held)

    def _count_step(self, optimizer: Optimizer, held: Held) -> None:
        stepping = {name: each for name, each in held.items() if each.grad is not None}
        added = [name for name, each in stepping.items() if self._is_replicated(name, each)]
        if len(added) < len(stepping):
            ids = set(map(id, held.values()))
            ours = (g for g in optimizer.param_groups if not ids.isdisjoint(map(id, g["params"])))
            rates = (group.get("lr") for group in ours)
            self.steps.add(tuple(float(each) for each in rates if _is_on_host(each)))
        if added and self.comm.size > 1 and not in_backward() and self._begins_step(added):
            self._replicas.before_step(is_local=False, lengthens_run=True)

    def _find_held(self, ids: set[int]) -> Held:
        if old := [name for name, each in self._replaced.items() if id(each) in ids]:
            raise self._error(
                f"an optimizer holds {list_names(old)} as they were before wrap_fsdp, which has "
                "replaced them with shards, so it trains nothing. Make it after wrap_fsdp."
            )
        if copies := [name for unit in self._units for name in unit.copies_among(ids)]:
            raise self._error(
                f"an optimizer holds FSDP's whole copies of {list_names(copies)}, and not their "
                "shards, so it does not train them. Make it before the first forward, or call "
                "reshard() on the model and each of its blocks first."
            )
        return super()._find_held(ids)

    def explain(self, names: list[str]) -> str:
        return "FSDP does not average what was added after wrap_fsdp. Add it before that call."

    # Exports

    def require_finished(self) -> None:
        self.end_pass()

    def require_sound(self) -> None:
        self.steps.publish()
        self.comm.run("full_state_dict", require_same_steps, _EXPORT, [self.steps])
        super().require_sound()


def _is_on_host(number: object) -> TypeGuard[float]:
    if isinstance(number, Tensor):
        return number.is_cpu and number.numel() == 1
    return isinstance(number, numbers.Real)


class _Unit:
    """Listens to one group of parameters that FSDP gathers and reduces together."""

    def __init__(
        self,
        model: FsdpModel,
        title: str,
        group: ParamGroup,
        names: Mapping[int, str],
        group_of: Callable[[Any], Group],
    ) -> None:
        self._model, self._title, self.group = model, title, group
        self._names = [names[id(each)] for each in group.shards()]
        self.names = frozenset(self._names)
        self.copies = WholeCopies(group, self._names, model.comm.is_checked)
        self.was_whole = False  # Before its last forward, as after `unshard`.
        self._gradients: tuple[bool, ...] = ()
        self._hooked: set[int] = set()
        self._collectives: dict[tuple[str, tuple[bool, ...]], Collective] = {}
        self._sharded_over, self._replicated_over = (
            _order_of(group_of(each))
            if each and each.size() > 1 and model.comm.is_checked
            else None
            for each in group.process_groups()
        )
        self.orders = list(filter(None, (self._sharded_over, self._replicated_over)))
        group.listen(self)

    def held_back(self) -> list[str]:
        pairs = zip(self._names, self.group.has_gradients(), strict=True)
        return [name for name, has in pairs if has or self.group.awaits_all_reduce]

    def copies_among(self, ids: set[int]) -> list[str]:
        return [n for n, c in zip(self._names, self.group.copies(), strict=False) if id(c) in ids]

    def before_forward(self) -> None:
        if not in_backward():
            self._model.settle([self], ends=torch.is_grad_enabled())
            self._model.begin_forward()
            self.was_whole = self.group.is_whole

    def after_forward(self) -> None:
        if torch.is_grad_enabled():
            self._lend_hooks()
        if not in_backward():
            if self.group.stays_whole and not self._model.will_reshard(self):
                self.copies.after_forward()
            if self.group.is_outermost:
                self._model.end_pass()

    def before_backward(self) -> None:
        self._model.settle([self])
        self._model.begin_backward()

    def after_backward(self) -> None:
        self._model.settle([self])
        self._gradients = self.group.has_gradients() if self.orders else ()

    def before_all_gather(self) -> None:
        if self._model.is_in_pass:  # The user's own `unshard` may be one that must not wait.
            self._model.begin_all_gather()
            self._announce(self._sharded_over, "all-gather", (True,) * len(self._names))

    def before_reduce(self) -> None:
        self.copies.note_reduction()
        reduced = self.group.reduced(self._gradients)
        self._announce(self._sharded_over, "reduce-scatter", reduced)
        if self.group.all_reduces:
            self._announce(self._replicated_over, "all-reduce", reduced)

    def _announce(self, order: Order | None, kind: str, which: tuple[bool, ...]) -> None:
        if order is None or not self._model.is_running:
            return
        if (collective := self._collectives.get((kind, which))) is None:
            parts = list(zip(self._names, self.group.shards(), which, strict=True))
            text = f"{self._title}: {kind} of {self.group.name}"
            if left_out := [name for name, _, is_in in parts if not is_in]:
                text += f" without {', '.join(map(repr, left_out))}"
            sizes = tuple((each.shape, each.dtype) for _, each, is_in in parts if is_in)
            collective = Collective(text, hash((self._title, kind, sizes)), self._model.steps)
            if len(self._collectives) > _MOST_KEPT:
                self._collectives.clear()
            self._collectives[kind, which] = collective
        order.before(collective, self._model.spans_groups)
        if not self._model.is_in_pass:  # As in a pipeline, which reduces after its last backward.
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
