"""What the ranks' answers add up to: who holds the job up, and where each rank is."""

from __future__ import annotations

import re
import socket
from dataclasses import replace
from typing import Literal, NamedTuple

from runtime_manager.cli.status.jobs import Answers
from runtime_manager.errors import name_ranks
from runtime_manager.watchdog import blame, deadlocks
from runtime_manager.watchdog.messages import Answer, Complaint, Status, Wait

_LONG_WAIT = 0.5  # Seconds. The ranks of a healthy job wait for each other all the time.
_DEADLOCK = 1.0
_DETAILS = re.compile(
    r" \(collective \d+( of the models)?\)$|(?<=\()collective \d+ "
    r"|(?<=\(loader\)) (from|epoch|at) .*"
)


class Rank(NamedTuple):
    """Its fields up to `stack` are those of the JSON."""

    rank: int
    host: str | None
    pid: int | None
    state: Literal["running", "waiting", "silent"]
    call: str | None = None
    step: int | None = None
    stack: list[str] | None = None
    in_script: tuple[str, ...] = ()
    waited: float = 0.0
    why_silent: str = ""


class Report(NamedTuple):
    """If it `is_plain`, nothing is amiss as far as one question shows."""

    verdict: str
    waiting_for: list[int]
    last_checkpoint: str | None
    ranks: list[Rank]
    is_plain: bool

    def as_json(self) -> dict[str, object]:
        shown = Rank._fields[: Rank._fields.index("stack") + 1]
        ranks = [dict(zip(shown, each, strict=False)) for each in self.ranks]
        return dict(zip(self._fields[:3], self, strict=False), ranks=ranks)


def report_on(answers: Answers, still_for: float = 0.0) -> Report:
    """`still_for` is for how many seconds no rank has been seen to take a step or make a call."""
    if not still_for:  # Another thread may wait for as long as it likes.
        answers = answers._replace(by_rank={r: _in_front(x) for r, x in answers.by_rank.items()})
    ranks = [_rank(answers, rank) for rank in range(answers.job[0].world_size)]
    # Rank 0 is the first to know that a save in the background is whole.
    checkpoints = (each.checkpoint for _, each in sorted(answers.by_rank.items()))
    verdict, awaited = _verdict(answers, ranks)
    last = next(filter(None, checkpoints), None)
    return Report(verdict or _running(ranks, still_for), awaited, last, ranks, not verdict)


def _in_front(answer: Answer) -> Answer:
    waits = [each for each in answer.status.waits if each.thread in (0, answer.whereabouts.thread)]
    return replace(answer, status=replace(answer.status, waits=waits))


def _rank(answers: Answers, rank: int) -> Rank:
    pid = next((each.pid for each in answers.job if each.rank == rank), None)
    host = None if pid is None else socket.gethostname()
    if answers.processes:
        host, pid = answers.processes.hosts[rank], answers.processes.pids[rank]
    if (answer := answers.by_rank.get(rank)) is None:
        return Rank(rank, host, pid, "silent", why_silent=_why_silent(answers, rank))
    where, wait = answer.whereabouts, _longest_wait(answer.status)
    state: Literal["running", "waiting"] = "waiting" if wait or answer.has_finished else "running"
    waited = answer.status.now - wait.began if wait else 0.0
    call = _call(answer, wait)
    return Rank(rank, host, pid, state, call, answer.step, where.stack, (*where.in_script,), waited)


def _why_silent(answers: Answers, rank: int) -> str:
    if rank in answers.stopped:
        return "is stopped"
    if rank in answers.silent:
        return "is frozen, or in a call that holds the GIL"
    return "has ended, or cannot be reached from here"


def _waits(status: Status) -> list[Wait]:
    """Not those that the rank has only set going on gloo, or listens for in the background."""
    return [x for x in status.waits if not x.is_optional and (x.thread or not x.on_gloo)]


def _longest_wait(status: Status) -> Wait | None:
    return min(_waits(status), key=lambda wait: (not wait.thread, wait.began), default=None)


def _call(answer: Answer, wait: Wait | None) -> str | None:
    method = "shutdown" if answer.has_finished else answer.whereabouts.method
    if wait is None:
        return method or None
    call = _DETAILS.sub("", wait.call)
    # A short wait may have ended between the sample and the look at the stack.
    is_short = answer.status.now - wait.began < _LONG_WAIT
    return call if is_short or call.startswith(method) else f"{method}: {call}"


def _verdict(answers: Answers, ranks: list[Rank]) -> tuple[str, list[int]]:
    """Nothing, if the job simply runs."""
    if failure := next((each.failure for each in answers.by_rank.values() if each.failure), ""):
        return f"The job has failed: {failure}.", []
    arrivals = deadlocks.Arrivals({rank: each.status for rank, each in answers.by_rank.items()})
    finished = {rank for rank, each in answers.by_rank.items() if each.has_finished}
    if deadlocks.find(arrivals, finished, _DEADLOCK):
        deadlock = deadlocks.find(arrivals, finished, 0.0)  # Latecomers decide who is odd too.
        odd = deadlocks.minority(deadlock)
        text = f"Possible deadlock: {name_ranks(deadlock)} wait for each other"
        text += f". The odd one is {_who(odd, ranks)}" if odd else ""
        return f"{text}.", odd or list(deadlock)
    awaited, seconds = _awaited(arrivals, answers.silent)
    if awaited:
        return f"The job has waited {seconds:.0f} s for {_who(awaited, ranks)}.", awaited
    if answers.silent:
        return f"The job may be held up by {_who(answers.silent, ranks)}.", answers.stopped
    if finished and (rest := [each.rank for each in ranks if each.rank not in finished]):
        return f"The others have finished, and wait for {_who(rest, ranks)}.", rest
    return "", []


def _awaited(arrivals: deadlocks.Arrivals, silent: list[int]) -> tuple[list[int], float]:
    """The ranks that hold up long waits, and the longest of those waits."""
    complaints = (
        Complaint(rank, wait, status.now - wait.began)
        for rank, status in arrivals.statuses.items()
        for wait in _waits(status)
    )
    # Most ranks share one wait, and the longest stands for them.
    by_call = {
        deadlocks.identity(each.wait): each for each in sorted(complaints, key=lambda x: x.waited)
    }
    awaited, seconds = set(), 0.0
    for complaint in (each for each in by_call.values() if each.waited >= _LONG_WAIT):
        if laggards := blame.find_laggards(complaint, arrivals, silent, {})[1]:
            awaited.update(laggards)
            seconds = max(seconds, complaint.waited)
    return sorted(awaited), seconds


def _who(numbers: list[int], ranks: list[Rank]) -> str:
    """Such as "rank 2, which is at train.py:41 in load"."""
    first = ranks[numbers[0]]
    doing = first.why_silent or (f"is in {first.call}" if first.call else "is")
    if first.in_script:
        doing += f" at {first.in_script[-1].rpartition('/')[2]}"
    if len(numbers) == 1:
        return f"rank {first.rank}, which {doing}"
    return f"{len(numbers)} ranks, of which rank {first.rank} {doing}"


def _running(ranks: list[Rank], still_for: float) -> str:
    steps = [each.step for each in ranks if each.step is not None]
    text = f"The job is running on {len(ranks)} rank{'s' * (len(ranks) > 1)}"
    text += f", at step {min(steps)}" if steps else ""
    if all(each.waited >= _LONG_WAIT for each in ranks):
        text += f". All have arrived in {ranks[0].call}, which is slow"
    elif still_for >= 1 and len(calls := {each.call for each in ranks}) == 1 and all(calls):
        text += f". All are in {ranks[0].call}"
    elif still_for >= 1:
        text += f". It has taken no step and made no collective call in the last {still_for:.0f} s"
    if unseen := sum(each.state == "silent" for each in ranks):
        text += f". No answer came from {unseen} of its ranks"
    return f"{text}."
