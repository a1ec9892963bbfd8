"""The gradients that FSDP holds back under `no_sync`, where `zero_grad` does not reach them.

They wait on the whole copies, and an optimizer has only the shards. So those shards get a gradient
of zeros if they have none, and what `zero_grad` does to it is carried over.
"""

from __future__ import annotations

import torch
from torch import Tensor

from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.compat.torch_tensors import is_watched, unwatch, watch_zeroing


class HeldBack:
    """Those of one group of parameters."""

    def __init__(self, group: ParamGroup, names: list[str]) -> None:
        self._group, self._names = group, names
        self._watched: dict[int, Tensor] = {}  # The shards' gradients, by position.

    def names(self) -> list[str]:
        return [name for name, is_held in zip(self._names, self._held(), strict=True) if is_held]

    def _held(self) -> list[bool]:
        return [has or self._group.awaits_all_reduce for has in self._group.has_gradients()]

    def after_backward(self) -> None:
        if not self._group.holds_back:
            while self._watched:
                unwatch(self._watched.popitem()[1])
            return
        for index, (shard, held) in enumerate(zip(self._group.shards(), self._held(), strict=True)):
            if held and index not in self._watched:
                gradient = torch.zeros_like(shard) if shard.grad is None else shard.grad
                self._watched[index] = shard.grad = watch_zeroing(gradient)

    def carry_zero_grad(self) -> None:
        shards = self._group.shards() if self._watched else []
        for index, gradient in list(self._watched.items()):
            if (present := shards[index].grad) is None or not is_watched(gradient):
                unwatch(self._watched.pop(index))
                self._group.drop_gradient(index)
                if not self._watched:
                    self._group.drop_partial_reduction()
            elif present is not gradient:
                unwatch(gradient)
                self._watched[index] = watch_zeroing(present)
