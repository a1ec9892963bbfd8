"""Telling a process that is stopped from one in which a long call holds the GIL.

Neither sends heartbeats. But torch's store is served by a native thread, which needs no GIL. So
each rank serves an empty one, and its neighbours ping that while its heartbeats are overdue.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch.distributed as dist

from runtime_manager.process.background import BackgroundCall
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.ping import ping


class Liveness:
    """This rank's store, which listens at `port`, and its pings of the others'."""

    def __init__(self, links: Mapping[int, Link]) -> None:
        self.port = 0
        self._hosts: dict[int, str] = {}
        self._pings: dict[int, BackgroundCall[None]] = {}
        self._addresses: dict[int, network.Address] = {}  # Where each rank was pinged.
        self._listener: socket.socket | None = None
        self._store: dist.TCPStore | None = None
        for rank, link in links.items():
            with contextlib.suppress(OSError):  # That neighbour has ended already.
                self._hosts[rank] = network.plain_address(link.socket.getpeername()[0])
        if links:
            near = all(map(network.is_loopback, self._hosts.values()))
            self._listener = network.listen(network.LOOPBACK if near else None)
            self.port = self._listener.getsockname()[1]

    def serve(self) -> None:
        """Begin to answer pings. torch waits for DNS here, so heartbeats should run already."""
        if self._listener is not None:
            network.require_store_descriptors()
            self._store = dist.TCPStore(
                network.LOOPBACK,
                self.port,
                is_master=True,
                wait_for_workers=False,
                master_listen_fd=self._listener.detach(),
            )

    def ping(self, ports: Iterable[tuple[int, int]]) -> Iterator[int]:
        """Ping these ranks at these ports. Yield those that have answered an earlier ping."""
        for rank, port in ports:
            if rank not in self._pings and rank in self._hosts:
                host = self._hosts[rank]
                host = network.LOOPBACK if network.is_loopback(host) else host
                self._addresses[rank] = network.Address(host, port, frozenset([host]))
                self._pings[rank] = BackgroundCall(partial(ping, host, port))
        for rank in [rank for rank, call in self._pings.items() if call.ends_within(0)]:
            with contextlib.suppress(OSError):
                self._pings.pop(rank).result()
                yield rank

    def close(self) -> None:
        for rank in self._pings:  # A stopped rank would keep the ping's thread waiting.
            network.cut_connections_to(self._addresses[rank])
        if self._listener is not None:
            self._listener.close()
        self._store = None
