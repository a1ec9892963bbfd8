import pytest

from runtime_manager import DistributedRuntime


@pytest.fixture
def runtime():
    """This process's own runtime, as new."""
    DistributedRuntime.reset()
    yield DistributedRuntime()
    DistributedRuntime.reset()
