"""torch's flight recorder, which lists each collective that it has been given.

Read it seldom. torch walks the recorder's list of groups without a lock, so a read in the very
microsecond of a group's first collective can crash the process.
"""

from __future__ import annotations

import json
import os
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from runtime_manager.environ import variables

TRANSFER = "send or recv"  # In place of a backend, for NCCL's point-to-point calls.

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_GLOO, _NCCL = "_dump_fr_trace_json", "_dump_nccl_trace_json"


class Unfinished(NamedTuple):
    title: str  # Such as "gloo:all_reduce".
    later: int  # How many collectives its group has been given since.


def _read(name: str, entries: bool) -> dict[str, Any]:
    """Empty if this torch has no such recorder, or cannot write it as JSON.

    It cannot once it holds a thread's name that the system has cut within a UTF-8 character.
    """
    dump = getattr(torch._C._distributed_c10d, name, None)
    try:
        return json.loads(dump(entries, False)) if dump else {}
    except (RuntimeError, ValueError):
        return {}


def start() -> None:
    """In torch 2.9 it is off by default. It reads its size once, when first used."""
    if torch.__version__ < "2.10" and os.environ.keys().isdisjoint(_SIZE_VARIABLES):
        with variables({"TORCH_FR_BUFFER_SIZE": "2000"}):
            counters()


def is_switched_off() -> bool:
    """Whether the variable that torch reads first, of the two that it knows, says so."""
    return next(filter(None, map(os.getenv, _SIZE_VARIABLES)), "").strip() == "0"


def sees_kernels_start() -> bool:
    return os.getenv("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("1", "y", "yes", "t", "true")


def _counters(name: str) -> list[list[int]]:
    """For each group, the numbers of its latest enqueued, started and completed collectives."""
    return [
        [int(group[f"last_{event}_collective"]) for event in ("enqueued", "started", "completed")]
        for group in _read(name, entries=False).get("pg_status", {}).values()
    ]


def counters() -> tuple[list[list[int]], list[list[int]]]:
    """Those of gloo, and those of NCCL. Cheap, and they change when a collective starts or ends."""
    return _counters(_GLOO), _counters(_NCCL)


def device_is_in_collective() -> bool | None:
    """Whether NCCL's counters show one that has not completed; None if there are no counters.

    Only with timing do they tell when a kernel starts. Without it, one counts from when the host
    queues it, so the wait for this rank's own earlier kernels counts too.
    """
    busy = [
        (started if started >= 0 and sees_kernels_start() else enqueued) > completed
        for enqueued, started, completed in _counters(_NCCL)
    ]
    return any(busy) if busy else None


def gloo_callers(since_ns: int, group_names: Container[str]) -> set[int]:
    """The identifiers of the threads that have given these groups a collective on gloo."""
    return {
        int(entry["thread_id"])
        for entry in _read(_GLOO, True).get("entries", ())
        if entry["time_created_ns"] >= since_ns and entry["process_group"][0] in group_names
    }


def unfinished(since_ns: int) -> dict[tuple[str, str], Unfinished | None]:
    """By group name and backend, the oldest unfinished collective. Takes tens of milliseconds.

    It is None where all have finished, and missing where none is on record.
    """
    oldest: dict[tuple[str, str], dict[str, Any] | None] = {}
    latest = {}
    for entry in (e for name in (_GLOO, _NCCL) for e in _read(name, True).get("entries", ())):
        if entry["time_created_ns"] < since_ns:
            continue
        backend = TRANSFER if entry["is_p2p"] else entry["profiling_name"].partition(":")[0]
        key = entry["process_group"][0], backend
        latest[key] = entry["collective_seq_id"]
        if not entry["retired"] and entry["state"] != "completed":
            oldest[key] = oldest.get(key) or entry
        elif backend != "gloo" or key not in oldest:
            oldest[key] = None  # NCCL works in order, and never retires the parts of a batch.
    return {
        key: Unfinished(e["profiling_name"], latest[key] - e["collective_seq_id"]) if e else None
        for key, e in oldest.items()
    }
