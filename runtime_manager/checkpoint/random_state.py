"""The shared random streams in a checkpoint, and what becomes of them on other ranks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from runtime_manager.comm import Lockstep
from runtime_manager.process import generators
from runtime_manager.process.generators import States
from runtime_manager.process.seeding import derive_seed
from runtime_manager.process.streams import streams


def plan_load(
    call: Lockstep, read: Callable[[int], States], saved_by: int, number: int
) -> Callable[[], None]:
    """Return what sets the streams from checkpoint `number`. `read` gives a rank's saved states."""
    present, is_resized = streams.shared(), saved_by != call.comm.size
    # The first two ranks and the last tell the streams of all from those of a rank or a group.
    ranks = sorted({0, 1 % saved_by, saved_by - 1}) if is_resized else [call.comm.rank]
    saved, *others = map(read, ranks)
    kept = {name: each for name, each in saved.items() if all(o[name] == each for o in others)}
    if is_resized:  # Those that the ranks share now go on as the first one's, like one process's.
        mine = {name: derive_seed(each) for name, each in present.items()}
        everyone = call.all_gather(mine)
        shared = {name for name in mine if all(each[name] == mine[name] for each in everyone)}
        kept = {n: each for n, each in saved.items() if n in shared or (others and n in kept)}
    states = {
        name: kept[name] if name in kept else _reseeded(name, each, (number, saved))
        for name, each in present.items()
    }
    return functools.partial(streams.load, saved | states)


def _reseeded(name: str, present: Any, salt: object) -> Any:
    """Ranks that share a stream now, as tensor-parallel peers must, still will, and no others.

    Without the salt, every resumed run would repeat the draws with which the run began.
    """
    with streams.batch((name, present, salt)):
        return generators.capture(streams.device)[name]
