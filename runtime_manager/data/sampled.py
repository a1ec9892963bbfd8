"""A source whose order is drawn by the user's sampler, which every rank runs whole.

A resume turns the sampler's generators and its `state_dict` back to the epoch's start, and draws up
to the position. One that changes itself in other ways is taken through the earlier epochs first.
"""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from runtime_manager.data.batching import Batching, OrderedPlan, Plan
from runtime_manager.data.order import Position
from runtime_manager.data.samplers import (
    data_of,
    entries,
    generator_states,
    nested_samplers,
    outline_entries,
    set_entries,
    set_generators,
)
from runtime_manager.data.sources import Source
from runtime_manager.process.streams import streams

# Items are drawn in runs of growing length, each under a seed of its own. Checkpoints store only a
# position in the order, so these must never change.
_FIRST_RUN, _LONGEST_RUN = 64, 8192
_COMPARED = 256  # The items before a saved position, by which a resume knows the order again.

_OTHER_ORDER = (
    "the sampler no longer gives the order in which this state was saved, so its position means "
    "nothing here. Build the same sampler anew, with the same weights, and change them by epoch "
    "only in its set_epoch; or leave the loader out of what you load."
)


@dataclasses.dataclass
class _History:
    """What a sampler has been through.

    Attributes:
        first_epoch: What `set_epoch` is given in the loader's first. The user may have set it.
        changed_in: The first epoch in which drawing changed the sampler's data.
        left_at: By epoch, how many items had been drawn of one that was left early.
        digests: By epoch, that of its first items.
        orders: By epoch, the last two, since `peek` may have begun the next one.
    """

    first_epoch: int | None = None
    changed_in: int = sys.maxsize
    left_at: dict[int, int] = dataclasses.field(default_factory=dict)
    digests: dict[int, int] = dataclasses.field(default_factory=dict)
    orders: dict[int, _Drawn] = dataclasses.field(default_factory=dict)


class Sampled(Source):
    def __init__(self, sampler: Any, of_batches: bool) -> None:
        self._sampler, self._of_batches, self._history = sampler, of_batches, _History()

    def __len__(self) -> int:
        if not hasattr(self._sampler, "__len__"):
            raise TypeError("this loader's sampler has no length. Use loader.steps(total).")
        return len(self._sampler)

    def parts(self) -> list[Any]:
        return [each for _, each in nested_samplers(self._sampler)]

    def plan(self, position: Position, batching: Batching) -> Plan:
        order = self._order(self._history, position.seed, position.epoch)
        return OrderedPlan(order, batching, position.samples)

    def _order(self, history: _History, seed: int, epoch: int) -> _Drawn:
        items: Iterator[Any] | None = None

        def draw(start: int, count: int) -> list[Any]:
            nonlocal items
            before = history.changed_in > epoch and data_of(self._sampler)
            with streams.batch(("sampler", seed, epoch, start)):
                items = self._begin(history, epoch) if items is None else items
                drawn = list(itertools.islice(items, count))
            holds_iterator = any(isinstance(each, Iterator) for each in self.parts())
            if before and (holds_iterator or before != data_of(self._sampler)):
                history.changed_in = epoch
            if not start:
                history.digests[epoch] = _digest(drawn)
            return drawn

        if epoch not in history.orders:
            history.orders = {key: each for key, each in history.orders.items() if key == epoch - 1}
            history.orders[epoch] = _Drawn(draw, self._sampler)
        return history.orders[epoch]

    def _begin(self, history: _History, epoch: int) -> Iterator[Any]:
        told = [each for each in self.parts() if hasattr(each, "set_epoch")]
        if history.first_epoch is None:
            own = getattr(told[0], "epoch", 0) if told else 0
            history.first_epoch = max(own - epoch, 0) if isinstance(own, int) else 0
        for each in reversed(told):  # An outer one has the last word on those that it wraps.
            each.set_epoch(history.first_epoch + epoch)
        return map(list, self._sampler) if self._of_batches else iter(self._sampler)

    def describe(self, position: Position) -> str:
        order, start = self._order(self._history, position.seed, position.epoch), position.samples
        digest = _digest(order.take(max(0, start - _FIRST_RUN), start or order.reach(_FIRST_RUN)))
        return (
            f", a sampler that draws {digest:08x} (seed a generator of its own alike on all ranks)"
        )

    def leave_early(self, position: Position) -> None:
        """Leave its generators as one process would, however far workers have made it draw."""
        history, epoch = self._history, position.epoch
        if history.changed_in <= epoch:  # It cannot be turned back.
            history.left_at |= {epoch: history.orders[epoch].drawn} if position.samples else {}
        elif (order := history.orders.pop(epoch, None)) and (order.generator_states or order.moved):
            set_generators(self._sampler, order.generator_states)
            set_entries(self._sampler, order.moved)
            if position.samples:
                with streams.batch(("sampler", position.seed, epoch)):
                    items = itertools.islice(self._begin(history, epoch), position.samples)
                    collections.deque(items, 0)

    def state(self, position: Position) -> dict[str, Any]:
        history, epoch = self._history, position.epoch
        order = history.orders.get(epoch)
        earlier = None
        if history.changed_in < epoch:
            earlier = min(history.digests), [*history.left_at.items()], history.digests[epoch - 1]
        state = {
            "generators": order.generator_states if order else generator_states(self._sampler),
            "entries": order.moved if order else {},
            "digest": order and order.digest(position.samples),
            "first_epoch": history.first_epoch if epoch or position.samples else None,
            "earlier": earlier,
        }
        return {"sampler": state}

    def plan_load(
        self, position: Position, state: Mapping[str, Any]
    ) -> tuple[Position, Callable[[], None]]:
        if (own := state.get("sampler")) is None and position.samples:
            raise ValueError(_OTHER_ORDER)
        before, history = generator_states(self._sampler), _History()
        if (peeked := self._history.orders.get(0)) and self._history.changed_in == 0:
            history = self._history if peeked.is_whole else history  # Drawing anew would differ.
        try:
            if own is not None and not self._go_to(history, position, own):
                raise ValueError(_OTHER_ORDER)
            after = generator_states(self._sampler)
        finally:
            set_generators(self._sampler, before)

        def load() -> None:
            self._history = history
            set_generators(self._sampler, after)

        return position, load

    def _go_to(self, history: _History, position: Position, state: Any) -> bool:
        """Return whether the sampler gives the saved order."""
        history.first_epoch = state["first_epoch"]
        if state["earlier"]:
            first, left_at, digest = state["earlier"]
            history.left_at = dict(left_at)
            for epoch in range(first, position.epoch):
                order = self._order(history, position.seed, epoch)
                order.skip_to(history.left_at.get(epoch, sys.maxsize))
            if history.digests.get(position.epoch - 1, digest) != digest:
                return False
        if position.epoch not in history.orders:
            set_generators(self._sampler, state["generators"])
            set_entries(self._sampler, state["entries"])
        if not position.samples:
            return True
        order = self._order(history, position.seed, position.epoch)
        is_there = order.skip_to(position.samples)
        return is_there and state["digest"] in (None, order.digest(position.samples))


class _Drawn:
    """One epoch's order, of which only the part around the position is kept.

    Args:
        draw: Gives the next items, given how many came before and how many are wanted.

    Attributes:
        generator_states: Those of the sampler's own generators, before it began.
        moved: The entries of its `state_dict` that drawing has changed, as they were then.
    """

    def __init__(self, draw: Callable[[int, int], list[Any]], sampler: Any) -> None:
        self._draw, self._sampler, self._entries = draw, sampler, copy.deepcopy(entries(sampler))
        self.generator_states = generator_states(sampler)
        self.moved: dict[str, Any] = {}
        self._start, self._has_ended = 0, False
        self._kept: list[Any] = []
        self._error: BaseException | None = None

    @property
    def is_whole(self) -> bool:
        return not self._start

    @property
    def drawn(self) -> int:
        return self._start + len(self._kept)

    def reach(self, stop: int) -> int:
        while (drawn := self.drawn) < stop and not self._has_ended:
            if self._error is not None:  # A generator that has raised would look finished.
                raise RuntimeError("the sampler has failed earlier in this epoch") from self._error
            count = min(max(drawn, _FIRST_RUN), _LONGEST_RUN)
            before = outline_entries(self._sampler)
            try:
                self._kept += self._draw(drawn, count)
            except BaseException as error:
                self._error = error
                raise
            self._has_ended = self.drawn < drawn + count
            changed = {key for key, _ in before - outline_entries(self._sampler)}
            self.moved = {k: v for k, v in self._entries.items() if k in changed or k in self.moved}
        return min(stop, drawn)

    def take(self, start: int, stop: int) -> list[Any]:
        return self._kept[start - self._start : stop - self._start]

    def forget_before(self, start: int) -> None:
        if (spare := start - _COMPARED - self._start) >= _FIRST_RUN * 64:
            del self._kept[:spare]
            self._start += spare

    def skip_to(self, start: int) -> bool:
        """Return whether there are so many items."""
        for stop in range(0, start, _LONGEST_RUN):
            if self.reach(stop) < stop:
                break
            self.forget_before(stop)
        return self.reach(start) == start

    def digest(self, stop: int) -> int | None:
        return _digest(self.take(max(0, stop - _COMPARED), stop)) if stop else None


def _digest(items: list[Any]) -> int:
    return zlib.crc32(repr(_comparable(items)).encode())


def _comparable(item: Any) -> Any:
    """The same in any process and version, which an object's `repr` or a folder's name is not."""
    item = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(item, list | tuple):
        return list(map(_comparable, item))
    if isinstance(item, str):
        return item.rpartition("/")[2]
    return item if isinstance(item, int | float) else None
