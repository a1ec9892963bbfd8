"""Finding ranks that seem to wait for each other, from what every rank says that it is doing.

Another thread or a callback may yet make the missing call, and nothing shows that from outside. So
a deadlock is a guess, and only worth a report. The one exception is `find_certain`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace

from runtime_manager.errors import group_ranks, name_ranks, outliers
from runtime_manager.watchdog.messages import Status, Wait

ADVICE = (
    "Every rank must make the same calls in the same order. Look for a branch that only some take, "
    "for ranks with different numbers of batches, or for a collective inside ddp.join()."
)
_LINES_SHOWN = 8

# For each rank of a deadlock, a wait that blocks it and the ranks that this is for.
Deadlock = dict[int, tuple[Wait, list[int]]]


class Arrivals:
    """Tells who is missing from a wait, given the statuses of one poll."""

    def __init__(self, statuses: Mapping[int, Status]) -> None:
        self.statuses = statuses
        self._absent: dict[object, list[int]] = {}  # Most ranks share one wait.

    def absent(self, wait: Wait) -> list[int]:
        """The members that have answered, and have not made the call."""
        if (key := identity(wait)) not in self._absent:
            members = [self.statuses[rank] for rank in wait.ranks if rank in self.statuses]
            # A group that could not be made is in no count.
            members = [each for each in members if key not in map(identity, each.failed_waits)]
            self._absent[key] = [
                member.rank
                for member in members
                if wait.awaits(member.rank, member.progress)
                or any(map(functools.partial(_never_meet, wait), member.waits))
            ]
        return self._absent[key]

    def with_failed_waits(self) -> Arrivals:
        """These, as if each rank were still in a wait that has failed without its peers.

        torch ends such a wait at a limit of its own. A rank that then cleans up is late only
        because of those peers. If they have all come, its error has some other cause.
        """

        def failed(status: Status) -> list[Wait]:
            return [w for w in status.failed_waits if len(self.absent(w)) >= (len(w.any_of) or 1)]

        statuses = self.statuses.items()
        return Arrivals({rank: replace(s, waits=[*s.waits, *failed(s)]) for rank, s in statuses})


def _never_meet(one: Wait, other: Wait) -> bool:
    """torch pairs collectives by their order alone, so ranks may differ in the operation."""
    operations = {one.operation, other.operation}
    same_place = (one.group, one.number) == (other.group, other.number)
    return same_place and len(operations) == 2 and operations.isdisjoint(("", "send", "recv"))


def identity(wait: Wait) -> object:
    """It is equal for all ranks that wait in the same call."""
    return wait.group, wait.number, wait.operation, *wait.ranks[:1], len(wait.ranks), *wait.any_of


def find(arrivals: Arrivals, departed: Collection[int], seconds: float) -> Deadlock:
    """The ranks that have waited that long for each other, not those that only wait for them."""
    blocked = {rank: _blocking(status, seconds) for rank, status in arrivals.statuses.items()}
    stuck = {rank for rank, waits in blocked.items() if waits}

    def blockers(wait: Wait) -> list[int]:
        absent = arrivals.absent(wait)
        if wait.any_of and not {*stuck, *departed}.intersection(absent).issuperset(wait.ranks):
            return []
        return [rank for rank in absent if rank in stuck]

    while True:
        deadlock: Deadlock = {}
        for rank in sorted(stuck):
            for wait in blocked[rank]:
                if awaited := blockers(wait):
                    deadlock.setdefault(rank, (wait, []))[1].extend(awaited)
        awaited_by_some = {rank for _, awaited in deadlock.values() for rank in awaited}
        if deadlock.keys() & awaited_by_some == stuck:
            return deadlock
        stuck = deadlock.keys() & awaited_by_some


def find_certain(arrivals: Arrivals, departed: Collection[int]) -> Deadlock:
    """Ranks that wait in a wrapped model for peers that have left, or wait in a call of ours.

    That is a rank with one batch too many, the commonest hang. It is certain only where one thread
    has made all such calls on each rank, so that no other can be expected to make the missing one.
    """
    sole = {
        rank: [wait for wait in _blocking(status, 1.0) if wait.blocks_only_caller]
        for rank, status in arrivals.statuses.items()
        if status.has_one_caller
    }
    in_ours = {rank: wait for rank, waits in sole.items() for wait in waits if wait.ours}
    deadlock: Deadlock = {}
    for rank, waits in sole.items():
        if not (waits and arrivals.statuses[rank].in_model):
            continue
        peers = {peer for peer, wait in in_ours.items() if rank in arrivals.absent(wait)}
        peers |= sole.keys() & departed
        # Which of torch's collectives it waits for cannot be seen, so each must lack such a peer.
        awaited = [sorted(peers.intersection(arrivals.absent(wait))) for wait in waits]
        if all(awaited):
            deadlock[rank] = waits[0], awaited[0]
            for peer in in_ours.keys() & awaited[0]:
                deadlock.setdefault(peer, (in_ours[peer], arrivals.absent(in_ours[peer])))
    # Ranks that have only just come to the same calls count too, when it comes to the blame.
    for wait, absent in {
        identity(w): (w, arrivals.absent(w)) for w, _ in deadlock.values()
    }.values():
        for rank in (arrivals.statuses.keys() & wait.ranks) - set(absent):
            deadlock.setdefault(rank, (wait, absent))
    return dict(sorted(deadlock.items()))


def _blocking(status: Status, seconds: float) -> list[Wait]:
    return [
        wait
        for wait in status.waits
        if wait.thread and not wait.is_optional and status.now - wait.began >= seconds
    ]


def account(deadlock: Deadlock) -> str:
    """Who waits for whom, in which call and on which line."""
    sides = group_ranks(
        (rank, f"for {name_ranks(awaited)} in {wait.call}" + f"\n    {wait.line}" * bool(wait.line))
        for rank, (wait, awaited) in deadlock.items()
    )
    return "\n".join(
        f"  {name_ranks(ranks)} {'waits' if len(ranks) == 1 else 'wait'} {text}"
        for text, ranks in list(sides.items())[:_LINES_SHOWN]
    )


def minority(deadlock: Deadlock) -> list[int]:
    """If more ranks make one call than any other, the rest. Else none."""
    sides = group_ranks((rank, identity(wait)) for rank, (wait, _) in deadlock.items()).values()
    largest, second, *_ = [*sorted(map(len, sides), reverse=True), 0, 0]
    return outliers(sides) if largest > second else []
