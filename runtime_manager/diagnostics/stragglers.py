"""Which ranks the others wait for. A slow rank is the one that waits the least."""

from __future__ import annotations

import math
import socket
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from runtime_manager.comm import Lockstep, lockstep
from runtime_manager.errors import group_ranks, name_ranks
from runtime_manager.watchdog.observe import sampler

_CLEAR = 0.08  # The least share of the time that is worth naming a rank for.
_ALWAYS = 0.9  # Where every rank waits this much, a difference has no room to show.
_ROWS = 16


@dataclass(frozen=True)
class StragglerReport:
    """How long each rank has waited for others. `DistributedRuntime.straggler_report` makes one.

    `str()` gives a table with the hosts, the share of the time that was lost, and what could not be
    seen.

    Attributes:
        elapsed: The seconds that the report covers.
        waited: Each rank's seconds in collectives, in the group's order. Outside shared memory
            it is a sampled estimate.
        slow_ranks: The ranks that the rest clearly wait for, by their ranks in the job. It is empty
            for a balanced job.

    Example:
        >>> report = manager.straggler_report()
        >>> len(report.waited) == manager.world_size
        True
    """

    elapsed: float
    waited: tuple[float, ...]
    slow_ranks: tuple[int, ...]
    _text: str = field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text or repr(self)


class Measurement(NamedTuple):
    """One rank's account of the window."""

    rank: int
    host: str
    elapsed: float
    waited: float
    squares: float
    on_host: float
    timed: float
    unseen: str  # What its samples may have missed.

    @property
    def share(self) -> float:
        return min(self.waited / self.elapsed, 1.0) if self.elapsed else 0.0

    @property
    def variance(self) -> float:
        """Of `share`. Two hits and two misses are added, so that a few samples prove nothing."""
        samples = self.elapsed**2 / self.squares if self.squares else 0.0
        sampled = max(self.share - self.timed / (self.elapsed or 1.0), 0.0)
        share = (sampled * samples + 2) / (samples + 4)
        return share * (1 - share) / (samples + 4)


@lockstep
def straggler_report(call: Lockstep, waits: sampler.WaitSampler) -> StragglerReport:
    comm = call.comm
    call.barrier()  # The wait for the last rank to get here belongs to this window.
    window, unseen = waits.window(comm)
    mine = comm.ranks[comm.rank], socket.gethostname(), *window, unseen
    return make_report([Measurement(*theirs) for theirs in call.all_gather(mine)])


def make_report(ranks: Sequence[Measurement]) -> StragglerReport:
    elapsed = max(each.elapsed for each in ranks)
    # In short steps, the device seems to be in a collective all the time on every rank.
    by_host = [each._replace(waited=each.on_host) for each in ranks]
    if not (slow := _slow_ranks(ranks)) and (slow := _slow_ranks(by_host)):
        ranks = by_host
    waited = tuple(each.share * each.elapsed for each in ranks)
    return StragglerReport(elapsed, waited, slow, _describe(ranks, elapsed, slow))


def _slow_ranks(ranks: Sequence[Measurement]) -> tuple[int, ...]:
    ordered = sorted(ranks, key=lambda each: each.share)
    # If most ranks are slow, only the longest wait tells. Chance has then picked both ends.
    for usual, extremes in ((ordered[len(ranks) // 2], 1), (ordered[-1], 2)):
        deviations = _deviations(len(ranks), extremes)
        least = max(_CLEAR, (usual.share - ordered[0].share) / 2)
        slow = tuple(
            each.rank
            for each in ranks
            if usual.share - each.share >= least
            and usual.share - each.share >= deviations * math.sqrt(usual.variance + each.variance)
        )
        if slow:
            return slow
    return ()


def _deviations(ranks: int, extremes: int = 1) -> float:
    """The standard deviations that make a difference clear. Chance goes further in more ranks."""
    return 2.5 + extremes * math.sqrt(math.log(ranks))


def _describe(ranks: Sequence[Measurement], elapsed: float, slow: tuple[int, ...]) -> str:
    least = min(each.share for each in ranks)
    lost = statistics.fmean(each.share - least for each in ranks)
    unseen = group_ranks((each.rank, each.unseen) for each in ranks if each.unseen)
    noise = _deviations(len(ranks)) * math.sqrt(2 * max(each.variance for each in ranks))
    if slow:
        verdict = (
            f"The others wait for {name_ranks(slow)}. Look there for longer batches, slower data "
            "loading, work that only it does, or a busy host or device."
        )
    elif len(ranks) == 1:
        verdict = "A single rank has no one to wait for."
    elif least > _ALWAYS:
        verdict = "Every rank was nearly always in a collective, so a slow one could not be told."
    elif noise > 2 * _CLEAR:
        verdict = "There are too few samples to tell a slow rank. Report over a longer time."
    else:
        verdict = "No rank is clearly slow" + (", as far as could be seen." if unseen else ".")

    shown = sorted(sorted(ranks, key=lambda each: each.share)[:_ROWS])
    width = max(len("host"), *(len(each.host) for each in shown))
    lines = [
        f"Over {elapsed:.1f} s, {lost:.0%} of the ranks' time was lost in waits for slower ones.",
        f"  rank  {'host':{width}}    waited",
        *(
            f"  {each.rank:4}  {each.host:{width}}  {each.share * each.elapsed:6.1f} s  "
            f"{each.share:4.0%}" + "  slow" * (each.rank in slow)
            for each in shown
        ),
        *[f"  and {len(ranks) - _ROWS} ranks that waited longer"] * (len(ranks) > _ROWS),
        verdict,
        *(f"{text} ({name_ranks(where)})." for text, where in unseen.items()),
    ]
    return "\n".join(lines)
