"""What watchdogs say to each other, besides a `Failure`, and what each sees of its own rank."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from runtime_manager.rendezvous.messages import Message
from runtime_manager.watchdog.failure import Failure

Progress = dict[str, int]  # How many calls a rank has entered, in each group.
UNKNOWN = "torch:unknown"  # A key of `Progress`: the rank may have come further in torch's groups.


@dataclass(frozen=True)
class Heartbeat(Message):
    """The sender is alive. At `port`, its process answers even while a call holds the GIL."""

    port: int


class AllFinished(Message):
    """Every rank has sent its `Departure`."""


@dataclass(frozen=True)
class Departure(Message):
    """A rank has finished. `failure` tells of an exception that it was handling at the time."""

    rank: int
    progress: Progress
    failure: Failure | None = None


@dataclass(frozen=True)
class Wait(Message):
    """A call that has not returned, or a collective that torch has not finished.

    Attributes:
        number: Its place in `group`. A member whose progress is lower has not arrived.
        began: On its own rank's clock.
        ours: Whether it is a call of the runtime's, and not of torch's.
        thread: The thread that it seems to block, or 0.
        operation: As torch names it, where that is known.
        any_of: If any one of `ranks` will do, the `number` for each.
        is_guess: Whether it may have finished. Then only a rank that is seen to be behind counts.
        is_optional: Whether it is a daemon thread's receive, for a message that need never come.
        blocks_only_caller: Whether it seems to block the one thread that makes our calls and runs
            wrapped models.
        line: Where `thread` is in the user's code. Only a `Status` has it.
    """

    group: str
    number: int
    ranks: Sequence[int]
    call: str
    limit: float
    began: float
    ours: bool = False
    thread: int = 0
    operation: str = ""
    any_of: Sequence[int] = ()
    is_guess: bool = False
    is_optional: bool = False
    blocks_only_caller: bool = False
    line: str = ""

    @property
    def on_gloo(self) -> bool:
        return self.group.endswith(":gloo")

    def awaits(self, rank: int, progress: Progress) -> bool:
        """Whether a member that has come only that far is certain not to have arrived."""
        number = self.any_of[self.ranks.index(rank)] if self.any_of else self.number
        return progress.get(self.group, 0) < number and (self.ours or UNKNOWN not in progress)


class Sample(NamedTuple):
    """What a rank waits for at one moment. It is not sent.

    Attributes:
        main_waits_since: Since when a wait has kept the main thread from hearing Ctrl-C.
        stuck_since: Since when the rank has been in a wait that an abort should end.
    """

    waits: Sequence[Wait]
    main_waits_since: float = math.inf
    stuck_since: float = math.inf


@dataclass(frozen=True)
class Complaint(Message):
    """A rank has waited long. If `is_notable`, that is worth logging even without a deadlock."""

    rank: int
    wait: Wait
    waited: float
    is_notable: bool = True

    @property
    def expired(self) -> bool:
        return self.waited >= self.wait.limit


@dataclass(frozen=True)
class Poll(Message):
    """The root asks every rank for its `Status`."""

    number: int


@dataclass(frozen=True)
class Status(Message):
    """What a rank is doing, at `now` on its clock."""

    poll: int
    rank: int
    now: float
    waits: Sequence[Wait]
    progress: Progress
    stack: str
    line: str  # The innermost of `stack` that is in the user's code.
    in_model: bool = False  # Whether it waits in the forward or backward of a wrapped model.
    has_one_caller: bool = False  # Whether one thread has made all our calls and run all models.
    failed_waits: Sequence[Wait] = ()  # Those whose error from torch is still being handled.


@dataclass(frozen=True)
class Question(Message):
    """`runtime-manager status` asks every rank for its `Answer`."""

    id: int


@dataclass(frozen=True)
class Processes(Message):
    """Each rank's, for the command. It also needs those of the ranks that do not answer."""

    hosts: list[str]
    pids: list[int]


@dataclass(frozen=True)
class Whereabouts(Message):
    """Where the thread that started the run is. Each place is a file, a line and a function.

    Attributes:
        stack: The innermost place comes last.
        in_script: The last few places that are in the user's own code.
        method: The runtime's method that the user's code is calling, if any.
    """

    thread: int
    stack: list[str]
    in_script: list[str]
    method: str


@dataclass(frozen=True)
class Answer(Message):
    """What a rank tells the command.

    Attributes:
        neighbours: The ranks that it has links to.
        overdue: Those whose heartbeats are. They are not asked, so that no questions pile up.
        failure: The first line of the job's, if it has failed.
    """

    question: int
    status: Status
    whereabouts: Whereabouts
    step: int | None
    checkpoint: str | None
    neighbours: list[int]
    overdue: list[int]
    has_finished: bool
    failure: str
