"""Sockets and addresses."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import stat
from collections.abc import Iterator

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    """Whether `host` says loopback. A name that merely resolves to it here may not elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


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


def interfaces() -> dict[str, str]:
    """The IPv4 address of each network interface."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def host_name_address() -> str:
    """The address that gloo listens on unless it is told otherwise."""
    try:
        return socket.gethostbyname(socket.gethostname())
    except OSError:
        return LOOPBACK


def gloo_interface(address: str) -> str | None:
    """The interface for gloo, given this rank's address at the roll call; None leaves it to gloo.

    On many systems the host's name resolves to loopback, where other hosts cannot reach gloo.
    """
    if is_loopback(address):
        address = LOOPBACK
    elif not is_loopback(host_name_address()):
        return None
    return next((name for name, own in interfaces().items() if own == address), None)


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


def cut_connections_to(port: int) -> None:
    """Fail the calls that wait for a store. If its host is frozen, they ignore their timeout."""
    for connection in own_sockets():
        with contextlib.suppress(OSError):
            if connection.getpeername()[1] == port:
                connection.shutdown(socket.SHUT_RDWR)
