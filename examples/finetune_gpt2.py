"""Fine-tune distilgpt2 on the paragraphs of a text file, under DDP or FSDP.

    pip install transformers
    torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py --out run --fsdp

SIGTERM saves and stops. The same command then resumes, on any number of ranks and with either
wrapper. The finished model is in `run/model`, for `from_pretrained`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from runtime_manager import DistributedRuntime

IGNORED = -100  # A label that the loss leaves out.


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="a directory that all ranks see")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="in UTF-8 (default: Python's language reference)")
    parser.add_argument("--paragraphs", type=int, default=480, help="how many of them to use")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=24, help="over all ranks together")
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--fsdp", action="store_true")
    return parser.parse_args(argv)


def load_dataset(options: argparse.Namespace) -> list[torch.Tensor]:
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(topics.values())
    paragraphs = [each for each in text.split("\n\n") if each.strip()][: options.paragraphs]
    tokens = AutoTokenizer.from_pretrained(options.model)(
        paragraphs, truncation=True, max_length=64
    )
    return [torch.tensor(ids) for ids in tokens["input_ids"]]


def load_model(options: argparse.Namespace) -> torch.nn.Module:
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), options.dropout)
    model = AutoModelForCausalLM.from_pretrained(options.model, use_cache=False, **dropout)
    return model.to(getattr(torch, options.dtype)).train()


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Padding is at the end, where a causal model needs no mask for it."""
    return {"input_ids": pad_sequence(rows, True), "labels": pad_sequence(rows, True, IGNORED)}


def count_tokens(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Those that the loss averages over. Nothing predicts a row's first token."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def mean_loss(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The model's own loss would round the logits to float32."""
    logits = model(batch["input_ids"]).logits[:, :-1]
    return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def main(options: argparse.Namespace) -> None:
    with DistributedRuntime(seed=0, stop_signals=["SIGTERM"]) as manager:
        gpt2 = load_model(options)
        if options.fsdp:
            model = manager.wrap_fsdp(gpt2, blocks=["GPT2Block"])
        else:
            model = manager.wrap_ddp(manager.place_module(gpt2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
        loader = manager.data_loader(
            load_dataset(options),
            options.batch_size,
            micro_batch_size=options.micro_batch_size,
            shuffle=True,
            collate_fn=collate,
        )
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        manager.load_checkpoint(options.out, state, missing_ok=True)

        for share in loader.steps(options.epochs * len(loader)):
            total = 0.0
            batches = manager.accumulate(model, manager.to_device(share), weight=count_tokens)
            for batch, scale in batches:
                loss = mean_loss(model, batch) * scale
                loss.backward()
                total += loss.item()
            manager.clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            manager.print(f"step {loader.step}: loss {manager.all_reduce(total, 'mean'):.4f}")

            if (stopping := manager.should_stop()) or loader.step % 100 == 0:
                manager.save_checkpoint(options.out, state, keep=2)
            if stopping:
                return

        if weights := manager.full_state_dict(model):  # Only the main rank gets them.
            gpt2.save_pretrained(options.out / "model", state_dict=weights)


if __name__ == "__main__":
    main(parse())
