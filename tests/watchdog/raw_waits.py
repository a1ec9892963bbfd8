"""Each way to wait in torch.distributed, for a rank that will not come, and a job around it."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.watchdog.faults import DEADLINE

HOUR = timedelta(hours=1)


def _batch(x, peer):
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, peer)]):
        work.wait()


# Each takes a tensor and the rank that is missing.
WAITS = {
    "all_reduce": lambda x, peer: dist.all_reduce(x),
    "async": lambda x, peer: dist.all_reduce(x, async_op=True).wait(),
    "future": lambda x, peer: dist.all_reduce(x, async_op=True).get_future().wait(),
    "functional": lambda x, peer: functional.all_reduce(x, "sum", dist.group.WORLD).wait(),
    "object": lambda x, peer: dist.broadcast_object_list([None], peer),
    "barrier": lambda x, peer: dist.barrier(),
    "send": lambda x, peer: dist.send(x, peer),
    "recv": lambda x, peer: dist.recv(x, peer, tag=7),
    "isend": lambda x, peer: dist.isend(x, peer).wait(),
    "irecv": lambda x, peer: dist.irecv(x, peer).wait(),
    "any": lambda x, peer: dist.recv(x),
    "batch": _batch,
    "new_group": lambda x, peer: dist.new_group(),
    "local_new_group": lambda x, peer: dist.new_group([0, 1], use_local_synchronization=True),
    "monitored": lambda x, peer: dist.monitored_barrier(timeout=HOUR),
}


def pass_messages(rank):
    """Makes gloo's own counts differ between ranks, in each way."""
    x = torch.ones(1)
    for tag in range(3):
        if rank == 0:
            dist.recv(x, None if tag else 1, tag=7 * bool(tag))
        elif rank == 1:
            dist.send(x, 0, tag=7 * bool(tag))
    dist.monitored_barrier()
    dist.all_reduce(x)


def run(ranks, function, *args, nproc=2, env=None):
    """The outcomes of a job, which has its deadline."""
    return ranks.run(function, *args, nproc=nproc, env=env, timeout=DEADLINE, quick_exit=True)


def timed(call):
    """The error that a call ends with, and after how many seconds."""
    began = time.monotonic()
    try:
        call()
    except BaseException as error:
        return error, time.monotonic() - began
    raise AssertionError("it returned")
