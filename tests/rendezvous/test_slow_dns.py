"""torch's store waits for DNS at both ends of each connection. That must not harm a job."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import free_port, process

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="LD_PRELOAD")]

PREAMBLE = """
import ctypes, os, time
from runtime_manager import DistributedRuntime, StartupError
"""


@pytest.fixture(scope="module")
def resolver(tmp_path_factory):
    if shutil.which("cc") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs a C compiler")
    library = tmp_path_factory.mktemp("dns") / "slow_dns.so"
    source = Path(__file__).with_name("slow_dns.c")
    options = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["cc", *options, source, "-o", library, "-ldl"], check=True, timeout=60)
    return library


@pytest.fixture
def run(resolver):
    def run(code, nproc=2, **delays):
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        env = os.environ | place | delays | {"LD_PRELOAD": str(resolver), "WORLD_SIZE": "2"}
        with contextlib.ExitStack() as stack:
            ranks = [
                stack.enter_context(process("-c", PREAMBLE + code, env=env | {"RANK": str(rank)}))
                for rank in range(nproc)
            ]
            outputs = [rank.communicate(timeout=150) for rank in ranks]
            assert [rank.returncode for rank in ranks] == [0] * nproc, outputs
        return [out.splitlines()[-1] for out, _ in outputs]

    return run


def test_a_job_starts_although_each_connection_loses_a_dns_packet(run):
    code = """
began = time.monotonic()
with DistributedRuntime(device="cpu", start_timeout=100) as manager:
    print(manager.all_reduce(1), time.monotonic() - began > 5)
"""
    assert run(code, CLIENT_LOOKUP="5.1") == ["2 True"] * 2


def test_a_slow_store_is_found_and_a_rank_that_holds_the_gil_is_not_accused(run):
    code = """
began = time.monotonic()
with DistributedRuntime(device="cpu", start_timeout=100, heartbeat_timeout=7) as manager:
    was_slow = time.monotonic() - began > 2
    if manager.rank == 1:
        ctypes.PyDLL(None).sleep(10)
    print(manager.all_reduce(1), was_slow)
"""
    assert run(code, SERVER_LOOKUP="1.2") == ["2 True"] * 2


def test_the_only_rank_with_a_slow_resolver_is_not_taken_for_frozen(run):
    code = """
if os.environ["RANK"] == "1":
    os.environ["CLIENT_LOOKUP"] = "4.5"
with DistributedRuntime(device="cpu", start_timeout=100, heartbeat_timeout=3) as manager:
    print(manager.all_reduce(1))
"""
    assert run(code) == ["2"] * 2


def test_a_lookup_that_outlasts_the_start_is_named(run):
    code = """
try:
    DistributedRuntime(device="cpu", start_timeout=1).start()
except StartupError as error:
    print(error.ranks, error)
"""
    (error,) = run(code, nproc=1, CLIENT_LOOKUP="5.1")
    assert error.startswith("(0,) rank 0") and "DNS" in error and "start_timeout" in error
