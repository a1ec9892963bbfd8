"""Finding who holds up a long wait, from what every rank says that it is doing."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from runtime_manager.cluster import RankInfo
from runtime_manager.errors import name_ranks
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog.failure import Failure
from runtime_manager.watchdog.messages import Complaint, Notice, Status, Wait

_STACKS_SHOWN = 3
_LIBRARY = re.compile(r"/(torch|runtime_manager|lib/python3[.\d]+)/")
_ADVICE = (
    "Every rank must make the same calls in the same order: look for a branch that only some "
    "take, or for a stuck data loader. If the wait is expected, raise timeout, or use main_first."
)


def find_laggards(
    complaint: Complaint, statuses: Mapping[int, Status], tree: Tree
) -> tuple[Complaint, list[int]]:
    """The complaint to report, and the ranks that it is about."""

    def absent(wait: Wait) -> list[int]:
        # A rank below a silent one in the tree was never asked.
        silent = [r for r in wait.ranks if r not in statuses and tree.parent(r) in statuses]
        late = [r for r in wait.ranks if r in statuses and wait.awaits(r, statuses[r].progress)]
        return sorted(silent + late) if len(silent + late) >= len(wait.any_of) else []

    def culprits(laggards: list[int]) -> list[int]:
        """A laggard that waits in its turn passes the blame on. Empty if they all do."""
        ends, seen, queue = [], set(laggards), list(laggards)
        while queue:
            rank = queue.pop()
            waits = statuses[rank].waits if rank in statuses else ()
            causes = {cause for wait in waits for cause in absent(wait)}
            if not causes:
                ends.append(rank)
            queue += causes - seen
            seen |= causes
        return sorted(ends)

    wait, direct = complaint.wait, absent(complaint.wait)
    if ends := culprits(direct):
        return complaint, ends
    # Any member may be held up by its device: of a group's complaints, only one gets here.
    for rank, status in sorted(statuses.items()):
        for earlier in _on_device_before(wait, status):
            if behind := absent(earlier):
                held_up = replace(wait, call=f"{wait.call}, behind {earlier.call}")
                return replace(complaint, rank=rank, wait=held_up), culprits(behind) or behind
    if direct:  # They wait for each other. The smaller side has likely gone astray.
        theirs = replace(statuses[direct[0]].waits[0], limit=wait.limit)
        if 0 < len(strays := absent(theirs)) < len(direct):
            return replace(complaint, rank=direct[0], wait=theirs), strays
    return complaint, direct


def _on_device_before(wait: Wait, status: Status) -> list[Wait]:
    """Torch's collectives that a rank's device must finish before `wait`, if it is still in it."""
    if wait.ours and any((w.group, w.number) == (wait.group, wait.number) for w in status.waits):
        return [other for other in status.waits if not other.ours and not other.on_gloo]
    return []


def user_line(stack: str) -> str:
    """The innermost place of a stack that is in the user's code, or else in any."""
    places = [line.strip() for line in stack.splitlines() if line.startswith("  File ")]
    return ([place for place in places if not _LIBRARY.search(place)] or places or [""])[-1]


def notice(complaint: Complaint, laggards: Sequence[int], statuses: Mapping[int, Status]) -> Notice:
    """Whom a wait is for, and the line of the user's code that the first of them is at."""
    rank, first = complaint.rank, laggards[0]
    text = f"rank {rank} has waited {complaint.waited:.0f} s in {complaint.wait.call}"
    place = user_line(statuses[first].stack) if first in statuses else ""
    where = f" (rank {first}: {place})" if place else ""
    return Notice(rank, f"{text}, waiting for {name_ranks(laggards)}{where}")


def timed_out(
    complaint: Complaint,
    laggards: Sequence[int],
    statuses: Mapping[int, Status],
    infos: Sequence[RankInfo],
) -> Failure:
    """The failure for an expired wait, with the stacks of the first few laggards."""
    call = complaint.wait.call
    waited = f"rank {complaint.rank} timed out after {complaint.waited:.3g} s in {call}"
    if not laggards:
        return Failure(f"{waited}; the rank at fault is not known\n{_ADVICE}", [], timed_out=True)
    lines = [f"{name_ranks(laggards)} did not arrive: {waited}"]
    for rank in laggards[:_STACKS_SHOWN]:
        who = f"rank {rank} ({infos[rank].process})"
        if rank not in statuses:
            lines.append(f"{who} does not answer: it is frozen, or a call holds the GIL.")
            continue
        waits = statuses[rank].waits
        doing = f"is waiting in {waits[0].call} instead" if waits else "is alive"
        lines.append(f"{who} {doing}, at:\n{statuses[rank].stack}")
    return Failure("\n".join([*lines, _ADVICE]), laggards, timed_out=True)
