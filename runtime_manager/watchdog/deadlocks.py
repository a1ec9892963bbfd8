"""Finding ranks that are certain to wait for each other for ever.

A rank reports a `Stall` when none of its threads can go on by itself. The root looks for stalled
ranks that only each other could free. A rank that is slow, paused or has a running thread is not
stalled, and so is never part of a deadlock.
"""

from __future__ import annotations

from collections.abc import Mapping

from runtime_manager.errors import group_ranks, name_ranks
from runtime_manager.watchdog.blame import user_line
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.messages import Progress, Stall, Status, Wait

_LINES_SHOWN = 8
_ADVICE = (
    "Every rank must make the same calls in the same order. Look for a branch that only some take, "
    "for ranks with different numbers of batches, or for a collective inside ddp.join()."
)

# For each rank of a deadlock, a wait that blocks it and the ranks that this is for.
Deadlock = dict[int, tuple[Wait, list[int]]]


def find(stalls: Mapping[int, Stall], departed: Mapping[int, Progress]) -> Deadlock:
    """The ranks that wait for each other, without those that only wait for these."""
    progress = {**departed, **{rank: stall.progress for rank, stall in stalls.items()}}
    operations = {
        (rank, wait.group, wait.number): wait.operation
        for rank, stall in stalls.items()
        for wait in stall.waits
    }

    def is_absent(wait: Wait, rank: int) -> bool:
        if wait.awaits(rank, progress[rank]):
            return True
        if rank in stalls and wait.group in stalls[rank].held:
            return progress[rank][wait.group] == wait.number
        # torch pairs collectives by order, and two of different kinds never meet.
        theirs = operations.get((rank, wait.group, wait.number))
        return wait.is_collective and bool(theirs) and theirs != wait.operation

    def blockers(wait: Wait, stuck: set[int]) -> list[int]:
        """The ranks of `stuck` without which the wait cannot end."""
        absent = [rank for rank in wait.ranks if rank in stuck and is_absent(wait, rank)]
        if wait.any_of:
            return absent if len(absent) == len(wait.ranks) else []
        return absent if wait.needs_all or stuck.issuperset(wait.ranks) else []

    # Most ranks share one wait, which is looked into once.
    alike = {_key(wait): wait for stall in stalls.values() for wait in stall.waits}
    keys = {rank: list(map(_key, stall.waits)) for rank, stall in stalls.items()}
    stuck = set(stalls)
    while True:
        still = stuck | departed.keys()
        causes = {key: blockers(wait, still) for key, wait in alike.items()}
        freed = {rank for rank in stuck if not all(causes[key] for key in keys[rank])}
        if not freed:
            break
        stuck -= freed
    while True:
        needed = {key for rank in stuck for key in keys[rank]}
        if (awaited := stuck & {rank for key in needed for rank in causes[key]}) == stuck:
            return {r: (stalls[r].waits[0], causes[keys[r][0]]) for r in sorted(stuck)}
        stuck = awaited


def _key(wait: Wait) -> object:
    return wait.group, wait.number, wait.operation, wait.ranks[0], len(wait.ranks), *wait.any_of


def failure(deadlock: Deadlock, statuses: Mapping[int, Status]) -> Failure:
    """Who waits for whom, and where."""
    sides = group_ranks(
        (rank, f"for {name_ranks(awaited)} in {wait.call}")
        for rank, (wait, awaited) in deadlock.items()
    )
    lines = [f"deadlock: {name_ranks(deadlock)} wait for each other, and none can go on"]
    for text, ranks in list(sides.items())[:_LINES_SHOWN]:
        place = user_line(statuses[ranks[0]].stack)
        verb = "waits" if len(ranks) == 1 else "wait"
        lines.append(f"  {name_ranks(ranks)} {verb} {text}" + f"\n    {place}" * bool(place))
    return Failure("\n".join([*lines, _ADVICE]), _at_fault(deadlock, statuses), timed_out=True)


def _at_fault(deadlock: Deadlock, statuses: Mapping[int, Status]) -> list[int]:
    """Of the ranks that could have made any of the calls, if most make one, the rest; else all."""
    waits = {_key(wait): wait for wait, _ in deadlock.values()}
    callers = group_ranks((rank, _key(wait)) for rank, (wait, _) in deadlock.items())
    members = set.intersection(*({*waits[key].ranks, *callers[key]} for key in waits))
    votes = {key: len(members.intersection(ranks)) for key, ranks in callers.items()}
    for rank in members & statuses.keys() - deadlock.keys():  # Their stalls may be on the way.
        for key in waits.keys() & map(_key, statuses[rank].waits):
            votes[key] += 1
    most = [key for key in votes if votes[key] == max(2, *votes.values())]
    others = sorted(deadlock.keys() - callers[most[0]]) if len(most) == 1 else []
    return others or list(deadlock)
