"""`breakpoint`: Python's debugger on one rank, while the others wait."""

from __future__ import annotations

import bdb
import contextlib
import math
import os
import pdb
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import IO

from runtime_manager.comm import Communicator, Signature
from runtime_manager.compat import cpython
from runtime_manager.environ import CALLERS_TERMINAL
from runtime_manager.errors import ConfigError, PeerError

_RELEASE = Signature("breakpoint(the wait for the debugger)")


def break_at(
    comm: Communicator,
    rank: int,
    frame: FrameType,
    without: Callable[[Collection[int]], contextlib.AbstractContextManager[None]],
) -> None:
    """`without(ranks)` makes a block in which a collective that needs those ranks is refused."""
    debugger = comm.run("breakpoint", _begin, rank)
    chosen = comm.ranks[rank]
    if debugger is None:
        if ended := comm.run("breakpoint", _release, "")[rank]:
            raise PeerError(f"rank {chosen} left its breakpoint with {ended}", [chosen])
        return

    try:
        with without(set(comm.ranks) - {chosen}):
            _interact(debugger, frame, chosen)
    except BaseException as error:
        comm.run("breakpoint", _release, type(error).__name__)
        raise
    comm.run("breakpoint", _release, "")
    continues = debugger.stoplineno == -1
    if not continues or debugger.breaks:
        if comm.size > 1:
            debugger.message("The other ranks go on, and from here wait with the usual timeout.")
        goal = {
            name: getattr(debugger, name) for name in ("stopframe", "returnframe", "stoplineno")
        }
        debugger.set_trace(frame)
        # That aims at the very next line. Calling any Python function now would stop in it.
        vars(debugger).update(goal, stopframe=debugger.botframe if continues else goal["stopframe"])


def _begin(comm: Communicator, rank: int) -> pdb.Pdb | None:
    rank = comm.require_rank("rank", rank)
    debugger = _debugger() if comm.rank == rank else None
    signature = Signature(f"breakpoint(rank={rank})")
    # A device that is left with work to do would trip NCCL's own timer.
    ready = comm.exchange(signature, None, (bool(debugger),), synchronize=True)[0]
    if not ready[rank]:
        chosen = comm.ranks[rank]
        error = ConfigError(
            f"breakpoint needs a terminal, and the standard input of rank {chosen} is not one. "
            "Start the job from a terminal, with python, torchrun, launch or `srun --pty`, which "
            "gives only rank 0 one. In a batch job, remove the call.",
            [chosen],
        )
        raise comm.raised_by_all(error)
    return debugger


def _debugger() -> pdb.Pdb | None:
    """None without a terminal: nobody would answer a prompt, and the job would hang for ever."""
    if _is_terminal(sys.stdin) and _is_terminal(sys.stdout):
        return pdb.Pdb(nosigint=True)  # Only then does it have line editing.
    path = (
        os.ttyname(sys.stdin.fileno()) if _is_terminal(sys.stdin) else os.getenv(CALLERS_TERMINAL)
    )
    if not path:
        return None

    def opener(name: str, flags: int) -> int:
        return os.open(name, os.O_RDWR | os.O_NOCTTY)

    # They close with the debugger, which a step keeps alive past this call.
    stdin, stdout = (open(path, mode, 1, opener=opener) for mode in "rw")  # noqa: SIM115
    return pdb.Pdb(stdin=stdin, stdout=stdout, nosigint=True)


def _is_terminal(stream: IO[str] | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def _interact(debugger: pdb.Pdb, frame: FrameType, rank: int) -> None:
    """Not `set_trace`, which would stop only once this call had returned and let the others go."""
    debugger.reset()
    debugger.message(f"Rank {rank} is at a breakpoint. Any others wait until you type c.")
    debugger.interaction(frame, None)
    cpython.store_variables(frame)
    if debugger.quitting:
        raise bdb.BdbQuit


def _release(comm: Communicator, ended: str) -> tuple[str, ...]:
    words: tuple[str, ...] = comm.exchange(_RELEASE, None, (ended,), timeout=math.inf)[0]
    return words
