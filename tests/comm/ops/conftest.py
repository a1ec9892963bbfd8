"""Runs each test of this folder on every kind of job."""

import pytest
import torch


def job(name, world_size, *marks, **config):
    marker = pytest.mark.distributed(world_size, config={"timeout": 60, **config})
    return pytest.param(name, id=name, marks=[marker, *marks])


two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@pytest.fixture(
    autouse=True,
    params=[
        job("1", 1, device="cpu"),
        job("2-shared", 2, device="cpu"),
        job("3-shared", 3, device="cpu"),
        job("2-torch", 2, device="cpu", shared_memory=False),
        job("3-torch", 3, device="cpu", shared_memory=False),
        job("1-nccl", 1, pytest.mark.gpu, device="cuda"),
        job("2-nccl", 2, pytest.mark.gpu, two_gpus, device="cuda"),
        job("2-gloo-one-gpu", 2, pytest.mark.gpu, device="cuda:0", backend="gloo"),
    ],
)
def kind_of_job(request):
    return request.param
