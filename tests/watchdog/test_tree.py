"""Watchdogs in a tree of three levels, each a thread with real links, share one failure."""

import logging
import socket
import time

import pytest

from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.membership import Membership
from runtime_manager.rendezvous.tree import FAN_OUT, Tree
from runtime_manager.watchdog.thread import Watchdog
from tests.watchdog.faults import DEADLINE, values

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


def lose_an_inner_rank():
    logging.disable()
    job = connect()
    watchdogs = [Watchdog(rank, job[rank], 600, 300) for rank in range(SIZE)]
    watchdogs.pop(9).close()
    deadline = time.monotonic() + DEADLINE / 2
    while not all(each.failure for each in watchdogs) and time.monotonic() < deadline:
        time.sleep(0.05)
    return {each.failure and tuple(each.failure.ranks) for each in watchdogs}


def test_every_rank_blames_the_victim(ranks):
    assert values(ranks.run(lose_an_inner_rank, nproc=1, quick_exit=True)) == [{(9,)}]
