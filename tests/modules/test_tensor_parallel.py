"""`wrap_fsdp` after tensor parallelism, against the same model in one process."""

import pytest
import torch
from torch import nn

from runtime_manager import PlacementError
from tests.devices import CPU, GPU, runs_on
from tests.modules.models import assert_same, build, tensors

pytestmark = pytest.mark.slow

BATCHES = torch.randn(3, 12, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
# FSDP gets five rows to cut, but torch 2.9's `full_tensor` cannot join such shards again.
HIDDEN = 12 if torch.__version__ < "2.13" else 10


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(6), nn.Dropout()
        self.up, self.down = nn.Linear(6, HIDDEN), nn.Linear(HIDDEN, 6)
        self.gain = nn.Parameter(torch.rand(6))
        self.register_buffer("shift", torch.rand(6))

    def forward(self, x):
        return self.dropout(x) + self.gain * self.down(self.up(self.norm(x)).tanh()) + self.shift


def make():
    return nn.Sequential(Layer(), Layer()).double()


def split(model, mesh):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


def train(model, share):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for batch in BATCHES:
        model(share(batch)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def copy_reference(model):
    from torch.distributed.tensor import DTensor, distribute_tensor

    reference = tensors(build(make))
    for name, tensor in tensors(model.eval()).items():
        value = reference[name]
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
        tensor.copy_(value)


@runs_on(CPU, GPU)
@pytest.mark.distributed(world_size=4)
def test_training_matches_one_process(manager):
    mesh = manager.device_mesh(dp=-1, tp=2)
    data_parallel = manager.group("dp")
    expected = build(make).eval()
    train(expected, lambda batch: batch)

    for on_meta in (False, data_parallel.rank == 1, True):
        model = build(make, meta=on_meta, seed=manager.rank).train(not manager.is_main)
        split(model, mesh["tp"])
        manager.wrap_fsdp(model, blocks=["Layer"], mesh=mesh["dp"], init=copy_reference)
        assert_same(model, build(make))
        train(model, lambda batch: manager.to_device(data_parallel.shard(batch)))
        assert_same(model, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.distributed(world_size=4, config={"device": "cpu"})
def test_errors_reach_all_ranks_and_their_advice_works(manager):
    mesh = manager.device_mesh(dp=-1, tp=2)
    model = split(build(make), mesh["tp"])
    for wrong in (None, mesh, mesh["tp"]):
        with pytest.raises(PlacementError, match=r'0\.up\.weight.*mesh=mesh\["dp"\]'):
            manager.wrap_fsdp(model, mesh=wrong)
    with pytest.raises(PlacementError, match=r"rank 3: .*no Absent"):
        manager.wrap_fsdp(model, mesh=mesh["dp"], blocks="Absent" if manager.rank == 3 else ())
    assert type(model[0].gain) is nn.Parameter
    assert_same(manager.wrap_fsdp(model, mesh=mesh["dp"]), build(make))
    with pytest.raises(PlacementError, match="sharded already"):
        manager.wrap_fsdp(model, mesh=mesh["dp"])

    empty = split(build(make, meta=True), mesh["tp"])
    with pytest.raises(PlacementError, match=r"'0\.up\.weight'.* unfilled"):
        manager.wrap_fsdp(empty, mesh=mesh["dp"], init=lambda module: None)
    assert all(tensor.is_meta for tensor in tensors(empty).values())
    assert_same(manager.wrap_fsdp(empty, mesh=mesh["dp"], init=copy_reference), build(make))


@pytest.mark.distributed(world_size=4, config={"device": "cpu"})
def test_ddp_on_a_mesh_copies_within_its_own_ranks(manager):
    mesh = manager.device_mesh(dp=-1, tp=2)
    model = build(make).train(manager.rank != 1)
    split(model, mesh["tp"])
    with pytest.raises(PlacementError, match=r"0\.up\.weight.*device_mesh="):
        manager.wrap_ddp(model)
    manager.wrap_ddp(model, device_mesh=mesh["dp"])
    assert manager.all_gather_object(model.training) == [True, False, True, False]
