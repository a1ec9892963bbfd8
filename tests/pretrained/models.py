"""A small model in plain torch, with ties, buffers of both kinds and its own `generate`."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 7), nn.Linear(7, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Model(nn.Module):
    def __init__(self, seed=0, tied=True):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.head = nn.Embedding(11, 6), nn.Linear(6, 11, bias=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.register_buffer("scale", torch.rand(6))
        self.register_buffer("turns", torch.arange(6.0).cos(), persistent=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, skipped=None):
        x = self.embedding(tokens).cumsum(0) * self.scale + self.turns
        for index, block in enumerate(self.blocks):
            x = x if index == skipped else block(x)
        return self.head(x)

    @torch.no_grad()
    def generate(self, tokens, count):
        """It takes other branches for other tokens, and uses weights outside `forward`."""
        for _ in range(count):
            logits = self(tokens, tokens[-1].item() % 4)[-1] + self.embedding.weight[:, 0]
            tokens = torch.cat([tokens, logits.argmin()[None]])
        return tokens


def whole(module):
    """All its tensors by name, on the CPU. Collective."""
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers()
    return {
        n: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu() for n, x in named
    }


def assert_same(found, expected):
    torch.testing.assert_close(whole(found), whole(expected), rtol=0, atol=0)
