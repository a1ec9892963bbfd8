"""Who answered the rendezvous, and whether they make one job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runtime_manager.errors import StartupError, name_ranks


@dataclass
class RankInfo:
    """What a rank says about itself. Every rank must have the same `terms`."""

    rank: int
    world_size: int
    host: str
    pid: int
    terms: dict[str, str] = field(default_factory=dict)
    node: str | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    cores: str = ""  # A digest of the CPU affinity.
    address: str = ""
    port: int = 0  # Where it awaits its children in the watchdogs' tree.
    device_index: int | None = None  # Of the current device, if the user may have chosen it.

    @property
    def process(self) -> str:
        return f"host {self.host}, pid {self.pid}"


def find_conflict(infos: Sequence[RankInfo]) -> StartupError | None:
    """The first reason why these processes cannot be in one job. The leader's info is first."""
    claims = defaultdict(list)
    for info in infos:
        claims[info.rank].append(info.process)
    repeated = {rank: processes for rank, processes in claims.items() if len(processes) > 1}
    if repeated:
        lines = [f"  rank {rank}: {' and '.join(who)}" for rank, who in sorted(repeated.items())]
        return StartupError(
            f"more than one process claims {name_ranks(repeated)}\n" + "\n".join(lines) + "\n"
            "Give each process its own rank (look for a stale RANK, or a rank in the config), "
            "and each job its own MASTER_PORT.",
            repeated,
        )
    settings = [{"world size": str(info.world_size), **info.terms} for info in infos]
    for name in settings[0]:
        values = [setting.get(name, "unknown") for setting in settings]
        usual = Counter(values).most_common(1)[0][0]
        sides = defaultdict(list)
        for info, value in zip(infos, values, strict=True):
            sides[value].append(info.rank)
        if len(sides) > 1:
            lines = [f"  {name_ranks(ranks)}: {value}" for value, ranks in sides.items()]
            return StartupError(
                f"ranks disagree on the {name}\n" + "\n".join(lines) + "\n"
                "Start every rank with the same launcher settings and config.",
                [rank for value, ranks in sides.items() if value != usual for rank in ranks],
            )
    return None


def missing_error(infos: Sequence[RankInfo], waited: float, place: str) -> StartupError:
    """`place` says where the ranks are awaited."""
    present = {info.rank for info in infos}
    missing = set(range(infos[0].world_size)) - present
    return StartupError(
        f"{name_ranks(missing)} of {infos[0].world_size} did not start within {waited:.3g} s; "
        f"{name_ranks(present)} did. Look in the missing ranks' logs, check that the launcher "
        "starts as many processes as the world size says, or raise start_timeout. They must "
        f"reach {infos[0].host} {place}.",
        missing,
    )


def left_out_error(me: RankInfo, processes: Sequence[str], place: str) -> StartupError | None:
    """For a process that finds a job of `processes`, by rank, which has formed without it."""
    if me.world_size != len(processes):
        fault = f"has the world size {me.world_size}, and that job {len(processes)}"
    elif processes[me.rank] != me.process:
        fault = f"is not the only process that claims this rank: {processes[me.rank]} has it"
    else:
        return None
    return StartupError(
        f"a job has formed{place} without rank {me.rank} ({me.process}), which {fault}. Give each "
        "process its own rank and the same world size. If that is another job, give each its own "
        "MASTER_PORT.",
        [me.rank],
    )


def silent_error(silent: Iterable[RankInfo]) -> StartupError:
    processes = {info.rank: info.process for info in silent}
    return StartupError(
        f"{name_ranks(processes)} ({processes[min(processes)]}) stopped answering while the ranks "
        "were joining: frozen, or cut off. Check the process, its host and the network.",
        processes,
    )


def unreachable_error(caller: RankInfo, callee: RankInfo, reason: str) -> StartupError:
    return StartupError(
        f"rank {caller.rank} ({caller.process}) cannot reach rank {callee.rank} "
        f"({callee.process}) at {callee.address}:{callee.port}: {reason}. Unless that rank has "
        "ended, look for a firewall: every host must reach every other, on any port.",
        [callee.rank],
    )


def lost_error(info: RankInfo) -> StartupError:
    return StartupError(
        f"rank {info.rank} ({info.process}) ended while the ranks were joining. "
        "Its log has the cause.",
        [info.rank],
    )
