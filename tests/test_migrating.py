"""The rows of docs/migrating.md for hand-written helpers and for torch, each beside its call."""

import io
import random
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler

from runtime_manager import CheckpointError, DistributedRuntime

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
on_three_ranks = pytest.mark.distributed(3, timeout=60, config={"device": "cpu"})


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def backward(model):
    model(torch.full((2, 3), dist.get_rank() + 1.0)).square().mean().backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts


def set_up_both_ways(folder):
    with DistributedRuntime(device="cpu") as manager:
        ours = manager.rank, manager.world_size, dist.get_backend(manager.process_group)
    assert not dist.is_initialized()
    dist.init_process_group("gloo", f"file://{folder}/store", rank=ours[0], world_size=2)
    theirs = dist.get_rank(), dist.get_world_size(), dist.get_backend()
    dist.barrier()  # Or a rank may leave while the other still connects.
    dist.destroy_process_group()
    return ours, theirs


@on_three_ranks
def test_helpers_for_identity_and_the_main_rank(manager, tmp_path):
    rank = dist.get_rank()
    assert (manager.rank, manager.local_rank) == (rank, rank)
    assert (manager.world_size, manager.is_main) == (dist.get_world_size(), rank == 0)
    assert manager.main_only(lambda: "ran")() == ("ran" if rank == 0 else None)
    manager.print("hello", file=(output := io.StringIO()))
    assert output.getvalue() == ("hello\n" if rank == 0 else "")
    (tmp_path / str(rank)).touch()
    manager.barrier()
    assert len(list(tmp_path.iterdir())) == 3


@on_three_ranks
def test_helpers_for_modules_seeds_and_precision(manager):
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    placed, moved = manager.place_module(network(manager.rank)), network(manager.rank).to("cpu")
    assert_close(placed.state_dict(), moved.state_dict())

    for seed in random.seed, np.random.seed, torch.manual_seed:
        seed(7 + manager.rank)
    theirs = draw()
    manager.seed_everything(7, per_rank=True)
    ours = draw()
    assert (ours == theirs) == manager.is_main
    assert len(set(manager.all_gather_object(ours))) == 3

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    manager.pin_fp32()
    assert not torch.backends.cuda.matmul.allow_tf32 and not torch.backends.cudnn.allow_tf32


@on_three_ranks
def test_helpers_that_reduce_and_gather(manager):
    class SummingGather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.cat(gathered(x))

        @staticmethod
        def backward(ctx, gradient):
            return sum(gathered(gradient.contiguous())).chunk(3)[manager.rank]

    def splicing_gather(x):
        parts = gathered(x)
        parts[manager.rank] = x
        return torch.cat(parts)

    def gradient(gather):
        return torch.autograd.grad(gather(x).logsumexp(0), x)[0]

    x = torch.tensor([0.5, manager.rank], requires_grad=True)
    assert_close(gradient(manager.all_gather), gradient(SummingGather.apply))
    assert_close(gradient(manager.all_gather), 3 * gradient(splicing_gather))
    assert manager.all_gather(torch.arange(manager.rank + 1)).tolist() == [0, 0, 1, 0, 1, 2]

    metrics = {"loss": x.sum(), "top": x.detach().max()}
    means = manager.all_reduce(metrics, "mean")
    assert_close(means, {name: sum(gathered(value)) / 3 for name, value in metrics.items()})
    assert means["loss"].requires_grad


def test_start_and_shutdown(ranks, tmp_path):
    outcomes = ranks.run(set_up_both_ways, tmp_path, nproc=2, env=LOOPBACK, quick_exit=True)
    assert [outcome.value for outcome in outcomes] == [((r, 2, "gloo"),) * 2 for r in range(2)]


@on_three_ranks
def test_collectives(manager):
    x = torch.tensor([manager.rank, -manager.rank], dtype=torch.int32)
    dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX)
    assert_close(manager.all_reduce(x, "max"), largest)
    dist.all_reduce(total := x.clone())
    assert_close(manager.all_reduce(x), total.long())
    assert_close(manager.all_gather(x), torch.cat(gathered(x)))

    dist.all_gather_object(objects := [None] * 3, {manager.rank})
    assert manager.all_gather_object({manager.rank}) == objects
    dist.broadcast_object_list(objects := [{manager.rank}, "a"], 0)
    assert manager.broadcast([{manager.rank}, "a"]) == objects

    dist.broadcast(first := x.clone(), 0)
    assert_close(manager.broadcast(x), first)
    assert x[0] == manager.rank
    manager.broadcast_parameters(x)
    assert_close(x, first)

    if manager.rank == 0:
        dist.send(torch.tensor([4, 5], dtype=torch.int32), 1)
    elif manager.rank == 1:
        dist.recv(x, 0)
    dist.all_reduce(x, async_op=True).wait()
    assert x.tolist() == [4, 5]


def test_a_raw_call_in_one_process(runtime):
    with runtime as manager:
        dist.all_reduce(x := torch.ones(2), group=manager.process_group, async_op=True).wait()
    assert x.tolist() == [1, 1]


@on_three_ranks
def test_groups_and_meshes(manager):
    theirs, ours = dist.new_group([1, 2]), manager.new_group([1, 2])
    x = torch.tensor([float(manager.rank)])
    if manager.rank == 0:
        assert ours is None
        with pytest.warns(UserWarning, match="does not belong"):
            dist.all_reduce(x, group=theirs)
    else:
        dist.all_reduce(total := x.clone(), group=theirs)
        assert_close(ours.all_reduce(x), total)
        dist.broadcast(sent := x.clone(), src=1, group=theirs)
        assert (sent.item(), ours.broadcast(x, src=1).item()) == (1, 2)

    theirs = dist.init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "tp"))
    ours = manager.device_mesh(dp=-1, tp=3)
    assert (ours.mesh.tolist(), ours.mesh_dim_names) == (theirs.mesh.tolist(), ("dp", "tp"))


@on_three_ranks
def test_ddp_with_no_sync_and_join(manager):
    theirs = DistributedDataParallel(network(manager.rank))
    ours = manager.wrap_ddp(network(manager.rank))
    assert_close(ours.state_dict(), theirs.state_dict())
    with theirs.no_sync(), manager.no_sync(ours):
        assert_close(held := backward(ours), backward(theirs))
    assert not torch.equal(*gathered(held[0])[:2])
    assert_close(backward(ours), backward(theirs))

    last = []
    for model in ours, theirs:
        with model.join():
            last.append([backward(model) for _ in range(manager.rank + 1)][-1])
    assert_close(*last)


@on_three_ranks
def test_fsdp_starts_from_the_first_rank_and_holds_gradients_back(manager):
    def shard(model):
        for module in model[0], model[2], model:
            fully_shard(module)
        return model

    ours = manager.wrap_fsdp(network(manager.rank), blocks=[nn.Linear])
    theirs, unequal = shard(network(0)), shard(network(manager.rank))
    assert_close(ours[0].weight.full_tensor(), theirs[0].weight.full_tensor())
    assert not torch.equal(ours[0].weight.full_tensor(), unequal[0].weight.full_tensor())

    theirs.set_requires_gradient_sync(False)
    with manager.no_sync(ours):
        for model in ours, theirs:
            model(torch.ones(3)).sum().backward()
            assert model[0].weight.grad is None
    theirs.set_requires_gradient_sync(True)
    assert_close(*([each.full_tensor() for each in backward(model)] for model in (ours, theirs)))


@on_three_ranks
def test_the_loader_repeats_no_sample_and_has_its_own_order(manager):
    def epoch(loader):
        return torch.cat([manager.all_gather(batch) for batch in loader]).tolist()

    sampler = DistributedSampler(range(10))
    theirs = epoch(DataLoader(range(10), 2, sampler=sampler))
    loader = manager.data_loader(range(10), 2 * manager.world_size, shuffle=True)
    first, second = epoch(loader), epoch(loader)
    assert sorted(first) == sorted(second) == sorted(set(theirs)) and len(theirs) == 12
    assert second != first != theirs[:10]
    assert manager.all_gather([*map(len, loader)][-1]) == [2, 1, 1]


@on_three_ranks
def test_checkpoints_restore_the_same_but_ours_reads_only_its_own(manager, tmp_path):
    def fresh(seed):
        model = manager.wrap_ddp(network(seed))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def for_dcp(state):
        return dict(zip(state, get_state_dict(*state.values()), strict=True))

    saved, ours, theirs = fresh(0), fresh(1), fresh(2)
    backward(saved["model"])
    saved["optimizer"].step()
    dcp.save(for_dcp(saved), checkpoint_id=tmp_path / "theirs")
    assert manager.save_checkpoint(tmp_path / "ours", saved).parent == tmp_path / "ours"
    next_draw = torch.rand(2)

    dcp.load(read := for_dcp(theirs), checkpoint_id=tmp_path / "theirs")
    set_state_dict(
        *theirs.values(), model_state_dict=read["model"], optim_state_dict=read["optimizer"]
    )
    manager.load_checkpoint(tmp_path / "ours", ours)
    assert_close(torch.rand(2), next_draw)
    assert_close(ours["model"].state_dict(), theirs["model"].state_dict())
    assert_close(*(state["optimizer"].state_dict()["state"] for state in (ours, theirs)))
    with pytest.raises(CheckpointError, match="save_checkpoint did not write this"):
        manager.load_checkpoint(tmp_path / "theirs", ours, missing_ok=True)
