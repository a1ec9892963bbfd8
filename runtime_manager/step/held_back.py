"""The gradients that FSDP holds back under `no_sync`, where `zero_grad` does not reach them.

They wait on the whole copies, and an optimizer has only the shards. `zero_grad` has no hook, and
leaves no trace on a shard without a gradient, so a run that holds any back patches it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from runtime_manager.compat.patching import patched
from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.errors import list_names
from runtime_manager.step.models import WrappedModel, tell_of_compiled_step

_holding: weakref.WeakSet[HeldBack] = weakref.WeakSet()
_patches: list[contextlib.ExitStack] = []


class HeldBack:
    """Those of one group of parameters."""

    def __init__(self, model: WrappedModel, group: ParamGroup, names: list[str]) -> None:
        self._model, self._group, self._names = model, group, names
        # By index. HSDP keeps what awaits the all-reduce in one buffer, which is dropped whole.
        self._in_buffer: set[int] = set()
        self._cleared: set[int] = set()

    @property
    def is_intended(self) -> bool:
        """Whether FSDP was told to hold them back. Else it has not noticed their backward."""
        return self in _holding

    def names(self) -> list[str]:
        return [name for name, is_held in zip(self._names, self._held(), strict=True) if is_held]

    def _held(self) -> list[bool]:
        waiting = self._in_buffer - self._cleared if self._group.awaits_all_reduce else ()
        return [has or index in waiting for index, has in enumerate(self._group.has_gradients())]

    def after_backward(self) -> None:
        if self._cleared and self._model.is_running:
            cleared = list_names([self._names[index] for index in sorted(self._cleared)])
            raise self._model.error(
                f"zero_grad has cleared {cleared} but not the rest of their block, after a "
                "backward with set_requires_all_reduce(False). FSDP keeps those gradients in one "
                "piece, so the cleared ones would come back. Clear the whole block."
            )
        if self in _holding:
            self._group.match_gradient_dtypes()
        if not (self._group.holds_back and self._model.is_running):
            _holding.discard(self)
            return
        _holding.add(self)
        self._in_buffer = {index for index, is_held in enumerate(self._held()) if is_held}
        if not _patches:
            _patches.append(stack := contextlib.ExitStack())
            stack.callback(_patches.clear)
            for owner in (Optimizer, nn.Module):
                stack.enter_context(patched(owner, "zero_grad", _zero_grad))
            self._model.comm.on_close(stack.close)

    def zero_grad(self, ids: Collection[int], set_to_none: bool) -> None:
        """For the parameters whose shards or whole copies have these ids."""
        parts = zip(self._group.shards(), self._group.copies(), self._held(), strict=False)
        for index, (shard, copy, is_held) in enumerate(parts):
            if id(shard) not in ids and id(copy) not in ids:
                continue
            self._group.drop_gradient(index)
            if self._group.awaits_all_reduce and index in self._in_buffer:
                self._cleared.add(index)
            has_any = shard.grad is not None or (is_held and shard.requires_grad)
            shard.grad = torch.zeros_like(shard) if has_any and not set_to_none else None
        if self._cleared >= self._in_buffer:
            self._group.drop_partial_reduction()
            self._cleared.clear()


def _zero_grad(method: Callable[..., None], owner: Any, set_to_none: bool = True) -> None:
    if _holding:
        tell_of_compiled_step()  # It may have missed these gradients.
        if isinstance(owner, Optimizer):
            ids = {id(each) for group in owner.param_groups for each in group["params"]}
        else:
            ids = set(map(id, owner.parameters()))
        for each in list(_holding):
            each.zero_grad(ids, set_to_none)
    method(owner, set_to_none)
