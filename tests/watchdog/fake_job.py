"""A job of failure detectors, with a fake clock and a network in memory."""

import functools
import math
import random
from collections import deque

from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.messages import decode, encode
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog.detector import FailureDetector
from runtime_manager.watchdog.messages import Departure, Sample, Status, Wait

TICK = 0.1
CLOSED = None  # On a link, in place of a message.

cached_decode = functools.lru_cache(1000)(decode)


class Rank:
    def __init__(self, job, rank, heartbeat_timeout):
        self.rank = rank
        self.neighbours = []
        if heartbeat_timeout is not None:
            self.neighbours = sorted({job.tree.parent(rank), *job.tree.children(rank)} - {None})
        self.inbox = deque()
        self.waits, self.progress = {}, {}
        self.running = True
        self.in_torch = False
        self.in_model = False
        self.holds_the_gil = False  # Then its process answers pings, although it is not running.
        self.last_step = 0.0
        self.decided_at = None
        self.detector = FailureDetector(
            rank,
            job.infos,
            job.tree,
            self.neighbours,
            heartbeat_timeout or math.inf,
            1000 + rank,
            self.status,
            lambda neighbour: job.is_cut(rank, neighbour),
        )

    def sample(self):
        waits = list(self.waits.values())
        in_main = [wait.began for wait in waits if wait.ours or self.in_torch]
        return Sample(waits, min(in_main, default=math.inf))

    def status(self, poll, rank, now):
        line = f'File "train.py", line {rank}, in step'
        waits, progress = list(self.waits.values()), dict(self.progress)
        return Status(poll, rank, now, waits, progress, f"  {line}", line, self.in_model, True)


class FakeJob:
    """With a `seed`, ranks run in random order, and some messages come a tick late."""

    def __init__(self, size, root=0, heartbeat_timeout=300.0, per_host=None, seed=None):
        hosts = [rank // (per_host or size) for rank in range(size)]
        self.infos = [
            RankInfo(rank, size, f"node{host}", 100 + rank, address=f"address{host}")
            for rank, host in enumerate(hosts)
        ]
        self.tree = Tree(size, root)
        self.everyone = tuple(range(size))
        self.ranks = [Rank(self, rank, heartbeat_timeout) for rank in range(size)]
        self.clock = 0.0
        self.sent = []
        self.cut_hosts = set()
        self.random = None if seed is None else random.Random(seed)

    def but(self, *ranks):
        return [rank for rank in self.everyone if rank not in ranks]

    def enter(self, ranks, group="world", members=None, limit=600.0, call="barrier()", **more):
        """These ranks begin to wait in the group's next collective."""
        more = {"ours": True, "thread": 1, "line": "train.py:1", **more}
        for rank in map(self.ranks.__getitem__, ranks):
            number = rank.progress[group] = rank.progress.get(group, 0) + 1
            rank.waits[group] = Wait(
                group, number, members or self.everyone, call, limit, rank.detector.now, **more
            )

    def enter_torch(self, ranks, group="torch:0:nccl", **options):
        self.enter(ranks, group, call="torch's own all_reduce", ours=False, **options)

    def complete(self, group="world"):
        for rank in self.ranks:
            rank.waits.pop(group, None)

    def finish(self, ranks):
        for rank in map(self.ranks.__getitem__, ranks):
            rank.detector.depart(Departure(rank.rank, dict(rank.progress)))

    def kill(self, victim):
        self._send(self.ranks[victim])
        self.ranks[victim].running = False
        for neighbour in self.ranks[victim].neighbours:
            self.ranks[neighbour].inbox.append((self.clock, victim, CLOSED))

    def freeze(self, *victims):
        for victim in victims:
            self.ranks[victim].running = False

    def thaw(self, *victims):
        for victim in victims:
            self.ranks[victim].running = True

    def is_cut(self, one, other):
        hosts = {self.infos[one].host, self.infos[other].host}
        return len(hosts) == 2 and bool(hosts & self.cut_hosts)

    def run(self, seconds):
        """Stops early once every running rank has its decision."""
        for _ in range(round(seconds / TICK)):
            running = [rank for rank in self.ranks if rank.running]
            if running and all(rank.detector.is_over for rank in running):
                break
            if self.random:
                self.random.shuffle(running)
            self.clock += TICK
            for rank in running:
                rank.detector.advance(self.clock - rank.last_step)
                rank.last_step = self.clock
            for rank in running:
                self._read(rank)
                for neighbour, _ in rank.detector.overdue():
                    if self.ranks[neighbour].holds_the_gil:
                        rank.detector.note_answer(neighbour)
                rank.detector.check(rank.sample())
                self._send(rank)
            # A thread reads as soon as something comes, and not only at its next tick.
            while [rank for rank in running if rank.inbox and self._read(rank)]:
                pass

    def blamed(self, ranks):
        """The distinct decisions of these ranks: whom they blame, or None."""
        failures = [self.ranks[rank].detector.failure for rank in ranks]
        return {failure and tuple(failure.ranks) for failure in failures}

    def error(self, ranks):
        """The error of the first of these ranks, which must all blame the same."""
        (blamed,) = self.blamed(ranks)
        assert blamed is not None
        return self.ranks[ranks[0]].detector.failure.error()

    def decided(self, ranks):
        """When the first and the last of these ranks decided."""
        times = [self.ranks[rank].decided_at for rank in ranks]
        return min(times), max(times)

    def _read(self, rank):
        before = len(rank.inbox)
        while rank.inbox and rank.inbox[0][0] <= self.clock:
            _, source, line = rank.inbox.popleft()
            if line is CLOSED:
                rank.detector.lose(source)
            else:
                rank.detector.receive(source, cached_decode(line))
        self._send(rank)
        return len(rank.inbox) < before

    def _send(self, rank):
        if rank.detector.failure and rank.decided_at is None:
            rank.decided_at = self.clock
        for neighbour, message in rank.detector.take_messages():
            assert neighbour in rank.neighbours
            self.sent.append((rank.rank, message))
            if not self.is_cut(rank.rank, neighbour):
                late = TICK / 2 if self.random and self.random.random() < 0.2 else 0.0
                self.ranks[neighbour].inbox.append((self.clock + late, rank.rank, encode(message)))
