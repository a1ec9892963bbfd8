"""How an epoch is cut into steps, and a step into each rank's batches. Nothing communicates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from runtime_manager.comm.sharding import bounds
from runtime_manager.data.order import Order


class Step(NamedTuple):
    """One rank's part of a step, before it is read."""

    start: int
    stop: int
    is_last: bool
    batches: dict[int, list[Any]]  # The indices of each, by the position at which it begins.
    progress: Any = None  # A stream's, after it.
    error: Exception | None = None  # What all ranks raise in its place.


class Plan(Protocol):
    """The steps from one position to the end of its epoch."""

    def has_step(self) -> bool: ...

    def require_batches(self, needs_step: bool) -> None:
        """Raise `ValueError` if a rank would get none that it needs."""

    def steps(self, is_for: bool) -> Generator[Step, None, None]: ...

    def peek(self) -> Step: ...

    def go_past(self, step: Step) -> None: ...


class _Count(list[int]):
    def __deepcopy__(self, memo: object) -> _Count:
        return self


def _may_reorder(method: Callable[..., Any]) -> Any:
    def call(self: MicroBatches, *args: Any, **kwargs: Any) -> Any:
        before = list(map(id, self))
        result = method(self, *args, **kwargs)
        if any(a != b and a in before for a, b in zip(map(id, self), before, strict=False)):
            self.sizes = {}
        return result

    return call


class MicroBatches(list[Any]):
    """One rank's part of a step, with what `accumulate` needs to know of it. Copies share that.

    Attributes:
        ranks: Those that share the step.
        place: The step's, for the random streams.
        sizes: Each batch's number of samples, by the position at which it begins. A step whose
            batches have changed places has none, and so is just a list.
        accumulations: How many there have been over this step, in a list of one.
    """

    def __init__(
        self,
        batches: Iterable[Any] = (),
        ranks: tuple[int, ...] | None = None,
        place: object = None,
        sizes: dict[int, int] | None = None,
    ) -> None:
        super().__init__(batches)
        self.ranks, self.place, self.sizes, self.accumulations = (
            ranks,
            place,
            sizes or {},
            _Count([0]),
        )

    sort, reverse = _may_reorder(list.sort), _may_reorder(list.reverse)
    insert, pop = _may_reorder(list.insert), _may_reorder(list.pop)
    __setitem__, __delitem__ = _may_reorder(list.__setitem__), _may_reorder(list.__delitem__)
    remove = _may_reorder(list.remove)


@dataclass(frozen=True)
class Batching:
    """The sizes count an order's items. With `of_batches`, each of those is a whole batch."""

    global_size: int
    micro_size: int | None
    drop_last: bool
    of_batches: bool
    rank: int
    world_size: int

    def __str__(self) -> str:
        sizes = f"global_batch_size={self.global_size}, micro_batch_size={self.micro_size}"
        sizes = f"batches_per_step={self.global_size}" if self.of_batches else sizes
        return f"{sizes}, drop_last={self.drop_last}"

    @property
    def fewest(self) -> int:
        """The smallest step. Fewer items than that join the step before."""
        if self.drop_last:
            return self.global_size
        return self.world_size if self.micro_size is None else 1

    def count(self, items: int) -> int:
        """The number of steps that so many items make."""
        full, rest = divmod(items, self.global_size)
        return full + (rest >= self.fewest)

    def require_no_empty_share(self, samples: int, what: str) -> None:
        if self.micro_size is None and samples < self.world_size:
            raise ValueError(
                f"{what} has {samples} samples, too few to give each of {self.world_size} ranks a "
                "batch. Pass micro_batch_size, with which a rank's share may be empty, or use "
                "fewer ranks."
            )


@functools.lru_cache(maxsize=64)
def cut(batching: Batching, size: int) -> list[tuple[int, int]]:
    """Where this rank's batches start and stop within a step.

    Micro-batches are cut first, so that they are the same on any number of ranks, unless that would
    leave ranks idle in every step.
    """
    micro, among = batching.micro_size or size, (batching.rank, batching.world_size)
    if batching.micro_size and -(-batching.global_size // micro) >= batching.world_size:
        start, stop = (min(each * micro, size) for each in bounds(-(-size // micro), *among))
    else:
        start, stop = bounds(size, *among)
    return [(at, min(at + micro, stop)) for at in range(start, stop, micro)]


class OrderedPlan:
    """That of an `order` which every rank knows whole, from the item `start` on."""

    def __init__(self, order: Order, batching: Batching, start: int) -> None:
        self._order, self._batching, self._start = order, batching, start

    def has_step(self) -> bool:
        return self._has_step(self._start)

    def _has_step(self, start: int) -> bool:
        return self._order.reach(stop := start + self._batching.fewest) == stop

    def require_batches(self, needs_step: bool) -> None:
        start, batching = self._start, self._batching
        left = self._order.reach(start + batching.world_size) - start
        if not start:
            batching.require_no_empty_share(left, "the dataset")
        elif left and not batching.drop_last:
            batching.require_no_empty_share(left, "the rest of the resumed epoch")
        if needs_step and not start and not self.has_step():
            raise ValueError(f"an epoch of this loader has no step, with {batching}.")

    def steps(self, is_for: bool) -> Generator[Step, None, None]:
        order, batching, start = self._order, self._batching, self._start
        is_last = not self._has_step(start)
        while not is_last:
            stop = start + batching.global_size
            if (is_last := not self._has_step(stop)) and not batching.drop_last:
                stop = order.reach(stop + batching.fewest)
            own = cut(batching, stop - start)
            batches = {start + a: order.take(start + a, start + b) for a, b in own}
            if batching.of_batches:
                batches = {at: batch for at, (batch,) in batches.items()}
            yield Step(start, stop, is_last, batches)
            start = stop

    def peek(self) -> Step:
        return next(self.steps(is_for=False))

    def go_past(self, step: Step) -> None:
        self._order.forget_before(step.stop)
