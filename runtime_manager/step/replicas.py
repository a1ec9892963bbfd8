"""Checking that a model's replicas stay equal, in loops of any shape.

Healthy loops part the replicas for a while, as meta-learning and SAM do, or make them equal only
after the step, as averaging by hand does. So the ranks sketch their weights just before optimizer
steps, and the replicas count as equal if one of the recent sketches is common to all.

Not every rank need take a step, so the ranks compare after a backward that DDP has averaged, which
all of them reach. Where steps go on without one, they first find out whether all have come.
"""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from runtime_manager.comm import Communicator, Signature
from runtime_manager.errors import MismatchError, group_ranks, list_names, name_ranks, outliers
from runtime_manager.step.arrival import all_arrive
from runtime_manager.step.sketch import Projection, Sketch

_PERIOD = 6  # In averaged backward passes. It leaves a device time to lag, within ten steps.
_WINDOW = 9  # The steps in a row before which the replicas may differ, with no averaging between.
_PATIENCE = 2.0  # Seconds, at the least, for the others to arrive at the same step.
_ROUNDINGS = 8  # Rounding errors add up as a random walk. This many deviations is not one.

_NAME = "the check of the replicas"
_SIGNATURE = Signature(f"{_NAME} of a wrapped model")


class _Moment(NamedTuple):
    sketch: Sketch
    steps: int
    local_steps: int


class _Report(NamedTuple):
    """What a rank tells the others. It has only the sketches that have reached the host."""

    recent: dict[bytes, int]  # How many steps ago each digest was seen.
    unexcusing: list[bytes]  # The digests since its last local step.
    is_excused: bool
    before_local_steps: bytes | None
    is_complete: bool
    has_stepped: bool


class Replicas:
    """The check for one model.

    A *local step* is one that the user has kept from being averaged, as under `no_sync`. It excuses
    any difference, until the replicas are next found equal.

    Args:
        comm: The ranks that hold the replicas.
        name: What all of them call the model in the store.
        parameters: Returns the parameters that should be equal, by name.
        explain: Given the names of those that are not, returns this rank's likely cause and fix.
    """

    def __init__(
        self,
        comm: Communicator,
        name: str,
        parameters: Callable[[], Mapping[str, Tensor]],
        explain: Callable[[list[str]], str],
    ) -> None:
        self._comm, self._name, self._parameters, self._explain = comm, name, parameters, explain
        self._moments: collections.deque[_Moment] = collections.deque(maxlen=_WINDOW)
        self._steps = self._local_steps = self._forgiven_steps = self._backwards = 0
        self._updates = 0  # At least as many as there have been since the replicas were equal.
        self._was_local = False
        self._before_local_steps: _Moment | None = None  # They excuse no earlier difference.
        # A comparison after backward is about the steps since an earlier backward.
        self._opens_at, self._steps_at_opening = 1, 0
        self._first: _Moment | None = None
        self._collects = False
        # A run of steps with no averaging between them.
        self._run, self._run_limit, self._misses = 0, _WINDOW + 1, 0
        self._run_began = 0.0

    def before_step(self, *, is_local: bool, lengthens_run: bool) -> None:
        """Note an optimizer step. It may compare the replicas, if it `lengthens_run`."""
        self._steps += 1
        self._updates += 1
        if is_local:
            if self._local_steps == self._forgiven_steps:
                self._before_local_steps = self._now()
            self._local_steps += 1
            self._was_local = True
            return
        self._run += lengthens_run
        if self._collects or self._was_local or (lengthens_run and self._run > 1):
            self._moments.append(moment := self._now())
            self._first = self._first or (moment if self._collects else None)
        self._was_local = False
        if lengthens_run and self._run == 1:
            self._run_began = time.monotonic()
        elif lengthens_run and self._run >= self._run_limit and self._comm.is_enabled:
            self._compare_run()

    def after_averaging(self) -> None:
        """Every rank must call this at the same point."""
        self._backwards += 1
        self._updates += 1
        self._run, self._run_limit, self._misses = 0, _WINDOW + 1, 0
        if self._backwards == self._opens_at:
            self._collects, self._first, self._steps_at_opening = True, None, self._steps
        elif self._backwards > self._opens_at:
            self._comm.run(_NAME, self._compare_steps)

    def _now(self) -> _Moment:
        return _Moment(Sketch(self._parameters()), self._steps, self._local_steps)

    def require_equal(self, comm: Communicator) -> None:
        """An operation that compares the replicas as they are now."""
        now = self._now()
        if not self._are_settled(comm, self._exchange(comm, [now], waits=True)):
            self._require_close(comm, [now])

    def _compare_steps(self, comm: Communicator) -> None:
        recent = [each for each in self._moments if each.steps > self._steps_at_opening]
        recent += [self._first] if self._first and self._first not in recent else []
        reports = self._exchange(comm, recent, waits=False)
        settled = self._are_settled(comm, reports)
        if not (settled or any(each.has_stepped for each in reports)):
            return
        self._collects = False
        if settled or all(each.is_complete for each in reports):
            self._opens_at, self._first = max(self._opens_at + _PERIOD, self._backwards + 1), None
            if not settled:
                self._require_close(comm, [*recent, self._now()])

    def _compare_run(self) -> None:
        place = f"{self._name}/{self._comm.calls}/{self._backwards}/{self._misses}"
        patience = max(_PATIENCE, (time.monotonic() - self._run_began) / self._run * _WINDOW)
        with all_arrive(self._comm, place, patience) as arrived:
            if arrived:
                self._comm.run(_NAME, self._compare_window)
            else:  # This rank may train alone, and should then rarely wait.
                self._misses += 1
                self._run_limit = 4 * self._run

    def _compare_window(self, comm: Communicator) -> None:
        self._misses, self._run_limit = 0, self._run + _WINDOW
        recent = list(self._moments)
        if not self._are_settled(comm, reports := self._exchange(comm, recent, waits=False)):
            reports = self._exchange(comm, recent, waits=True)
        if common := _common([each.recent for each in reports]):
            self._run_limit -= min(max(each.recent[key] for each in reports) for key in common)
        elif not self._are_settled(comm, reports):
            self._require_close(comm, recent)

    def _exchange(
        self, comm: Communicator, recent: Sequence[_Moment], waits: bool
    ) -> list[_Report]:
        ready = [each for each in recent if waits or each.sketch.is_ready]
        is_excused = self._local_steps > self._forgiven_steps
        older = [m for m in self._moments if waits or m.sketch.is_ready] if is_excused else []
        before = self._before_local_steps
        mine = _Report(
            {each.sketch.digest: self._steps - each.steps for each in ready},
            [m.sketch.digest for m in older + ready if m.local_steps == self._local_steps],
            is_excused,
            before.sketch.digest if before and (waits or before.sketch.is_ready) else None,
            len(ready) == len(recent),
            self._steps > self._steps_at_opening,
        )
        return list(map(_Report, *comm.exchange(_SIGNATURE, self._name, tuple(mine))))

    def _are_settled(self, comm: Communicator, reports: list[_Report]) -> bool:
        """Whether the replicas have been equal, or need not have been."""
        is_excused = any(each.is_excused for each in reports)
        if is_excused and _common([each.unexcusing for each in reports]):
            self._forgiven_steps, is_excused = self._local_steps, False
        if None not in (earlier := {each.before_local_steps for each in reports}):
            before, self._before_local_steps = self._before_local_steps, None
            if before and is_excused and len(earlier) > 1:
                self._require_close(comm, [before])
        if are_equal := bool(_common([each.recent for each in reports])):
            self._updates = 0
        return are_equal or is_excused

    def _require_close(self, comm: Communicator, recent: Sequence[_Moment]) -> None:
        """Raise unless the replicas have been equal but for rounding, as on unlike processors."""
        mine = [{k: tuple(v) for k, v in each.sketch.projections().items()} for each in recent]
        sketches, updates = comm.exchange(_SIGNATURE, self._name, (mine, self._updates))
        limit = _ROUNDINGS * math.sqrt(max(updates) + _WINDOW)
        for first in sketches[0]:
            if all(any(not _apart(first, each, limit) for each in theirs) for theirs in sketches):
                return
        latest = [theirs[-1] for theirs in sketches]
        names = list({n: None for each in latest for n in _apart(latest[0], each, limit)})
        # Ranks are on one side if they are close to the same rank.
        sides = group_ranks(
            (rank, next(i for i, other in enumerate(latest) if not _apart(other, each, limit)))
            for rank, each in zip(comm.ranks, latest, strict=True)
        )
        odd = outliers(sides.values())
        (causes,) = comm.exchange(_SIGNATURE, self._name, (self._explain(names),))
        error = MismatchError(
            f"the ranks no longer train the same model: {name_ranks(odd)} of "
            f"{name_ranks(comm.ranks)} {'has' if len(odd) == 1 else 'have'} other values for "
            f"{list_names(names)}. {next(filter(None, causes), _UNKNOWN)} To make the replicas "
            "equal again, load a checkpoint or call broadcast_parameters. If they are meant to "
            "differ, take those steps under no_sync, or set check_collectives=False.",
            odd,
        )
        raise comm.raised_by_all(error)


_UNKNOWN = (
    "Their gradients were averaged, so look for what the ranks then do differently: a learning "
    "rate that differs, a step that only some skip, gradients that each scales or clips by a "
    "number of its own, or weights that one changes alone."
)


def _common(digests: Sequence[Any]) -> set[bytes]:
    return set(digests[0]).intersection(*digests[1:])


def _apart(first: dict[str, Any], second: dict[str, Any], limit: float) -> list[str]:
    """The names whose projections are further apart than `limit` roundings."""
    pairs = ((n, Projection(*first[n]), Projection(*second[n])) for n in first if n in second)
    return [
        name
        for name, one, other in pairs
        if math.isfinite(one.value) != math.isfinite(other.value)
        or abs(one.value - other.value) > limit * max(one.rounding, other.rounding)
    ]
