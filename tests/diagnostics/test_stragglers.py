"""`straggler_report`. `benchmarks/diagnostics.py` measures how small a difference it finds."""

import dataclasses
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime, StragglerReport
from runtime_manager.compat import recorder
from runtime_manager.diagnostics.stragglers import Measurement, make_report


def report_on(shares, seconds=10.0, unseen="", on_host=None):
    squares = seconds * 0.028  # What samples at the usual rate give.
    pairs = enumerate(zip(shares, on_host or shares, strict=True))
    return make_report(
        [
            Measurement(
                rank, f"node{rank}", seconds, share * seconds, squares, host * seconds, 0, unseen
            )
            for rank, (share, host) in pairs
        ]
    )


@pytest.mark.parametrize(
    ("shares", "slow"),
    [
        ([0.17, 0.01], (1,)),
        ([0.31, 0.29, 0.30], ()),
        ([0.5, 0.1, 0.5, 0.1], (1, 3)),
        ([0.0, 0.6, 0.0], (0, 2)),
        ([0.2, 0.2, 0.0, 0.7, 0.2], (2,)),
        ([0.04, 0.0], ()),
    ],
)
def test_who_is_slow(shares, slow):
    assert report_on(shares).slow_ranks == slow


@pytest.mark.parametrize("ranks", [2, 8, 1024])
def test_the_noise_of_sampling_accuses_no_one(ranks):
    generator = torch.Generator().manual_seed(ranks)
    for _ in range(30):
        shares = (torch.rand(ranks, 360, generator=generator) < 0.3).double().mean(1)
        assert report_on(shares.tolist()).slow_ranks == ()


def test_a_device_that_always_seems_to_wait_does_not_hide_a_late_host():
    assert report_on([1.0, 1.0], on_host=[0.3, 0.0]).slow_ranks == (1,)


def test_the_text():
    report = report_on([0.5, 0.1])
    assert str(report).splitlines()[:4] == [
        "Over 10.0 s, 20% of the ranks' time was lost in waits for slower ones.",
        "  rank  host     waited",
        "     0  node0     5.0 s   50%",
        "     1  node1     1.0 s   10%  slow",
    ]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.elapsed = 0
    assert "node77" in (text := str(report_on([0.3] * 77 + [0.0]))) and text.count("\n") < 22
    assert str(report_on([0.1, 0.1])).endswith("No rank is clearly slow.")
    assert "could be seen.\nBlind (ranks 0-1)." in str(report_on([0.1, 0.1], unseen="Blind"))
    assert "too few samples" in str(report_on([0.5, 0.1], seconds=0.2))
    assert "could not be told" in str(report_on([1.0, 0.97]))


def test_one_rank(runtime):
    with runtime:
        time.sleep(0.2)
        first, second = runtime.straggler_report(), runtime.straggler_report()
    assert isinstance(first, StragglerReport) and first.elapsed >= 0.2 > second.elapsed
    assert (first.waited, first.slow_ranks) == ((0,), ()) and "single rank" in str(first)
    assert runtime.straggler_report().slow_ranks == ()


def wait_in_each_way(config):
    with DistributedRuntime(device="cpu", seed=0, **config) as manager:
        x, state = torch.ones(4), random.getstate()
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        fsdp = manager.wrap_fsdp(nn.Linear(4, 4))

        def in_a_thread():
            (thread := threading.Thread(target=manager.barrier)).start()
            thread.join()

        steps = [manager.barrier, lambda: dist.all_reduce(x), in_a_thread]
        steps += [lambda model=model: model(x).sum().backward() for model in (ddp, fsdp)]
        reports = []
        for index, step in enumerate(steps):
            step(), step(), manager.straggler_report()
            for _ in range(2):
                time.sleep(0.3 if manager.rank == index % 2 else 0)
                step()
            reports.append(manager.straggler_report())
        assert random.getstate() == state
        return reports


@pytest.mark.slow
@pytest.mark.parametrize("recorder_size", [None, "0"])
def test_every_kind_of_wait_is_seen(ranks, recorder_size):
    config, env = {"shared_memory": not recorder_size}, {"TORCH_FR_BUFFER_SIZE": recorder_size}
    first, second = ranks.run(wait_in_each_way, config, nproc=2, env=env, quick_exit=True)
    assert first.returned and first.value == second.value, first.traceback
    for index, report in enumerate(first.value):
        assert report.slow_ranks == (index % 2,), (index, str(report))
        assert 0.3 < report.waited[1 - index % 2] <= report.elapsed


@pytest.mark.distributed(world_size=2)
def test_a_loop_in_another_thread_never_passes_for_balance(manager):
    def loop():
        first = manager.straggler_report()
        time.sleep(1.0 * manager.rank)
        return first, manager.straggler_report()

    with ThreadPoolExecutor() as pool:
        first, second = pool.submit(loop).result(timeout=60)
    assert "only from now" in str(first) and second.slow_ranks == (1,)


@pytest.mark.distributed(world_size=3)
def test_a_group_has_its_own_window_and_the_last_wait_counts(manager):
    group = manager.new_group([1, 2])
    time.sleep(1.2 if manager.rank == 2 else 0)
    if group:
        report = manager.straggler_report(group=group)
        assert report.slow_ranks == (2,) and len(report.waited) == 2
    assert manager.straggler_report().slow_ranks == (2,)
    assert manager.straggler_report().slow_ranks == ()


@pytest.mark.parametrize(
    ("counters", "timing", "waits"),
    [
        ((5, -1, 4), "0", True),
        ((5, -1, 5), "0", False),
        ((5, 3, 3), "1", False),
        ((5, 4, 3), "1", True),
    ],
)
def test_nccls_counters(monkeypatch, counters, timing, waits):
    monkeypatch.setenv("TORCH_NCCL_ENABLE_TIMING", timing)
    names = [f"last_{event}_collective" for event in ("enqueued", "started", "completed")]
    dump = {"pg_status": {"0": dict(zip(names, map(str, counters), strict=True))}}
    monkeypatch.setattr(recorder, "_read", lambda *_, **__: dump)
    assert recorder.device_is_in_collective() == waits
