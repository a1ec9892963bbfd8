"""Watchdogs in a tree of three levels, each a thread with real links, share one failure."""

import logging
import socket
import threading
import time
from types import SimpleNamespace

import pytest

from runtime_manager.rendezvous import Membership, RankInfo
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.tree import FAN_OUT, Tree
from runtime_manager.watchdog import Waits, Watchdog, failure
from tests.watchdog.faults import DEADLINE, LIMIT, concurrently, selected, values

SIZE = 80  # Ranks 1-8 are the root's children, 9-72 theirs, and 73-79 those of rank 9.


@pytest.mark.parametrize(("size", "root"), [(1, 0), (9, 0), (80, 0), (80, 17)])
def test_the_tree_reaches_every_rank_once(size, root):
    tree = Tree(size, root)
    edges = [(rank, child) for rank in range(size) for child in tree.children(rank)]
    assert sorted([root, *(child for _, child in edges)]) == list(range(size))
    assert all(tree.parent(child) == rank for rank, child in edges)
    assert max(len(tree.children(rank)) for rank in range(size)) <= FAN_OUT


def connect():
    tree, links = Tree(SIZE, 0), [{} for _ in range(SIZE)]
    infos = [RankInfo(rank, SIZE, "here", rank, address="127.0.0.1") for rank in range(SIZE)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(1, SIZE):
            links[rank][tree.parent(rank)] = Link(socket.create_connection(listener.getsockname()))
            links[tree.parent(rank)][rank] = Link(listener.accept()[0])
    return [Membership(infos, tree, own, None) for own in links]


def simulate(fault, victim):
    logging.disable()
    timeout = LIMIT if fault in ("absent", "frozen past timeout") else 600
    heartbeat_timeout = 2 * LIMIT if fault == "frozen" else 300
    job, watchdogs = connect(), []
    call = {"label": "", "ranks": tuple(range(SIZE)), "calls": 1, "timeout": None}
    for rank in set(range(SIZE)) - {victim}:
        waits = Waits(timeout)
        waits.add_waiter("world", SimpleNamespace(call="barrier()", **call))
        watchdogs.append(Watchdog(rank, job[rank], waits, heartbeat_timeout))
    if not fault.startswith("frozen"):
        culprit = Watchdog(victim, job[victim], Waits(timeout), heartbeat_timeout)
    if fault == "raises":
        culprit.report(failure.raised(culprit.me, ValueError()))
    if fault in ("raises", "dies"):
        culprit.close()
    if fault == "leaves":
        threading.Thread(target=culprit.finish, daemon=True).start()
    deadline = time.monotonic() + DEADLINE / 2
    while not all(watchdog.failure for watchdog in watchdogs) and time.monotonic() < deadline:
        time.sleep(0.05)
    return {
        watchdog.failure and (tuple(watchdog.failure.ranks), watchdog.failure.timed_out)
        for watchdog in watchdogs
    }


@pytest.fixture(scope="module")
def jobs(request, ranks):
    def run(case):
        return ranks.run(simulate, *case, nproc=1, quick_exit=True)

    return concurrently(run, selected(request), at_once=4)


@pytest.mark.parametrize(
    "case",
    [
        *((fault, victim) for fault in ("frozen past timeout", "dies") for victim in (0, 9)),
        ("frozen", 1),
        ("absent", 79),
        ("raises", 79),
        ("leaves", 40),
    ],
    ids=str,
)
def test_every_rank_blames_the_victim(jobs, case):
    fault, victim = case
    timed_out = fault in ("absent", "frozen past timeout")
    assert values(jobs[case].result()) == [{((victim,), timed_out)}]
