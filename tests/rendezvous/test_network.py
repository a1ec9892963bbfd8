"""Addresses, and cutting the connections to a store."""

import socket
from datetime import timedelta

import pytest
import torch.distributed as dist

from runtime_manager.rendezvous import network, store


def test_loopback_is_among_the_own_addresses_and_not_outward():
    assert network.gloo_interface("::1") == network.own_addresses()[network.LOOPBACK]
    assert network.LOOPBACK not in network.outward_addresses()


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "0.0.0.0", "::ffff:127.0.0.1"])
def test_a_cut_spares_another_address_on_the_stores_port(host):
    listener = network.listen(network.LOOPBACK)
    port = listener.getsockname()[1]
    options = {"timeout": timedelta(seconds=5), "wait_for_workers": False}
    served = dist.TCPStore(
        host, port, is_master=True, master_listen_fd=listener.detach(), **options
    )
    served.set("key", "value")
    with (
        network.listen("127.0.0.2", port) as other,
        socket.create_connection(("127.0.0.2", port), 5) as unrelated,
        other.accept()[0] as far_end,
    ):
        network.cut_connections_to(store.address_of(dist.PrefixStore("job", served)))
        unrelated.sendall(b"alive")
        assert far_end.recv(5) == b"alive"
    with pytest.raises(dist.DistNetworkError):
        served.get("key")
