"""Start, shutdown and hooks."""

import gc
import os
import signal
import sys
import threading
import time
import weakref
from contextlib import ExitStack

import psutil
import pytest
import torch
import torch.distributed as dist

from runtime_manager import (
    DistributedRuntime,
    MismatchError,
    NotStartedError,
    PeerError,
    StartupError,
)
from tests.watchdog.faults import assert_blamed, concurrently, values


def run(ranks, function, *args, nproc=2, **options):
    return ranks.run(function, *args, nproc=nproc, quick_exit=True, **options)


def test_start_and_shutdown_are_idempotent(runtime):
    calls = []
    runtime.on_init(lambda _: calls.append("init"))
    runtime.on_shutdown(lambda _: calls.append("shutdown"))
    runtime.shutdown()
    runtime.start().start().shutdown()
    runtime.shutdown()
    assert calls == ["init", "shutdown"]


def test_only_the_block_that_started_the_run_stops_it(runtime):
    with runtime:
        with pytest.raises(KeyError), runtime:
            raise KeyError
        assert runtime.all_reduce(1) == 1 and runtime.error is None
    assert not runtime.is_running
    with runtime.start():
        pass
    assert runtime.is_running


def test_blocks_in_two_threads_need_not_nest(runtime):
    entered, left = threading.Event(), threading.Event()

    def library_code():
        with DistributedRuntime():
            entered.set()
            left.wait(30)

    thread = threading.Thread(target=library_code)
    with runtime:
        thread.start()
        entered.wait(30)
    stopped = not runtime.is_running
    runtime.start()
    left.set()
    thread.join()
    assert stopped and runtime.is_running


def test_another_thread_may_close_the_block(runtime):
    stack = ExitStack()
    stack.enter_context(runtime)
    thread = threading.Thread(target=stack.close)
    thread.start()
    thread.join()
    assert not runtime.is_running


def test_one_rank_needs_no_start_and_makes_a_group_only_on_demand(runtime):
    assert runtime.all_reduce(2) == runtime.local_group.all_reduce(2) == 2
    assert runtime.run_on_main(int, "3") == 3 and not runtime.should_stop()
    with runtime:
        runtime.barrier()
        runtime.describe()
        assert not dist.is_initialized()
        assert runtime.process_group.size() == 1 and runtime.owns_process_group
    assert not dist.is_initialized()


def test_several_ranks_need_start(runtime):
    DistributedRuntime(rank=1, world_size=2)
    with pytest.raises(NotStartedError, match=r"start\(\)"):
        runtime.barrier()


def test_hooks_run_in_order_and_then_in_reverse(runtime):
    calls = []
    hooks = [lambda manager, n=n: calls.append(manager.all_reduce(n)) for n in range(3)]
    for hook in hooks:
        assert runtime.on_shutdown(runtime.on_init(hook)) is hook
    runtime.remove_hook(hooks[1])
    with runtime:
        runtime.on_init(lambda _: calls.append("at once"))
    assert calls == [0, 2, "at once", 2, 0]
    with pytest.raises(TypeError, match="a hook is a function"):
        runtime.on_init(None)


def test_every_shutdown_hook_runs_and_the_users_exception_is_never_replaced(runtime):
    errors = []
    runtime.on_shutdown(lambda manager: errors.append(type(manager.error)))
    runtime.on_shutdown(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError), runtime:
        pass
    with pytest.raises(KeyError), runtime:
        raise KeyError
    assert errors == [ZeroDivisionError, KeyError] and not runtime.is_running


def test_a_clean_exit_and_an_exception_handled_outside_are_no_failure(runtime):
    with pytest.raises(SystemExit), runtime:
        sys.exit(0)
    assert runtime.error is None
    try:
        raise KeyError
    except KeyError:
        runtime.start().shutdown()
    assert runtime.error is None


def process_state():
    return (
        dict(os.environ),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.are_deterministic_algorithms_enabled(),
        signal.getsignal(signal.SIGTERM),
        signal.set_wakeup_fd(-1),
        sys.excepthook,
        dist.is_initialized(),
        threading.active_count(),
    )


def changes_and_restores():
    torch.set_float32_matmul_precision("high")
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    before = process_state()
    manager = DistributedRuntime(precision="fp32", deterministic=True, stop_signals=["SIGTERM"])
    with manager:
        changed = {name: os.environ.get(name) for name, _ in os.environ.items() ^ before[0].items()}
        assert torch.get_num_threads() == max(1, before[1] // 2)
        assert torch.get_float32_matmul_precision() == "highest"
        assert torch.are_deterministic_algorithms_enabled()
    assert process_state() == before
    with DistributedRuntime(env_defaults=False):
        assert (dict(os.environ), torch.get_num_threads()) == before[:2]

    manager.on_init(lambda manager: 1 / manager.rank)
    with pytest.raises((ZeroDivisionError, PeerError)), DistributedRuntime(precision="fp32"):
        manager.barrier()
    assert process_state() == before
    return changed


def test_shutdown_and_a_failed_start_put_everything_back(ranks):
    unset = ("LOCAL_WORLD_SIZE", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "TOKENIZERS_PARALLELISM")
    env = {**dict.fromkeys(unset), "NCCL_ASYNC_ERROR_HANDLING": "2"}
    expected = {
        "NCCL_ASYNC_ERROR_HANDLING": None,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
        "TOKENIZERS_PARALLELISM": "false",
        "LOCAL_WORLD_SIZE": "2",
        "NODE_RANK": "0",
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    assert values(run(ranks, changes_and_restores, env=env)) == [expected] * 2


def fails_to_start_once():
    manager = DistributedRuntime(watchdog=DistributedRuntime().is_main)
    with pytest.raises(StartupError):
        manager.start()
    assert not manager.is_running and not dist.is_initialized()
    with DistributedRuntime(seed=0):
        return manager.all_reduce(1)


def test_a_failed_start_can_be_tried_again(ranks):
    assert values(run(ranks, fails_to_start_once)) == [2, 2]


def restarts_after_failures(shared_memory):
    manager, totals = DistributedRuntime(shared_memory=shared_memory), []
    for culprit in (0, 1, 0):
        with pytest.raises((KeyError, PeerError)), manager:
            if manager.rank == culprit:
                raise KeyError
            dist.barrier()
        with manager:
            totals.append(manager.all_reduce(1))
    return totals, manager.error


@pytest.mark.slow
def test_a_run_can_follow_a_failed_one(ranks):
    jobs = concurrently(lambda shared: run(ranks, restarts_after_failures, shared), (True, False))
    for job in jobs.values():
        assert values(job.result()) == [([2] * 3, None)] * 2


def takes_turns_with_torch():
    manager, seen = DistributedRuntime(), []
    for _ in range(2):
        with manager:
            seen.append((manager.owns_process_group, manager.all_reduce(1)))
        assert not dist.is_initialized()
    dist.init_process_group("gloo")
    for _ in range(2):
        with manager:
            manager.new_group([0, 1]).barrier()
            seen.append((manager.owns_process_group, manager.all_reduce(1)))
        dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.3 * manager.rank)
    with manager:
        seen.append((manager.owns_process_group, manager.all_reduce(1)))
    return seen


def test_the_users_own_group_may_come_before_and_after_a_run_on_one_port(ranks):
    expected = [(owns, 2) for owns in (True, True, False, False, True)]
    assert values(run(ranks, takes_turns_with_torch)) == [expected] * 2


def torch_first():
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    with DistributedRuntime() as manager:
        return manager.all_reduce(1)


def test_a_run_may_follow_the_users_destroyed_group(ranks):
    assert values(run(ranks, torch_first)) == [2, 2]


def left_running(folder):
    manager = DistributedRuntime().start()
    manager.on_shutdown(lambda m: (folder / str(m.rank)).write_text(str(m.all_reduce(1))))


def test_a_runtime_left_running_is_shut_down_at_exit(ranks, tmp_path):
    values(ranks.run(left_running, tmp_path, nproc=2))
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["2", "2"]


def hook_fails_on_one_rank(when):
    manager = DistributedRuntime()
    getattr(manager, when)(lambda manager: 1 / manager.rank)
    with manager:
        manager.barrier()


@pytest.mark.parametrize("when", ["on_init", "on_shutdown"])
def test_the_others_hear_of_a_hook_that_raises(ranks, when):
    first, second = run(ranks, hook_fails_on_one_rank, when)
    assert type(first.error) is ZeroDivisionError
    assert_blamed([second], PeerError, 0, "ZeroDivisionError")


def shared_by_threads():
    results = []
    with DistributedRuntime():
        thread = threading.Thread(target=lambda: results.append(DistributedRuntime().all_reduce(1)))
        thread.start()
        thread.join()

    def whole_run():
        with DistributedRuntime() as manager:
            results.append(manager.all_reduce(2))

    thread = threading.Thread(target=whole_run)
    thread.start()
    thread.join()
    return results


def test_any_thread_may_use_or_start_the_runtime(ranks):
    assert values(run(ranks, shared_by_threads)) == [[2, 4]] * 2


def cycles():
    process, manager, usage = psutil.Process(), DistributedRuntime(stop_signals=["SIGTERM"]), []
    for count in (20, 200):
        for _ in range(count):
            with manager:
                manager.new_group([0, 1]).all_reduce(torch.ones(4))
        gc.collect()
        usage.append((process.num_fds(), process.num_threads(), process.memory_info().rss))
    return [after - before for before, after in zip(*usage, strict=True)]


@pytest.mark.slow
def test_two_hundred_runs_leak_nothing(ranks):
    for descriptors, threads, memory in values(run(ranks, cycles, timeout=150)):
        assert descriptors <= 2  # The other rank may be connecting to the store.
        assert threads <= 0
        assert memory < 8 << 20


def without_garbage_collection(shared_memory):
    def step():
        activations = torch.ones(1)
        time.sleep(0.5)  # The watchdog looks at this frame.
        return weakref.ref(activations)

    gc.disable()
    manager, threads = DistributedRuntime(shared_memory=shared_memory), []
    for _ in range(2):
        with manager:
            manager.new_group([0, 1]).all_reduce(torch.ones(100_000))
            freed = step()
            time.sleep(0.3)
            assert freed() is None
        threads.append(psutil.Process().num_threads())
    return threads[1] - threads[0]


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_neither_tensors_nor_groups_wait_for_the_garbage_collector(ranks, shared_memory):
    assert values(run(ranks, without_garbage_collection, shared_memory)) == [0, 0]


def leave_with_a_barrier_in_a_hook():
    manager = DistributedRuntime().start()
    manager.on_shutdown(lambda manager: manager.barrier())
    if manager.rank == 1:
        sys.exit(3)
    with pytest.raises(MismatchError, match="rank 1  has left the run"):
        manager.barrier()
    return "did not pass"


def test_the_hook_of_a_rank_that_leaves_lets_no_one_pass(ranks):
    stayed, left = ranks.run(leave_with_a_barrier_in_a_hook, nproc=2, quick_exit=True)
    assert (stayed.value, left.exit_code) == ("did not pass", 3)
