"""Which user is at the other end of a connection within this host.

Linux tells that through `sock_diag(7)`, as it does to `ss`. It answers for the network namespace of
the asker, and gives user ids as the asker's user namespace sees them. So two ranks of one user look
alike, whatever ids their containers show them.
"""

from __future__ import annotations

import socket
import struct
import sys

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ESTABLISHED, _LISTEN = 1, 10
_REQUEST = struct.Struct("=IHH8x BB6x 48s")  # nlmsghdr, then inet_diag_req_v2.
_SOCKET_ID = struct.Struct("!HH16s16s4xq")  # inet_diag_sockid.
_REPLY = struct.Struct("=4xH10x xB62x I")  # The type of nlmsghdr; inet_diag_msg's state and uid.


def other_user(connection: socket.socket) -> tuple[int, int] | None:
    """The peer's user id and ours, if they differ. None if not, or if the system does not tell.

    Raises:
        ConnectionError: The peer has hung up, so that its socket no longer has an owner.
    """
    here, there = connection.getsockname(), connection.getpeername()
    # The peer first: if it hangs up after this, our own end shows that.
    theirs, ours = _look_up(there, here), _look_up(here, there)
    connection.getpeername()  # Raises after a reset.
    if any(end and end[0] != _ESTABLISHED for end in (ours, theirs)):
        raise ConnectionError("the peer has hung up")
    return (theirs[1], ours[1]) if theirs and ours and theirs[1] != ours[1] else None


def _look_up(local: tuple[str, int], remote: tuple[str, int]) -> tuple[int, int] | None:
    """The state and the owner of the IPv4 socket with these two ends."""
    if sys.platform != "linux":
        return None
    try:
        ends = _SOCKET_ID.pack(
            local[1], remote[1], socket.inet_aton(local[0]), socket.inet_aton(remote[0]), -1
        )
        header = _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.settimeout(1.0)
            kernel.send(_REQUEST.pack(*header, socket.AF_INET, socket.IPPROTO_TCP, ends))
            kind, state, user = _REPLY.unpack_from(kernel.recv(4096))
    except (OSError, struct.error):  # A sandbox may forbid netlink.
        return None
    # Without such a socket, the kernel answers with an error, or with a listener on that port.
    return (state, user) if kind == _SOCK_DIAG_BY_FAMILY and state != _LISTEN else None
