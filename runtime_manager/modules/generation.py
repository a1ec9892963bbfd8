"""A sharded model's `generate`, in which each rank has its own prompts and lengths.

FSDP pairs its all-gathers by order, so ranks could neither stop apart nor take other branches.
Here a rank asks for the block that it is about to run, and all gather every block that is asked
for. One that has finished goes on serving its shards until the others have.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from runtime_manager.comm import Lockstep
from runtime_manager.compat import torch_fsdp, transformers
from runtime_manager.compat.torch_autograd import eager_only
from runtime_manager.compat.torch_modules import replace_method
from runtime_manager.errors import DistributedRuntimeError
from runtime_manager.modules import mixed_precision, stale
from runtime_manager.step.fsdp import FsdpModel


def support(module: nn.Module, model: FsdpModel, is_mixed: bool) -> None:
    owners = filter(_generates, dict.fromkeys([module, *transformers.models_in(module).values()]))
    generation = None
    for each in owners:
        generation = generation or _Generation(module, model, is_mixed)
        has_option = transformers.is_model(each) or transformers.is_peft_model(each)
        replace_method(each, "generate", functools.partial(generation, has_option))


def _generates(module: nn.Module) -> bool:
    method = getattr(module, "generate", None)
    return callable(method) and not isinstance(method, nn.Module)


class _Generation:
    def __init__(self, module: nn.Module, model: FsdpModel, is_mixed: bool) -> None:
        self._module, self._model, self._is_mixed = module, model, is_mixed
        self._units = torch_fsdp.fsdp_units(module)  # The root comes first.
        groups = torch_fsdp.param_groups(module)
        self._groups = [[each for each in groups if each.unit is unit] for unit in self._units]
        self._is_running = False

    def __call__(
        self, has_option: bool, generate: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if has_option and (self._is_running or not self._model.is_in_pass):
            kwargs["synced_gpus"] = False  # It would wait for ranks outside the mesh too.
        if self._is_running or self._model.is_in_pass:
            return generate(*args, **kwargs)
        stale.refuse(self._units)
        call = Lockstep(self._model.group, "generate", error=DistributedRuntimeError)
        return call.run(lambda: self._run(call, functools.partial(generate, *args, **kwargs)))

    def _run(self, call: Lockstep, generate: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            call.barrier()
            stack.enter_context(self._model.without_passes())
            stack.enter_context(torch_fsdp.out_of_order(self._module))
            stack.callback(self._end)
            self._is_running = True
            for index, unit in enumerate(self._units):
                hook = functools.partial(self._require_whole, call, index)
                stack.enter_context(unit.register_forward_pre_hook(hook, prepend=True))
            # It may use the root's weights outside any forward.
            (of_root := functools.partial(self._require_whole, call, 0))()
            stack.enter_context(self._module.register_forward_hook(of_root))
            with mixed_precision.autocast(call.comm.device, self._is_mixed):
                result = generate()
            while self._serve(call, None):
                pass
            return result

    @eager_only
    def _require_whole(self, call: Lockstep, index: int, *_: object) -> None:
        if not self._is_whole(index):
            self._serve(call, index)

    def _serve(self, call: Lockstep, own: int | None) -> bool:
        """Gather what any rank asks for, and return whether one has."""
        asked = sorted(set(call.all_gather(own)) - {None})
        with torch.inference_mode(False), torch.no_grad():  # Training uses the same memory.
            for index in asked:
                is_wanted = index == own or self._is_whole(index)
                self._reshard(index)  # Or a rank that has it would leave the all-gather out.
                self._units[index].unshard()
                if not is_wanted:
                    self._reshard(index)
        return bool(asked)

    def _is_whole(self, index: int) -> bool:
        return all(each.is_whole for each in self._groups[index])

    def _reshard(self, index: int) -> None:
        for group in self._groups[index]:
            group.reshard()

    def _end(self) -> None:
        self._is_running = False
        for index in range(len(self._units)):
            self._reshard(index)
