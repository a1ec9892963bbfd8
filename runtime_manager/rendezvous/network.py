"""Sockets and addresses."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from runtime_manager.cluster.endpoint import LOOPBACK as LOOPBACK
from runtime_manager.cluster.endpoint import is_loopback as is_loopback

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}  # Where a connection to each of them ends.


class Address(NamedTuple):
    """Where a server is. `ips` is what `host` resolved to, and empty if it did not."""

    host: str
    port: int
    ips: frozenset[str]


def look_up(host: str, port: int) -> Address:
    """Resolve `host` now: once its server has failed, the name may be gone, or DNS may hang."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        found = []
    ips = (plain_address(str(address[0])) for *_, address in found)
    return Address(host, port, frozenset(_WILDCARDS.get(ip, ip) for ip in ips))


def listen(host: str | None, port: int = 0) -> socket.socket:
    """Listen on one address, or on all if `host` is None."""
    backlog = socket.SOMAXCONN
    if host is None and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=backlog
        )
    family = socket.AF_INET6 if host and ":" in host else socket.AF_INET
    return socket.create_server((host or "", port), family=family, backlog=backlog)


def dial(host: str, port: int, timeout: float = 1.0) -> socket.socket:
    connection = socket.create_connection((host, port), timeout)
    if connection.getsockname() == connection.getpeername():
        # Dialling a free local port can connect to itself, and would keep the server off it.
        connection.close()
        raise ConnectionRefusedError(f"nothing listens on {host}:{port}")
    return connection


def plain_address(address: str) -> str:
    """Without the prefix that a dual-stack socket gives an IPv4 address."""
    return address.removeprefix("::ffff:")


def route_to(host: str) -> str | None:
    """This host's address as `host` would see it. Sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def own_addresses() -> dict[str, str]:
    """Each address of this host, with its interface."""
    import psutil  # Late, here and below: a single process never needs it.

    return {
        address.address.partition("%")[0]: interface
        for interface, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    }


def outward_addresses() -> list[str]:
    """The addresses under which another host might reach this one, likeliest first."""
    own = own_addresses()
    usable = [a for a in own if not is_loopback(a) and not a.startswith("fe80:")]
    chosen, named = os.environ.get("GLOO_SOCKET_IFNAME", "").split(","), _gloo_default(own)
    return sorted(usable, key=lambda a: (own[a] not in chosen, a != named, ":" in a))


def _gloo_default(own: dict[str, str]) -> str:
    """Where gloo listens unless told: the first address of the host's name that it can bind."""
    with contextlib.suppress(OSError, UnicodeError):
        for *_, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            if (host := str(address[0])) in own or is_loopback(host):
                return host
    return LOOPBACK


def gloo_interface(address: str) -> str | None:
    """The interface for gloo, given this rank's address at the rendezvous; None leaves it to gloo.

    That address is known to work. The host's name, which gloo goes by, often resolves to
    loopback, to another network, or not at all.
    """
    if is_loopback(address):
        return "lo" if sys.platform == "linux" else own_addresses().get(LOOPBACK)
    own = own_addresses()
    return None if _gloo_default(own) == address else own.get(address.partition("%")[0])


def require_gloo_descriptors(ranks: int) -> None:
    """Raise unless a gloo group of that size can open its files. gloo would abort the process."""
    # One for each peer, and some for its listener, its poller and the store.
    _require_descriptors(ranks + 4, "a new process group")


def require_store_descriptors() -> None:
    """Raise unless torch's store can open its files. It would abort the process, or hang."""
    _require_descriptors(12, "a store")


def _require_descriptors(count: int, user: str) -> None:
    import psutil

    if psutil.POSIX and psutil.Process().num_fds() + count > os.sysconf("SC_OPEN_MAX"):
        advice = f"{user} needs {count} more, so raise `ulimit -n`"
        raise OSError(errno.EMFILE, f"{os.strerror(errno.EMFILE)}: {advice}")


def own_sockets() -> Iterator[socket.socket]:
    """Duplicates of this process's TCP sockets, each valid until the next is asked for."""
    for name in os.listdir("/dev/fd"):
        try:
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            blocking = os.get_blocking(int(name))
            duplicate = socket.socket(fileno=os.dup(int(name)))
        except OSError:
            continue
        with duplicate:
            os.set_blocking(duplicate.fileno(), blocking)  # Undoes socket.setdefaulttimeout.
            if duplicate.family in (socket.AF_INET, socket.AF_INET6):
                yield duplicate


def cut_connections_to(server: Address) -> None:
    """Fail the calls that wait for a store. If its host is frozen, they ignore their timeout."""
    for connection in own_sockets():
        with contextlib.suppress(OSError):
            ip, port = connection.getpeername()[:2]
            if port == server.port and (plain_address(ip) in server.ips or not server.ips):
                connection.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def cutting_after(deadline: float, server: Callable[[], Address | None]) -> Iterator[None]:
    """Past `deadline`, cut the connections to `server()`. Again and again: torch redials."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(min(max(deadline - time.monotonic(), 0.25), 60.0)):
            if time.monotonic() >= deadline and (address := server()) is not None:
                cut_connections_to(address)

    thread = threading.Thread(target=watch, name="runtime-start-deadline", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
