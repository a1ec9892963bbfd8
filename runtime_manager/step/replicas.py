"""Checking that a model's replicas stay equal, in loops of any shape.

Healthy loops part the replicas for a while, as meta-learning and SAM do, or make them equal only
after the step, as averaging by hand does. So the ranks sketch their weights just before optimizer
steps, and the replicas count as equal if one of the recent sketches is common to all.

Not every rank need take a step, so the ranks compare after a backward that DDP has averaged, which
all of them reach. Where steps go on without one, they first find out whether all have come.
"""

from __future__ import annotations

import collections
import time
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from runtime_manager.comm import Communicator, Signature
from runtime_manager.step.arrival import all_arrive
from runtime_manager.step.local_steps import LocalReport, LocalSteps
from runtime_manager.step.sketch import Sketch, common_digests
from runtime_manager.step.verdict import require_close

_PERIOD = 7  # A fault is then found in its ninth step, which leaves a device one to lag by.
_WINDOW = 9  # The steps in a row before which the replicas may differ, with no averaging between.
_PATIENCE = 2.0  # Seconds, at the least, for the others to arrive at the first attempt.

_NAME = "the check of the replicas"


class _Model(Protocol):
    name: str

    def replicated(self) -> Mapping[str, Tensor]: ...
    def explain(self, names: list[str]) -> str: ...


class _Moment(NamedTuple):
    sketch: Sketch
    steps: int


class _Report(NamedTuple):
    """What a rank tells the others. It has only the sketches that have reached the host."""

    recent: dict[bytes, int]  # How many steps ago each digest was seen.
    local: tuple[Any, ...]  # An exchange takes only plain tuples.
    is_complete: bool
    has_stepped: bool


class Replicas:
    """The check for one model."""

    def __init__(self, comm: Communicator, model: _Model) -> None:
        self._comm, self._model = comm, weakref.proxy(model)  # A cycle would keep its weights.
        self._signature = Signature(f"{_NAME} of a wrapped model", "", model.name.encode())
        self._moments: collections.deque[_Moment] = collections.deque(maxlen=_WINDOW)
        self._steps = self._backwards = 0
        self._updates = 0  # At least as many as there have been since the replicas were equal.
        self._local_steps = LocalSteps()
        # A comparison after backward is about the steps since an earlier backward.
        self._is_open, self._steps_at_opening = False, -_PERIOD
        self._first: _Moment | None = None
        self._collects = False
        # A run of steps with no averaging between them.
        self._run, self._stepped_at = 0, 0.0
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._vain_waits = 0  # Since the ranks last came at the same step.
        self._run_limit = self._first_run_limit = _WINDOW + 1

    @property
    def is_at_end_of_run(self) -> bool:
        """Whether the next step that lengthens the run will compare the replicas."""
        return self._run + 1 >= self._run_limit

    def before_step(self, *, is_local: bool, lengthens_run: bool, is_taken: bool = False) -> None:
        """Note an optimizer step. It may compare the replicas, if it `lengthens_run`.

        A step that `is_taken` already, as a compiled one is, has changed the weights.
        """
        self._steps += 1
        self._updates += 1
        if is_local:
            place = self._backwards, self._run
            self._local_steps.note_local_step(
                place, None if is_taken else lambda: self._now().sketch
            )
            return
        self._run += lengthens_run
        follows_local = self._local_steps.was_last_step
        self._local_steps.note_other_step()
        if self._collects or follows_local or (lengthens_run and self._run > 1):
            self._moments.append(moment := self._now())
            self._local_steps.note_sketch(moment.sketch)
            self._first = self._first or (moment if self._collects else None)
        if lengthens_run:
            self._step_seconds.append(time.monotonic() - self._stepped_at)
            if self._run >= self._run_limit and self._comm.is_enabled:
                self._compare_run()
            self._stepped_at = time.monotonic()

    def after_averaging(self) -> None:
        """Every rank must call this at the same point."""
        self._backwards += 1
        self._updates += 1
        self._run, self._run_limit = 0, self._first_run_limit
        self._comm.run(_NAME, self._compare_steps if self._is_open else self._open_if_due)

    def _now(self, skipped: Collection[str] = ()) -> _Moment:
        named = {name: p for name, p in self._model.replicated().items() if name not in skipped}
        return _Moment(Sketch(named), self._steps)

    def require_equal(self, comm: Communicator, skipped: Collection[str]) -> None:
        """An operation that compares the replicas as they are now."""
        now = self._now(skipped)
        self._local_steps.note_sketch(now.sketch)
        if not self._are_settled(self._exchange(comm, [now], waits=True)):
            self._require_close(comm, [now.sketch])
        elif earlier := self._local_steps.earlier_difference:
            self._require_close(comm, [earlier, now.sketch])

    def _open_if_due(self, comm: Communicator) -> None:
        (steps,) = comm.exchange(self._signature, None, (self._steps - self._steps_at_opening,))
        if max(steps) >= _PERIOD or self._local_steps.earlier_difference:
            self._is_open = self._collects = True
            self._steps_at_opening = self._steps

    def _compare_steps(self, comm: Communicator) -> None:
        recent = [each for each in self._moments if each.steps > self._steps_at_opening]
        recent += [self._first] if self._first and self._first not in recent else []
        reports = self._exchange(comm, recent, waits=False)
        settled = self._are_settled(reports)
        if not (settled or any(each.has_stepped for each in reports)):
            return
        self._collects = False
        if settled or all(each.is_complete for each in reports):
            self._is_open, self._first = False, None
            if not settled:
                self._require_close(comm, [each.sketch for each in (*recent, self._now())])

    def _compare_run(self) -> None:
        """A rank that has skipped steps comes some iterations later, so the others try again."""
        place = f"{self._model.name}/{self._backwards}/{self._run_limit}"
        # The quickest step is the least likely to include another rank's wait.
        patience = max(_PATIENCE, min(self._step_seconds) * _WINDOW) / 2 ** min(self._vain_waits, 4)
        with all_arrive(self._comm, place, patience) as arrived:
            if arrived:
                self._comm.run(_NAME, self._compare_window)
                return
        # This rank may train alone, and should then wait ever less.
        self._vain_waits += 1
        if self._run == self._run_limit:
            self._first_run_limit *= 4
        elif self._run >= self._run_limit + _WINDOW:
            self._run_limit *= 4

    def _compare_window(self, comm: Communicator) -> None:
        runs, limits = comm.exchange(self._signature, None, (self._run, self._first_run_limit))
        self._run, self._run_limit = max(runs), max(runs) + _WINDOW
        recent = list(self._moments)
        if not self._are_settled(reports := self._exchange(comm, recent, waits=False)):
            reports = self._exchange(comm, recent, waits=True)
        if common := common_digests([each.recent for each in reports]):
            age = min(max(each.recent[key] for each in reports) for key in common)
            self._run_limit -= min(age, _WINDOW - 1)
        elif not self._are_settled(reports):
            self._require_close(comm, [each.sketch for each in recent])
        if min(runs) < max(runs):  # Ranks that take unequal numbers of steps would wait each time.
            self._first_run_limit, self._run_limit = max(limits), 4 * self._run
        else:
            self._first_run_limit, self._vain_waits = _WINDOW + 1, 0

    def _exchange(
        self, comm: Communicator, recent: Sequence[_Moment], waits: bool
    ) -> list[_Report]:
        ready = [each for each in recent if waits or each.sketch.is_ready]
        mine = _Report(
            {each.sketch.digest: self._steps - each.steps for each in ready},
            tuple(self._local_steps.report(waits)),
            len(ready) == len(recent),
            self._steps > self._steps_at_opening,
        )
        return list(map(_Report, *comm.exchange(self._signature, None, tuple(mine))))

    def _are_settled(self, reports: list[_Report]) -> bool:
        """Whether the replicas have been equal, or need not have been."""
        is_excused = self._local_steps.are_excused([LocalReport(*each.local) for each in reports])
        if are_equal := bool(common_digests([each.recent for each in reports])):
            self._updates = 0
        return are_equal or is_excused

    def _require_close(self, comm: Communicator, recent: Sequence[Sketch]) -> None:
        require_close(comm, self._signature, recent, self._updates, self._model.explain)
