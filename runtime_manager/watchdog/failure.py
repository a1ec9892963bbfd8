"""Why a job failed: the one description that every rank's error is made from."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from dataclasses import dataclass

from runtime_manager.errors import (
    CollectiveTimeoutError,
    DistributedRuntimeError,
    PeerError,
    lacks_descriptors,
    name_ranks,
)
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.messages import Message

_LONGEST_TRACEBACK = 16_000


@dataclass(frozen=True)
class Failure(Message):
    """What went wrong, and the ranks at fault."""

    message: str
    ranks: Sequence[int]
    timed_out: bool = False

    def error(self) -> DistributedRuntimeError:
        return (CollectiveTimeoutError if self.timed_out else PeerError)(self.message, self.ranks)


def raised(who: RankInfo, error: BaseException, where: str = "") -> Failure:
    if isinstance(error, PeerError | CollectiveTimeoutError) and error.ranks:
        # It only passes on another rank's failure.
        return Failure(str(error), error.ranks, isinstance(error, CollectiveTimeoutError))
    trace = "".join(traceback.format_exception(error))
    if len(trace) > _LONGEST_TRACEBACK:
        half = _LONGEST_TRACEBACK // 2
        trace = f"{trace[:half]}\n...\n{trace[-half:]}"
    if isinstance(error, SystemExit):
        what = f"exited with status {error.code!r}"
    else:
        lines = traceback.format_exception_only(error)
        what = "raised " + lines[0].partition("\n")[0][:300]
    advice = "Fix that error first."
    if lacks_descriptors(error):
        advice = "It has too many open files: raise `ulimit -n`, or make fewer groups."
    return Failure(
        f"rank {who.rank} ({who.process}){where} {what}\n{advice} Its traceback:\n{trace.rstrip()}",
        [who.rank],
    )


def died(who: RankInfo) -> Failure:
    return Failure(
        f"rank {who.rank} ({who.process}) died without a word: it was killed, or it crashed\n"
        "Look for the out-of-memory killer (dmesg), a scheduler's limit, or a crash in its log.",
        [who.rank],
    )


def frozen(silent: Sequence[RankInfo], seconds: float) -> Failure:
    ranks = [info.rank for info in silent]
    return Failure(
        f"{name_ranks(ranks)} ({'; '.join(info.process for info in silent)}) sent no heartbeat "
        f"for {seconds:.3g} s: frozen or stopped\n"
        "Look for SIGSTOP, a debugger, a frozen container, or a host that is out of memory. If "
        "such a pause is normal, raise heartbeat_timeout.",
        ranks,
    )


def unreachable(lost: Sequence[RankInfo], seconds: float) -> Failure:
    ranks = [info.rank for info in lost]
    hosts = ", ".join(dict.fromkeys(info.host for info in lost))
    return Failure(
        f"{name_ranks(ranks)} (host {hosts}) sent no heartbeat for {seconds:.3g} s, and the host "
        "does not answer\nCheck that it is up, and the network between the hosts.",
        ranks,
    )


def left_early(gone: Sequence[RankInfo], waiter: int, call: str) -> Failure:
    ranks = [info.rank for info in gone]
    return Failure(
        f"{name_ranks(ranks)} ({gone[0].process}) finished and left early, "
        f"while rank {waiter} waits in {call}\n"
        "Every rank must make the same calls. Look for an early return, or for data that runs "
        "out sooner on some ranks.",
        ranks,
    )


def interrupted(who: RankInfo) -> Failure:
    return Failure(
        f"rank {who.rank} ({who.process}) was interrupted (SIGINT) while it waited for the others",
        [who.rank],
    )


def paused(who: RankInfo, seconds: float, limit: float) -> Failure:
    return Failure(
        f"rank {who.rank} ({who.process}) was paused for {seconds:.3g} s, as when a job is "
        f"suspended, and that used up torch's own timeout of {limit:.3g} s\n"
        "No rank is at fault. To outlast such a pause, raise timeout, or that of your own group.",
        [],
        timed_out=True,
    )
