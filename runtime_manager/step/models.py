"""The models that have been wrapped in this process, and the optimizers that step on them."""

from __future__ import annotations

import functools
import inspect
import itertools
import secrets
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_tensors
from runtime_manager.compat.torch_autograd import EagerHook, is_capturing, skip_when_compiling
from runtime_manager.errors import DistributedRuntimeError, error_of_rank
from runtime_manager.state import wrappers
from runtime_manager.state.inventory import ModuleTensor
from runtime_manager.step.replicas import Replicas
from runtime_manager.step.same_draws import SameDraws

# A model's entry lasts while its module and its run do.
_models: weakref.WeakValueDictionary[str, WrappedModel] = weakref.WeakValueDictionary()
_hooks: list[Any] = []

Held = dict[str, Tensor]  # A model's parameters that one optimizer has, by name.


class _CompiledStep:
    """The optimizer of the last one, until the models have heard of it."""

    optimizer: weakref.ref[Optimizer] | None = None


_compiled = _CompiledStep()


class WrappedModel:
    """What the checks of DDP and FSDP share. Making one is collective.

    Args:
        call: The call that wraps the model, on the ranks that average its gradients.
        module: The model, without DDP's wrapper.
        ignored: The tensors that the wrapper leaves to each rank.

    Attributes:
        name: What all its ranks call it.
        module: Returns the model while it lives.
        ignored: The names of the parameters among those tensors.
        ignores_any: Whether any of its ranks has such a parameter.
        is_running: False once its run has ended, which a model may outlive.
    """

    def __init__(
        self, call: Lockstep, module: nn.Module, ignored: Collection[ModuleTensor]
    ) -> None:
        self.group, self.comm = call.group, call.comm
        own = (name for each in ignored if each.kind == "parameter" for name in each.names)
        self.ignored = frozenset(map(wrappers.prefix_remover(module), own))
        mine = secrets.token_hex(8), bool(self.ignored)
        names, ignoring = zip(*call.all_gather(mine), strict=True)
        self.name: str = names[0]
        self.ignores_any = any(ignoring)
        self.is_running = True
        self.module = weakref.ref(module)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, tuple[int, Held]]
        self._optimizers = weakref.WeakKeyDictionary()
        self._trained: set[str] = set()
        self._stepping: set[str] = set()  # The parameters that the present step has covered.
        self._versions: dict[str, int] = {}  # After the last step.
        self._ids: dict[str, int] = {}  # Of the tensors that had those.
        self._numbers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._history = 0  # A hash of which optimizer took each step.
        self._first_stepped = ""
        self._replicas = Replicas(self.comm.twin, self)
        self._same_draws = SameDraws(self.comm, self.name)
        _models[self.name] = self
        self.comm.on_close(functools.partial(_forget, self.name))
        if self.comm.is_checked and not _hooks:
            _hooks.append(register_optimizer_step_pre_hook(EagerHook(_before_step)))
            _hooks.append(register_optimizer_step_post_hook(EagerHook(_after_step)))
            _hooks.append(register_optimizer_step_post_hook(_after_compiled_step))

    def forget(self) -> None:
        """Stop following it, as when its module has been wrapped again."""
        _forget(self.name)

    def parameters(self) -> dict[str, Tensor]:
        """The module's parameters as they are now, since any may have been replaced."""
        module = self.module()
        return {} if module is None else wrappers.parameter_names(module)

    def replicated(self) -> dict[str, Tensor]:
        """The parameters that should be equal on all ranks, and that training may have changed."""
        named = self.parameters()
        self._trained.update(name for name, each in named.items() if each.requires_grad)
        return {
            name: each
            for name, each in named.items()
            if name in self._trained and self._is_replicated(name, each)
        }

    def _is_replicated(self, name: str, parameter: Tensor) -> bool:
        return name not in self.ignored and not torch_tensors.is_dtensor(parameter)

    def explain(self, names: list[str]) -> str:
        """Why these replicas may differ, and the fix; nothing if this rank has seen no cause."""
        raise NotImplementedError

    # Optimizers

    def before_step(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def after_step(self, optimizer: Optimizer) -> None:
        held = self._held_by(optimizer)
        self._note_versions(held)
        if held:
            number = self._numbers.setdefault(optimizer, self._history)
            self._history = hash((self._history, number))
        # Several optimizers may share a step, and the one with the first parameter stands for all.
        self._first_stepped = self._first_stepped or next(iter(held), "")
        if self._first_stepped in held and self.comm.size > 1 and self.comm.is_enabled:
            self._same_draws.note_step()

    def _note_versions(self, named: Held) -> None:
        self._versions.update(zip(named, map(torch_tensors.version, named.values()), strict=True))
        self._ids.update(zip(named, map(id, named.values()), strict=True))

    def after_compiled_step(self, optimizer: Optimizer) -> None:
        """Some time after the last of one or more, which may all have been other models'."""
        raise NotImplementedError

    def _held_by(self, optimizer: Optimizer) -> Held:
        count = sum(len(group["params"]) for group in optimizer.param_groups)
        if (known := self._optimizers.get(optimizer)) is None or known[0] != count:
            ids = {id(each) for group in optimizer.param_groups for each in group["params"]}
            known = self._optimizers[optimizer] = count, self._find_held(ids)
            self._trained.update(name for name, each in known[1].items() if each.requires_grad)
        return known[1]

    def _find_held(self, ids: set[int]) -> Held:
        named = self.parameters().items()
        return {name: each for name, each in named if id(each) in ids and name not in self.ignored}

    def _begins_step(self, names: Collection[str]) -> bool:
        """Several optimizers may share a step, each with other parameters."""
        if begins := not self._stepping or not self._stepping.isdisjoint(names):
            self._stepping.clear()
        self._stepping.update(names)
        return begins

    # Exports

    def require_finished(self) -> None:
        """Raise if this rank has left collectives half done. Its device may then never be idle."""

    def require_sound(self) -> None:
        """Raise on all its ranks if training has left them with different models. Collective."""
        mine = (
            self._has_trained(),
            self._history,
            self._writes({}),
            self._writes(self._at_backward()),
        )
        trained, histories, writes, later = zip(*self.group.all_gather_object(mine), strict=True)
        # What only some ranks have written since the last step, as by a load, is no fault of it.
        # But for a rank that has skipped a step, that would count what all wrote before it.
        writes = writes if len(set(histories)) == 1 else later
        skipped = {name for name, _ in set.union(*writes) - set.intersection(*writes)}
        if any(trained):
            self.comm.run("full_state_dict", self._replicas.require_equal, skipped)

    def _writes(self, later: Mapping[str, int]) -> set[tuple[str, int]]:
        """How often each parameter has been written since its last step, or its `later` version.

        One that has been replaced has -1, since the versions of two tensors cannot be compared.
        """

        def count(name: str, tensor: Tensor) -> int:
            since = max(self._versions[name], later.get(name, 0))
            return (
                max(torch_tensors.version(tensor) - since, 0)
                if id(tensor) == self._ids[name]
                else -1
            )

        stepped = (pair for pair in self.replicated().items() if pair[0] in self._versions)
        return {(name, writes) for name, each in stepped if (writes := count(name, each))}

    def _at_backward(self) -> Mapping[str, int]:
        """The parameters' versions in the last backward, where they are known."""
        return {}

    def _has_trained(self) -> bool:
        return bool(self._versions)

    def error(self, text: str) -> DistributedRuntimeError:
        return error_of_rank(self.comm.ranks[self.comm.rank], text)


def running() -> list[WrappedModel]:
    return list(_models.values())


def tell_of_compiled_step() -> None:
    reference, _compiled.optimizer = _compiled.optimizer, None
    if reference is not None and (optimizer := reference()) is not None:
        for model in running():
            model.after_compiled_step(optimizer)


def require_sound(call: Lockstep, model: nn.Module) -> None:
    """Raise unless the wrapped models in or around `model` hold one process's weights."""
    ids = set(map(id, wrappers.parameter_names(model).values()))
    checked = (each for each in running() if each.comm.is_checked)
    models = [each for each in checked if not ids.isdisjoint(map(id, each.parameters().values()))]
    for each in models:
        each.require_finished()
    names = list(itertools.chain(*call.all_gather([each.name for each in models])))
    for each in models:
        if 1 < each.comm.size == names.count(each.name):  # Some ranks may pass a copy.
            each.require_sound()


def _forget(name: str) -> None:
    if (model := _models.pop(name, None)) is not None:
        model.is_running = False
    while _hooks and not _models:
        _hooks.pop().remove()


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A closure makes the gradients inside the step, so the models hear of it only after that."""
    waiting = running() if not is_capturing() else []

    def tell_models() -> None:
        while waiting:
            waiting.pop(0).before_step(optimizer)

    closure: Any = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not inspect.isroutine(closure) and not isinstance(closure, functools.partial):
        return tell_models()

    def closure_and_tell(*given: Any, **named: Any) -> Any:
        loss = closure(*given, **named)
        tell_models()
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": closure_and_tell}
    return (optimizer, closure_and_tell, *args[2:]), kwargs


@skip_when_compiling
def _after_compiled_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """The compiler repeats this assignment after its graph. Anything more would break the graph."""
    if torch.compiler.is_compiling():
        _compiled.optimizer = weakref.ref(optimizer)


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for model in running() if not is_capturing() else ():
        model.after_step(optimizer)
