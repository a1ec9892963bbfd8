"""Steps that the user has kept from being averaged, as under `no_sync`, and what they excuse.

They excuse a difference between the replicas until those are next equal, or the loop goes on
without such steps. One that was there before them may be a fault, or the first part of a round of
local SGD, so it is only a suspicion until the weights are exported.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from runtime_manager.step.sketch import Sketch, common_digests

_EXCUSED = 3  # The other steps that may follow a local one, while the replicas still differ.
_MOST_KEPT = 8


class LocalReport(NamedTuple):
    """What a rank tells the others.

    Attributes:
        holds: Whether its last local step is recent enough to excuse a difference.
        since: The digests since its last local step.
        first_steps: By the place where local steps began, the digest then. With it are those since
            the local steps before, or None if those excused nothing any more.
    """

    holds: bool
    since: list[bytes]
    first_steps: dict[Hashable, tuple[bytes, list[bytes] | None]]


class LocalSteps:
    """Those of one rank on one model.

    Attributes:
        earlier_difference: The sketch from before local steps that began on unequal replicas.
    """

    def __init__(self) -> None:
        self.earlier_difference: Sketch | None = None
        self._others = _EXCUSED + 1  # How many other steps have followed the last one.
        self._since: collections.deque[Sketch] = collections.deque(maxlen=_MOST_KEPT)
        self._first_steps: dict[Hashable, tuple[Sketch, list[Sketch] | None]] = {}

    @property
    def was_last_step(self) -> bool:
        return self._others == 0

    def note_local_step(self, place: Hashable, sketch: Callable[[], Sketch] | None) -> None:
        """`place` is where the loop is, by counts that all ranks share."""
        if sketch and not self.was_last_step and place not in self._first_steps:
            self._first_steps[place] = (
                sketch(),
                [*self._since] if self._others <= _EXCUSED else None,
            )
            if len(self._first_steps) > _MOST_KEPT:
                del self._first_steps[next(iter(self._first_steps))]
        self._others = 0
        self._since.clear()

    def note_other_step(self) -> None:
        self._others += 1

    def note_sketch(self, sketch: Sketch) -> None:
        if self._others <= _EXCUSED:
            self._since.append(sketch)

    def report(self, waits: bool) -> LocalReport:
        """Unless it `waits`, this has only the sketches that have reached the host."""

        def digests(sketches: Iterable[Sketch]) -> list[bytes]:
            return [each.digest for each in sketches if waits or each.is_ready]

        first_steps = {
            place: (sketch.digest, None if earlier is None else digests(earlier))
            for place, (sketch, earlier) in self._first_steps.items()
            if waits or sketch.is_ready
        }
        return LocalReport(self._others <= _EXCUSED, digests(self._since), first_steps)

    def are_excused(self, reports: Sequence[LocalReport]) -> bool:
        """Whether the replicas may differ now."""
        holds = any(each.holds for each in reports)
        if holds and common_digests([each.since for each in reports]):
            self._others, holds = _EXCUSED + 1, False
        for place in reports[0].first_steps:
            if all(place in each.first_steps for each in reports):
                sketch, _ = self._first_steps.pop(place)
                digests, earlier = zip(*(each.first_steps[place] for each in reports), strict=True)
                were_equal = earlier.count(None) == len(earlier) or (
                    None not in earlier and common_digests(earlier)
                )
                if holds and were_equal and len(set(digests)) > 1:
                    self.earlier_difference = sketch
        self.earlier_difference = self.earlier_difference if holds else None
        return holds
