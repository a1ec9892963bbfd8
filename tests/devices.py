"""The devices that a test can run on: the CPU, the simulator and real GPUs.

A test that uses the `device` fixture runs on each. Marked `distributed`, its ranks have that
device already. With the `ranks` fixture, it passes `device.wrap(function)` for its function.
"""

import functools
import os
from dataclasses import dataclass, replace

import pytest
import torch

from runtime_manager import RuntimeConfig
from tests import simulator


@dataclass(frozen=True)
class Device:
    """A type of device, and how many hosts the ranks are told that they are on."""

    type: str
    hosts: int = 1

    def __str__(self):
        return self.type + f"-{self.hosts}-hosts" * (self.hosts > 1)

    def on(self, *, hosts):
        return replace(self, hosts=hosts)

    @property
    def marks(self):
        return {"cpu": [], "sim": [pytest.mark.simulator], "cuda": [pytest.mark.gpu]}[self.type]

    def wrap(self, function):
        """Return a function that prepares its rank for this device, and then calls `function`."""
        return functools.partial(self._call, function)

    def marker(self, *args, config=None, **kwargs):
        """`pytest.mark.distributed`, for ranks that have this device."""
        return pytest.mark.distributed(*args, config=_config(self, config or {}), **kwargs)

    def _call(self, function, /, *args, **kwargs):
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        host, local_rank = divmod(rank, size // self.hosts)
        if self.hosts > 1:
            os.environ.update(
                LOCAL_RANK=str(local_rank),
                LOCAL_WORLD_SIZE=str(size // self.hosts),
                NCCL_HOSTID=f"host{host}",
                NCCL_SOCKET_IFNAME="lo",
            )
        if self.type == "cpu":
            os.environ["RUNTIME_MANAGER_DEVICE"] = "cpu"
        elif self.type == "sim":
            simulator.install()
        elif size // self.hosts > torch.cuda.device_count():
            os.environ["RUNTIME_MANAGER_DEVICE"] = f"cuda:{local_rank % torch.cuda.device_count()}"
            os.environ.update(gpu_sharing_variables(rank, torch.cuda.nccl.version()))
        return function(*args, **kwargs)


CPU, SIM, GPU = Device("cpu"), Device("sim"), Device("cuda")


def gpu_sharing_variables(rank, nccl_version):
    """The variables under which NCCL lets ranks share a GPU.

    It refuses two ranks with one GPU and one host hash (src/init.cc, initTransportsRank), and
    NCCL_HOSTID replaces what that hash is made from (src/misc/utils.cc, getHostHashOnce).
    """
    if nccl_version >= (2, 30):
        return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    return {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}


def parameters(*devices):
    return [pytest.param(device, id=str(device), marks=device.marks) for device in devices]


def runs_on(*devices):
    """Decorate a test to run on these devices, in place of the fixture's three."""

    def decorate(test):
        choose = pytest.mark.parametrize("device", parameters(*devices), indirect=True)
        return pytest.mark.usefixtures("device")(choose(test))

    return decorate


on_every_device = pytest.mark.usefixtures("device")
on_accelerators = runs_on(SIM, GPU)
on_simulator = runs_on(SIM)


def touched_devices():
    """The indices of the accelerators on which this process holds a context."""
    if hasattr(torch, "sim"):
        return simulator.touched_devices()
    indices = range(torch.cuda.device_count())
    return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]


def _config(device, fields):
    """A config that prepares the rank that unpickles it, which is before its runtime starts."""

    class Preparing(RuntimeConfig):
        def __reduce_ex__(self, protocol):
            return device.wrap(RuntimeConfig.model_validate), (fields,)

    return Preparing(**fields)
