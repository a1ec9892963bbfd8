import pytest
import torch
from torch import nn

from runtime_manager.errors import ConfigError
from runtime_manager.job.meshes import mesh_shape
from tests.devices import on_every_device


@pytest.mark.parametrize(
    ("sizes", "world_size", "expected"),
    [
        ({"dp": -1}, 1, [1]),
        ({"dp": -1, "tp": 2}, 8, [4, 2]),
        ({"pp": 2, "dp": -1, "tp": 3}, 6, [2, 1, 3]),
        ({"dp": 2, "tp": 2}, 4, [2, 2]),
    ],
)
def test_sizes_that_fit(sizes, world_size, expected):
    assert list(mesh_shape(sizes, world_size).items()) == list(zip(sizes, expected, strict=True))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"dp": -1, "tp": 4}, r"multiple of 4.* is 6\. Sizes that fit: \(dp=2, tp=3\), \(dp=1, "),
        ({"dp": 2, "tp": 2}, r"world size of 4.*\(dp=3, tp=2\)"),
        ({"dp": -1, "tp": -1}, "more than one"),
        ({}, "named dimensions"),
        *[({"dp": size}, "dp=.* positive integer") for size in (0, -2, 6.0, "6", True, None)],
    ],
)
def test_sizes_that_do_not(sizes, message):
    with pytest.raises(ConfigError, match=message):
        mesh_shape(sizes, 6)


@on_every_device
@pytest.mark.distributed(world_size=4)
def test_tensor_and_data_parallelism_match_one_process(manager):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double()

    mesh = manager.device_mesh(dp=-1, tp=2)
    data, tensor = manager.group("dp"), manager.group("tp")
    assert list(tensor.ranks) == [[0, 1], [2, 3]][manager.rank // 2]
    assert list(data.ranks) == [[0, 2], [1, 3]][manager.rank % 2]

    with torch.device("cpu" if manager.is_main else "meta"):
        model = build()
    manager.place_module(model)
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    alone, inputs = build(), torch.randn(3, 8, 4, dtype=torch.float64)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.5) for m in (model, alone)]
    for batch in inputs:
        alone(batch).square().mean().backward()
        model(manager.to_device(data.shard(batch))).square().mean().backward()
        data.all_reduce([p.grad.to_local() for p in model.parameters()], "mean", inplace=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for ours, expected in zip(model.parameters(), alone.parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor().cpu(), expected)
