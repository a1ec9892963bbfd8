"""Work that the main rank does first, or alone, while the others wait."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar, cast

from runtime_manager.comm import Communicator, Signature
from runtime_manager.errors import DistributedRuntimeError, PeerError
from runtime_manager.job.groups import Groups
from runtime_manager.rank_info import RankInfo
from runtime_manager.watchdog import failure

_T = TypeVar("_T")


class _Outcome(NamedTuple):
    failure: str | None


@contextlib.contextmanager
def main_first(groups: Groups, local: bool, method: str = "main_first") -> Iterator[None]:
    if groups.communicators.absent is not None:
        yield
        return
    topology, comm = groups.topology, groups.comm
    firsts = {node[0] for node in topology.nodes or [[0]]} if local else {0}
    comm.run(method, Communicator.exchange, Signature(f"{method}({'local=True' if local else ''})"))
    if topology.rank not in firsts:
        _hand_over(groups, method, None)
        with groups.communicators.without(firsts):
            yield
        return
    try:
        with groups.communicators.without(set(comm.ranks) - firsts):
            yield
    except BaseException as error:
        me = RankInfo(topology.rank, topology.world_size, socket.gethostname(), os.getpid())
        with contextlib.suppress(DistributedRuntimeError):  # The user's own error goes on.
            _hand_over(groups, method, failure.raised(me, error, f" in {method}").message)
        raise
    _hand_over(groups, method, None)


def _hand_over(groups: Groups, method: str, failed: str | None) -> None:
    def wait(comm: Communicator) -> list[str | None]:
        # Only heartbeats can tell a long download from a dead rank.
        timeout = math.inf if groups.config.watchdog else None
        signature = Signature(f"{method}(the wait for the main rank)")
        return list(comm.exchange(signature, None, _Outcome(failed), timeout=timeout).failure)

    outcomes = groups.comm.run(method, wait)
    if failures := {rank: text for rank, text in enumerate(outcomes) if text}:
        raise PeerError(failures[min(failures)], failures)


def run_on_main(groups: Groups, function: Callable[[], _T]) -> _T:
    if groups.communicators.absent is not None:
        return function()
    is_main = groups.topology.rank == 0
    with main_first(groups, False, "run_on_main"):
        result = function() if is_main else None
    # Beside a string it travels as an object, so it arrives detached.
    _, copy = groups.world.broadcast(("result", result), key="run_on_main")
    return cast(_T, result if is_main else copy)
