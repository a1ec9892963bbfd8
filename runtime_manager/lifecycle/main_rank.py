"""Work that the main rank does first, or alone, while the others wait."""

from __future__ import annotations

import contextlib
import math
import os
import socket
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from runtime_manager.comm import signature
from runtime_manager.errors import DistributedRuntimeError, PeerError
from runtime_manager.lifecycle.groups import Groups
from runtime_manager.rendezvous import RankInfo
from runtime_manager.watchdog import failure

_T = TypeVar("_T")


@contextlib.contextmanager
def main_first(groups: Groups, local: bool, method: str = "main_first") -> Iterator[None]:
    if groups.absent is not None:
        yield
        return
    topology, channel = groups.topology, groups.channel
    firsts = {node[0] for node in topology.nodes or [[0]]} if local else {0}
    with channel:
        channel.agree(signature(method, None, "local=True" if local else ""))
    if topology.rank not in firsts:
        _hand_over(groups, method, None)
        with groups.without(firsts):
            yield
        return
    try:
        with groups.without(set(channel.ranks) - firsts):
            yield
    except BaseException as error:
        me = RankInfo(topology.rank, topology.world_size, socket.gethostname(), os.getpid())
        with contextlib.suppress(DistributedRuntimeError):  # The user's own error goes on.
            _hand_over(groups, method, failure.raised(me, error, f" in {method}").message)
        raise
    _hand_over(groups, method, None)


def _hand_over(groups: Groups, method: str, failure: str | None) -> None:
    channel = groups.channel
    with channel:
        # Only heartbeats can tell a long download from a dead rank.
        channel.timeout = math.inf if groups.config.watchdog else None
        failures = channel.tell(signature(method, None, "the wait for the main rank"), failure)
    if ranks := [rank for rank, text in enumerate(failures) if text]:
        raise PeerError(failures[ranks[0]], ranks)


def run_on_main(groups: Groups, function: Callable[[], _T]) -> _T:
    if groups.absent is not None:
        return function()
    is_main = groups.topology.rank == 0
    with main_first(groups, False, "run_on_main"):
        result = function() if is_main else None
    # Beside a string it travels as an object, so it arrives detached.
    _, copy = groups.world.broadcast(("result", result), key="run_on_main")
    return cast(_T, result if is_main else copy)
