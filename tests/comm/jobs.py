"""Running a test on one job of each backend."""

import pytest

from tests.devices import CPU, GPU, SIM


def _job(name, device, world_size, **config):
    marker = device.marker(world_size, config={"timeout": 30, **config})
    return pytest.param(name, id=name, marks=[marker, *device.marks])


def on_each_backend(world_size, accelerators=True):
    """Decorate a test that takes `manager` and `backend`, which is one of the names below."""
    jobs = [_job("shared", CPU, world_size), _job("gloo", CPU, world_size, shared_memory=False)]
    if accelerators:
        jobs += [_job("sim", SIM, world_size), _job("nccl", GPU, world_size)]
    return pytest.mark.parametrize("backend", jobs)
