"""The watchdog does not read the flight recorder while a group's first collective alters it."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime
from runtime_manager.compat import recorder
from runtime_manager.spawn import RankServer
from tests.watchdog.faults import DEADLINE, concurrently, values

pytestmark = pytest.mark.slow

HELD = 150_000  # Microseconds, which is longer than the watchdog's tick.


def first_collective(kind):
    recorder._QUIET = 1.5  # To match the longer delay.
    hold, x = ctypes.CDLL(None).hold, torch.ones(1 << 20)
    with DistributedRuntime(shared_memory=False) as manager:
        group = dist.new_group()
        if kind == "after a send":
            dist.send(x, 1, group) if manager.rank == 0 else dist.recv(x, 0, group)
        hold(HELD)
        if kind == "ours":
            x = manager.all_reduce(x)
        else:
            dist.all_reduce(x, group=group)
        return hold(0) > 0, x.unique().tolist()


def test_a_thread_that_is_held_in_a_first_collective_does_not_crash_its_rank(tmp_path, monkeypatch):
    if not (shutil.which("g++") or os.environ.get("CI")):
        pytest.skip("needs g++")
    source, library = Path(__file__).with_name("slow_insert.c"), tmp_path / "slow_insert.so"
    flags = ["-Wall", "-Wextra", "-Werror", "-fPIC", "-shared", "-Wl,--no-as-needed", "-xc"]
    subprocess.run(["g++", *flags, source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    with RankServer(["runtime_manager.runtime"]) as ranks:
        jobs = concurrently(
            lambda kind: ranks.run(first_collective, kind, nproc=2, timeout=DEADLINE),
            ("torch's", "after a send", "ours"),
        )
        for kind, job in jobs.items():
            assert [outcome.exit_code for outcome in job.result()] == [0, 0], kind
            assert values(job.result()) == [(True, [2.0])] * 2, kind
