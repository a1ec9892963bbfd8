"""Train a byte-level transformer. One to four ranks run these lines to the same result."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from runtime_manager.demo import checkpoint
from runtime_manager.demo.inputs import BATCH, CONTEXT, LEARNING_RATE, SEED, WARMUP_STEPS
from runtime_manager.demo.model import ByteTransformer, mean_loss, write
from runtime_manager.runtime import DistributedRuntime

SAVE_EVERY = 100
MICRO_BATCH = BATCH // 4


def train(manager: DistributedRuntime, text: bytes, steps: int, out: Path | None) -> None:
    """Train up to step `steps`, resuming from `out`. A stop request saves there and returns."""
    text = manager.broadcast(text)  # Another host's file, or Python, may hold other words.
    training, held_out = split(text)
    manager.seed_everything(SEED)
    loader = manager.data_loader(training, BATCH, micro_batch_size=MICRO_BATCH, shuffle=True)

    # Only the main rank allocates and initialises. The others receive its weights, still tied.
    with torch.device("cpu" if manager.is_main else "meta"):
        model = ByteTransformer()
    ddp = manager.wrap_ddp(manager.place_module(model))
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    state: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    state["run"] = checkpoint.identify(text)
    if out:
        checkpoint.resume(manager, out, state, steps)
    if step := state["step"]:
        manager.print(f"resuming from step {step}", file=sys.stderr)

    # DDP lays its gradients out anew after the first backward, which changes how sums round.
    # Getting that over with now is what makes a resumed run match an unbroken one bit for bit.
    mean_loss(ddp, manager.to_device(training[:1])).backward()

    shares = loader.steps(loader.step + steps - step)  # A `checkpoint.pt` has no loader's state.
    with tqdm(
        desc="training", total=steps, initial=step, mininterval=1, disable=not manager.is_main
    ) as progress:
        for share in shares:
            loss = train_step(manager, ddp, optimizer, share, step)
            state["step"] = step = step + 1
            progress.set_postfix_str(f"loss={loss:.3f}", refresh=False)
            progress.update()

            stopping = manager.should_stop()  # The same answer on all ranks, whichever was told.
            if out and (stopping or step == steps or step % SAVE_EVERY == 0):
                manager.save_checkpoint(out, state, keep=1, blocking=False)
            if stopping:
                break

    if out:
        manager.wait_for_checkpoint()
    if step < steps:
        then = f"saved in {out}; the same command resumes" if out else "without --out, not saved"
        manager.print(f"stopped at step {step} of {steps}: {then}", file=sys.stderr)
        return

    val_loss = evaluate(manager, model.eval(), held_out)
    if manager.is_main:
        print(write(model, manager.to_device(held_out[0]), 200), end="\n\n")
        print(f"val_loss={val_loss:.10f}", flush=True)


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Return windows of `CONTEXT + 1` bytes: at every offset to train, end to end to evaluate."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    held = min(len(data) // 10, 2048 * CONTEXT)
    return data[:-held].unfold(0, CONTEXT + 1, 1), data[-held:].unfold(0, CONTEXT + 1, CONTEXT)


def train_step(
    manager: DistributedRuntime,
    ddp: nn.Module,
    optimizer: torch.optim.Optimizer,
    share: list[Tensor],
    step: int,
) -> float:
    """Take one step on this rank's share of a batch, and return the whole batch's mean loss."""
    optimizer.zero_grad()
    total = 0.0
    for windows, scale in manager.accumulate(ddp, share, weight=len):
        loss = mean_loss(ddp, manager.to_device(windows)) * scale
        loss.backward()
        total += loss.item()
    optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / WARMUP_STEPS)
    optimizer.step()
    return float(manager.all_reduce(total, "mean"))


@torch.no_grad()
def evaluate(manager: DistributedRuntime, model: nn.Module, windows: Tensor) -> float:
    """Return nats a byte, counting each window once. Shares are uneven, so this is without DDP."""
    batches = filter(len, manager.shard(windows).split(64))
    nats = sum(len(batch) * mean_loss(model, manager.to_device(batch)).item() for batch in batches)
    return float(manager.all_reduce(nats)) / len(windows)
