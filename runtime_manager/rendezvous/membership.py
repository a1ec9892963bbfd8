"""Who answered the roll call, and whether they make one job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from runtime_manager.errors import StartupError, name_ranks


@dataclass
class Entry:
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
    port: int = 0  # Where it awaits its children in the watchers' tree.

    @property
    def process(self) -> str:
        return f"host {self.host}, pid {self.pid}"


def find_conflict(entries: Sequence[Entry]) -> StartupError | None:
    """The first reason why these processes cannot be in one job. The leader's entry is first."""
    claims = defaultdict(list)
    for entry in entries:
        claims[entry.rank].append(entry.process)
    repeated = {rank: processes for rank, processes in claims.items() if len(processes) > 1}
    if repeated:
        lines = [f"  rank {rank}: {' and '.join(who)}" for rank, who in sorted(repeated.items())]
        return StartupError(
            f"more than one process claims {name_ranks(repeated)}\n" + "\n".join(lines) + "\n"
            "Give each process its own rank (look for a stale RANK, or a rank in the config), "
            "and each job its own MASTER_PORT.",
            repeated,
        )
    settings = [{"world size": str(entry.world_size), **entry.terms} for entry in entries]
    for name in settings[0]:
        values = [setting.get(name, "unknown") for setting in settings]
        usual = Counter(values).most_common(1)[0][0]
        sides = defaultdict(list)
        for entry, value in zip(entries, values, strict=True):
            sides[value].append(entry.rank)
        if len(sides) > 1:
            lines = [f"  {name_ranks(ranks)}: {value}" for value, ranks in sides.items()]
            return StartupError(
                f"ranks disagree on the {name}\n" + "\n".join(lines) + "\n"
                "Start every rank with the same launcher settings and config.",
                [rank for value, ranks in sides.items() if value != usual for rank in ranks],
            )
    return None


def missing_error(entries: Sequence[Entry], waited: float, place: str) -> StartupError:
    """`place` says where the ranks are awaited."""
    present = {entry.rank for entry in entries}
    missing = set(range(entries[0].world_size)) - present
    return StartupError(
        f"{name_ranks(missing)} of {entries[0].world_size} did not start within {waited:.3g} s; "
        f"{name_ranks(present)} did. Look in the missing ranks' logs, check that the launcher "
        "starts as many processes as the world size says, or raise start_timeout. They must "
        f"reach {entries[0].host} {place}.",
        missing,
    )


def left_out_error(me: Entry, processes: Sequence[str], place: str) -> StartupError | None:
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


def silent_error(silent: Iterable[Entry]) -> StartupError:
    processes = {entry.rank: entry.process for entry in silent}
    return StartupError(
        f"{name_ranks(processes)} ({processes[min(processes)]}) stopped answering while the ranks "
        "were joining: frozen, or cut off. Check the process, its host and the network.",
        processes,
    )


def unreachable_error(caller: Entry, callee: Entry, reason: str) -> StartupError:
    return StartupError(
        f"rank {caller.rank} ({caller.process}) cannot reach rank {callee.rank} "
        f"({callee.process}) at {callee.address}:{callee.port}: {reason}. Unless that rank has "
        "ended, look for a firewall: every host must reach every other, on any port.",
        [callee.rank],
    )


def lost_error(entry: Entry) -> StartupError:
    return StartupError(
        f"rank {entry.rank} ({entry.process}) ended while the ranks were joining. "
        "Its log has the cause.",
        [entry.rank],
    )
