"""Every collective, and DDP, against the answer that one process computes."""

import copy

import pytest
import torch
from torch.testing import assert_close

from runtime_manager import MismatchError


def exercise(manager):
    """For a job of three ranks."""
    groups = [manager, manager.local_group, manager.new_group([0, 2]), manager.new_group([1, 2])]
    for group in filter(None, groups):
        for length in (5, 300_000):  # Riding with the agreement, and beyond every buffer.
            _tensors(group, length)
        _objects(group)
    _training(manager)


def _tensors(group, length):
    rank, size, last = group.rank, group.world_size, group.world_size - 1
    inputs = [torch.arange(length, dtype=torch.float64) % 7 - peer for peer in range(size)]
    mine, stacked = inputs[rank], torch.stack(inputs)
    for op, name in {"sum": "sum", "mean": "mean", "max": "amax", "product": "prod"}.items():
        assert_close(group.all_reduce(mine, op), getattr(stacked, name)(0))
    assert_close(group.all_reduce(mine.clone(), inplace=True), stacked.sum(0))
    assert_close(group.reduce(mine, "min", dst=last), inputs[last] if rank == last else None)
    assert_close(group.broadcast(mine, src=last), inputs[last])
    assert_close(group.reduce_scatter(mine), stacked.sum(0).tensor_split(size)[rank])
    assert_close(group.scatter(inputs if rank == last else None, src=last), mine)
    uneven = [tensor[peer:] for peer, tensor in enumerate(inputs)]
    assert_close(group.all_gather(uneven[rank]), torch.cat(uneven))
    assert_close(group.gather(uneven[rank]), None if rank else torch.cat(uneven))
    sent = [mine[peer:] for peer in range(size)]
    assert_close(group.all_to_all(sent), [tensor[rank:] for tensor in inputs])
    leaf = mine.clone().requires_grad_()
    (group.all_gather(leaf).sum() * (rank + 1)).backward()
    assert_close(leaf.grad, torch.full_like(mine, size * (size + 1) / 2))


def _objects(group):
    rank, size = group.rank, group.world_size
    texts = [str(peer) * 1_000_000 * peer for peer in range(size)]
    assert group.all_gather_object(texts[rank]) == texts
    assert group.gather_object(texts[rank]) == (None if rank else texts)
    assert group.all_reduce({"count": 2**70, "loss": 0.5}) == {
        "count": size << 70,
        "loss": size / 2,
    }
    assert (group.sync_any(rank == 0), group.sync_all(rank == 0)) == (True, size == 1)
    if size > 1:
        with pytest.raises(MismatchError):
            group.all_reduce(1) if rank else group.barrier()
    group.barrier()


def _training(manager):
    torch.manual_seed(0)
    alone, batch = torch.nn.Linear(600, 600), torch.randn(6, 600)
    model = copy.deepcopy(alone).to("cpu" if manager.is_main else "meta")
    ddp = manager.wrap_ddp(manager.place_module(model))
    for _ in range(2):
        ddp(manager.shard(batch)).square().mean().backward()
        alone(batch).square().mean().backward()
    assert_close(model.weight.grad, alone.weight.grad)
