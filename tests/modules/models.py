"""A small model with every feature that placement must keep, and ways to compare it."""

import torch
from torch import nn

from runtime_manager import DistributedRuntime


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(5, 7), nn.Linear(7, 5)
        self.gain = nn.Parameter(torch.rand(1))  # leaves all shards but one empty

    def forward(self, x):
        return x + self.gain * self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 5)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(5, 11)
        self.head.weight = self.embedding.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("scale", torch.rand(5), persistent=False)
        self.head.register_buffer("scale", self.scale, persistent=False)
        self.register_buffer("order", torch.randint(5, (5,)))
        self.shift = torch.rand(5)

    def forward(self, tokens):
        hidden = self.blocks(self.embedding(tokens) * self.scale + self.shift.to(self.scale))
        return self.head(hidden[..., self.order])


def build(make=Model, *, meta=False, seed=0):
    torch.manual_seed(seed)
    with torch.device("meta" if meta else "cpu"):
        return make()


def in_double(*, meta=False):
    model = build(meta=meta).double()
    model.head.scale = model.scale  # the cast unties buffers
    return model


def tensors(module):
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def assert_same(module, expected, **tolerance):
    """`module` is on this rank's device, and has the values that `expected` has on the CPU."""
    assert {tensor.device for tensor in tensors(module).values()} == {DistributedRuntime().device}
    whole = {
        name: (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).cpu()
        for name, tensor in tensors(module).items()
    }
    torch.testing.assert_close(whole, tensors(expected), **(tolerance or {"rtol": 0, "atol": 0}))


def copy_reference(module):
    """An `init` that writes the values of `build()` in place."""
    reference = build()
    for name, tensor in tensors(module).items():
        tensor.copy_(tensors(reference)[name])
    module.shift.copy_(reference.shift)
