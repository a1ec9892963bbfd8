"""Who came to the rendezvous, and whether they make one job."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch.distributed as dist

from runtime_manager.comm.signature import tabulate
from runtime_manager.errors import StartupError, group_ranks, name_ranks, outliers
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.network import LOOPBACK
from runtime_manager.rendezvous.tree import Tree


@dataclass(frozen=True)
class Membership:
    """A job that has formed. `store` has a prefix that no other run has used.

    `host` and `port` are where it met. If that was a file, they are the leader's address and None.
    """

    infos: list[RankInfo]
    tree: Tree
    links: dict[int, Link]
    store: dist.Store
    host: str = LOOPBACK
    port: int | None = None


def find_conflict(infos: Sequence[RankInfo]) -> StartupError | None:
    """The first reason why these processes cannot be in one job. The leader is the first."""
    claims = group_ranks(enumerate(info.rank for info in infos))
    if repeated := sorted(rank for rank, claimants in claims.items() if len(claimants) > 1):
        who = {rank: " and ".join(infos[i].process for i in claims[rank]) for rank in repeated}
        lines = [f"  rank {rank}: {processes}" for rank, processes in who.items()]
        return StartupError(
            f"more than one process claims {name_ranks(repeated)}\n" + "\n".join(lines) + "\n"
            "Give each process its own rank (look for a stale RANK, or a rank in the config), "
            "and each job its own MASTER_PORT.",
            repeated,
        )
    settings = {info.rank: {"world size": str(info.world_size), **info.terms} for info in infos}
    for name in settings[infos[0].rank]:
        sides = group_ranks((rank, said.get(name, "unknown")) for rank, said in settings.items())
        if len(sides) > 1:
            return StartupError(
                f"ranks disagree on the {name}\n{tabulate(sides)}\n"
                "Start every rank with the same launcher settings and config.",
                outliers(sides.values()),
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


def other_user_error(caller: RankInfo, leader: RankInfo, theirs: int, ours: int) -> StartupError:
    return StartupError(
        f"rank {caller.rank} ({caller.process}) was refused because it runs as another user (uid "
        f"{theirs}) than rank {leader.rank} ({leader.process}, uid {ours}). A job on one host "
        "takes only one user's processes. Start all ranks as the same user or, if these are two "
        "jobs, give each its own MASTER_PORT.",
        [caller.rank],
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


def descriptors_error(rank: int) -> StartupError:
    return StartupError(
        f"rank {rank} cannot start, because it has too many open files. Raise `ulimit -n`, or "
        "close some files before the start.",
        [rank],
    )
