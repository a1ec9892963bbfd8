import os
from pathlib import Path

import pytest

from runtime_manager.spawn import RankServer


@pytest.fixture(scope="session")
def ranks():
    """Forks real processes that have the variables of ranks, and starts no runtime in them."""
    with RankServer() as server:
        yield server


@pytest.fixture
def quick_start(monkeypatch):
    """Makes the interpreters that a test starts import torch, and exit, sooner."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("quick_start")), os.pathsep)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.device_count():
            pytest.skip("needs a CUDA device")
