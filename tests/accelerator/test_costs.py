"""What a user of GPUs pays: contexts, host synchronisations, communicators and primitives."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime
from tests import simulator
from tests.accelerator.jobs import assert_connects, mine, run
from tests.devices import GPU, SIM, on_simulator, runs_on, touched_devices
from tests.watchdog.faults import values

# Every kind of call that has no reason to wait for the device.
CALLS = {
    **{
        f"all_reduce {op}": lambda group, x, op=op: group.all_reduce(x, op)
        for op in ("sum", "mean", "max", "min", "product")
    },
    "weighted": lambda group, x: group.all_reduce({"x": x, "count": 1}, "mean", weight=2)["x"],
    "nested": lambda group, x: group.all_reduce([x, x[0], x.double()])[0],
    "in place": lambda group, x: group.all_reduce(x.detach().clone(), inplace=True) * x,
    "half mean": lambda group, x: group.all_reduce(x.bfloat16(), "mean"),
    "integers": lambda group, x: group.all_reduce(x.detach().short()) * x,
    "reduce": lambda group, x: group.reduce(x),
    "broadcast": lambda group, x: group.broadcast(x),
    "all_gather": lambda group, x: group.all_gather(x),
    "uneven all_gather": lambda group, x: group.all_gather(x[: group.rank]),
    "gather": lambda group, x: group.gather(x),
    "uneven gather": lambda group, x: group.gather(x[: group.rank]),
    "reduce_scatter": lambda group, x: group.reduce_scatter(x),
    "uneven reduce_scatter": lambda group, x: group.reduce_scatter(x[:1]),
    "scatter": lambda group, x: group.scatter([x] * group.world_size),
    "all_to_all": lambda group, x: torch.cat(group.all_to_all([x] * group.world_size)),
}


def leaf(manager):
    return torch.ones(6, device=manager.device, requires_grad=True)


def exercise(group, x):
    for call in CALLS.values():
        call(group, x).sum().backward()


@runs_on(SIM, SIM.on(hosts=2), GPU, GPU.on(hosts=2))
@pytest.mark.distributed(world_size=4)
def test_no_call_touches_another_ranks_device(manager):
    dist.barrier()
    manager.barrier()
    manager.device_mesh(dp=2, tp=2)
    for group in (manager.local_group, manager.new_group([1, 3]), manager.group("dp")):
        if group is not None:
            group.barrier()
            exercise(group, leaf(manager))
            dist.barrier(group.process_group)
    both = {"device": mine(manager), "cpu": torch.ones(1)}
    received = [*manager.all_gather_object(both), *(manager.gather_object(both) or ())]
    received += [manager.broadcast(both), manager.scatter([both] * 4)]
    for each in (*received, manager.run_on_main(lambda: both)):
        assert each["device"].device == manager.device and each["cpu"].is_cpu
    for wrap in (manager.wrap_ddp, manager.wrap_fsdp):
        wrap(manager.place_module(nn.Linear(6, 4)))(leaf(manager)).sum().backward()
    assert touched_devices() == [manager.device.index]


@runs_on(SIM, SIM.on(hosts=2), GPU, GPU.on(hosts=2))
@pytest.mark.distributed(world_size=4)
@pytest.mark.parametrize("which", ["local_group", "new_group", "mesh", "torch"])
def test_a_raw_barrier_as_a_groups_first_call_stays_on_this_ranks_device(manager, which):
    make = {
        "local_group": lambda: manager.local_group.process_group,
        "new_group": lambda: manager.new_group(range(4)).process_group,
        "mesh": lambda: manager.device_mesh(dp=2, tp=2).get_group("tp"),
        "torch": dist.new_group,
    }
    dist.barrier(make[which]())
    assert touched_devices() == [manager.device.index]


@on_simulator
@pytest.mark.distributed(world_size=[1, 3])
def test_no_collective_or_its_backward_waits_for_the_device(manager):
    def waits(function, *args):
        before = simulator.host_syncs()
        function(*args)
        return simulator.host_syncs() - before

    found = {
        name: waits(lambda call: call(manager, leaf(manager)).sum().backward(), call)
        for name, call in CALLS.items()
    }
    found["object"] = waits(manager.all_gather_object, manager.rank)
    found["number"] = waits(manager.all_reduce, 1.5)
    found["sync_all"] = waits(manager.sync_all, True)
    found["should_stop"] = waits(manager.should_stop)
    assert {name: count for name, count in found.items() if count} == {}


@on_simulator
@pytest.mark.distributed(world_size=2, timeout=60)
def test_a_call_returns_while_the_device_is_busy_and_a_barrier_waits(manager):
    x = mine(manager)
    with simulator.busy_stream():
        total, everyone = manager.all_reduce(x), manager.all_gather(x)
        exercise(manager, weights := leaf(manager))
        queued = torch.accelerator.current_stream().record_event()
        assert not queued.query()
    manager.barrier()
    assert queued.query() and (total.item(), everyone.tolist()) == (1, [0, 1])
    exercise(manager, again := leaf(manager))
    assert weights.grad.tolist() == again.grad.tolist()


@on_simulator
@pytest.mark.distributed(world_size=2)
def test_a_step_of_ddp_costs_what_torchs_does(manager):
    costs = []
    for wrap in (manager.wrap_ddp, nn.parallel.DistributedDataParallel):
        model = wrap(nn.Linear(6, 4, device=manager.device))
        for _ in range(3):  # DDP lays its buckets out anew in the second.
            syncs, calls = simulator.host_syncs(), len(simulator.calls())
            model(leaf(manager)).sum().backward()
        costs.append((simulator.host_syncs() - syncs, simulator.calls()[calls:]))
    assert costs[0] == costs[1]


def use_few_of_many_groups():
    with DistributedRuntime() as manager:
        manager.new_group([0, 1])
        manager.device_mesh(dp=2, tp=-1)
        manager.local_group.barrier()
        assert manager.group("tp").all_reduce(1) == manager.world_size // 2
        assert_connects(manager, manager.group("dp"))
        manager.all_reduce(mine(manager))
    assert {call.communicator for call in simulator.calls()} == set(simulator.connections())
    return [connection.size for connection in simulator.connections()]


@runs_on(SIM, SIM.on(hosts=2))
def test_only_the_groups_that_move_device_tensors_connect(ranks, device):
    assert values(run(ranks, device, use_few_of_many_groups, nproc=4)) == [[4, 2]] * 4


@on_simulator
@pytest.mark.distributed(world_size=3)
def test_each_collective_and_its_backward_is_nccls_own_primitive(manager):
    expected = {
        "all_reduce": (["all_reduce"], ["all_reduce"]),
        "all_gather": (["all_gather"], ["reduce_scatter"]),
        "reduce_scatter": (["reduce_scatter"], ["all_gather"]),
        "reduce": (["reduce"], ["broadcast"]),
        "broadcast": (["broadcast"], ["reduce"]),
        "gather": (["gather"], ["scatter"]),
    }

    def issued(function, *args):
        before = len(simulator.calls())
        result = function(*args)
        return result, [call.name for call in simulator.calls()[before:]]

    found = {}
    for name in expected:
        result, forward = issued(getattr(manager, name), leaf(manager))
        found[name] = forward, issued(result.sum().backward)[1]
    assert found == expected
