"""Who answered the roll call, and whether they make one job."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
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


def missing_error(entries: Sequence[Entry], waited: float) -> StartupError:
    present = {entry.rank for entry in entries}
    missing = set(range(entries[0].world_size)) - present
    return StartupError(
        f"{name_ranks(missing)} of {entries[0].world_size} did not start within {waited:.3g} s; "
        f"{name_ranks(present)} did. Look in the missing ranks' logs, check that the launcher "
        "starts as many processes as the world size says and that they can reach "
        f"{entries[0].host}, or raise start_timeout.",
        missing,
    )


def lost_error(entry: Entry) -> StartupError:
    return StartupError(
        f"rank {entry.rank} ({entry.process}) ended while the ranks were joining. "
        "Its log has the cause.",
        [entry.rank],
    )
