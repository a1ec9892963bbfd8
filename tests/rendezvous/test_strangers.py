"""Junk and other users reach the listeners and the store, and the job starts all the same."""

import contextlib
import ctypes
import os
import socket
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch.distributed as dist

from runtime_manager import DistributedRuntime, StartupError
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous import client, network, users
from runtime_manager.rendezvous.client import rendezvous
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.messages import Hello, Invitation, Refusal, decode, encode

KEY = "runtime_manager//rendezvous"
DEADLINE = 30
STRANGER = RankInfo(1, 2, "stranger", 1)
OTHER_UID = 54321
PLAIN = {"_RUNTIME_MANAGER_LAUNCH": None}

as_root = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to become another user"
)


def become_another_user():
    "sockets import this codec".encode("idna")  # That user may be unable to read Python's files.
    os.seteuid(OTHER_UID)


def wait_for(find):
    deadline = time.monotonic() + DEADLINE
    while not (found := find()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def invitation_in(store):
    return wait_for(lambda: store.check([KEY]) and decode(store.get(KEY)))


def hello(token, **fields):
    return encode(Hello(token, replace(STRANGER, **fields))).encode() + b"\n"


def junk(token):
    """Each is what one connection sends. The stranger may have read `token` in the store."""
    return [
        b"[" * 5000 + b"\n",
        b'{"a":' * 5000 + b"\n",
        b"x" * (1 << 20),
        b"\xff\x00\n",
        b'{"@": "Retry"}\n' * 100,
        b'{"@": "Hello", "token": "%s"}\n' % token.encode(),
        b'{"@": "Hello", "token": "%s", "info": 5}\n' % token.encode(),
        hello("wrong"),
        hello(token, rank="1"),
        hello(token, rank=[1]),
        hello(token, rank=-1),
        hello(token, rank=2),
        hello(token, terms=["a"]),
        hello(token, host="x" * (1 << 17)),
        *[b""] * 100,
    ]


def pester(stack, port, lines):
    connections = []
    for line in lines:
        connections.append(stack.enter_context(socket.create_connection(("127.0.0.1", port), 5)))
        with contextlib.suppress(OSError):
            connections[-1].sendall(line)
    return connections


def attend(store, rank, size, timeout=DEADLINE):
    return rendezvous(RankInfo(rank, size, "host", 100 + rank), store, timeout, one_host=True)


def check(futures):
    job = [future.result() for future in futures]
    for rank, formed in enumerate(job):
        assert [info.pid for info in formed.infos] == list(range(100, 100 + len(job)))
        assert formed.links.keys() == {formed.tree.parent(rank), *formed.tree.children(rank)} - {
            None
        }
        for peer, link in formed.links.items():
            assert link.socket.getpeername() == job[peer].links[rank].socket.getsockname()
    for link in (link for formed in job for link in formed.links.values()):
        link.close()


def is_dropped(connection):
    with contextlib.suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def test_the_leader_drops_junk_and_the_oldest_silent_callers():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool, contextlib.ExitStack() as stack:
        leader = pool.submit(attend, store, 0, 2)
        invitation = invitation_in(store)
        connections = pester(stack, invitation.port, junk(invitation.token))
        assert all(map(is_dropped, connections[:-70]))
        check([leader, pool.submit(attend, store, 1, 2)])


def test_a_parent_in_the_tree_takes_only_its_children(monkeypatch):
    store, listen = dist.HashStore(), client.RendezvousClient._listen

    def pestered(self, loopback):
        port = listen(self, loopback)
        if self._me.rank == 1:
            token = invitation_in(store).token
            lines = [hello(token, rank=9, world_size=10), *junk(token)]
            # Nobody reads until the ranks have met, so each line must fit the kernel's buffer.
            pester(stack, port.getsockname()[1], [line[:70_000] for line in lines])
        return port

    monkeypatch.setattr(client.RendezvousClient, "_listen", pestered)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(10) as pool:
        check([pool.submit(attend, store, rank, 10) for rank in range(10)])


def posted(**fields):
    return encode(replace(Invitation(["127.0.0.1"], 0, "token", STRANGER), **fields))


STORED = {
    "deep": "[" * 5000,
    "not text": b"\xff\xfe",
    "empty": "",
    "a list": "[1, 2]",
    "another message": encode(Refusal("no", [0])),
    "no hosts": posted(hosts=[]),
    "hosts of the wrong type": posted(hosts=5),
    "an impossible host": posted(hosts=["." * 300]),
    "a port of the wrong type": posted(port=[]),
    "an impossible port": posted(port=10**30),
}


@pytest.mark.parametrize("value", STORED.values(), ids=STORED)
def test_junk_in_the_store(value):
    store = dist.HashStore()
    for key in (KEY, f"{KEY}/formed"):
        store.set(key, value)
    with pytest.raises(StartupError, match="rank 0 did not start"):
        attend(store, 1, 2, timeout=0.01)
    with ThreadPoolExecutor(2) as pool:
        check([pool.submit(attend, store, rank, 2) for rank in range(2)])


def test_a_system_that_names_no_users_refuses_nobody(monkeypatch):
    monkeypatch.setattr(users, "_NETLINK_SOCK_DIAG", 31)  # No kernel has this protocol.
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        check([pool.submit(attend, store, rank, 2) for rank in range(2)])


# The rest uses real processes.


def total(start_timeout=DEADLINE):
    with DistributedRuntime(start_timeout=start_timeout, device="cpu") as manager:
        return manager.all_reduce(manager.rank + 1)


def jobs_store():
    port = int(os.environ["MASTER_PORT"])

    def listens():
        with contextlib.suppress(OSError), network.dial("127.0.0.1", port):
            return True

    wait_for(listens)
    return dist.TCPStore("127.0.0.1", port)


def run(ranks, fn, nproc, env=PLAIN):
    outcomes = ranks.run(fn, nproc=nproc, env=env, quick_exit=True)
    assert all(o.returned for o in outcomes), "\n".join(o.traceback or o.stack for o in outcomes)
    return [outcome.value for outcome in outcomes]


@pytest.mark.slow
def test_junk_reaches_the_store_and_the_rendezvous_of_a_real_job(ranks):
    def rank():
        sys.setrecursionlimit(10**8)  # With this, the parser would crash before it raised.
        with contextlib.ExitStack() as stack:
            if os.environ["RANK"] == "1":
                store = jobs_store()
                invitation = invitation_in(store)
                for port in (store.port, invitation.port):
                    pester(stack, port, [b"[" * 60_000 + b"\n", *junk(invitation.token)])
            return total()

    assert run(ranks, rank, 2) == [3, 3]


@as_root
@pytest.mark.slow
def test_another_user_who_read_the_token_neither_joins_nor_fails_the_job(ranks, tmp_path):
    def stranger():
        become_another_user()
        invitation = invitation_in(jobs_store())
        line = hello(invitation.token)
        for linger in (0, 1) * 20:  # It hangs up, or resets, before the leader can ask who it is.
            with socket.create_connection(("127.0.0.1", invitation.port)) as connection:
                connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0)
                )
                connection.sendall(line + b" ")
        link = Link(socket.create_connection(("127.0.0.1", invitation.port)))
        link.socket.sendall(line)
        _, answer = (link.receive(time.monotonic() + DEADLINE) for _ in range(2))
        os.seteuid(0)
        (tmp_path / "done").touch()
        return answer

    def rank():
        if os.environ["RANK"] == "2":
            return stranger()
        if os.environ["RANK"] == "1":
            wait_for((tmp_path / "done").exists)
        return total()

    *totals, answer = run(ranks, rank, 3, PLAIN | {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"})
    assert totals == [3, 3]
    assert isinstance(answer, Refusal) and f"another user (uid {OTHER_UID})" in answer.text


@as_root
@pytest.mark.slow
@pytest.mark.parametrize("odd", [0, 1])
def test_ranks_of_different_users_all_name_that_cause(ranks, odd):
    def rank():
        if os.environ["RANK"] == str(odd):
            become_another_user()
        with pytest.raises(StartupError) as caught:
            total(start_timeout=3)
        return caught.value

    for error in run(ranks, rank, 3):
        assert "runs as another user" in str(error) and f"uid {OTHER_UID}" in str(error)
        assert set(error.ranks) <= ({1} if odd else {1, 2})


@as_root
@pytest.mark.slow
@pytest.mark.parametrize("inner_ids", [(1000, 0), (0, 1000), (None, None)], ids=str)
def test_one_users_ranks_in_user_namespaces_of_their_own_are_not_refused(ranks, inner_ids):
    def rank():
        if ctypes.CDLL(None).unshare(0x10000000):  # CLONE_NEWUSER
            return None
        if (inner := inner_ids[int(os.environ["RANK"])]) is not None:
            with open("/proc/self/uid_map", "w") as file:
                file.write(f"{inner} 0 1")
        return total()

    if (totals := run(ranks, rank, 2)) == [None, None]:
        pytest.skip("needs user namespaces")
    assert totals == [3, 3]
