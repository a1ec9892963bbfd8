"""One object for the life of the process, and where its identity comes from."""

import copy
import io
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pydantic
import pytest
import torch
import torch.distributed as dist

from runtime_manager import ConfigError, DistributedRuntime, NotStartedError, RuntimeConfig
from tests.watchdog.faults import values

CONSTANTS = (
    *("rank", "local_rank", "world_size", "local_world_size", "node_rank", "num_nodes"),
    *("backend", "device", "collective_device", "launcher", "owns_process_group"),
    *("is_main", "is_local_main", "is_distributed", "is_running"),
)


def first_construction_in_threads():
    gate = threading.Barrier(8)

    def construct(_):
        gate.wait()
        return DistributedRuntime()

    before = dict(os.environ), psutil.Process().num_fds()
    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(construct, range(8)))
    DistributedRuntime(seed=1, precision="tf32").describe()
    untouched = before == (dict(os.environ), psutil.Process().num_fds())
    return len(set(map(id, made))), untouched, dist.is_initialized(), torch.initial_seed() == 1


def test_threads_get_one_object_and_constructing_changes_nothing(ranks):
    outcomes = ranks.run(first_construction_in_threads, nproc=2, quick_exit=True)
    assert values(outcomes) == [(1, True, False, False)] * 2


def test_arguments_replace_the_whole_config_and_hooks_stay(runtime):
    calls = []
    runtime.on_init(calls.append)
    DistributedRuntime(RuntimeConfig(seed=1, deterministic=True), seed=2)
    assert (DistributedRuntime().config.seed, runtime.config.deterministic) == (2, True)
    DistributedRuntime({"timeout": "90s", "seed": 3}, seed=4)
    assert runtime.config == RuntimeConfig(timeout=90, seed=4)
    with runtime:
        assert calls == [runtime]


@pytest.mark.parametrize(
    ("config", "kind"), [({"sead": 1}, pydantic.ValidationError), ("config.json", TypeError)]
)
def test_bad_arguments_change_nothing(runtime, config, kind):
    DistributedRuntime(seed=1)
    with pytest.raises(kind):
        DistributedRuntime(config)
    assert runtime.config.seed == 1


def test_while_running_the_arguments_must_agree(runtime):
    with DistributedRuntime(seed=1, timeout=90):
        assert DistributedRuntime(timeout="90s", rank=0, device="cpu", backend="gloo") is runtime
        assert DistributedRuntime(runtime.config) is runtime
        with pytest.raises(ConfigError, match=r"(?s)seed: running with 1, asked for 2.*watchdog"):
            DistributedRuntime(seed=2, watchdog=False)
        assert runtime.config == RuntimeConfig(seed=1, timeout=90)


def test_reset_shuts_down_and_forgets(runtime):
    calls = []
    DistributedRuntime(seed=1).start().on_shutdown(calls.append)
    DistributedRuntime.reset()
    assert (DistributedRuntime(), runtime.is_running) == (runtime, False)
    assert runtime.config == RuntimeConfig()
    runtime.start().shutdown()
    assert calls == [runtime]


def test_copies_and_pickles_are_the_runtime(runtime):
    model, file = torch.nn.Linear(1, 1), io.BytesIO()
    model.manager = runtime
    with runtime:
        torch.save(model, file)
        file.seek(0)
        assert torch.load(file, weights_only=False).manager is runtime
        assert copy.deepcopy(model).manager is copy.copy(runtime) is runtime
        assert pickle.loads(pickle.dumps(runtime)) is runtime


@pytest.mark.parametrize("name", [*CONSTANTS, "config", "process_group", "sources"])
def test_properties_are_read_only(runtime, name):
    with pytest.raises(AttributeError):
        setattr(runtime, name, 1)


def test_properties_follow_the_present_state_until_start(runtime, monkeypatch):
    assert (runtime.rank, runtime.world_size, runtime.sources["rank"]) == (0, 1, "default")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="WORLD_SIZE"):
        _ = runtime.rank
    monkeypatch.setenv("RANK", " 2\r")
    assert (runtime.rank, runtime.is_main, runtime.sources["rank"]) == (2, False, "environment")
    assert "RANK" in runtime.describe()
    with pytest.raises(NotStartedError, match="found at start"):
        _ = runtime.local_rank
    monkeypatch.setenv("RUNTIME_MANAGER_RANK", "3")
    assert runtime.rank == 3
    assert (DistributedRuntime(rank=1).rank, runtime.sources["rank"]) == (1, "explicit")


def test_properties_are_constants_while_running(runtime, monkeypatch):
    with runtime:
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert (runtime.rank, runtime.world_size, runtime.all_reduce(1)) == (0, 1, 1)


def group_made_after_construction():
    manager = DistributedRuntime()
    before = manager.sources["rank"]
    dist.init_process_group("gloo")
    seen = manager.sources["rank"], manager.process_group is dist.group.WORLD
    with pytest.raises(ConfigError, match="world_size"):
        DistributedRuntime(rank=0, world_size=5).start()
    assert (manager.world_size, manager.is_running) == (5, False)
    dist.barrier()
    return before, *seen


def test_a_later_group_is_seen_and_an_explicit_value_may_not_contradict_it(ranks):
    outcomes = ranks.run(group_made_after_construction, nproc=2, quick_exit=True)
    assert values(outcomes) == [("environment", "process_group", True)] * 2


def local_values():
    with DistributedRuntime() as manager:
        return manager.local_rank, manager.local_world_size, manager.node_rank, manager.num_nodes


def test_local_values_are_found_at_start(ranks):
    unset = dict.fromkeys(("LOCAL_RANK", "LOCAL_WORLD_SIZE", "_RUNTIME_MANAGER_LAUNCH"))
    outcomes = ranks.run(local_values, nproc=2, env=unset, quick_exit=True)
    assert values(outcomes) == [(0, 2, 0, 1), (1, 2, 0, 1)]


def compiled_reads():
    manager, graphs = DistributedRuntime(seed=5), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def held(x):
        return x + manager.rank, [getattr(manager, name) for name in CONSTANTS]

    def constructed(x):
        return x + DistributedRuntime().rank, DistributedRuntime().is_main

    def others(x):
        group = manager.process_group
        return x + manager.config.seed + dist.get_world_size(group), manager.sources["rank"]

    with manager:
        for function in (held, constructed, others):
            compiled = torch.compile(function, fullgraph=True, backend=backend)
            for _ in range(3):
                assert compiled(torch.zeros(())) == function(torch.zeros(())), function
                manager.barrier()
    return len(graphs)


def test_compile_reads_every_property_and_compiles_once(ranks):
    assert values(ranks.run(compiled_reads, nproc=2, quick_exit=True)) == [3, 3]
