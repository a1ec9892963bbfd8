"""Fine-tune distilgpt2 on the paragraphs of a text file, under DDP or FSDP.

    pip install transformers peft
    torchrun --standalone --nproc-per-node 2 examples/finetune_gpt2.py --out run --fsdp

SIGTERM saves and stops. The same command then resumes, on any number of ranks and with either
wrapper. The finished model is in `run/model`, for `from_pretrained`. With `--lora`, that holds only
an adapter.
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from huggingface_hub import snapshot_download
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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
    parser.add_argument("--lora", action="store_true", help="train only a low-rank adapter")
    parser.add_argument("--bf16", action="store_const", const="bf16", help="compute in bfloat16")
    return parser.parse_args(argv)


def load_dataset(options: argparse.Namespace) -> list[torch.Tensor]:
    text = options.text.read_text("utf-8-sig") if options.text else "\n\n".join(topics.values())
    paragraphs = [each for each in text.split("\n\n") if each.strip()][: options.paragraphs]
    tokens = AutoTokenizer.from_pretrained(options.model)(
        paragraphs, truncation=True, max_length=64
    )
    return [torch.tensor(ids) for ids in tokens["input_ids"]]


def download(name: str) -> str:
    files = ["config.json", "generation_config.json", "model*.safetensors*"]
    return name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files)


def build_model(options: argparse.Namespace) -> torch.nn.Module:
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), options.dropout)
    config = AutoConfig.from_pretrained(options.model, **dropout)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, options.dtype))
    if options.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return model.train()


def init_adapter(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "reset_lora_parameters"):
            layer.reset_lora_parameters("default", True)


def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Padding is at the end, where a causal model needs no mask for it."""
    return {"input_ids": pad_sequence(rows, True), "labels": pad_sequence(rows, True, IGNORED)}


def count_tokens(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """Those that the loss averages over. Nothing predicts a row's first token."""
    return (batch["labels"][:, 1:] != IGNORED).sum()


def mean_loss(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The model's own loss would round the logits to float32."""
    logits = model(batch["input_ids"], use_cache=False).logits[:, :-1]
    return cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


def main(options: argparse.Namespace) -> int:
    with DistributedRuntime(
        seed=0, stop_signals=["SIGTERM"], mixed_precision=options.bf16
    ) as manager:
        with manager.main_first():
            filling = {"weights": download(options.model), "init": init_adapter}
        with manager.empty_parameters():
            gpt2 = build_model(options)
        if options.fsdp:
            model = manager.wrap_fsdp(gpt2, blocks=["GPT2Block"], **filling)
        else:
            model = manager.wrap_ddp(manager.place_module(gpt2, **filling))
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
                return 1  # A launcher would take 0 to mean that training is done.

        manager.export_safetensors(options.out / "model", model)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        prompt = manager.to_device(tokenizer("A function is", return_tensors="pt"))
        (tokens,) = gpt2.eval().generate(**prompt, max_new_tokens=20, pad_token_id=0)
        manager.print("sample:", repr(tokenizer.decode(tokens)))
    return 0


if __name__ == "__main__":
    sys.exit(main(parse()))
