"""What a source of samples is, and the plainest one: each index once, shuffled or not."""

from __future__ import annotations

import abc
from collections.abc import Callable, Mapping, Sized
from typing import Any

from runtime_manager.data.batching import Batching, OrderedPlan, Plan
from runtime_manager.data.order import IndexedOrder, Position


class Source(abc.ABC):
    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of items in a whole epoch."""

    @abc.abstractmethod
    def plan(self, position: Position, batching: Batching) -> Plan: ...

    @abc.abstractmethod
    def plan_load(
        self, position: Position, state: Mapping[str, Any]
    ) -> tuple[Position, Callable[[], None]]:
        """Raise `ValueError`, or return the state's whole position, and what goes there."""

    def state(self, position: Position) -> dict[str, Any]:
        """What it adds to the loader's."""
        return {"sampler": None}

    def parts(self) -> list[Any]:
        """The user's objects that decide the order, beside the dataset."""
        return []

    def begin(self, position: Position) -> Position:
        """A new loader's position."""
        return position

    def after(self, position: Position, is_dropped: bool) -> Position:
        """The position once this epoch has ended, or its rest `is_dropped`."""
        return position._replace(epoch=position.epoch + 1, samples=0)

    def describe(self, position: Position) -> str:
        """What else the ranks must agree on to begin there."""
        return ""

    def leave_early(self, position: Position) -> None:  # noqa: B027
        """Called when an epoch will not be read beyond the position."""


class Indexed(Source):
    """A source whose order follows from the position alone."""

    def __init__(self, dataset: Sized) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def plan(self, position: Position, batching: Batching) -> Plan:
        return OrderedPlan(IndexedOrder(position), batching, position.samples)

    def plan_load(
        self, position: Position, state: Mapping[str, Any]
    ) -> tuple[Position, Callable[[], None]]:
        if state.get("sampler") is not None and position.samples:
            raise ValueError("this state has a sampler's position, and the loader has no sampler.")
        return position, lambda: None
