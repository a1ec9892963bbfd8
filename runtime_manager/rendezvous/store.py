"""Serving and finding torch's key-value store, where the ranks first meet."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from itertools import cycle, islice

import torch.distributed as dist

from runtime_manager.cluster import Endpoint
from runtime_manager.errors import StartupError
from runtime_manager.rendezvous import network
from runtime_manager.rendezvous.ping import LONGEST_LOOKUP, Ping, ping

_PATIENCE = 5.0  # Seconds on the likeliest host alone, before the others are tried too.
_TURN = 1.0  # Seconds on a silent address, before the next has its turn.
_ATTEMPT = 5.0  # The least seconds that torch gets to connect.

# Outlives a run: were it closed at shutdown, a peer that starts again could reach it as it goes.
_server: tuple[str | None, dist.TCPStore] | None = None


def server() -> dist.TCPStore | None:
    return _server[1] if _server else None


def stop_serving() -> None:
    global _server
    _server = None


def _connect_timeout(deadline: float, wanted: float = LONGEST_LOOKUP) -> timedelta:
    """For a port that is known to listen. At the deadline, a last attempt still needs some time."""
    return timedelta(seconds=max(min(deadline - time.monotonic(), wanted), _ATTEMPT))


def serve(endpoint: Endpoint, deadline: float) -> Endpoint:
    """Host the store on the first free port, and return this process's way to it."""
    global _server
    host = next(iter(endpoint.hosts))
    bound = None
    if endpoint.loopback:
        bound = host if network.is_loopback(host) and host != "localhost" else network.LOOPBACK
    own = bound or network.LOOPBACK
    if _server and _server[0] == bound and _server[1].port in endpoint.ports:
        return replace(endpoint, hosts=(own,), ports=(_server[1].port,))
    _server = None
    for port in endpoint.ports:
        try:
            # Given only an address, TCPStore would listen on every interface.
            descriptor = network.listen(bound, port).detach()
        except OSError as error:
            if error.errno == errno.EADDRINUSE and _is_our_store(own, port, deadline):
                descriptor = None  # The user's, from an earlier init_process_group: share it.
            elif port == endpoint.ports[-1]:
                raise
            else:
                continue
        store = dist.TCPStore(
            own,
            port,
            is_master=True,
            timeout=_connect_timeout(deadline),
            wait_for_workers=False,
            multi_tenant=True,
            master_listen_fd=descriptor,
        )
        _server = bound, store
        break
    return replace(endpoint, hosts=(own,), ports=(port,))


def _is_our_store(host: str, port: int, deadline: float) -> bool:
    listening = any(
        own.getsockname()[1] == port and own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        for own in network.own_sockets()
    )
    try:
        if listening:
            ping(host, port, _connect_timeout(deadline).total_seconds())
    except OSError:
        return False
    return listening


def _open_file(path: str, rank: int) -> dist.Store:
    try:
        # FileStore itself would wait for minutes for a path that cannot be.
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o644))
        return dist.FileStore(path, -1)
    except (OSError, RuntimeError) as error:
        raise StartupError(
            f"rank {rank} cannot use init_method=file://{path}: {error}. Name a new file in a "
            "folder that every rank can write to, on a file system with locks.",
            [rank],
        ) from None


def address_of(store: dist.Store) -> network.Address | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return network.look_up(store.host, store.port) if isinstance(store, dist.TCPStore) else None


def is_on_one_host(store: dist.Store) -> bool:
    """Whether the store of an existing group is reached by loopback, and by no other host.

    Only the process that serves it sees the other hosts' connections.
    """
    address = address_of(store)
    if address is None or not network.is_loopback(address.host):
        return False
    for connection in network.own_sockets():
        with contextlib.suppress(OSError):
            (own, port, *_), (peer, *_) = connection.getsockname(), connection.getpeername()
            is_remote = peer != own and not network.is_loopback(network.plain_address(peer))
            if port == address.port and is_remote:
                return False
    return True


class Finder:
    """Yields the stores that may be the job's. `problem` says why the likeliest was not reached."""

    def __init__(self, place: Endpoint | dist.Store, rank: int, deadline: float) -> None:
        self._place = place
        self._rank = rank
        self._deadline = deadline
        self._clients: dict[object, dist.Store] = {}
        self._pings: dict[tuple[str, int], Ping] = {}  # Those that have no answer yet.
        self._began = time.monotonic()
        self._attempt = _ATTEMPT
        self._others = cycle(islice(place.hosts, 1, None) if isinstance(place, Endpoint) else ())
        self.problem = ""
        self.in_use: network.Address | None = None  # The store that a call may be waiting for.

    def note(self, problem: str) -> None:
        """Keep the first line of why the likeliest store is of no use, for the error."""
        self.problem = problem.partition("\n")[0]

    def forget(self) -> None:
        """Drop the connections: a store whose start failed goes away, and a retry makes another."""
        self._clients.clear()
        while self._pings:
            self._pings.popitem()[1].close()

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """For a block that calls no store."""
        address, self.in_use = self.in_use, None
        try:
            yield
        finally:
            self.in_use = address

    def stores(self) -> Iterator[dist.Store]:
        place = self._place
        if isinstance(place, dist.Store):
            self.in_use = self.in_use or address_of(place)
            yield place
        elif place.file is not None:
            # Kept open: the last FileStore to close deletes the file, even under a newcomer.
            if place.file not in self._clients:
                self._clients[place.file] = _open_file(place.file, self._rank)
            yield self._clients[place.file]
        else:
            for index, address in enumerate(self._addresses(place)):
                try:
                    client = self._connect(address)
                except (OSError, RuntimeError, UnicodeError) as error:
                    if index == 0:
                        self.note(f"{address[0]}:{address[1]}: {error}")
                    continue
                if index == 0:
                    self.problem = ""
                yield client

    def _addresses(self, place: Endpoint) -> list[tuple[str, int]]:
        hosts = list(islice(place.hosts, 1))
        if time.monotonic() - self._began > _PATIENCE:
            hosts += islice(self._others, 1)
        return [(host, port) for host in hosts for port in place.ports]

    def _connect(self, address: tuple[str, int]) -> dist.Store:
        if (client := self._clients.get(address)) is not None:
            self.in_use = address_of(client)
            return client
        ip, port = self._ping(address), address[1]
        self.in_use = network.look_up(ip, port)
        # Should the store go away now, torch dials on, deaf to Ctrl-C. So it gets more time only
        # after an attempt has run out of it, as one does that waits for DNS.
        began, timeout = time.monotonic(), _connect_timeout(self._deadline, self._attempt)
        try:
            client = dist.TCPStore(ip, port, timeout=timeout, wait_for_workers=False)
        finally:
            self._attempt = min(_ATTEMPT + time.monotonic() - began, LONGEST_LOOKUP)
        client.set_timeout(timedelta(seconds=LONGEST_LOOKUP))  # For the clones that groups make.
        self._clients[address] = client
        return client

    def _ping(self, address: tuple[str, int]) -> str:
        """Return the numeric address at which a store answered."""
        sent = self._pings.pop(address, None) or Ping(*address)
        try:
            sent.wait(_TURN)
        except TimeoutError:
            # Each new ping costs a slow store a lookup, but the address may also change hands.
            if time.monotonic() - sent.began < (self._deadline - self._began) / 3:
                self._pings[address] = sent
            raise
        finally:
            if address not in self._pings:
                sent.close()
        return sent.address
