"""Pretrain a small language model on a folder of gzipped JSON lines, under DDP or FSDP.

    torchrun --standalone --nproc-per-node 2 examples/pretrain.py --data corpus --out run

Each line of `corpus/*.jsonl.gz` is an object with a "text". The files are filtered, turned into
bytes and packed as they are read. It ends with the same weights on one to four ranks, with any
number of workers, and through any stop. SIGTERM saves and stops, and the same command resumes.
"""

import argparse
import gzip
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from runtime_manager import DistributedRuntime, Shards

CONTEXT, WIDTH, END = 64, 64, 256  # The tokens are the 256 bytes, and the end of a document.


def is_long_enough(row: dict) -> bool:
    return len(row["text"]) >= 20


def tokenise(row: dict) -> dict:
    return {"tokens": [*row["text"].encode(), END]}


def pack(rows: Iterable[dict]) -> Iterator[Tensor]:
    """Each sample begins with the last one's final token. What is left of a shard is dropped."""
    held: list[int] = []
    for row in rows:
        held += row["tokens"]
        starts = range(0, len(held) - CONTEXT, CONTEXT)
        yield from (torch.tensor(held[start : start + CONTEXT + 1]) for start in starts)
        del held[: len(starts) * CONTEXT]


def read(path: Path) -> Iterator[Tensor]:
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        rows = (json.loads(line) for line in lines if line.strip())
        yield from pack(map(tokenise, filter(is_long_enough, rows)))


def shards_of(options: argparse.Namespace) -> Shards:
    paths = sorted(options.data.glob("*.jsonl.gz"))
    if not options.hugging_face:
        return Shards(paths, read, interleave=options.interleave)
    from datasets import load_dataset

    rows = load_dataset("json", data_files=list(map(str, paths)), split="train", streaming=True)
    return Shards(rows.filter(is_long_enough).map(tokenise), pack, interleave=options.interleave)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(END + 1, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END + 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of guessing each token from those before it."""
        x = self.tokens(tokens[:, :-1]) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device, x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), tokens[:, 1:].flatten())


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="a folder of *.jsonl.gz")
    parser.add_argument("--out", type=Path, required=True, help="a directory that all ranks see")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=0, help="for each rank")
    parser.add_argument("--interleave", type=int, help="how many files are open at once")
    parser.add_argument("--hugging-face", action="store_true", help="read through `datasets`")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--fsdp", action="store_true")
    return parser.parse_args()


def main(options: argparse.Namespace) -> int:
    torch.set_default_dtype(getattr(torch, options.dtype))
    with DistributedRuntime(seed=0, stop_signals=["SIGTERM"]) as manager:
        loader = manager.data_loader(
            shards_of(options), 16, micro_batch_size=4, shuffle=True, num_workers=options.workers
        )
        if options.fsdp:
            model = manager.wrap_fsdp(LanguageModel(), blocks=[nn.TransformerEncoderLayer])
        else:
            model = manager.wrap_ddp(manager.place_module(LanguageModel()))
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        manager.load_checkpoint(options.out, state, missing_ok=True)

        for share in loader.steps(options.steps):
            total = 0.0
            for tokens, scale in manager.accumulate(model, share, weight="samples"):
                loss = model(manager.to_device(tokens)) * scale
                loss.backward()
                total += loss.item()
            optimizer.step()
            optimizer.zero_grad()

            stopping = manager.should_stop()
            if stopping or loader.step % 100 == 0 or loader.step == options.steps:
                manager.print(f"step {loader.step}: loss {manager.all_reduce(total, 'mean'):.4f}")
                manager.save_checkpoint(options.out, state, keep=1)
            if stopping:
                return 1  # A launcher would take 0 to mean that training is done.

        if weights := manager.full_state_dict(model):  # Only the main rank gets them.
            torch.save(weights, options.out / "model.pt")
    return 0


if __name__ == "__main__":
    sys.exit(main(parse()))
