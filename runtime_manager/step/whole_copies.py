"""The whole copies that FSDP leaves in a module after a forward, in place of its parameters.

FSDP throws them away at the next backward. But until then `parameters()` returns them, so
`zero_grad`, `requires_grad_` and changes in place all miss the shards.
"""

from __future__ import annotations

import torch
from torch import Tensor

from runtime_manager.compat.torch_autograd import is_capturing
from runtime_manager.compat.torch_fsdp import ParamGroup
from runtime_manager.compat.torch_tensors import version
from runtime_manager.step.sketch import Sketch, apart

_PERIOD = 7


class WholeCopies:
    """Carries what the user does to one group's copies over to its shards, or tells of its loss.

    Attributes:
        is_spent: Whether an optimizer has stepped on the shards' present gradients.
    """

    def __init__(self, group: ParamGroup, names: list[str], checked: bool) -> None:
        self.is_spent = False
        self._group, self._names, self._checked = group, names, checked
        # As the last forward left them. The first is empty while no copies are left.
        self._copy_versions: list[int] = []
        self._shard_versions: list[int] = []
        self._trainable: list[bool] = []
        # Versions miss changes through `.data`, and count those that were undone. Values tell
        # both, but in training they cost too much to be read at every step.
        self._uses = 0
        self._values: Sketch | None = None
        self._unread: list[tuple[Sketch, Sketch]] = []
        self._written: set[str] = set()
        # A copy's gradient is None, so `zero_grad` would leave no trace. One of them gets zeros.
        self._marked: tuple[Tensor, Tensor] | None = None

    def after_forward(self) -> None:
        copies, shards = self._group.copies(), self._group.shards()
        versions = list(map(version, copies))
        if not self._copy_versions:
            is_due = self._uses % _PERIOD == 0 or not torch.is_grad_enabled()
            is_due &= not is_capturing()
            self._values = self._sketch() if self._checked and is_due else None
            self._uses += 1
        elif versions != self._copy_versions:  # What forward itself writes is its own affair.
            self._values = None
        self._copy_versions, self._shard_versions = versions, list(map(version, shards))
        self._trainable = [each.requires_grad for each in copies]
        if self.is_spent and not any(self._group.has_gradients()):
            pairs = zip(copies, shards, strict=True)
            stale = [copy for copy, shard in pairs if shard.grad is not None]
            if stale and not (smallest := min(stale, key=Tensor.numel)).is_inference():
                with torch.inference_mode(False):
                    smallest.grad = torch.zeros_like(smallest)
                self._marked = smallest, smallest.grad

    def note_step(self) -> None:
        self.is_spent = True

    def note_reduction(self) -> None:
        self.is_spent = False

    def settle(self, *, ends: bool, may_wait: bool) -> list[str]:
        """Return the names of the copies whose changes are lost, once their use `ends`.

        Unless it `may_wait` for a device, a change through `.data` may be told by a later call.
        """
        lost = self._end_use(ends) if self._copy_versions else []
        while self._unread and not is_capturing() and (may_wait or self._unread[0][1].is_ready):
            before, after = self._unread.pop(0)
            if before.digest != after.digest:
                lost += apart(before.projections(), after.projections(), 1, finely=True)
        return lost

    def _end_use(self, ends: bool) -> list[str]:
        self._carry_zero_grad()
        copies, shards = self._group.copies(), self._group.shards()
        for index, (copy, shard) in enumerate(zip(copies, shards, strict=True)):
            if version(copy) != self._copy_versions[index]:
                self._copy_versions[index] = version(copy)
                self._written.add(self._names[index])
            if copy.requires_grad != shard.requires_grad:
                self._trainable[index] = not self._trainable[index]
                copy.requires_grad = shard.requires_grad = self._trainable[index]
        are_outdated = list(map(version, shards)) != self._shard_versions
        if self._group.is_whole and not (ends or are_outdated):
            return []
        values, written = self._values, [name for name in self._names if name in self._written]
        self._values, self._copy_versions, self._written = None, [], set()
        if are_outdated:
            self._group.reshard()
            return []
        # In a coarser dtype, a small change such as a moving average's is lost in rounding.
        is_rounded = written and copies[0].dtype != shards[0].dtype
        if values is None or is_rounded or not self._group.is_whole:
            return written
        self._unread.append((values, self._sketch()))
        return []

    def _sketch(self) -> Sketch:
        return Sketch(dict(zip(self._names, self._group.copies(), strict=True)))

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
