"""The command itself: one answer, or one every second."""

from __future__ import annotations

import collections
import json
import sys
import time

from runtime_manager.cli.status import text
from runtime_manager.cli.status.jobs import Answers, Job, ask, find_jobs
from runtime_manager.cli.status.report import Report, report_on
from runtime_manager.errors import ConfigError

_SECONDS = 2.0  # So that with Python's start, the command takes less than three.
_SECOND_LOOKS = 1.3  # Longer than a rank takes to notice that it waits inside torch.
_PAUSE, _REDRAW = 0.2, 1.0
_RATE_WINDOW = 30  # Answers.
_CLEAR = "\x1b[H\x1b[J"


def run_status(pid: int | None, as_json: bool, watch: bool) -> int:
    """Print the status of the job that `pid` belongs to, or of the only one.

    Raises:
        ConfigError: There is no such job.
    """
    if sys.platform != "linux":
        raise ConfigError("status works only on Linux.")
    if len(jobs := find_jobs(pid)) > 1:
        listed = [{"pid": job[0].pid, "world_size": job[0].world_size} for job in jobs]
        _show(json.dumps({"jobs": listed}) if as_json else text.of_jobs(jobs))
    elif not jobs or (report := _settled(jobs[0])) is None:
        which = (
            "no job of yours is running" if pid is None else f"process {pid} is no rank of yours"
        )
        raise ConfigError(
            f"{which} on this host. A job can be asked from the time that its ranks have met until "
            "its shutdown, by its own user, and in a container only from inside."
        )
    elif watch:
        _watch(jobs[0], report, as_json)
    else:
        _show(json.dumps(report.as_json()) if as_json else text.of_report(report))
    return 0


def _settled(job: Job) -> Report | None:
    """A job may have only just got stuck, so ask again until it has moved or shows a long wait."""
    began = time.monotonic()
    first = answers = ask(job, _SECONDS)
    while first and answers:
        report, spent = report_on(answers), time.monotonic() - began
        moved = _have_moved(first, answers)
        if report.waiting_for or len(report.ranks) == 1 or (report.is_plain and all(moved)):
            return report
        if spent > _SECOND_LOOKS:
            return report_on(answers, spent * (answers is not first and not any(moved)))
        time.sleep(_PAUSE)
        later = ask(job, _SECONDS - spent - _PAUSE)
        is_cut_short = later and time.monotonic() - began >= _SECONDS
        answers = answers if is_cut_short else later
    return None


def _have_moved(before: Answers, now: Answers) -> list[bool]:
    pairs = ((before.by_rank.get(rank, each), each) for rank, each in now.by_rank.items())
    return [(x.step, x.status.progress) != (y.step, y.status.progress) for x, y in pairs]


def _watch(job: Job, report: Report, as_json: bool) -> None:
    seen: collections.deque[tuple[float, int]] = collections.deque(maxlen=_RATE_WINDOW)
    before, moved_at = None, 0.0
    while True:
        if steps := [each.step for each in report.ranks if each.step is not None]:
            if seen and min(steps) < seen[-1][1]:  # Another loader's.
                seen.clear()
            seen.append((time.monotonic(), min(steps)))
        rate = (seen[-1][1] - seen[0][1]) / (seen[-1][0] - seen[0][0]) if len(seen) > 1 else None
        if as_json:
            _show(json.dumps(report.as_json() | {"steps_per_second": rate}))
        else:
            _show((_CLEAR if sys.stdout.isatty() else "") + text.of_report(report, rate) + "\n")
        time.sleep(_REDRAW)
        if (answers := ask(job, _SECONDS)) is None:
            sys.stderr.write("The job has ended.\n")
            return
        if before is None or any(_have_moved(before, answers)):
            before, moved_at = answers, time.monotonic()
        report = report_on(answers, (time.monotonic() - moved_at) * (before is not answers))


def _show(lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(lines.encode(encoding, "backslashreplace").decode(encoding) + "\n")
    sys.stdout.flush()
