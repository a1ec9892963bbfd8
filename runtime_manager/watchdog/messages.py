"""What watchdogs say to each other, besides a `Failure`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from runtime_manager.rendezvous.messages import Message

Progress = dict[str, int]  # How many collectives a rank has entered, in each group.


class Heartbeat(Message):
    """The sender is alive."""


class AllFinished(Message):
    """Every rank has sent its `Departure`."""


@dataclass(frozen=True)
class Departure(Message):
    """A rank has finished, and will enter no more collectives."""

    rank: int
    progress: Progress


@dataclass(frozen=True)
class Wait(Message):
    """A call that has not returned, or a collective that torch has not finished."""

    group: str
    number: int  # Within the group. A member whose progress is lower has not arrived.
    ranks: Sequence[int]
    call: str
    limit: float
    began: float  # On its own rank's clock.
    ours: bool = False

    @property
    def on_gloo(self) -> bool:
        return self.group.endswith(":gloo")

    def is_beyond(self, progress: Progress) -> bool:
        """Whether a member that has come only that far is yet to arrive."""
        return progress.get(self.group, 0) < self.number


@dataclass(frozen=True)
class Complaint(Message):
    """A rank has waited long."""

    rank: int
    wait: Wait
    waited: float

    @property
    def expired(self) -> bool:
        return self.waited >= self.wait.limit


@dataclass(frozen=True)
class Poll(Message):
    """The root asks every rank for its `Status`."""

    number: int


@dataclass(frozen=True)
class Status(Message):
    """What a rank is doing."""

    poll: int
    rank: int
    waits: Sequence[Wait]
    progress: Progress
    stack: str


@dataclass(frozen=True)
class Notice(Message):
    """A line for `rank` to log, which says whom it waits for."""

    rank: int
    text: str
