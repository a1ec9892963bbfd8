"""Jobs in which one rank fails on purpose while the others wait for it somewhere."""

import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from tests.devices import CPU

DEADLINE = 60.0
LIMIT = 2.0  # Of the timeout that a case is about.
SYMPTOMS = {
    "raise": "ValueError: a bad batch",
    "exit": "exited with status 3",
    "hard_exit": "died",
    "leave": "left early",
    "kill": "killed",
    "freeze": "no heartbeat",
    "absent": "in await_file",
}


def concurrently(function, cases, at_once=5):
    """Map each case to the future of its result. Jobs that wait for a timeout mostly sleep."""
    with ThreadPoolExecutor(at_once) as pool:
        return {case: pool.submit(function, case) for case in cases}


def selected(request, name="case"):
    """The parameters of those of a module's tests that are going to run."""
    specs = [
        getattr(item, "callspec", None)
        for item in request.session.items
        if getattr(item, "module", None) is request.module
    ]
    return list(dict.fromkeys(spec.params[name] for spec in specs if spec and name in spec.params))


def await_file(path):
    deadline = time.monotonic() + DEADLINE
    while not os.path.exists(path):
        assert time.monotonic() < deadline, f"{path} never appeared"
        time.sleep(0.01)


def assert_blamed(outcomes, kind, culprit, text=""):
    for outcome in outcomes:
        report = f"rank {outcome.rank}: {outcome.traceback or outcome.stack or outcome}"
        assert type(outcome.error) is kind, report
        assert outcome.error.ranks == (culprit,), report
        assert f"rank {culprit} " in str(outcome.error), report
        assert text in str(outcome.error), report
        assert (outcome.unfinished, outcome.exit_code) == (False, 1), report


def values(outcomes):
    for outcome in outcomes:
        report = f"rank {outcome.rank}: {outcome.traceback or outcome.stack or outcome}"
        assert (outcome.returned, outcome.exit_code) == (True, 0), report
    return [outcome.value for outcome in outcomes]


@dataclass(frozen=True)
class Case:
    fault: str
    place: str
    victim: int
    transport: str = "shared"
    adopted: bool = False
    nproc: int = 3
    recorder: bool = True
    hosts: int = 1
    then: str = ""  # On an accelerator, where the rank waits: "item", "barrier" or "shutdown".

    def __str__(self):
        words = [self.fault, self.place, f"rank{self.victim}of{self.nproc}", self.transport]
        words += [self.then] * bool(self.then) + [f"{self.hosts}hosts"] * (self.hosts > 1)
        return "-".join(words + ["adopted"] * self.adopted + ["blind"] * (not self.recorder))


def prepare(manager, place, victim):
    """Return the call in which the ranks will wait."""
    ones = torch.ones(100_000, device=manager.device)
    if place == "collective":
        return lambda: manager.all_reduce(ones)
    if place in ("subgroup", "fresh_subgroup"):
        # The last rank waits one step further off, for the ranks of the group.
        group = manager.new_group([victim, (victim + 1) % manager.world_size])
        if group and place == "subgroup":
            group.all_reduce(ones)
        return lambda: (group and group.all_reduce(ones), manager.barrier())
    if place in ("ddp", "fsdp"):
        model = torch.nn.Linear(8, 8, device=manager.device)
        model = manager.wrap_ddp(model) if place == "ddp" else manager.wrap_fsdp(model)

        def step():
            model(ones[:16].view(2, 8)).sum().backward()

        step()
        step()  # DDP has rebuilt its buckets now, and next waits in backward.
        return step
    if place == "recv":
        return lambda: manager.rank == victim or dist.recv(torch.ones(1), victim)
    return {"new_group": dist.new_group, "main_first": manager.barrier}[place]


def strike(fault, release):
    """Return whether the rank goes on."""
    time.sleep(0.2)
    if fault == "raise":
        raise ValueError("a bad batch")
    if fault == "exit":
        sys.exit(3)
    if fault == "hard_exit":
        os._exit(3)
    if fault in ("kill", "freeze"):
        os.kill(os.getpid(), signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    if fault in ("absent", "freeze"):
        await_file(release)
    return fault != "leave"


def faulty_rank(case, release):
    if not case.recorder:
        os.environ["TORCH_FR_BUFFER_SIZE"] = "0"
    if case.adopted:
        if case.then:
            torch.accelerator.set_device_index(DistributedRuntime().device.index)
        dist.init_process_group("nccl" if case.then else "gloo", timeout=timedelta(minutes=5))
    limits = {"absent": {"timeout": LIMIT}, "freeze": {"heartbeat_timeout": LIMIT}}
    config = {"shared_memory": case.transport == "shared", **limits.get(case.fault, {})}
    # With the checks, a rank would wait in ours, and never in FSDP's own collective.
    config["check_collectives"] = (case.place, case.transport) != ("fsdp", "torch")
    with DistributedRuntime(config) as manager:
        wait = prepare(manager, case.place, case.victim)
        manager.barrier()
        if case.place == "main_first":
            with manager.main_first():
                if manager.rank == case.victim and not strike(case.fault, release):
                    return
        elif manager.rank == case.victim and not strike(case.fault, release):
            return
        wait()
        if case.then == "item":
            torch.ones((), device=manager.device).item()
        elif case.then == "barrier":
            manager.barrier()


def run_case(ranks, case, folder, device=CPU):
    release = folder / str(case)
    others = [rank for rank in range(case.nproc) if rank != case.victim]
    with ranks.start(
        device.on(hosts=case.hosts).wrap(faulty_rank),
        case,
        release,
        nproc=case.nproc,
        quick_exit=True,
        print_errors=False,
    ) as job:
        if job.wait(DEADLINE, others):
            release.touch()
            job.signal(signal.SIGCONT)
        if not job.wait(DEADLINE / 4):
            job.collect_stacks()
        return job.finish()


def assert_all_name_the_victim(outcomes, case):
    others = list(outcomes)
    victim = others.pop(case.victim)
    kind = CollectiveTimeoutError if case.fault == "absent" else PeerError
    assert_blamed(others, kind, case.victim, SYMPTOMS[case.fault])
    for outcome in others:
        assert f"host {socket.gethostname()}, pid {victim.pid}" in str(outcome.error)
        if case.fault in ("raise", "exit"):
            assert "in strike" in str(outcome.error)
    codes = {"exit": 3, "hard_exit": 3, "kill": -signal.SIGKILL}
    if case.place != "recv":
        assert victim.exit_code == codes.get(case.fault, 1), victim
    assert not victim.unfinished
    if case.fault == "raise":
        assert type(victim.error) is ValueError
