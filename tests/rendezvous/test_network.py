"""Addresses, and cutting the connections to a store."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from runtime_manager.cluster import Endpoint
from runtime_manager.compat import torch_groups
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


def finder_at(listener, seconds):
    port = listener.getsockname()[1]
    place = Endpoint(None, [network.LOOPBACK], (port,), False, False, True, "", "")
    return store.Finder(place, 1, time.monotonic() + seconds), port


@pytest.mark.slow
def test_a_store_is_found_on_a_port_whose_earlier_owner_keeps_a_ping_waiting():
    with network.listen(network.LOOPBACK) as listener:
        finder, port = finder_at(listener, 6)
        assert not list(finder.stores()) and "silent program" in finder.problem
        kept = listener.accept()[0]
    descriptor = network.listen(network.LOOPBACK, port).detach()
    served = dist.TCPStore(network.LOOPBACK, port, is_master=True, master_listen_fd=descriptor)
    served.set("key", "value")
    with kept:
        found = [each for _ in range(3) for each in finder.stores()]
    assert found[-1].get("key") == b"value"


@pytest.mark.slow
def test_a_store_that_goes_away_after_the_ping_is_soon_given_up():
    def answer_once(listener):
        with listener, listener.accept()[0] as connection:
            listener.close()
            connection.recv(100)
            connection.sendall(torch_groups.STORE_PONG)

    finder, _ = finder_at(listener := network.listen(network.LOOPBACK), 300)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(answer_once, listener)
        assert not list(finder.stores())
    assert "timed out after 5000ms" in finder.problem
