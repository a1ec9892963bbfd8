"""A small model, its data, and the same training in one plain process."""

import torch
from torch import nn

from tests.training import whole


class Block(nn.Module):
    def __init__(self, hidden=4):
        super().__init__()
        self.up, self.down = nn.Linear(4, hidden), nn.Linear(hidden, 4)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, hidden=(4, 4, 4)):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.stem = nn.Linear(3, 4)
        self.blocks = nn.ModuleList(map(Block, hidden))
        self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(2))
        self.double()

    def forward(self, x, skip=None, head=None):
        x = self.stem(x)
        for index, block in enumerate(self.blocks):
            x = x if index == skip else block(x)
        heads = self.heads if head is None else [self.heads[head]]
        return (sum(each(x) for each in heads) - 1).square().mean()


def batch(step, ranks, device="cpu"):
    seeds = (torch.Generator().manual_seed(100 * step + rank) for rank in ranks)
    return torch.cat([torch.randn(2, 3, generator=each) for each in seeds]).double().to(device)


def own_batch(manager, step=0):
    return batch(step, [manager.rank], manager.device)


def wrapped(manager, kind, net=None, **options):
    net = (net or Net()).to(manager.device)
    if kind == "ddp":
        return manager.wrap_ddp(net, **options)
    return manager.wrap_fsdp(net, blocks=[Block], **options)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr, foreach=False)


def train(model, optimizer, data, steps, **branch):
    for step in range(steps):
        model(data(step), **branch).backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    """Through the state dict, which has FSDP's shards even after a forward."""
    return [whole(each).clone() for each in model.state_dict().values()]
