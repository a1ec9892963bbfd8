"""The failure detector's decisions, and when it makes them, on a fake clock."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest

from runtime_manager import CollectiveTimeoutError, PeerError
from runtime_manager.rendezvous.messages import Overdue
from runtime_manager.watchdog import failure
from runtime_manager.watchdog.messages import Poll, Sample
from tests.watchdog.fake_job import FakeJob

SIZE = 12  # Ranks 1-8 are the root's children, and 9-11 those of rank 1.
anywhere = pytest.mark.parametrize("victim", [0, 1, 5, 10], ids=["root", "inner", "leaf", "deep"])


def assert_fails(job, ranks, kind, blamed, words, between):
    error = job.error(ranks)
    assert (type(error), error.ranks) == (kind, tuple(blamed)), error
    assert words in str(error)
    first, last = job.decided(ranks)
    assert between[0] <= first + 1e-6 and last - 1e-6 <= between[1], (first, last)


def assert_healthy(job):
    assert job.blamed(job.everyone) == {None}


# Ranks that are lost


@anywhere
def test_a_death_is_named_at_once(victim):
    job = FakeJob(SIZE)
    job.kill(victim)
    job.run(5)
    words = f"rank {victim} (host node0, pid {100 + victim}) died"
    assert_fails(job, job.but(victim), PeerError, [victim], words, (0, 0.1))


@anywhere
def test_an_exception_is_named_and_not_the_exit_that_follows(victim):
    job = FakeJob(SIZE)
    job.ranks[victim].detector.decide(failure.raised(job.infos[victim], ValueError("bad batch")))
    job.kill(victim)
    job.run(5)
    assert_fails(job, job.but(victim), PeerError, [victim], "ValueError: bad batch", (0, 0.1))


@anywhere
def test_a_freeze_is_named_after_the_heartbeat_timeout_and_never_before(victim):
    job = FakeJob(SIZE, heartbeat_timeout=8)
    job.run(2)
    job.freeze(victim)
    job.run(20)
    assert_fails(job, job.but(victim), PeerError, [victim], "no heartbeat for 8 s: fr", (10, 11.2))


@pytest.mark.parametrize("host", [0, 1, 2])
def test_an_unreachable_host_is_named_with_all_its_ranks(host):
    job = FakeJob(SIZE, heartbeat_timeout=4, per_host=4)
    job.cut_hosts.add(f"node{host}")
    job.run(10)
    lost = range(4 * host, 4 * host + 4)
    assert_fails(job, job.but(*lost), PeerError, lost, f"(host node{host}) sent no", (4, 4.7))


def test_of_two_deaths_at_once_all_ranks_name_the_same():
    job = FakeJob(SIZE)
    job.kill(10)
    job.kill(5)
    job.run(5)
    assert job.blamed(job.but(5, 10)) in ({(5,)}, {(10,)})


def test_a_suspicion_that_a_frozen_root_cannot_confirm_stands_after_a_second():
    job = FakeJob(SIZE)
    job.freeze(0)
    job.kill(10)
    job.run(5)
    assert_fails(job, [1, 9, 11], PeerError, [10], "died", (1, 1.3))


def test_a_decision_is_final():
    job = FakeJob(3)
    job.kill(2)
    job.run(1)
    job.ranks[1].detector.lose(0)
    job.ranks[1].detector.decide(failure.raised(job.infos[1], ValueError()))
    assert job.blamed([0, 1]) == {(2,)}


# Ranks that finish


@anywhere
@pytest.mark.parametrize("enter", [FakeJob.enter, FakeJob.enter_torch])
def test_a_rank_that_leaves_early_is_named_at_once(victim, enter):
    job = FakeJob(SIZE)
    job.finish([victim])
    job.run(1)
    assert_healthy(job)
    enter(job, job.but(victim))
    job.run(5)
    assert_fails(job, job.everyone, PeerError, [victim], "left early", (1, 1.1))


def test_a_rank_may_leave_a_call_that_others_are_still_in_or_that_it_has_no_part_in():
    job = FakeJob(3)
    job.enter(job.everyone)
    del job.ranks[2].waits["world"]
    job.finish([2])
    job.enter([0], "pair", members=(0, 1))
    job.run(10)
    assert_healthy(job)


@anywhere
def test_the_job_is_over_when_the_last_rank_finishes_and_exits_are_then_no_deaths(victim):
    job = FakeJob(SIZE, heartbeat_timeout=1)
    job.finish(job.but(victim))
    job.run(3)
    assert not any(rank.detector.is_over for rank in job.ranks)
    job.finish([victim])
    job.run(0.1)
    assert all(rank.detector.is_over for rank in job.ranks)
    for rank in job.ranks:
        for neighbour in rank.neighbours:
            rank.detector.lose(neighbour)
    assert_healthy(job)


# Timeouts


@anywhere
def test_a_timeout_names_the_absent_rank_and_its_stack(victim):
    job = FakeJob(SIZE)
    job.enter(job.but(victim), limit=4)
    job.run(10)
    words = f'is alive, at:\n  File "train.py", line {victim}, in step'
    assert_fails(job, job.everyone, CollectiveTimeoutError, [victim], words, (4, 4.4))


@anywhere
def test_a_timeout_names_a_frozen_rank_and_not_those_that_it_hides(victim):
    job = FakeJob(SIZE)
    job.freeze(victim)
    job.enter(job.but(victim), limit=10)
    job.run(20)
    assert_fails(job, job.but(victim), CollectiveTimeoutError, [victim], "not answer", (10, 13.5))


def test_blame_is_passed_along_a_chain_of_waits():
    job = FakeJob(4)
    job.enter([0], "a", members=(0, 1), limit=2)
    job.enter([1], "b", members=(1, 2))
    job.enter_torch([2], members=(2, 3))
    job.run(5)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [3], "rank 0 timed out", (2, 2.4))


@pytest.mark.parametrize("limits", [(2, 600), (600, 2)], ids=["the stray's", "the others'"])
@pytest.mark.parametrize("stray", [0, 3])
def test_of_ranks_that_wait_for_each_other_the_smaller_side_is_blamed(stray, limits):
    job = FakeJob(4)
    job.enter([stray], limit=limits[0])
    job.enter_torch(job.but(stray), limit=limits[1])
    job.run(5)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [stray], "barrier() instead", (2, 2.4))


def test_a_wait_that_all_have_entered_gets_five_more_seconds_and_blames_nobody():
    job = FakeJob(3)
    job.enter(job.everyone, limit=2)
    job.run(10)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [], "is not known", (7, 7.1))


def test_without_links_a_wait_ends_at_its_limit():
    job = FakeJob(2, heartbeat_timeout=None)
    job.enter([1], limit=2)
    job.run(5)
    assert_fails(job, [1], CollectiveTimeoutError, [], "is not known", (2, 2.1))
    assert not job.sent


def test_a_limit_of_torch_s_own_gets_a_name_too():
    job = FakeJob(3)
    job.enter_torch([0, 2], limit=math.inf)
    job.ranks[2].detector.expire(0.7, [replace(job.ranks[2].waits.pop("torch:0:nccl"), limit=0.7)])
    job.run(5)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [1], "after 0.7 s", (0, 0.4))


@pytest.mark.parametrize("end", ["timeout", "lost connection"])
def test_a_rank_whose_wait_torch_has_ended_still_passes_the_blame_on(end):
    job = FakeJob(3)
    job.enter_torch([1], "torch:1:gloo", members=(1, 2), limit=1)
    job.enter_torch([2], "torch:2:gloo", members=(0, 2), limit=math.inf)
    job.run(0.9)
    ended = [job.ranks[2].waits.pop("torch:2:gloo")]
    if end == "timeout":
        job.ranks[2].detector.expire(0.9, ended)
    else:
        job.ranks[2].detector.disconnect(ended)
    job.run(5)
    assert job.blamed(job.everyone) == {(0,)}


@anywhere
@pytest.mark.parametrize("entered", [False, True], ids=["elsewhere", "in the barrier"])
@pytest.mark.parametrize("impatient", ["all", "a peer"])
def test_a_barrier_behind_a_stuck_device_names_the_rank_that_is_behind(victim, entered, impatient):
    job = FakeJob(SIZE)
    job.enter_torch(job.but(victim), limit=math.inf)
    for rank in job.everyone if entered else job.but(victim):
        job.enter([rank], limit=1 if impatient == "all" or rank == 7 else 600)
    job.run(10)
    words = "in barrier(), behind torch's own all_reduce" if entered else "is alive"
    assert_fails(job, job.everyone, CollectiveTimeoutError, [victim], words, (1, 1.4))


@pytest.mark.parametrize("victim", [0, 1])
def test_the_rank_that_is_behind_is_named_although_only_its_own_barrier_expires(victim):
    job = FakeJob(2)
    job.enter_torch(job.but(victim))
    job.enter(job.but(victim))
    job.enter([victim], limit=1)
    job.run(10)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [victim], "behind torch's", (1, 1.4))


def test_a_rank_that_the_stuck_collective_keeps_from_the_barrier_is_not_blamed():
    job = FakeJob(3)
    job.enter_torch([0, 2])
    job.enter([0, 1], limit=1)
    job.run(10)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [1], "behind torch's", (1, 1.4))


def test_a_barrier_that_ends_at_its_limit_is_not_failed_for_unfinished_work_of_torch_s():
    job = FakeJob(2)
    job.enter_torch([1])
    job.enter([0])
    job.enter([1], limit=1)
    while not any(getattr(message, "expired", False) for _, message in job.sent):
        job.run(0.1)
    job.complete()
    job.ranks[1].detector.check(Sample(list(job.ranks[1].waits.values())))
    job.run(10)
    assert_healthy(job)


def test_unfinished_work_of_gloo_holds_up_no_barrier():
    job = FakeJob(2)
    job.enter_torch([1], "torch:0:gloo")
    job.enter(job.everyone, limit=1)
    job.run(10)
    assert_fails(job, job.everyone, CollectiveTimeoutError, [], "is not known", (6, 6.1))


def test_a_long_wait_is_logged_by_one_rank_at_doubling_intervals(caplog):
    job = FakeJob(SIZE)
    job.enter(job.but(10), limit=20)
    job.run(19)
    assert_healthy(job)
    rest = 'in barrier(), waiting for rank 10 (rank 10: File "train.py", line 10, in step)'
    assert caplog.messages == [f"rank 0 has waited {seconds} s {rest}" for seconds in (5, 10)]


# Ctrl-C


@pytest.mark.parametrize(
    ("ours", "in_torch", "blamed"), [(True, False, (1,)), (False, True, (1,)), (False, False, None)]
)
def test_an_interrupt_fails_the_job_only_if_a_wait_keeps_python_from_it(ours, in_torch, blamed):
    job = FakeJob(3)
    job.enter([1], ours=ours)
    job.ranks[1].in_torch = in_torch
    job.run(0.5)
    job.ranks[1].detector.interrupt()
    job.run(0.4)
    assert job.blamed(job.everyone) == {blamed}


def test_a_wait_that_begins_after_an_interrupt_is_left_alone():
    job = FakeJob(3)
    job.run(0.5)
    detector = job.ranks[1].detector
    detector.interrupt()
    detector.advance(0.05)
    job.enter([1])
    job.run(5)
    assert_healthy(job)


# No false alarm


@pytest.mark.parametrize("seed", range(5))
def test_a_pause_of_the_whole_job_is_no_fault(seed):
    job = FakeJob(SIZE, heartbeat_timeout=2, seed=seed)
    job.enter(job.but(3), limit=5)
    job.run(1)
    job.clock += 3600
    job.run(3)
    job.enter([3])
    job.complete()
    job.run(10)
    assert_healthy(job)


@anywhere
def test_a_freeze_shorter_than_the_limit_is_no_fault(victim):
    job = FakeJob(SIZE, heartbeat_timeout=4)
    for lead in (1.1, 1.2, 1.3, 1.4, 1.5):  # At each phase of the heartbeat.
        job.run(lead)
        job.freeze(victim)
        job.run(3.9)
        job.thaw(victim)
    job.run(5)
    assert_healthy(job)


@anywhere
def test_a_rank_that_holds_the_gil_is_frozen_only_once_its_process_stops_answering(victim):
    job = FakeJob(SIZE, heartbeat_timeout=2)
    job.run(0.1)
    job.ranks[victim].holds_the_gil = True
    job.freeze(victim)
    job.enter(job.but(victim), limit=math.inf)
    job.run(100)
    assert_healthy(job)
    job.ranks[victim].holds_the_gil = False
    job.run(10)
    assert_fails(job, job.but(victim), PeerError, [victim], "frozen or stopped", (101.5, 102.6))


@pytest.mark.parametrize("peer", ["has arrived", "holds the GIL", "is behind"])
def test_a_collective_that_may_have_finished_times_out_only_if_a_peer_is_seen_to_be_behind(peer):
    job = FakeJob(3)
    job.run(0.1)
    job.enter_torch([0, 2] if peer == "is behind" else job.everyone, limit=2, is_guess=True)
    job.freeze(*[1] * (peer == "holds the GIL"))
    job.run(20)
    assert job.blamed([0, 2]) == {(1,) if peer == "is behind" else None}


def test_a_wait_without_a_limit_lasts():
    job = FakeJob(3, heartbeat_timeout=2)
    job.enter([1, 2], limit=math.inf)
    job.run(200)
    assert_healthy(job)


def test_a_late_message_of_the_rendezvous_is_harmless():
    job = FakeJob(2)
    job.ranks[0].detector.receive(1, Overdue(5.0, linking=False))
    job.run(2)
    assert_healthy(job)


def test_an_idle_rank_sends_nine_messages_a_second_at_most_and_one_poll_serves_all():
    job = FakeJob(80)
    job.run(5)
    assert max(Counter(rank for rank, _ in job.sent).values()) == 9 * 5
    job.enter(job.but(79), limit=8)
    job.run(3)
    assert {message for _, message in job.sent if isinstance(message, Poll)} == {Poll(1)}


# Any tree, any victim


def random_job(seed, **options):
    rng = random.Random(seed)
    size = rng.choice([2, 3, 9, 10, rng.randint(2, 30), rng.randint(2, 30), rng.randint(73, 90)])
    job = FakeJob(size, rng.choice([0, rng.randrange(size)]), seed=seed, **options)
    inner = [rank for rank in job.everyone if job.tree.children(rank)]
    job.run(rng.random())
    return job, rng.choice(rng.choice([inner, job.everyone])), rng


@pytest.mark.parametrize("fault", ["dies", "freezes", "leaves", "absent", "silent", "behind"])
def test_every_other_rank_blames_the_victim_in_time(fault):
    for seed in range(25):
        job, victim, _ = random_job(seed, heartbeat_timeout=2 if fault == "freezes" else 300)
        began, timed_out = job.clock, fault in ("absent", "silent", "behind")
        job.enter(job.but(victim), limit=2 if timed_out else 600)
        if fault == "dies":
            job.kill(victim)
        elif fault in ("freezes", "silent"):
            job.freeze(victim)
        elif fault == "leaves":
            job.finish([victim])
        elif fault == "behind":
            job.enter_torch(job.but(victim))
            job.enter([victim], limit=2)
        job.run(10)
        assert job.blamed(job.but(victim)) == {(victim,)}, f"seed {seed}"
        kind = CollectiveTimeoutError if timed_out else PeerError
        between = {"dies": (0, 0.6), "leaves": (0, 1), "silent": (2, 6)}.get(fault, (2, 3.5))
        assert_fails(job, job.but(victim), kind, [victim], "", [began + at for at in between])


def test_a_job_with_slow_ranks_and_pauses_finishes():
    for seed in range(15):
        job, _, rng = random_job(seed, heartbeat_timeout=3)
        for _ in range(3):
            slow = rng.choice(job.everyone)
            job.enter(job.but(slow), limit=3)
            if rng.random() < 0.5:
                job.freeze(slow)
            job.clock += rng.choice([0, 1000])
            job.run(rng.uniform(0, 2.5))
            job.thaw(slow)
            job.enter([slow])
            job.complete()
            job.run(0.3)
        job.finish(job.everyone)
        job.run(2)
        assert all(rank.detector.is_over for rank in job.ranks), f"seed {seed}"
        assert job.blamed(job.everyone) == {None}, f"seed {seed}"
