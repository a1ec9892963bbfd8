"""Messages among several hosts: shared memory within each, gloo between one rank of each."""

from __future__ import annotations

import marshal
from collections.abc import Sequence

from runtime_manager.comm.backends.base import Transport
from runtime_manager.comm.backends.distributed import Courier


class Relay:
    """`hosts` lists the group ranks of each host. Only the first of each has a `courier`."""

    def __init__(
        self, local: Transport, courier: Courier | None, hosts: Sequence[Sequence[int]]
    ) -> None:
        self._local = local
        self._courier = courier
        arrival = [rank for host in hosts for rank in host]
        self._order = sorted(range(len(arrival)), key=arrival.__getitem__)

    def exchange(self, message: bytes) -> list[bytes]:
        nearby = self._local.exchange(message)
        news = b""
        if self._courier is not None:
            news = marshal.dumps(self._courier.exchange(marshal.dumps(nearby)))
        bundles = marshal.loads(self._local.exchange(news)[0])
        arrived = [message for bundle in bundles for message in marshal.loads(bundle)]
        return [arrived[index] for index in self._order]
