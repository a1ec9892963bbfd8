"""The model that generated programs train, and its data."""

from dataclasses import dataclass

import torch
from torch import nn

WIDTH = 4
PARTS = ("stem", "blocks.0", "blocks.1", "blocks.2", "heads.0", "heads.1")
BRANCHES = PARTS[1:]


@dataclass(frozen=True)
class Model:
    unequal_blocks: bool = False
    tied: tuple[str, str] | None = None
    frozen: tuple[str, ...] = ()
    unused_part: bool = False
    statistics: bool = False
    own_expert: bool = False  # Each rank has another, which the wrapper is told to ignore.


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden, bias=False), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Centre(nn.Module):
    """Has a running mean, as BatchNorm has, but trains alike however the batch is divided."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(WIDTH))

    def forward(self, x, counts):
        if not self.training:
            return x - self.running_mean
        if counts:
            self.running_mean.lerp_(x.detach().mean(0), 0.5)
        return x


class Net(nn.Module):
    """Returns the loss on a rank's batch. It has the experts of the `ranks` that it plays."""

    def __init__(self, spec, ranks):
        super().__init__()
        torch.default_generator.manual_seed(0)
        self.stem = nn.Linear(3, WIDTH, bias=False)
        self.blocks = nn.ModuleList(Block(3 + spec.unequal_blocks * i) for i in range(3))
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
        self.unused = nn.Linear(1, 1, bias=False) if spec.unused_part else None
        self.centre = Centre() if spec.statistics else None
        self.register_buffer("scale", torch.rand(WIDTH) + 0.5)
        self.experts = nn.ParameterList()
        for rank in ranks if spec.own_expert else ():
            self.experts.append(torch.linspace(0.5, 1.0 + rank, WIDTH))
        self.ranks = list(ranks)
        if spec.tied:
            first, second = map(self.get_submodule, spec.tied)
            second.weight = first.weight
        for part in spec.frozen:
            self.get_submodule(part).requires_grad_(False)

    def forward(self, x, rank, without=None):
        x = self.stem(x) * self.scale.clone()  # DDP rewrites it in place at the next forward.
        if self.centre is not None:
            x = self.centre(x, rank == self.ranks[0])
        if self.experts:
            x = x * self.experts[self.ranks.index(rank)]
        for index, block in enumerate(self.blocks):
            x = x if without == f"blocks.{index}" else block(x)
        heads = [head for index, head in enumerate(self.heads) if without != f"heads.{index}"]
        y = sum(head(x) for head in heads)
        self.bits = 8 * y.itemsize
        return (y.to(self.scale.dtype) - 1).square().mean()


def batch(*place, size=2):
    generator = torch.Generator().manual_seed(hash(place) % 2**32)
    return torch.randn(size, 3, generator=generator, dtype=torch.float64)
