"""Groups and meshes on NCCL: each reaches its members, and the job ends."""

import pytest
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime
from tests.accelerator.jobs import assert_connects, mine, run
from tests.devices import on_accelerators
from tests.watchdog.faults import values


def mesh_on_two_backends(sizes):
    kind = torch.accelerator.current_accelerator().type
    with DistributedRuntime(backend=f"cpu:gloo,{kind}:nccl") as manager:
        mesh = manager.device_mesh(**sizes)
        for name in sizes:
            assert_connects(manager, manager.group(name))
            dist.all_reduce(ones := torch.ones(1), group=mesh.get_group(name))
            assert ones.item() == sizes[name]


@on_accelerators
@pytest.mark.parametrize("sizes", [{"dp": 2, "tp": 2}, {"pp": 1, "dp": 4}], ids=["2x2", "1x4"])
def test_a_mesh_with_a_backend_for_each_device_type(ranks, device, sizes):
    values(run(ranks, device, mesh_on_two_backends, sizes, nproc=4))


def groups_then_mesh(groups, sizes):
    with DistributedRuntime() as manager:
        for members in groups:
            if group := manager.new_group(members):
                assert_connects(manager, group)
        manager.device_mesh(**sizes)
        for name in sizes:
            assert_connects(manager, manager.group(name))


@on_accelerators
@pytest.mark.parametrize(
    ("groups", "sizes", "hosts"),
    [([[0, 1]], {"dp": -1, "tp": 2}, 1), ([[0, 1, 2, 3, 4]], {"dp": 2, "tp": 4}, 2)],
    ids=["pair", "five-on-two-hosts"],
)
def test_a_mesh_after_a_group_of_some_ranks_ends(ranks, device, groups, sizes, hosts):
    values(run(ranks, device.on(hosts=hosts), groups_then_mesh, groups, sizes, nproc=8))


def users_group(options):
    with DistributedRuntime(timeout=20) as manager:
        inside = manager.rank < 2
        if inside or not options.get("use_local_synchronization"):
            group = dist.new_group([0, 1], **options)
        if inside:
            x = mine(manager).cpu() if options.get("backend") == "gloo" else mine(manager)
            dist.all_reduce(x, group=group)
            assert x.item() == 1
        assert_connects(manager, manager.local_group)


@on_accelerators
@pytest.mark.parametrize(
    "options", [{"backend": "gloo"}, {"use_local_synchronization": True}], ids=min
)
def test_the_users_group_of_some_ranks_does_not_block_the_others(ranks, device, options):
    values(run(ranks, device, users_group, options, nproc=4))
