"""`mixed_precision="bf16"`."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from tests.devices import on_every_device
from tests.pretrained.models import Block, whole

BF16 = {"mixed_precision": "bf16"}


@dataclasses.dataclass
class Output:
    values: list
    cache: object


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.times, self.head = nn.BatchNorm1d(6), nn.Embedding(4, 6), nn.Linear(6, 1)
        self.blocks = nn.Sequential(Block(), Block())

    def forward(self, x, time):
        self.seen = time
        y = self.head(self.blocks(self.norm(x) + self.times(time.long() % 4)))
        return Output([{"y": y}], range(y.itemsize))


def train(manager, model, steps, optimizer=None):
    optimizer, losses = optimizer or torch.optim.AdamW(model.parameters(), 3e-3), []
    for step in steps:
        x = torch.randn(32, 6, generator=torch.Generator().manual_seed(step)).to(manager.device)
        time = torch.full([32], 1001.0 + step, device=manager.device)
        (output,) = model(x, time).values
        losses.append((output["y"].float() - x[:, :1] * x[:, 1:2]).square().mean())
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach().cpu()


def wrapped(manager):
    yield manager.wrap_ddp(manager.place_module(Net()))
    yield manager.wrap_fsdp(Net(), blocks=Block)


@on_every_device
@pytest.mark.distributed(world_size=2, config=BF16)
def test_only_the_computation_is_in_bfloat16_and_a_resume_is_exact(manager, tmp_path):
    for model, again in zip(wrapped(manager), wrapped(manager), strict=True):
        x, time = torch.randn(4, 6, device=manager.device), torch.tensor([1001.0] * 4)
        output = model(x, time.to(manager.device))
        assert output.values[0]["y"].dtype == torch.float32 and output.cache == range(2)
        assert torch.equal(manager.unwrap(model).seen.cpu(), time)
        output.values[0]["y"].sum().backward()
        assert {(x.dtype, x.grad.dtype) for x in model.parameters()} == {(torch.float32,) * 2}
        assert manager.unwrap(model).norm.running_mean.dtype == torch.float32
        first, second = (
            {"model": x, "optimizer": torch.optim.AdamW(x.parameters())} for x in (model, again)
        )
        train(manager, model, range(2), first["optimizer"])
        manager.save_checkpoint(tmp_path, first)
        manager.load_checkpoint(tmp_path, second)
        for state in (first, second):
            train(manager, state["model"], range(2, 4), state["optimizer"])
        torch.testing.assert_close(whole(model), whole(again), rtol=0, atol=0)


@pytest.mark.slow
@on_every_device
@pytest.mark.distributed(world_size=2, config=BF16)
def test_the_loss_follows_float32_as_closely_as_under_autocast(manager):
    exact, plain = train(manager, Net().to(manager.device), range(100)), Net().to(manager.device)
    plain.forward = manager.autocast()(plain.forward)
    of_autocast = (train(manager, plain, range(100)) - exact).abs().mean()
    errors = [(train(manager, each, range(100)) - exact).abs().mean() for each in wrapped(manager)]
    manager.print("From float32: autocast, DDP, FSDP", of_autocast, *errors)
    assert of_autocast > 0 and max(errors) < 2 * of_autocast


@pytest.mark.distributed(world_size=1, config=BF16)
def test_a_policy_of_the_users_float64_and_weights_in_bfloat16(manager):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    x = torch.randn(2, 6)
    for dtype, options in (
        (torch.float32, {"mp_policy": MixedPrecisionPolicy()}),
        (torch.float64, {}),
    ):
        model = manager.wrap_fsdp(copy.deepcopy(plain := Block().to(dtype)), **options)
        assert torch.equal(model(x.to(dtype)), plain(x.to(dtype)))
    for wrap in (manager.wrap_ddp, manager.wrap_fsdp):
        with pytest.warns(UserWarning, match="'weight' train in bfloat16"):
            wrap(nn.Linear(2, 2, False, dtype=torch.bfloat16))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.token, self.pair = nn.Parameter(torch.ones(1, 1, 4)), nn.Bilinear(4, 4, 4)
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))

    def forward(self, x):
        return self.head(self.pair(x, torch.lerp(x, self.token, 0.5))).float()


@pytest.mark.distributed(world_size=1, config=BF16)
def test_layers_that_need_float32_weights_run_as_under_autocast(manager):
    expected = manager.autocast()(Unusual())(x := torch.ones(1, 2, 4))
    torch.testing.assert_close(manager.wrap_fsdp(Unusual())(x), expected, rtol=0.03, atol=0.01)


@pytest.mark.slow
@pytest.mark.distributed(world_size=1, config=BF16)
def test_compiled_blocks_have_no_graph_break(manager):
    for is_compiled in (False, True):
        model = Net()
        for block in model.blocks if is_compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        losses = train(manager, manager.wrap_fsdp(model, blocks=nn.Sequential), range(2))
        expected = losses if not is_compiled else expected  # noqa: F821
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0)
