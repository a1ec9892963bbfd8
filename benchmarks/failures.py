"""How fast a failure is found, beside plain torch, and what watching for one costs."""

import contextlib
import logging
import os
import re
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.client import rendezvous
from runtime_manager.rendezvous.link import Link
from runtime_manager.watchdog.thread import Watchdog
from tests.ranks import RankServer
from tests.watchdog.raw_waits import WAITS

RANKS, VICTIM, REPEATS = 3, 1, 3
TIMEOUT, HEARTBEAT_TIMEOUT = 5.0, 2.0
IDLE_SECONDS = 8.0
FAULTS = {
    "raises": lambda: 1 / 0,
    "leaves early": sys.exit,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freezes": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "never arrives": lambda: time.sleep(60),
}


def table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def fail_or_wait(fault, place, wrap, all_reduce, moments):
    model = wrap(torch.nn.Linear(8, 8))
    for _ in range(2):
        model(torch.ones(8)).sum().backward()
    moments.append(time.monotonic())
    if dist.get_rank() == VICTIM:
        FAULTS[fault]()
    if place == "DDP":
        model(torch.ones(8)).sum().backward()
    all_reduce(torch.ones(8))


def faulty_rank(fault, place, ours):
    """Return the seconds from the fault to the error, and whether that names the rank."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    moments = []
    try:
        if ours:
            limits = {"timeout": TIMEOUT, "heartbeat_timeout": HEARTBEAT_TIMEOUT}
            # Without shared memory, DDP waits in torch's own communication.
            with DistributedRuntime(limits, shared_memory=place != "DDP") as manager:
                fail_or_wait(fault, place, manager.wrap_ddp, manager.all_reduce, moments)
        else:
            dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT))
            wrap = torch.nn.parallel.DistributedDataParallel
            fail_or_wait(fault, place, wrap, dist.all_reduce, moments)
    except RuntimeError as error:
        return time.monotonic() - moments[0], bool(re.search(rf"\brank {VICTIM}\b", str(error)))


def detect(server, fault, place, ours):
    others = [rank for rank in range(RANKS) if rank != VICTIM]
    with server.start(faulty_rank, fault, place, ours, nproc=RANKS, print_errors=False) as job:
        job.wait_until(lambda: all(job.ranks[rank].left_function for rank in others), 60)
        outcomes = job.finish()
    seconds, named = zip(*(outcomes[rank].value for rank in others), strict=True)
    return max(seconds), all(named)


def detection_times(server):
    def cell(fault, place, ours):
        # Jobs that run into a timeout only sleep, so they can run side by side.
        with ThreadPoolExecutor(REPEATS if fault in ("freezes", "never arrives") else 1) as pool:
            runs = list(pool.map(lambda _: detect(server, fault, place, ours), range(REPEATS)))
        seconds, named = zip(*runs, strict=True)
        return f"{statistics.median(seconds):.2f} s, {'named' if all(named) else 'not named'}"

    print(
        f"Time until every other rank has an error, and whether it names the rank ({RANKS} ranks, "
        f"median of {REPEATS}, timeout {TIMEOUT:g} s, heartbeat_timeout {HEARTBEAT_TIMEOUT:g} s)\n"
    )
    columns = [(place, ours) for place in ("all_reduce", "DDP") for ours in (True, False)]
    header = [f"In {place}: {'ours' if ours else 'plain torch'}" for place, ours in columns]
    rows = [[fault, *(cell(fault, *column) for column in columns)] for fault in FAULTS]
    table(["One rank", *header], rows)


def wait_in_vain(wait, interrupted):
    """The seconds from rank 0's Ctrl-C to the end, or else from a deadlock to its report."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    reported = []

    def end_once_reported(record):
        if "deadlock" in record.getMessage():
            reported.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

    logging.getLogger("runtime_manager").addFilter(end_once_reported)
    with contextlib.suppress(KeyboardInterrupt, RuntimeError), DistributedRuntime() as manager:
        manager.barrier()
        began = time.monotonic() + 1.0 * interrupted
        if manager.rank == 0 and interrupted:
            threading.Timer(1.0, os.kill, (os.getpid(), signal.SIGINT)).start()
        if manager.rank == 0:
            WAITS[wait](torch.ones(1), 1)
        time.sleep(3) if interrupted else manager.barrier()
    return min([*reported, time.monotonic()]) - began


def ending_times(server):
    def worst(interrupted):
        with ThreadPoolExecutor(2 if interrupted else 5) as pool:
            jobs = pool.map(lambda w: server.run(wait_in_vain, w, interrupted, nproc=2), WAITS)
            seconds = [outcomes[0].value for outcomes in jobs]
        return len(seconds), f"{statistics.median(seconds):.2f} s", f"{max(seconds):.2f} s"

    print("For a rank that waits in torch.distributed (2 ranks)\n")
    rows = [["Ctrl-C to its end", *worst(True)], ["A deadlock to its report", *worst(False)]]
    table(["From", "Kinds of wait", "Median", "Longest"], rows)


def idle_rank(config):
    if config is None:
        dist.init_process_group("gloo")
    else:
        DistributedRuntime(config).start()
    dist.barrier()
    time.sleep(1.5)
    began = time.process_time()
    time.sleep(IDLE_SECONDS)
    used = time.process_time() - began
    dist.barrier()
    return used / IDLE_SECONDS


def idle_cost(server):
    print("CPU use of an idle rank, all its threads together (the busiest of 4 ranks)\n")
    configs = {"watchdog=True": {}, "watchdog=False": {"watchdog": False}, "plain torch": None}
    rows = []
    for name, config in configs.items():
        outcomes = server.run(idle_rank, config, nproc=4, quick_exit=True)
        rows.append([name, f"{max(outcome.value for outcome in outcomes):.2%}"])
    table(["Setting", "Share of a core"], rows)


class CountingStore(dist.Store):
    def __init__(self, store):
        super().__init__()
        self.store, self.requests = store, 0


def counted(name):
    def request(self, *args):
        self.requests += 1
        return getattr(self.store, name)(*args)

    return request


def simulate(size, seconds=5.0):
    """The real rendezvous and watchdogs, with a thread for each rank."""
    for name in ("set", "get", "add", "check", "wait", "compare_set", "delete_key"):
        setattr(CountingStore, name, counted(name))
    shared, sent, send = dist.HashStore(), Counter(), Link.send
    stores = [CountingStore(shared) for _ in range(size)]

    def counting_send(link, message):
        sent[link] += 1
        send(link, message)

    def join(rank):
        time.sleep(0.2 * bool(rank))  # A rank that comes before rank 0 polls until it is there.
        info = RankInfo(rank, size, "here", rank, address="127.0.0.1")
        return rendezvous(info, stores[rank], 60, one_host=True)

    with ThreadPoolExecutor(size) as pool:
        memberships = list(pool.map(join, range(size)))
    at_start = [store.requests for store in stores]
    Link.send = counting_send
    watchdogs = [
        Watchdog(rank, membership, 600, 300) for rank, membership in enumerate(memberships)
    ]
    time.sleep(0.5)
    sent.clear()
    time.sleep(seconds)
    rates = [sum(sent[link] for link in each.links.values()) / seconds for each in memberships]
    finishing = [threading.Thread(target=watchdog.finish) for watchdog in watchdogs]
    for thread in finishing:
        thread.start()
    for thread in finishing:
        thread.join()
    assert not any(watchdog.failure for watchdog in watchdogs)
    later = max(store.requests - before for store, before in zip(stores, at_start, strict=True))
    return max(at_start), later, f"{statistics.mean(rates):.1f}", f"{max(rates):.1f}"


def scaling(server):
    print("Requests of one rank, without those that gloo and NCCL make to connect\n")
    header = ["Ranks", "Store, at start (most)", "Store, later (most)"]
    header += ["Messages a second (mean)", "Messages a second (most)"]
    rows = []
    for size in (4, 16, 64):
        (outcome,) = server.run(simulate, size, nproc=1, quick_exit=True)
        assert outcome.returned, outcome.traceback
        rows.append([size, *outcome.value])
    table(header, rows)


def main():
    with RankServer() as server:
        for measure in (detection_times, ending_times, idle_cost, scaling):
            measure(server)


if __name__ == "__main__":
    from benchmarks import failures  # Ranks must import CountingStore: it cannot be copied.

    failures.main()
