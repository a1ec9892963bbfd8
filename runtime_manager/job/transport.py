"""Choosing and connecting the CPU backend of each group."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from runtime_manager.cluster import Topology
from runtime_manager.comm import Communicator, Signature
from runtime_manager.comm.backends import Backend, GlooBackend, LocalBackend
from runtime_manager.comm.backends.exchange import BruckAllGather, HierarchicalAllGather
from runtime_manager.comm.backends.shm import Segment, SharedMemoryBackend
from runtime_manager.comm.backends.shm.segment import Handle, missing_kernel
from runtime_manager.errors import group_ranks, name_ranks
from runtime_manager.job.gloo import connect_abortably, gloo_settings
from runtime_manager.rendezvous.network import require_gloo_descriptors
from runtime_manager.watchdog.aborting import Aborter

START = Signature("start()")


class _Offer(NamedTuple):
    handle: Handle | None  # Of the segment that this rank has made for its host.
    problem: str | None  # Why it cannot share memory.


class Transport:
    """The runtime's own gloo groups and shared memory, so that its messages never mix with others.

    The first group to connect must be `start`, of all ranks.

    Attributes:
        summary: How CPU data travels, and why not by shared memory, for `describe`.
    """

    def __init__(
        self,
        topology: Topology,
        store: dist.Store,
        timeout: timedelta,
        address: str,
        aborter: Aborter,
        oversubscribed: bool,
    ) -> None:
        assert topology.nodes is not None
        self.summary = "torch.distributed"
        self._rank = topology.rank
        self._nodes = topology.nodes
        self._node_of = {rank: node for node in self._nodes for rank in node}
        self._store = store
        self._timeout = timeout
        self._address = address
        self._aborter = aborter
        self._oversubscribed = oversubscribed
        self._gloo: Any = None
        self._segment: Segment | None = None

    def close(self) -> None:
        self._gloo = self._segment = None
        self._store = dist.HashStore()  # Lets go of the connection.
        self._aborter.gloos.clear()  # They close with their last reference.

    def share_memory(self, comm: Communicator, wanted: bool, timeout: float) -> None:
        """Attach every host's ranks to its segment, or none at all. An operation for `start`."""
        neighbours = self._node_of[self._rank]
        problem = missing_kernel() if wanted else "shared_memory=False"
        segment = handle = None
        try:
            if problem is None and self._rank == neighbours[0]:
                segment, handle = Segment.create(len(neighbours))
        except OSError as error:
            problem = str(error)
        offers = comm.exchange(START, None, _Offer(handle, problem), timeout=timeout)
        try:
            if not (problem or segment) and (handle := offers.handle[neighbours[0]]):
                segment = Segment.attach(handle)
        except OSError as error:
            problem = str(error)
        offers = comm.exchange(START, None, _Offer(None, problem), timeout=timeout)
        problems = group_ranks(enumerate(offers.problem))
        if first := next(filter(None, problems), None):
            self.summary += f" ({name_ranks(problems[first])}: {first})"
            return
        self._segment = segment
        self.summary = "shared memory"
        if len(self._nodes) > 1:
            self.summary += " within each host, torch.distributed between hosts"

    def connect(self, name: str, ranks: tuple[int, ...]) -> Backend:
        """Make the backend of a group. All its members call this at once."""
        rank, tag = ranks.index(self._rank), zlib.crc32(name.encode()) >> 2
        self._gloo = self._gloo or self._new_gloo("world", ranks)
        exchange: Callable[[bytes], list[bytes]] = BruckAllGather(self._gloo, ranks, tag)
        hosts = list(group_ranks(enumerate(self._node_of[member] for member in ranks)).values())
        if self._segment is not None and len(hosts) < len(ranks):
            regions = [0] * len(ranks)
            if name != "world":
                regions = list(
                    map(marshal.loads, exchange(marshal.dumps(self._segment.take_region())))
                )
            if None not in regions:
                here = next(host for host in hosts if rank in host)
                local = self._within_host([(ranks[index], regions[index]) for index in here])
                if len(hosts) == 1:
                    return local
                firsts = [ranks[host[0]] for host in hosts]
                remote = BruckAllGather(self._gloo, firsts, tag) if rank == here[0] else None
                exchange = HierarchicalAllGather(local, remote, hosts)
        gloo = (lambda: self._gloo) if name == "world" else partial(self._new_gloo, name, ranks)
        return GlooBackend(rank, len(ranks), gloo, exchange)

    def _within_host(self, regions: Sequence[tuple[int, int]]) -> Backend:
        """`regions` pairs each member's rank in the job with its region."""
        if self._segment is None or len(regions) == 1:
            return LocalBackend()
        node = self._node_of[self._rank]
        return SharedMemoryBackend(
            self._segment,
            [(node.index(member), region) for member, region in regions],
            [member for member, _ in regions].index(self._rank),
            self._aborter.token,
            self._oversubscribed,
        )

    def _new_gloo(self, name: str, ranks: tuple[int, ...]) -> Any:
        require_gloo_descriptors(len(ranks))
        store = dist.PrefixStore(f"gloo/{name}", self._store)
        place = ranks.index(self._rank), len(ranks)
        make = partial(dist.ProcessGroupGloo, store, *place, self._timeout)
        with gloo_settings(self._address):
            gloo = connect_abortably(make, self._aborter)
        self._aborter.gloos.append(gloo)
        return gloo
