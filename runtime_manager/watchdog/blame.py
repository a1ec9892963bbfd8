"""Finding who holds up a long wait, and saying so."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from runtime_manager.errors import name_ranks
from runtime_manager.rank_info import RankInfo
from runtime_manager.watchdog import deadlocks
from runtime_manager.watchdog.deadlocks import Arrivals, Deadlock
from runtime_manager.watchdog.failure import Failure, left_early
from runtime_manager.watchdog.messages import Complaint, Departure, Status, Wait

_STACKS_SHOWN = 3
_ASK = "While a job hangs, `runtime-manager status` shows where each of its ranks is."
_ADVICE = (
    "Every rank must make the same calls in the same order: look for a branch that only some "
    "take, or for a stuck data loader. If the wait is expected, raise timeout, or use main_first."
)


def find_laggards(
    complaint: Complaint, arrivals: Arrivals, silent: Collection[int], deadlock: Deadlock
) -> tuple[Complaint, list[int]]:
    """The complaint to report, and the ranks that it is about. The `silent` have not answered."""
    statuses = arrivals.statuses

    def absent(wait: Wait) -> list[int]:
        unheard = [rank for rank in silent if rank in wait.ranks and not wait.is_guess]
        missing = sorted(arrivals.absent(wait) + unheard)
        return missing if len(missing) >= len(wait.any_of) else []

    def culprits(laggards: list[int]) -> list[int]:
        """A laggard that waits in its turn passes the blame on. Empty if they all do."""
        ends, seen, queue = [], set(laggards), list(laggards)
        while queue:
            rank = queue.pop()
            waits = statuses[rank].waits if rank in statuses else ()
            causes = {cause for wait in waits if not wait.is_optional for cause in absent(wait)}
            if not causes - {rank}:
                ends.append(rank)
            queue += causes - seen
            seen |= causes
        return sorted(ends)

    wait, direct, minority = complaint.wait, absent(complaint.wait), deadlocks.minority(deadlock)
    if ends := culprits(direct):
        return complaint, ends
    # Any member may be held up by its device: of a group's complaints, only one gets here.
    for rank, status in sorted(statuses.items()):
        for earlier in _on_device_before(wait, status):
            if behind := absent(earlier):
                held_up = replace(wait, call=f"{wait.call}, behind {earlier.call}")
                blamed = culprits(behind) or minority or behind
                return replace(complaint, rank=rank, wait=held_up), blamed
    return complaint, direct and (minority or list(deadlock) or direct)


def _on_device_before(wait: Wait, status: Status) -> list[Wait]:
    """torch's collectives that a rank's device must finish before `wait`, if it is still in it."""
    if wait.ours and any((w.group, w.number) == (wait.group, wait.number) for w in status.waits):
        return [other for other in status.waits if not other.ours and not other.on_gloo]
    return []


def notice(complaint: Complaint, laggards: Sequence[int], statuses: Mapping[int, Status]) -> str:
    """Whom a wait is for, and the line of the user's code that the first of them is at."""
    rank, first = complaint.rank, laggards[0]
    text = f"rank {rank} has waited {complaint.waited:.0f} s in {complaint.wait.call}"
    where = f" (rank {first}: {statuses[first].line})" if first in statuses else ""
    return f"{text}, waiting for {name_ranks(laggards)}{where}"


def suspected(deadlock: Deadlock) -> str:
    """The report of a deadlock that is only a guess."""
    return (
        f"possible deadlock: {name_ranks(deadlock)} seem to wait for each other\n"
        f"{deadlocks.account(deadlock)}\n{deadlocks.ADVICE} The job goes on until a wait times "
        f"out, since another thread may yet make the missing call. {_ASK}"
    )


def left(gone: Sequence[Departure], rank: int, wait: Wait, infos: Sequence[RankInfo]) -> Failure:
    """The failure for a wait that cannot end without ranks that have finished."""
    raised = next((each.failure for each in gone if each.failure), None)
    return raised or left_early([infos[each.rank] for each in gone], rank, wait.call)


def stuck(
    deadlock: Deadlock,
    departed: Mapping[int, Departure],
    statuses: Mapping[int, Status],
    infos: Sequence[RankInfo],
) -> Failure:
    """The failure for what `deadlocks.find_certain` has found."""
    for rank, (wait, awaited) in deadlock.items():
        if gone := [departed[peer] for peer in awaited if peer in departed]:
            return left(gone, rank, wait, infos)
    return timed_out(
        None, deadlocks.minority(deadlock) or list(deadlock), statuses, infos, deadlock
    )


def timed_out(
    complaint: Complaint | None,
    laggards: Sequence[int],
    statuses: Mapping[int, Status],
    infos: Sequence[RankInfo],
    deadlock: Deadlock,
) -> Failure:
    """The failure for an expired wait or, with no `complaint`, for a deadlock that is certain."""
    what = "none can go on"
    if complaint is not None:
        call = complaint.wait.call
        what = f"rank {complaint.rank} timed out after {complaint.waited:.3g} s in {call}"
    if not laggards:
        return Failure(f"{what}; the rank at fault is not known\n{_ADVICE} {_ASK}", [], True)
    lines, advice = [f"{name_ranks(laggards)} did not arrive: {what}"], _ADVICE
    if deadlock:
        first = f"deadlock: {name_ranks(deadlock)} wait for each other, and {what}"
        lines, advice = [first, deadlocks.account(deadlock)], deadlocks.ADVICE
    for rank in laggards[:_STACKS_SHOWN]:
        who = f"rank {rank} ({infos[rank].process})"
        if rank not in statuses:
            lines.append(f"{who} does not answer: it is frozen, or a call holds the GIL.")
            continue
        waits = statuses[rank].waits
        doing = f"is waiting in {waits[0].call} instead" if waits else "is alive"
        lines.append(f"{who} {doing}, at:\n{statuses[rank].stack}")
    return Failure("\n".join([*lines, f"{advice} {_ASK}"]), laggards, timed_out=True)
