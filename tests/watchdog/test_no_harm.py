"""Being watched changes nothing for a program: not its objects' lifetimes, and not its outcome."""

import copy
import ctypes
import gc
import io
import logging.handlers
import pickletools
import sys
import threading
import time
import weakref
import zipfile
from collections import Counter

import pytest
import torch
import torch.distributed as dist

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, PeerError
from runtime_manager.compat import frames, recorder, torch_groups
from runtime_manager.watchdog import thread as watchdog_thread
from runtime_manager.watchdog.observe import sampler
from tests.devices import CPU, SIM, runs_on
from tests.watchdog.faults import assert_blamed, await_file, concurrently, values
from tests.watchdog.raw_waits import run

pytestmark = pytest.mark.slow


def lifetimes(watched, folder):
    """How often each kind of object had been freed, and by this thread, when its scope ended."""
    if watched:
        watchdog_thread._TICK, sampler._OFTEN, sampler._SELDOM = 0.002, (0, 0.001), (0, 0.001)
        DistributedRuntime().start()
    else:
        dist.init_process_group("gloo")
    sys.setswitchinterval(1e-5)
    gc.disable()
    rank, seen, freed_by = dist.get_rank(), Counter(), []

    def tracked(value):
        weakref.finalize(value, lambda: freed_by.append(threading.get_ident()))
        return value

    def computes():
        tracked(torch.ones(1000)).sum(), sum(range(20_000))

    def sleeps():
        _ = tracked(torch.ones(1))
        time.sleep(0.002)

    def writes():
        file = tracked(open(folder / str(rank), "w"))  # noqa: SIM115
        file.write("text"), sum(range(20_000))

    def passes_a_message():
        x = torch.ones(1)
        tracked(dist.isend(x, 0) if rank else dist.irecv(x)).wait()

    def makes_a_group():
        dist.barrier(group := tracked(dist.new_group()))
        dist.destroy_process_group(group)

    for step in range(200):
        for scope in (
            computes,
            sleeps,
            writes,
            passes_a_message,
            *[makes_a_group] * (step % 5 < 1),
        ):
            scope()
            seen[scope.__name__, freed_by == [threading.get_ident()]] += 1
            freed_by.clear()
        seen["read", (folder / str(rank)).read_text()] += 1
    dist.barrier()
    return dict(seen), gc.isenabled()


def test_objects_live_exactly_as_long_as_under_plain_torch(ranks, tmp_path):
    plain, watched = (values(run(ranks, lifetimes, each, tmp_path)) for each in (False, True))
    assert watched == plain
    assert plain[0][0]["read", "text"] == plain[0][0]["writes", True] == 200


def has_an_odd_name(leaves):
    ctypes.CDLL(None).prctl(15, "обучение_модели".encode()[:15], 0, 0, 0)  # PR_SET_NAME
    with DistributedRuntime() as manager:
        dist.all_reduce(x := torch.ones(1))
        if manager.rank == 1 and leaves:
            return None
        time.sleep(2.5 * manager.rank)
        dist.all_reduce(x)
        return x.item(), recorder.unfinished(0)


def test_a_name_that_breaks_the_recorder_neither_fails_a_job_nor_hides_a_fault(ranks):
    jobs = concurrently(lambda leaves: run(ranks, has_an_odd_name, leaves), [False, True])
    assert values(jobs[False].result()) == [(4, {})] * 2
    assert_blamed(jobs[True].result(), PeerError, 1, "left early")


def with_a_broken_observer(name):
    def broken(*args, **kwargs):
        raise OSError("on purpose")

    logging.getLogger("runtime_manager").addHandler(log := logging.handlers.BufferingHandler(99))
    with DistributedRuntime(timeout=8) as manager:
        module = next(each for each in (frames, recorder, torch_groups) if hasattr(each, name))
        setattr(module, name, broken)
        group, x = dist.new_group(), torch.ones(1)
        time.sleep(3 * (manager.rank == 2))
        dist.gather(x, None if manager.rank else [x.clone() for _ in range(3)], group=group)
        dist.destroy_process_group(group)
    return sum("on purpose" in str(record.exc_info) for record in log.buffer)


def test_an_error_in_observing_is_logged_once_and_fails_nothing(ranks):
    names = "innermost_places", "stack_of", "counters", "unfinished", "collectives_issued"
    jobs = concurrently(lambda name: run(ranks, with_a_broken_observer, name, nproc=3), names)
    for name, job in jobs.items():
        assert max(values(job.result())) == 1, name


def counts_reads():
    reads, read = [], recorder._read
    with DistributedRuntime(shared_memory=False) as manager:
        recorder._read = lambda *args, **kwargs: reads.append(args) or read(*args, **kwargs)
        model = manager.wrap_ddp(torch.nn.Linear(2, 2, device=manager.device))
        x, end = torch.ones(2, device=manager.device), time.monotonic() + 3
        while not manager.sync_any(time.monotonic() > end):
            dist.all_reduce(x.clone(), group=(group := dist.new_group()))
            for _ in range(20):
                model(x).sum().backward()
            x.sum().item()
            dist.destroy_process_group(group)
        return len(reads)


@runs_on(CPU, SIM)
def test_the_recorder_is_not_read_while_a_rank_makes_progress(ranks, device):
    assert values(run(ranks, device.wrap(counts_reads))) == [0, 0]


def patched_by_a_run(watchdog):
    owners = [dist.ProcessGroup, dist.ProcessGroupGloo, dist.Work, torch_groups.Future]
    owners += [dist, dist.distributed_c10d, torch.nn.parallel.DistributedDataParallel]

    def changed():
        now = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
        found = (name for (owner, name), value in before.items() if now[owner, name] is not value)
        return sorted(name for name in found if name not in ("_backend", "_group_count"))

    before = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    looks = []
    sys.addaudithook(lambda event, _: event == "sys._current_frames" and looks.append(event))
    with DistributedRuntime(watchdog=watchdog) as manager:
        time.sleep(1.5 * manager.rank)
        dist.all_reduce(torch.ones(1, device=manager.device))
        report, during = manager.straggler_report(), changed()
    return during, changed(), bool(looks), "watchdog is off" in str(report)


@runs_on(CPU, SIM)
def test_only_the_watchdog_patches_torch_or_looks_at_threads(ranks, device):
    patches = ["BarrierOptions"] * (device is SIM) + ["_new_process_group_helper"]
    patches += ["monitored_barrier", "recv", "recv_anysource", "send", "shutdown", "wait", "wait"]
    jobs = concurrently(lambda on: run(ranks, device.wrap(patched_by_a_run), on), [True, False])
    assert values(jobs[True].result()) == [(patches, [], True, False)] * 2
    assert values(jobs[False].result()) == [([], [], False, True)] * 2


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_subclasses_in_python_may_inherit_a_patched_method(manager):
    class Group(dist.ProcessGroup):
        def shutdown(self):
            return super().shutdown() or "overridden"

    class Plain(dist.ProcessGroup):
        pass

    assert (Group(0, 1).shutdown(), Plain(0, 1).shutdown()) == ("overridden", None)


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_a_copy_of_a_watched_model_works_and_names_only_torch(manager):
    model, file, x = manager.wrap_ddp(torch.nn.Linear(2, 1)), io.BytesIO(), torch.ones(2)
    torch.save(model, file)
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    assert not any("runtime_manager" in str(arg) for _, arg, _ in pickletools.genops(pickled))
    assert copy.deepcopy(model)(x) == model(x)


@pytest.mark.distributed(world_size=2, config={"timeout": 100})
def test_the_default_groups_store_waits_as_long_as_the_group(manager):
    assert torch_groups.default_store().timeout.total_seconds() == 130


def without_a_recorder(folder):
    """As on nccl2, which records nothing where torch's NCCL does, and has another name."""
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: b"{}"
    torch_groups.backend_names = lambda group: {"nccl2"}
    with DistributedRuntime(timeout=2) as manager:
        assert "not watched" in manager.describe() and "nccl2" in manager.describe()
        dist.all_reduce(x := torch.ones(1, device=manager.device))
        time.sleep(3)  # That collective has finished, which nothing shows.
        if manager.rank:
            return await_file(folder / "ended")
        try:
            dist.all_reduce(x)
            x.item()
        finally:
            (folder / "ended").touch()


@runs_on(SIM)
def test_the_timeout_holds_on_a_device_without_a_recorder(ranks, device, tmp_path):
    outcomes = run(ranks, device.wrap(without_a_recorder), tmp_path)
    assert_blamed(outcomes, CollectiveTimeoutError, 1, "await_file")
