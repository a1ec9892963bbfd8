"""Train a byte-level transformer. One rank or many run these same lines, to the same result."""

from __future__ import annotations

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from runtime_manager.demo import checkpoint
from runtime_manager.demo.inputs import BATCH, CONTEXT, LEARNING_RATE, SEED, WARMUP_STEPS
from runtime_manager.demo.model import ByteTransformer, summed_loss, write
from runtime_manager.runtime import DistributedRuntime

SAVE_EVERY = 100


def train(manager: DistributedRuntime, text: bytes, steps: int, out: Path | None) -> None:
    """Train up to step `steps`, resuming from `out`. A stop request saves there and returns."""
    text = manager.broadcast(text)  # Another host's file, or Python, may hold other words.
    training, held_out = split(text)

    # Only the main rank allocates and initialises. The others receive its weights, still tied.
    manager.seed_everything(SEED)
    with torch.device("cpu" if manager.is_main else "meta"):
        model = ByteTransformer()
    manager.place_module(model)
    ddp = manager.wrap_ddp(model)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)

    step = 0
    run = checkpoint.identify(text)
    if out and (saved := manager.run_on_main(checkpoint.load, out, run, steps)):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
        manager.print(f"resuming from step {step}", file=sys.stderr)

    # DDP lays its gradients out anew after the first backward, which changes how sums round.
    # Getting that over with now is what makes a resumed run match an unbroken one bit for bit.
    summed_loss(ddp, manager.to_device(training[:1])).backward()

    stopping = False
    with tqdm(
        desc="training", total=steps, initial=step, mininterval=1, disable=not manager.is_main
    ) as progress:
        while step < steps and not stopping:
            loss = train_step(manager, ddp, optimizer, training, step)
            step += 1
            progress.set_postfix_str(f"loss={manager.all_reduce(loss.item()):.3f}", refresh=False)
            progress.update()

            stopping = manager.should_stop()  # The same answer on all ranks, whichever was told.
            if out and (stopping or step == steps or step % SAVE_EVERY == 0):
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(manager, out, {"run": run, "step": step, **state})

    if step < steps:
        then = f"saved in {out}; the same command resumes" if out else "without --out, not saved"
        manager.print(f"stopped at step {step} of {steps}: {then}", file=sys.stderr)
        return

    val_loss = evaluate(manager, model, held_out)
    if manager.is_main:
        print(write(model, manager.to_device(held_out[0]), 200), end="\n\n")
        print(f"val_loss={val_loss:.10f}", flush=True)


def save(manager: DistributedRuntime, out: Path, state: dict[str, object]) -> None:
    """Write the main rank's `state`. All ranks call it."""
    # On a GPU, a collective that a peer's death cut short raises nothing, and leaves garbage. So
    # copy to the CPU, which waits for the GPU, and write only if every rank is still there.
    data = checkpoint.serialize(state) if manager.is_main else b""
    manager.barrier()
    if manager.is_main:
        checkpoint.save(out, data)


def split(text: bytes) -> tuple[Tensor, Tensor]:
    """Return windows of `CONTEXT + 1` bytes: at every offset to train, end to end to evaluate."""
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    held = min(len(data) // 10, 2048 * CONTEXT)
    return data[:-held].unfold(0, CONTEXT + 1, 1), data[-held:].unfold(0, CONTEXT + 1, CONTEXT)


def train_step(
    manager: DistributedRuntime,
    ddp: nn.Module,
    optimizer: torch.optim.Optimizer,
    windows: Tensor,
    step: int,
) -> Tensor:
    """Take one step, and return this rank's part of the batch's mean loss."""
    # The batch depends on the step alone, so on neither the rank count nor a restart.
    batch = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
    share = manager.to_device(windows[manager.shard(batch)])

    # Shares may be uneven, so each is weighed against the whole batch. DDP then takes the mean
    # over ranks where we want the sum, which the factor undoes.
    loss = summed_loss(ddp, share) / (BATCH * CONTEXT)
    optimizer.zero_grad()
    (loss * manager.world_size).backward()

    optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, (step + 1) / WARMUP_STEPS)
    optimizer.step()
    return loss.detach()


@torch.no_grad()
def evaluate(manager: DistributedRuntime, model: nn.Module, windows: Tensor) -> float:
    """Return nats a byte, counting each window once. Shares are uneven, so this is without DDP."""
    batches = manager.shard(windows).split(64)
    nats = sum(summed_loss(model, manager.to_device(batch)).item() for batch in batches)
    return float(manager.all_reduce(nats)) / (len(windows) * CONTEXT)
