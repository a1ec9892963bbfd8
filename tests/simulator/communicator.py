"""One NCCL communicator: connecting it, running its kernels on the stream, and ending it."""

import functools
import os
import threading
import uuid
from typing import NamedTuple

import torch
import torch.distributed as dist

from tests.simulator import recorder
from tests.simulator.build import load
from tests.simulator.link import Aborted, Link

# The maximum and minimum drop a NaN (NCCL, src/device/reduce_kernel.h, FuncMinMax).
_COMBINE = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.fmin,
    "MAX": torch.fmax,
}


class Kernel(NamedTuple):
    """What one rank moves in one call. Tensors are views from the host, by the peer's rank.

    With an `op`, all of `receives` are one tensor, which gets the reduction of what arrives.
    """

    signature: tuple
    sends: dict
    receives: dict
    op: str | None = None


class Communicator:
    """Constructing it blocks until all members have, as ncclCommInitRank does."""

    def __init__(self, unique_id, rank, size, device, group_name):
        self.rank, self.size = rank, size
        self._bootstrap = Link(f"{unique_id}/bootstrap", rank, size)
        # NCCL, src/init.cc, initTransportsRank; and src/misc/utils.cc, getHostHashOnce.
        seats = self._bootstrap.all_gather((os.environ.get("NCCL_HOSTID"), device))
        if len(set(seats)) < size and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") == "0":
            raise dist.DistBackendError("Multiple Ranks are using the same GPU/Partition.")
        self._data = Link(f"{unique_id}/data", rank, size)
        self.connection = recorder.record_connection(group_name, size, device)
        self._ended = False
        self._last_ticket = 0
        self._no_graph = threading.Event()
        self._no_graph.set()

    def check(self):
        """c10d/NCCLUtils.cpp, NCCLComm::getNcclComm."""
        if self._ended:
            raise dist.DistBackendError(f"NCCL communicator was aborted on rank {self.rank}. ")

    def launch(self, kernels, finish, *, collective):
        load().push(functools.partial(self._run, kernels, finish, collective))
        self._last_ticket = load().ticket()

    def split(self, color):
        """Return the unique id of those with this color.

        ncclCommSplit blocks until every rank of the parent has called it, and uses no store.
        """
        self.check()
        try:
            offers = self._bootstrap.all_gather((color, uuid.uuid4().hex))
        except Aborted:
            raise dist.DistBackendError("NCCL communicator was aborted in a split. ") from None
        return next(unique_id for theirs, unique_id in offers if theirs == color)

    def capture_in_graph(self):
        """Act as if a CUDA graph that is never freed held one of the collectives."""
        self._no_graph.clear()

    def abort(self):
        """End the kernels, and leave their outputs unwritten. Nothing is raised."""
        if not self._ended:
            self._ended = True
            self._data.abort()
            self._bootstrap.abort()
            self._finalize()
            self._close()

    def destroy(self):
        """Wait for the kernels, and then for each peer to destroy, abort or die.

        So ranks that destroy communicators in different orders hang (pytorch issues 137507 and
        190396).
        """
        if not self._ended:
            load().wait(self._last_ticket)
            self._finalize()
            self._bootstrap.await_hang_ups()
            self._ended = True
            self._close()

    def _finalize(self):
        # Destroy and abort both wait for graphs (NCCL, src/init.cc, commDestroySync).
        self._no_graph.wait()
        self._bootstrap.hang_up()

    def _close(self):
        load().push(self._data.close)  # After the kernels that are still queued.
        self._bootstrap.close()

    def _run(self, kernels, finish, collective):
        try:
            for kernel in kernels:
                self._move(kernel, collective)
        except Aborted:
            finish(aborted=True)
        else:
            finish(aborted=False)

    def _move(self, kernel, collective):
        # In a collective all ranks hear from all, if only to compare signatures.
        targets = range(self.size) if collective else kernel.sends
        messages = {peer: (kernel.signature, _read(kernel.sends.get(peer))) for peer in targets}
        heard = self._data.exchange(messages, targets if collective else kernel.receives)
        for peer, (signature, data) in heard.items():
            due = kernel.receives[peer].nbytes if peer in kernel.receives else 0
            if (signature, len(data)) != (kernel.signature, due):
                raise RuntimeError(
                    f"calls differ, which hangs NCCL or corrupts memory: rank {self.rank} expects "
                    f"{due} bytes of {kernel.signature}, and rank {peer} sent {len(data)} of "
                    f"{signature}"
                )
        if collective:
            # A ring takes several steps, so a late rank cannot finish on what an aborted one sent.
            self._data.all_gather(None)
        parts = [(out, _like(out, heard[peer][1])) for peer, out in kernel.receives.items()]
        if kernel.op and parts:
            total = functools.reduce(_COMBINE[kernel.op], [part for _, part in parts])
            parts = [(parts[0][0], total / self.size if kernel.op == "AVG" else total)]
        for out, part in parts:
            out.copy_(part)


def _read(tensor):
    if tensor is None or not tensor.numel():
        return bytearray()
    data = bytearray(tensor.nbytes)
    _like(tensor, data).copy_(tensor)
    return data


def _like(tensor, data):
    if not data:
        return torch.empty_like(tensor)
    return torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape)
