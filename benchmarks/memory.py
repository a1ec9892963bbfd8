"""The memory that each collective takes beyond its result, at 200 MB a rank on three ranks.

python -m benchmarks.memory
"""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import table
from runtime_manager import DistributedRuntime, launch

NBYTES = 200_000_000
BOUND = 64 << 20


def status(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def size_of(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)


def beyond_result(manager: DistributedRuntime, call: Callable[[], Any]) -> int:
    """The most that any rank's peak resident memory grows by, less the size of its result."""
    ctypes.CDLL(None).malloc_trim(0)  # Else memory that malloc has kept would hide the growth.
    manager.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    result = call()
    return int(manager.all_reduce(status("VmHWM") - before - size_of(result), "max"))


def calls(m: DistributedRuntime) -> Iterator[tuple[str, Callable[[], Any]]]:
    x = torch.ones(10_000, NBYTES // 40_000)
    parts, columns = list(x.tensor_split(3)), list(x.tensor_split(3, 1))
    half, array = x.view(torch.bfloat16), x.numpy()
    layers = dict(enumerate(x.view(2000, -1)))
    yield "`all_reduce`", lambda: m.all_reduce(x)
    yield "`all_reduce` in place", lambda: [m.all_reduce(x, inplace=True)][:0]
    yield "`all_reduce`, max", lambda: m.all_reduce(x, "max")
    yield "`all_reduce`, weighted mean of bfloat16", lambda: m.all_reduce(half, "mean", weight=2)
    yield "`all_reduce`, transposed", lambda: m.all_reduce(x.T)
    yield "`all_reduce`, 2,000 tensors", lambda: m.all_reduce(layers)
    yield "`reduce`", lambda: m.reduce(x)
    yield "`reduce_scatter`", lambda: m.reduce_scatter(x)
    yield "`reduce_scatter`, `dim=1`", lambda: m.reduce_scatter(x, dim=1)
    yield "`all_gather`", lambda: m.all_gather(x)
    yield "`all_gather`, `dim=1`", lambda: m.all_gather(x, dim=1)
    yield "`all_gather`, padded", lambda: m.all_gather(x[:, m.rank :], pad_value=0)
    yield "`all_gather`, an array", lambda: m.all_gather(array)
    yield "`gather`", lambda: m.gather(x)
    yield "`broadcast`", lambda: m.broadcast(x)
    yield "`broadcast_parameters`", lambda: m.broadcast_parameters(list(layers.values()))
    yield "`scatter`", lambda: m.scatter([x] * 3)
    yield "`all_to_all`", lambda: m.all_to_all(parts)
    yield "`all_to_all`, columns", lambda: m.all_to_all(columns)
    yield "`all_gather_object`, a tensor", lambda: m.all_gather_object(x)
    yield "`gather_object`, an array", lambda: m.gather_object(array)
    data = array.tobytes()
    yield "`gather_object`, bytes", lambda: m.gather_object(data)


def measure(manager: DistributedRuntime) -> dict[str, int]:
    return {name: beyond_result(manager, call) for name, call in calls(manager)}


def main() -> None:
    configs = [{"device": "cpu", "shared_memory": shared} for shared in (True, False)]
    columns = [launch(measure, nproc=3, config=config)[0] for config in configs]

    def cell(nbytes: int) -> str:
        return f"{max(nbytes, 0) / 2**20:.0f} MiB" + f", **over {BOUND >> 20}**" * (nbytes > BOUND)

    rows = [[name, *(cell(column[name]) for column in columns)] for name in columns[0]]
    table("Memory beyond the result", ["Call", "Shared memory", "gloo"], rows)


if __name__ == "__main__":
    main()
