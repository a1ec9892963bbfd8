"""The tree that joins the ranks' watchdogs. Each has a few neighbours, however large the job."""

from __future__ import annotations

from dataclasses import dataclass

FAN_OUT = 8


@dataclass(frozen=True)
class Tree:
    size: int
    root: int

    def _swap(self, rank: int) -> int:
        """A rank's place in a heap, or the rank at a place: the root and rank 0 trade."""
        return 0 if rank == self.root else self.root if rank == 0 else rank

    def parent(self, rank: int) -> int | None:
        return None if rank == self.root else self._swap((self._swap(rank) - 1) // FAN_OUT)

    def children(self, rank: int) -> list[int]:
        first = self._swap(rank) * FAN_OUT + 1
        return [self._swap(place) for place in range(first, min(first + FAN_OUT, self.size))]
