"""Runs each test of this folder on every kind of job."""

import pytest

from tests.devices import CPU, GPU, SIM


def job(name, world_size, device, **config):
    marker = device.marker(world_size, config={"timeout": 60, **config})
    return pytest.param(name, id=name, marks=[marker, *device.marks])


@pytest.fixture(
    autouse=True,
    params=[
        job("1", 1, CPU),
        job("2-shared", 2, CPU),
        job("3-shared", 3, CPU),
        job("2-torch", 2, CPU, shared_memory=False),
        job("3-torch", 3, CPU, shared_memory=False),
        job("1-sim", 1, SIM),
        job("3-sim", 3, SIM),
        job("1-nccl", 1, GPU),
        job("2-nccl", 2, GPU),
        job("2-gloo-on-gpus", 2, GPU, backend="gloo"),
    ],
)
def kind_of_job(request):
    return request.param
