"""What watchdogs say to each other, besides a `Failure`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime_manager.rendezvous.messages import Message

Progress = dict[str, int]  # How many collectives a rank has entered, in each group.


class Heartbeat(Message):
    """The sender is alive."""


class AllFinished(Message):
    """Every rank has sent its `Departure`."""


@dataclass(frozen=True)
class Departure(Message):
    """A rank has finished. Until it says that this is `final`, a thread may make raw calls."""

    rank: int
    progress: Progress
    final: bool = True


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
    operation: str = ""  # As torch names it, where that is known.
    any_of: Sequence[int] = ()  # If any one of `ranks` will do: the `number` for each.

    @property
    def on_gloo(self) -> bool:
        return self.group.endswith(":gloo")

    @property
    def is_collective(self) -> bool:
        return self.operation not in ("", "send", "recv")

    @property
    def needs_all(self) -> bool:
        """Whether it cannot end without each member. With a root, a rank may need only that."""
        return self.ours or self.operation not in ("", "broadcast", "reduce", "gather", "scatter")

    def awaits(self, rank: int, progress: Progress) -> bool:
        """Whether a member that has come only that far is yet to arrive."""
        number = self.any_of[self.ranks.index(rank)] if self.any_of else self.number
        return progress.get(self.group, 0) < number


class Sample(NamedTuple):
    """What a rank waits for at one moment. It is not sent.

    Attributes:
        waits: All of that.
        in_main: Those that keep the main thread from running Python.
        blocking: If no thread can go on before one of these ends, those; else none.
        held: The communicators that count a call which has not yet come to its exchange.
        optional: The receives of daemon threads, for messages that need never come.
    """

    waits: Sequence[Wait]
    in_main: Sequence[Wait] = ()
    blocking: Sequence[Wait] = ()
    held: Sequence[str] = ()
    optional: Sequence[Wait] = ()


@dataclass(frozen=True)
class Stall(Message):
    """A rank's `Sample.blocking` has not changed for a while. With no `waits`: now it has."""

    rank: int
    waits: Sequence[Wait]
    held: Sequence[str]
    progress: Progress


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
