"""A small causal transformer over bytes. It knows nothing of ranks."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from runtime_manager.demo.inputs import CONTEXT, HEADS, LAYERS, WIDTH

DROPOUT = 0.05


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.dropout = nn.Dropout(DROPOUT)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, WIDTH // HEADS)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.dropout(self.mix(attended.transpose(1, 2).flatten(2)))
        out: Tensor = x + self.dropout(self.mlp(x))
        return out


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, 256, bias=False)
        self.head.weight = self.embedding.weight
        nn.init.normal_(self.embedding.weight, std=0.1)
        nn.init.normal_(self.position, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the logits of the byte after each of `tokens`, which is (batch, length)."""
        logits: Tensor = self.head(
            self.blocks(self.embedding(tokens) + self.position[: tokens.shape[1]])
        )
        return logits


def mean_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """Return the nats spent on a byte, over the last `CONTEXT` bytes of each window."""
    tokens = windows.long()
    logits = model(tokens[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def write(model: nn.Module, prompt: Tensor, length: int) -> str:
    """Return what the model writes after `prompt`, as printable ASCII."""
    generator = torch.Generator().manual_seed(0)
    tokens = prompt.long()
    for _ in range(length):
        odds = (model(tokens[None, -CONTEXT:])[0, -1] / 0.7).softmax(-1).cpu()
        tokens = torch.cat([tokens, torch.multinomial(odds, 1, generator=generator).to(tokens)])
    return "".join(chr(b) if b == 10 or 32 <= b < 127 else "?" for b in tokens[-length:].tolist())
