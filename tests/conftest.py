import os
from pathlib import Path

import pytest
import torch

from runtime_manager import DistributedRuntime
from runtime_manager.comm.backends.shm.segment import missing_kernel
from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES
from tests import bucket, devices
from tests.long import is_long
from tests.ranks import RankServer
from tests.simulator import build

os.environ.update(bucket.NO_CLOUD)
os.environ["HF_DATASETS_OFFLINE"] = "1"  # Else `load_dataset` reports each call to a server.


@pytest.fixture(scope="session")
def ranks():
    """Forks real processes that have the variables of ranks, and starts no runtime in them."""
    # Else every rank would import these with its test's module.
    of_tests = ["pytest", "hypothesis.strategies", "tests.devices", "runtime_manager.checkpoint"]
    with RankServer([*RUNTIME_MODULES, *TRAINING_MODULES, *of_tests]) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with bucket.server(bucket.KEYS_IN_TESTS) as address:
        yield address


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The URL of a new bucket, for ranks that the test starts. Their clients are new too."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{s3_server}")
    return bucket.make_bucket(s3_server)


@pytest.fixture
def runtime():
    """This process's own runtime, as new."""
    DistributedRuntime.reset()
    yield DistributedRuntime()
    DistributedRuntime.reset()


@pytest.fixture
def quick_start(monkeypatch):
    """Makes the interpreters that a test starts import torch, and exit, sooner."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("quick_start")), os.pathsep)


@pytest.fixture(params=devices.parameters(devices.CPU, devices.SIM, devices.GPU))
def device(request):
    """Runs the test on each type of device. See `tests/devices.py`."""
    if marker := request.node.get_closest_marker("distributed"):
        request.node.add_marker(request.param.marker(*marker.args, **marker.kwargs), append=False)
    return request.param


def pytest_itemcollected(item):
    if is_long(item.nodeid):
        item.add_marker("long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.device_count():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("kernel") and (reason := missing_kernel()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    if item.get_closest_marker("simulator"):
        if reason := build.why_unavailable():
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        if torch.cuda.device_count():
            pytest.skip("the runtime would choose the GPU: set CUDA_VISIBLE_DEVICES to nothing")
        build.build()  # Here, and not within a job's deadline.
