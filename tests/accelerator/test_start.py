"""Starting on an accelerator: the device, restarts, and a peer that dies meanwhile."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime, PlacementError, StartupError
from tests import simulator
from tests.accelerator.jobs import assert_connects, die, run
from tests.devices import on_accelerators, on_simulator, touched_devices
from tests.watchdog.faults import assert_blamed, values

pytestmark = pytest.mark.slow


@on_accelerators
@pytest.mark.distributed(world_size=[1, 2])
def test_start_chooses_this_ranks_device_and_nccl(manager, device):
    index = manager.local_rank % torch.accelerator.device_count()
    assert manager.device == manager.collective_device == torch.device(device.type, index)
    assert torch.accelerator.current_device_index() == index
    assert manager.backend == dist.get_backend(manager.process_group) == "nccl"
    dist.all_reduce(ones := torch.ones(2, device=manager.device))
    assert ones.tolist() == [manager.world_size] * 2


def start_twice(adopt, mesh):
    manager = DistributedRuntime()
    if adopt:
        torch.accelerator.set_device_index(manager.device.index)
        dist.init_process_group("nccl", rank=manager.rank, world_size=manager.world_size)
    for _ in range(2):
        with manager:
            assert_connects(manager, manager.local_group)
            if mesh:
                manager.device_mesh(dp=2, tp=-1)
                assert_connects(manager, manager.group("dp"))
        assert dist.is_initialized() == adopt
    if adopt:
        dist.destroy_process_group()
    return touched_devices() == [manager.device.index]


@on_accelerators
@pytest.mark.parametrize(
    ("nproc", "hosts", "adopt", "mesh"),
    [(1, 1, False, False), (2, 1, True, False), (4, 2, False, False), (4, 1, False, True)],
    ids=["alone", "adopted", "two-hosts", "mesh"],
)
def test_a_restart(ranks, device, nproc, hosts, adopt, mesh):
    assert all(values(run(ranks, device.on(hosts=hosts), start_twice, adopt, mesh, nproc=nproc)))


def adopt_with_a_device(indices, backend):
    chosen = indices[int(os.environ["RANK"])]
    torch.sim.set_device(chosen)
    dist.init_process_group(backend)
    with DistributedRuntime() as manager:
        assert_connects(manager, manager.local_group)
        return manager.device.index, torch.sim.current_device(), touched_devices()


@on_simulator
@pytest.mark.parametrize(
    ("indices", "backend"),
    [((4, 6), "nccl"), ((1, 0), "nccl"), ((5,), "cpu:gloo,sim:nccl")],
    ids=str,
)
def test_the_device_that_the_user_chose_before_init_is_kept(ranks, device, indices, backend):
    outcomes = run(ranks, device, adopt_with_a_device, indices, backend, nproc=len(indices))
    assert values(outcomes) == [(index, index, [index]) for index in indices]


def die_while_connecting(victim):
    from tests.simulator import communicator

    def link(*args):
        time.sleep(0.3)  # For the others to be inside NCCL.
        die()

    if int(os.environ["RANK"]) == victim:
        communicator.Link = link
    DistributedRuntime(timeout=600).start()


@on_simulator
@pytest.mark.parametrize(("nproc", "victim"), [(2, 1), (3, 0)])
def test_a_peer_that_dies_while_nccl_connects_is_named(ranks, device, nproc, victim):
    outcomes = run(ranks, device, die_while_connecting, victim, nproc=nproc)
    del outcomes[victim]
    assert_blamed(outcomes, StartupError, victim)


def train_without_a_backend():
    simulator.install(devices=1, nccl=False)
    with DistributedRuntime(seed=0) as manager:
        model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
        model(manager.to_device(torch.full((2,), manager.rank + 1.0))).sum().backward()
        return manager.unwrap(model).weight.grad.tolist()


@pytest.mark.simulator
@pytest.mark.parametrize("nproc", [1, 2])
def test_ddp_trains_beside_an_accelerator_that_no_backend_serves(ranks, nproc):
    outcomes = ranks.run(train_without_a_backend, nproc=nproc, quick_exit=True)
    assert values(outcomes) == [[[(nproc + 1) / 2] * 2]] * nproc


def wrap_on_an_unserved_device(nccl):
    simulator.install(nccl=nccl)
    with DistributedRuntime(device="sim") as manager:
        served, unserved = (manager.device, "cpu") if nccl else ("cpu", manager.device)
        is_last = manager.rank == manager.world_size - 1
        module = torch.nn.Linear(2, 2, device=unserved if is_last else served)
        with pytest.raises(PlacementError, match=r"'weight' is on .* has no backend") as caught:
            manager.wrap_ddp(module)
        manager.wrap_ddp(module.to(served))
        return caught.value.ranks


@pytest.mark.simulator
@pytest.mark.parametrize(("nproc", "nccl"), [(1, False), (2, False), (2, True)])
def test_ddp_refuses_a_device_that_its_group_does_not_serve(ranks, nproc, nccl):
    outcomes = ranks.run(wrap_on_an_unserved_device, nccl, nproc=nproc, quick_exit=True)
    assert values(outcomes) == [(nproc - 1,)] * nproc


def share_one_device(variables):
    os.environ.update({name: value.format(**os.environ) for name, value in variables.items()})
    with DistributedRuntime(device="sim:0") as manager:
        assert_connects(manager, manager.local_group)


@on_simulator
@pytest.mark.parametrize(
    "variables", [{"NCCL_MULTI_RANK_GPU_ENABLE": "1"}, {"NCCL_HOSTID": "host{RANK}"}], ids=min
)
def test_ranks_share_a_device_where_nccl_lets_them(ranks, device, variables):
    values(run(ranks, device, share_one_device, variables))
