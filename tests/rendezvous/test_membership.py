"""The rendezvous's judgements, and a large rendezvous among threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from runtime_manager import StartupError
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous import membership, network
from runtime_manager.rendezvous.client import rendezvous


def infos(*claims):
    return [
        RankInfo(rank, size, "host", 100 + index, {"backend": backend})
        for index, (rank, size, backend) in enumerate(claims)
    ]


def test_ranks_that_agree_have_no_conflict():
    assert membership.find_conflict(infos((0, 3, "gloo"), (2, 3, "gloo"))) is None


@pytest.mark.parametrize(
    ("claims", "blamed", "words"),
    [
        ([(0, 3, "a"), (1, 3, "a"), (1, 4, "a")], (1,), "pid 101 and host host, pid 102"),
        ([(0, 2, "a"), (1, 3, "a")], (1,), "rank 0: 2\n  rank 1: 3"),
        ([(0, 3, "a"), (1, 3, "b"), (2, 3, "b")], (0,), "rank 0: a\n  ranks 1-2: b"),
    ],
)
def test_a_conflict_blames_the_smaller_side(claims, blamed, words):
    error = membership.find_conflict(infos(*claims))
    assert error.ranks == blamed and words in str(error)


def test_missing_ranks_are_listed_in_runs():
    error = membership.missing_error(infos((0, 1000, "a"), (7, 1000, "a")), 5, "here")
    assert error.ranks == (*range(1, 7), *range(8, 1000))
    assert str(error).startswith("ranks 1-6, 8-999 of 1000 did not start within 5 s")


def test_a_process_is_left_out_unless_it_was_in_that_job():
    member, other, stranger = infos((0, 2, "a"), (1, 2, "a"), (2, 3, "a"))
    job = [member.process, "host host, pid 1"]
    assert membership.left_out_error(member, job, "") is None
    assert "pid 1 has it" in str(membership.left_out_error(other, job, ""))
    assert "world size 3, and that job 2" in str(membership.left_out_error(stranger, job, ""))


def form_job(size):
    store = dist.HashStore()

    def attend(rank):
        try:
            return rendezvous(RankInfo(rank, size, "host", rank), store, 60, one_host=True)
        except StartupError as error:
            return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(attend, range(size)))


def test_a_large_job_keeps_only_the_links_of_its_tree():
    job = form_job(80)
    for rank, formed in enumerate(job):
        tree = formed.tree
        assert [info.rank for info in formed.infos] == list(range(80))
        assert formed.links.keys() == {tree.parent(rank), *tree.children(rank)} - {None}
        for peer, link in formed.links.items():
            assert link.socket.getpeername() == job[peer].links[rank].socket.getsockname()
    for formed in job:
        for link in formed.links.values():
            link.close()


def test_ranks_that_cannot_reach_each_other_are_named_to_all(monkeypatch):
    dial = network.dial

    def firewalled(host, port, *timeout):
        if timeout:  # Only the call to a parent gives one.
            raise TimeoutError("timed out")
        return dial(host, port)

    monkeypatch.setattr(network, "dial", firewalled)
    for error in form_job(10):
        assert error.ranks == (1,)
        assert "rank 9 (host host, pid 9) cannot reach rank 1" in str(error)
