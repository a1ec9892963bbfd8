"""Train a small diffusion model to draw rectangles, under DDP or FSDP.

    torchrun --standalone --nproc-per-node 2 examples/diffusion.py --out run

It makes its own data. The augmentation, the noise and the dropout are all random, and still it ends
with the same weights on one to four ranks, through any stop. SIGTERM saves and stops, and the same
command resumes. The moving average of the weights ends up in `run/average.pt`.
"""

import argparse
import sys
from pathlib import Path

import torch
from torch import Tensor, nn

from runtime_manager import DistributedRuntime

SIDE, WIDTH, LEVELS = 8, 256, 100


class Rectangles(torch.utils.data.Dataset):
    """Pictures of 1 on -1, which are transposed at random."""

    def __init__(self, count: int) -> None:
        starts = torch.randint(SIDE - 2, (count, 2, 1))
        stops = starts + torch.randint(2, SIDE, (count, 2, 1))
        rows, columns = ((starts <= torch.arange(SIDE)) & (torch.arange(SIDE) < stops)).unbind(1)
        self.pictures = 2.0 * (rows[:, :, None] & columns[:, None, :]) - 1

    def __len__(self) -> int:
        return len(self.pictures)

    def __getitem__(self, index: int) -> Tensor:
        picture = self.pictures[index]
        return (picture.T if torch.rand(()) < 0.5 else picture).flatten()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.SiLU(), nn.Dropout(0.1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


class Denoiser(nn.Module):
    """Guesses the picture from a noisy one and its level of noise."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.level = nn.Linear(SIDE**2, WIDTH), nn.Embedding(LEVELS, WIDTH)
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.head = nn.Linear(WIDTH, SIDE**2)

    def forward(self, noisy: Tensor, levels: Tensor) -> Tensor:
        return self.head(self.blocks(self.stem(noisy) + 0.1 * self.level(levels))).tanh()


def add_noise(pictures: Tensor, levels: Tensor) -> Tensor:
    angles = (levels[:, None] + 1) / LEVELS * torch.pi / 2
    return angles.cos() * pictures + angles.sin() * torch.randn_like(pictures)


def mean_loss(model: nn.Module, pictures: Tensor) -> Tensor:
    levels = torch.randint(LEVELS, (len(pictures),), device=pictures.device)
    return (model(add_noise(pictures, levels), levels) - pictures).square().mean()


@torch.no_grad()
def draw(model: nn.Module, count: int) -> str:
    """Pictures side by side, each from pure noise, which is taken away and added ever less."""
    pictures = torch.zeros(count, SIDE**2)
    for level in reversed(range(LEVELS)):
        levels = torch.full((count,), level)
        pictures = model(add_noise(pictures, levels), levels)
    rows = pictures.view(count, SIDE, SIDE).transpose(0, 1).tolist()
    return "\n".join("  ".join("".join(".#"[v > 0] for v in each) for each in row) for row in rows)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a directory that all ranks see")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--fsdp", action="store_true")
    return parser.parse_args()


def main(options: argparse.Namespace) -> int:
    torch.set_default_dtype(getattr(torch, options.dtype))
    with DistributedRuntime(seed=0, stop_signals=["SIGTERM"]) as manager:
        loader = manager.data_loader(Rectangles(1000), 128, micro_batch_size=32, shuffle=True)
        model, average = Denoiser(), Denoiser().requires_grad_(False)
        average.load_state_dict(model.state_dict())
        if options.fsdp:  # Sharded alike, so that each rank averages its own shards.
            model, average = (manager.wrap_fsdp(each, blocks=[Block]) for each in (model, average))
        else:
            model = manager.wrap_ddp(manager.place_module(model))
            average = manager.place_module(average)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        state = {"model": model, "average": average, "optimizer": optimizer, "loader": loader}
        manager.load_checkpoint(options.out, state, missing_ok=True)

        for share in loader.steps(options.steps):
            total = 0.0
            for pictures, scale in manager.accumulate(model, share, weight="samples"):
                loss = mean_loss(model, manager.to_device(pictures)) * scale
                loss.backward()
                total += loss.item()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                for old, new in zip(average.parameters(), model.parameters(), strict=True):
                    old.lerp_(new, 0.02)

            stopping = manager.should_stop()
            if stopping or loader.step % 100 == 0 or loader.step == options.steps:
                manager.print(f"step {loader.step}: loss {manager.all_reduce(total, 'mean'):.4f}")
                manager.save_checkpoint(options.out, state, keep=1)
            if stopping:
                return 1  # A launcher would take 0 to mean that training is done.

        if weights := manager.full_state_dict(average):  # Only the main rank gets them.
            torch.save(weights, options.out / "average.pt")
            (finished := Denoiser().eval()).load_state_dict(weights)
            print(draw(finished, 8))
    return 0


if __name__ == "__main__":
    sys.exit(main(parse()))
