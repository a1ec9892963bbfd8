"""torch's flight recorder, which lists each collective that it has been given."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from runtime_manager.environ import variables

TRANSFER = "send or recv"  # In place of a backend, for NCCL's point-to-point calls.

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_QUIET = 0.05  # Ample for a thread to record its collective, even if it loses its core meanwhile.
_quiet_until = 0.0

Source = tuple[int, str]  # Which recorder, and its own number for a group's backend.


class Unfinished(NamedTuple):
    """A collective that torch has been given and has not finished."""

    group_name: str
    backend: str
    number: int
    operation: str
    source: Source


def _recordings(entries: bool) -> list[bytes]:
    native = torch._C._distributed_c10d
    dumps = (
        getattr(native, name, None) for name in ("_dump_fr_trace_json", "_dump_nccl_trace_json")
    )
    return [dump(entries, False) for dump in dumps if dump is not None]


def announce_first_collective() -> None:
    """Keep readers away while a backend's first collective is recorded.

    That adds the backend to a map, which torch's dumps walk without its lock. One that meets the
    half-made entry ends the process with a segmentation fault.
    """
    global _quiet_until
    _quiet_until = time.monotonic() + _QUIET


def await_first_collectives() -> bool:
    """Wait for those that have been announced, and return whether there were any."""
    if (left := _quiet_until - time.monotonic()) > 0:
        time.sleep(left)
    return left > 0


def start_recorder() -> None:
    """In torch 2.9 it is off by default. It reads its size once, when first used."""
    if os.environ.keys().isdisjoint(_SIZE_VARIABLES):
        with variables({"TORCH_FR_BUFFER_SIZE": "2000"}):
            recorder_status()


def recorder_status() -> list[bytes]:
    """The flight recorder's counters. Cheap, and changes whenever a collective starts or ends."""
    return _recordings(entries=False)


def recorded_nothing(status: list[bytes]) -> bool:
    """Either there has been no collective, or the recorder is off."""
    return not any(b"last_enqueued_collective" in dump for dump in status)


def is_switched_off() -> bool:
    """Whether the variable that torch reads first, of the two that it knows, says so."""
    return next(filter(None, map(os.getenv, _SIZE_VARIABLES)), "").strip() == "0"


def has_seen_the_device() -> bool:
    return not recorded_nothing(recorder_status()[1:])


def sees_kernels_start() -> bool:
    return os.getenv("TORCH_NCCL_ENABLE_TIMING", "").lower() in ("1", "y", "yes", "t", "true")


def device_is_in_collective(status: list[bytes]) -> bool:
    """Whether NCCL's counters show one that has not completed.

    Only with timing do they tell when a kernel starts. Without it, one counts from when the host
    queues it, so the wait for this rank's own earlier kernels counts too.
    """
    for dump in status[1:]:
        for counters in json.loads(dump).get("pg_status", {}).values():
            enqueued, started, completed = (
                int(counters[f"last_{event}_collective"])
                for event in ("enqueued", "started", "completed")
            )
            if (started if started >= 0 and sees_kernels_start() else enqueued) > completed:
                return True
    return False


def busy_counters(status: list[bytes]) -> list[tuple[Source, str, str]]:
    """Those that show unfinished work. They leave out a call that is still blocked inside NCCL."""
    return [
        ((index, group), issued, completed)
        for index, dump in enumerate(status)
        for group, counters in json.loads(dump).get("pg_status", {}).items()
        if (issued := counters["last_enqueued_collective"])
        != (completed := counters["last_completed_collective"])
    ]


def unfinished_collectives(since_ns: int) -> list[Unfinished]:
    """The oldest unfinished collective of each group and backend. Takes tens of milliseconds."""
    oldest: dict[tuple[str, str], Unfinished] = {}
    for index, entry in _entries():
        if entry["time_created_ns"] < since_ns:
            continue
        operation = entry["profiling_name"]
        backend = TRANSFER if entry["is_p2p"] else operation.partition(":")[0]
        key = entry["process_group"][0], backend
        if not entry["retired"] and entry["state"] != "completed":
            number, source = entry["collective_seq_id"], (index, str(entry["pg_id"]))
            oldest.setdefault(key, Unfinished(*key, number, operation, source))
        elif backend != "gloo":  # NCCL works in order, and never retires parts of a batch.
            oldest.pop(key, None)
    return list(oldest.values())


def latest_on_gloo() -> dict[str, int]:
    """The number of each group's latest collective on gloo, if that is still on record."""
    on_gloo = (entry for _, entry in _entries() if entry["profiling_name"].startswith("gloo:"))
    return {
        entry["process_group"][0]: entry["collective_seq_id"]
        for entry in on_gloo
        if not entry["is_p2p"]
    }


def _entries() -> Iterator[tuple[int, dict[str, Any]]]:
    for index, dump in enumerate(_recordings(entries=True)):
        yield from ((index, entry) for entry in json.loads(dump).get("entries", ()))
