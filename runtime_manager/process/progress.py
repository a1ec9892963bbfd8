"""How far this process's training has come, for `runtime-manager status`."""

from __future__ import annotations


class _Progress:
    step: int | None = None  # Of the loader that last gave one.
    checkpoint: str | None = None  # The latest that this rank knows to be whole.

    def note_step(self, step: int) -> None:
        self.step = step

    def note_checkpoint(self, path: object) -> None:
        self.checkpoint = str(path)

    def clear(self) -> None:
        self.step = self.checkpoint = None


progress = _Progress()
