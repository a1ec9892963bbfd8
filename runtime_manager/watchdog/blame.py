"""Finding who holds up a long wait, from what every rank says that it is doing."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence

from runtime_manager.errors import name_ranks
from runtime_manager.rendezvous.link import Message
from runtime_manager.rendezvous.membership import RankInfo
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog.failure import Failure

_STACKS_SHOWN = 3
_LIBRARY = re.compile(r"/(torch|runtime_manager|lib/python3[.\d]+)/")
_ADVICE = (
    "Every rank must make the same calls in the same order: look for a branch that only some "
    "take, or for a stuck data loader. If the wait is expected, raise timeout, or use main_first."
)


def find_laggards(
    wait: Message, statuses: Mapping[int, Message], tree: Tree
) -> tuple[Message, list[int]]:
    """The wait to report, and the ranks that it is for. A waiting rank passes the blame on."""
    direct = _absent(wait, statuses, tree)
    ends, seen, queue = [], set(direct), list(direct)
    while queue:
        rank = queue.pop()
        others = statuses[rank]["waits"] if rank in statuses else ()
        causes = {cause for other in others for cause in _absent(other, statuses, tree)}
        if not causes:
            ends.append(rank)
        queue += causes - seen
        seen |= causes
    if direct and not ends:  # They wait for each other. The smaller side has likely gone astray.
        theirs = {**wait, **statuses[direct[0]]["waits"][0], "rank": direct[0]}
        if 0 < len(strays := _absent(theirs, statuses, tree)) < len(direct):
            return theirs, strays
    return wait, sorted(ends or direct)


def _absent(wait: Message, statuses: Mapping[int, Message], tree: Tree) -> list[int]:
    absent = []
    for rank in wait["ranks"]:
        status = statuses.get(rank)
        if status is None:
            # A rank below a silent one in the tree was never asked.
            if tree.parent(rank) in statuses:
                absent.append(rank)
        elif status["progress"].get(wait["group"], 0) < wait["number"]:
            absent.append(rank)
    return absent


def notice(wait: Message, laggards: Collection[int], statuses: Mapping[int, Message]) -> str:
    text = f"rank {wait['rank']} has waited {wait['waited']:.0f} s in {wait['call']}"
    lines = statuses.get(min(laggards), {}).get("stack", "").splitlines()
    places = [line.strip() for line in lines if line.startswith("  File ")]
    places = [place for place in places if not _LIBRARY.search(place)] or places
    where = f" (rank {min(laggards)}: {places[-1]})" if places else ""
    return f"{text}, waiting for {name_ranks(laggards)}{where}"


def timed_out(
    wait: Message,
    laggards: Sequence[int],
    statuses: Mapping[int, Message],
    infos: Sequence[RankInfo],
) -> Failure:
    waited = f"rank {wait['rank']} timed out after {wait['waited']:.3g} s in {wait['call']}"
    if not laggards:
        return Failure(f"{waited}; the rank at fault is not known\n{_ADVICE}", [], timed_out=True)
    lines = [f"{name_ranks(laggards)} did not arrive: {waited}"]
    for rank in laggards[:_STACKS_SHOWN]:
        who = f"rank {rank} ({infos[rank].process})"
        if rank not in statuses:
            lines.append(f"{who} does not answer: it is frozen, or a call holds the GIL.")
            continue
        calls = [other["call"] for other in statuses[rank]["waits"]]
        doing = f"is waiting in {calls[0]} instead" if calls else "is alive"
        lines.append(f"{who} {doing}, at:\n{statuses[rank]['stack']}")
    return Failure("\n".join([*lines, _ADVICE]), laggards, timed_out=True)
