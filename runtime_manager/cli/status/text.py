"""A report as lines for a terminal. However many ranks there are, they fit one screen."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from runtime_manager.cli.status.jobs import Job
from runtime_manager.cli.status.report import Rank, Report
from runtime_manager.errors import group_ranks, name_ranks

_MOST_GROUPS = 6
_WIDEST = 200


def of_report(report: Report, steps_a_second: float | None = None) -> str:
    places = ((x.rank, (x.state, x.call, x.in_script[-1:], x.why_silent)) for x in report.ranks)
    awaited = set(report.waiting_for)
    groups = sorted(group_ranks(places).values(), key=lambda g: (awaited.isdisjoint(g), len(g)))
    lines = [report.verdict, ""]
    # The largest group shows what is usual, so it is never left out.
    for group in [*groups[:-1][: _MOST_GROUPS - 1], groups[-1]]:
        lines += _of_group([report.ranks[rank] for rank in group], is_first=group is groups[0])
    if rest := groups[_MOST_GROUPS - 1 : -1]:
        lines.append(
            f"{sum(map(len, rest))} more ranks are in {len(rest)} other places: see --json."
        )
    notes = [f"Last checkpoint: {report.last_checkpoint}"] * bool(report.last_checkpoint)
    if steps_a_second is not None:
        notes.append(f"Steps a second: {steps_a_second:.3g}")
    return printable([*lines, *[""] * bool(notes), *notes])


def _of_group(ranks: list[Rank], is_first: bool) -> Iterator[str]:
    first, title = ranks[0], _cut(name_ranks(each.rank for each in ranks), 40)
    if len(ranks) == 1 and first.host:
        title += f" (host {first.host}, pid {first.pid})"
    state = f"silent, and {'each ' * (len(ranks) > 1)}{first.why_silent}"
    if not first.why_silent:
        waited = max(each.waited for each in ranks)
        state = first.state + f" {waited:.0f} s" * (waited >= 1)
        state += f" in {first.call}" * bool(first.call)
    if steps := sorted({each.step for each in ranks if each.step is not None}):
        state += f", step {steps[0]}" + f" to {steps[-1]}" * (len(steps) > 1)
    yield f"{title}: {state}"
    for place in first.in_script if is_first and len(ranks) == 1 else first.in_script[-1:]:
        yield f"    {place}"


def of_jobs(jobs: Iterable[Job]) -> str:
    lines = (
        f"  pid {job[0].pid}: {name_ranks(each.rank for each in job)} of {job[0].world_size}"
        for job in jobs
    )
    return printable(["Several of your jobs run here. Pass the pid of one:", *lines])


def printable(lines: Iterable[str]) -> str:
    """Names of hosts, files and keys may hold anything, and must not steer the terminal."""
    escaped = ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in lines)
    return "\n".join(_cut(line, _WIDEST) for line in escaped)


def _cut(text: str, width: int) -> str:
    """In the middle, since the end of a path says most."""
    return text if len(text) <= width else f"{text[: width // 2 - 2]}...{text[-width // 2 + 1 :]}"
