"""Finding out whether all ranks are at one place, without harm to a job in which they are not."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import torch.distributed as dist

from runtime_manager.comm import Communicator

_LONGEST_PAUSE = 0.05


@contextlib.contextmanager
def all_arrive(comm: Communicator, name: str, seconds: float) -> Iterator[bool]:
    """Yield whether all ranks came here under `name` within `seconds`. All get the same answer.

    A collective would pair with whatever the others do in its place, so this goes by the store.
    If the answer is yes, the block must make a collective call. If it is no, a rank may try again.
    """
    assert dist.group.WORLD is not None
    store, began = dist.group.WORLD.get_group_store(), time.monotonic()
    keys: list[str] = []
    while not keys or store.check(keys[-1:]):  # Past the attempts that have failed.
        keys += [f"runtime_manager/{name}/{len(keys)}/{each}" for each in ("count", "answer")]
    count, answer = keys[-2:]
    everyone = store.add(count, 1) == comm.size
    while not (everyone or store.check([answer])) and (past := time.monotonic() - began) < seconds:
        comm.require_running()
        time.sleep(min(past / 10, _LONGEST_PAUSE))
    arrived = store.compare_set(answer, "", "yes" if everyone else "no") == b"yes"
    yield arrived
    for key in keys if arrived and comm.rank == 0 else ():
        store.delete_key(key)
