"""What the tests of this folder share."""

import os
import signal

import torch

DEADLINE = 60.0


def run(ranks, device, function, *args, nproc=2):
    return ranks.run(device.wrap(function), *args, nproc=nproc, timeout=DEADLINE, quick_exit=True)


def mine(manager):
    """This rank's number, on its device."""
    return torch.tensor([float(manager.rank)], device=manager.device)


def assert_connects(manager, group):
    """A collective on the device reaches exactly the members of `group`."""
    assert group.all_gather(mine(manager)).tolist() == list(group.ranks)


def die():
    os.kill(os.getpid(), signal.SIGKILL)
