"""What the backend has done: for tests, and in the form of torch's flight recorder."""

import collections
import json
import time
from typing import NamedTuple


class Connection(NamedTuple):
    """A communicator that was connected. `group` is torch's name for its process group."""

    number: int
    group: str
    size: int
    device: int


class Call(NamedTuple):
    """A call that was issued. `bytes` is the size of this rank's input."""

    name: str
    bytes: int
    communicator: Connection


_calls = []
_connections = []
_entries = collections.deque(maxlen=2000)
_status = {}


def calls():
    """All calls so far, by NCCL's primitive: "all_gather" stands for each of torch's forms."""
    return list(_calls)


def connections():
    """All communicators connected so far."""
    return list(_connections)


def record_connection(group, size, device):
    _connections.append(Connection(len(_connections), group, size, device))
    return _connections[-1]


def record_call(call, title, backend_id, collective_number, p2p_number, is_p2p):
    """Return the function to call when the kernel has ended, with whether it was aborted."""
    number = str(p2p_number if is_p2p else collective_number)
    entry = {
        "pg_id": backend_id,
        "process_group": [call.communicator.group, ""],
        "profiling_name": f"nccl:{title}",
        "collective_seq_id": collective_number,
        "p2p_seq_id": p2p_number,
        "is_p2p": is_p2p,
        "time_created_ns": time.time_ns(),
        "state": "scheduled",
        "retired": False,
    }
    _calls.append(call)
    _entries.append(entry)
    fresh = {f"last_{event}_collective": "-1" for event in ("enqueued", "started", "completed")}
    status = _status.setdefault(backend_id, fresh)
    status["last_enqueued_collective"] = number

    def finish(aborted):
        entry["state"] = "completed"
        if not aborted:  # The watchdog retires work, and ProcessGroupNCCL::abort stops it.
            entry["retired"] = True
            status["last_completed_collective"] = number

    return finish


def dump_json(include_collectives=True, only_active=False):
    """The fields that the runtime reads (c10d/FlightRecorderDetail.hpp, dump_json)."""
    dump = {"pg_status": _status.copy()}
    if include_collectives:
        kept = list(_entries)
        dump["entries"] = [e for e in kept if not (only_active and e["state"] == "completed")]
    return json.dumps(dump).encode()
