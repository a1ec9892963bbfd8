"""The whole copies that FSDP leaves in a module after a forward, in place of its parameters.

FSDP throws them away at the next backward. But until then `parameters()` returns them, so
`zero_grad`, `requires_grad_` and changes in place all miss the shards.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from runtime_manager.comm.tensors import is_plain
from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.compat.torch_tensors import local_tensor, version
from runtime_manager.state.shards import own_part


class _Left(NamedTuple):
    """How a forward left the group."""

    copy_versions: list[int]
    shard_versions: list[int]
    trainable: list[bool]
    awaits_backward: bool


class WholeCopies:
    """Carries what the user does to one group's copies over to its shards, where it can."""

    def __init__(self, group: ParamGroup, names: list[str]) -> None:
        self._group, self._names = group, names
        self._left: _Left | None = None
        self._is_spent = False  # Whether an optimizer has stepped on the shards' gradients.
        # A copy's gradient is None, so `zero_grad` would leave no trace. One of them gets zeros.
        self._marked: tuple[Tensor, Tensor] | None = None

    def after_forward(self) -> None:
        copies, shards = self._group.copies(), self._group.shards()
        self._left = self._left or _Left(
            list(map(version, copies)),
            list(map(version, shards)),
            [each.requires_grad for each in copies],
            torch.is_grad_enabled(),
        )
        stale = [c for c, s in zip(copies, shards, strict=True) if s.grad is not None]
        if self._is_spent and stale and not any(self._group.has_gradients()):
            smallest = min(stale, key=Tensor.numel)
            if not smallest.is_inference():
                with torch.inference_mode(False):
                    smallest.grad = torch.zeros_like(smallest)
                self._marked = smallest, smallest.grad

    def after_reduce(self) -> None:
        self._is_spent = False

    def after_step(self) -> None:
        self._is_spent = True

    def settle(self, *, ends: bool, may_wait: bool) -> list[str]:
        """Return the names of the copies whose changes are lost, if their use `ends` here.

        Unless it `may_wait` for a device, it reads no values between a forward and its backward.
        """
        if (left := self._left) is None:
            return []
        self._carry_zero_grad()
        copies, shards = self._group.copies(), self._group.shards()
        for index, (copy, shard) in enumerate(zip(copies, shards, strict=True)):
            if copy.requires_grad != shard.requires_grad:
                left.trainable[index] = not left.trainable[index]
                copy.requires_grad = shard.requires_grad = left.trainable[index]
        if list(map(version, shards)) != left.shard_versions:  # Then the copies are out of date.
            self._left = None
            self._group.reshard()
            return []
        if self._group.is_whole and not ends:
            return []
        self._left = None
        changed = [version(c) != old for c, old in zip(copies, left.copy_versions, strict=True)]
        # A version misses changes through `.data`, and counts those that were undone.
        if self._group.is_whole and (may_wait or any(changed) or not left.awaits_backward):
            changed = list(map(_differs, copies, shards))
        return [name for name, is_lost in zip(self._names, changed, strict=True) if is_lost]

    def _carry_zero_grad(self) -> None:
        if self._marked is None:
            return
        (copy, zeros), self._marked = self._marked, None
        if copy.grad is zeros and not version(zeros):
            copy.grad = None
            return
        for shard in self._group.shards():
            if shard.grad is not None:
                shard.grad = None if copy.grad is None else shard.grad.detach().zero_()


def _differs(copy: Tensor, shard: Tensor) -> bool:
    whole, part = local_tensor(copy).detach(), local_tensor(shard).detach()
    if not (is_plain(whole) and is_plain(part) and part.is_floating_point() and part.numel()):
        return False
    mine, original = own_part(shard, whole, copy), part.to(whole)
    rounding = 8 * torch.finfo(whole.dtype).eps * original.abs().max()
    return bool((mine - original).abs().max() > rounding)
