"""Making and finding groups."""

import pytest
import torch
import torch.distributed as dist

from runtime_manager import ConfigError, DistributedRuntime, MismatchError, NotStartedError
from tests.devices import on_every_device
from tests.watchdog.faults import values


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_a_group_is_for_its_members(manager):
    group = manager.new_group([2, 0], name="ends")
    assert manager.group("ends") is group
    if manager.rank == 1:
        assert group is None
        return
    rank = manager.rank // 2
    assert (group.rank, group.world_size, group.is_main) == (rank, 2, rank == 0)
    assert list(group.ranks) == dist.get_process_group_ranks(group.process_group) == [0, 2]
    assert manager.group(group.process_group) is group
    assert group.broadcast(manager.rank, src=1) == 2
    assert group.all_gather(manager.to_device(torch.tensor([manager.rank]))).tolist() == [0, 2]
    assert list(group.shard(range(3))) == [[0, 1], [2]][rank]


@on_every_device
@pytest.mark.distributed(world_size=[1, 2])
def test_the_local_group_and_groups_of_torchs(manager):
    size = manager.world_size
    assert list(manager.local_group.ranks) == list(range(size))
    for group in (manager.local_group, *map(manager.group, (dist.new_group(), dist.group.WORLD))):
        assert group.all_reduce(torch.ones(100_000, device=manager.device)).eq(size).all()


@pytest.mark.distributed(world_size=[1, 2])
def test_bad_arguments_leave_the_runtime_usable(manager):
    manager.new_group([0], name="first")
    for ranks, name in (([], None), ([0, 0], None), ([5], None), ([0], "first")):
        with pytest.raises(ValueError):
            manager.new_group(ranks, name=name)
    with pytest.raises(ConfigError, match="known: 'first'"):
        manager.group("frist")
    if manager.is_distributed:
        with pytest.raises(MismatchError, match="new_group"):
            manager.new_group([manager.rank])
    assert manager.new_group(range(manager.world_size)).all_reduce(1) == manager.world_size


def keeps_a_group():
    with DistributedRuntime() as manager:
        group = manager.new_group([0, 1], name="all")
    with manager:
        with pytest.raises(NotStartedError, match="has been shut down"):
            group.barrier()
        return manager.new_group([0, 1], name="all").all_reduce(1)


def test_a_group_ends_with_its_run(ranks, device):
    assert values(ranks.run(device.wrap(keeps_a_group), nproc=2, quick_exit=True)) == [2, 2]


@pytest.mark.distributed(world_size=2)
def test_torchs_group_of_other_ranks_is_none(manager):
    assert (manager.group(dist.new_group([0])) is None) == (manager.rank == 1)
