"""What the checks add to a training step.

python -m benchmarks.step [--rounds 60] [--against COMMIT]
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn

from benchmarks import release
from benchmarks.timing import duration, table
from runtime_manager import DistributedRuntime, launch
from runtime_manager.compat import torch_fsdp
from runtime_manager.compat.torch_autograd import EagerHook
from runtime_manager.step import ddp, fsdp, models, passes
from runtime_manager.step.reducer import Reducer

WIDTH, LAYERS, SAMPLES, TOKENS = 256, 6, 4, 32  # A small batch, beside which the checks count most.
STEPS = 7  # In a turn. The replicas are compared once in so many.

# These run only with the checks on. The other hooks give right results, and always run.
CHECKS = [(ddp.DdpModel, "before_step"), (fsdp.FsdpModel, "before_step")]
CHECKS += [(models.WrappedModel, "after_step"), (ddp.DdpModel, "after_averaging")]
CHECKS += [(ddp.DdpModel, "before_pass")]
CHECKS += [(passes.Unit, "_announce"), (passes.Passes, "end_pass")]
ALL_HOOKS = [(EagerHook, "__call__"), (Reducer, "_after_backward"), (passes.Passes, "end_pass")]
ALL_HOOKS += [(passes.Unit, name) for name in torch_fsdp._EVENTS.values()]


def stepper(manager: Any, kind: str) -> Callable[[], None]:
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, LAYERS)
    if kind == "DDP":
        model = manager.wrap_ddp(model)
    else:
        model = manager.wrap_fsdp(model, blocks=[nn.TransformerEncoderLayer])
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(SAMPLES, TOKENS, WIDTH)

    def steps(count: int = STEPS) -> None:
        for _ in range(count):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    steps(2)  # DDP lays out its buckets anew after the first.
    return steps


def time_in(manager: DistributedRuntime, kind: str, hooks: list[tuple[Any, str]]) -> str:
    """The share of a step that these functions take, which noise does not hide.

    Each call counts with the quicker rank's time, since the other has also waited for that rank.
    """
    calls: list[float] = []
    depth = 0

    def timed(function: Any) -> Any:
        def call(*args: Any) -> Any:
            nonlocal depth
            depth, began = depth + 1, time.perf_counter()
            result = function(*args)
            depth -= 1
            if not depth:
                calls.append(time.perf_counter() - began)
            return result

        return call

    with contextlib.ExitStack() as patches:
        for owner, name in hooks:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        steps = stepper(manager, kind)
        calls.clear()
        began = time.perf_counter()
        for _ in range(10):
            steps()
        total = time.perf_counter() - began
    return f"{manager.all_reduce(torch.tensor(calls), 'min').sum() / total:.2%}"


def compare(manager: DistributedRuntime, folder: str, checked: bool, kind: str, rounds: int) -> Any:
    def timed(steps: Callable[[], None]) -> float:
        manager.barrier()
        began = time.perf_counter()
        steps()
        return float(manager.all_reduce(time.perf_counter() - began, "max")) / STEPS

    shares = [time_in(manager, kind, hooks) for hooks in (CHECKS, ALL_HOOKS)]
    ours, others = [], []
    gc.collect()
    gc.freeze()
    with release.runtime(folder, device="cpu", check_collectives=checked) as other:
        for number in range(rounds):
            # Where a model lies in memory changes its speed, so each round has new ones.
            order = [(ours, manager), (others, other)][:: -1 if number // 2 % 2 else 1]
            turns = [(times, stepper(runtime, kind)) for times, runtime in order]
            for times, steps in turns[:: -1 if number % 2 else 1]:
                times.append(timed(steps))
            del turns, steps
            gc.collect()
    added = sorted(mine / theirs - 1 for mine, theirs in zip(ours, others, strict=True))
    reach = math.ceil(math.sqrt(rounds))  # The median lies between these with a chance of 95%.
    low, high = added[max(0, rounds // 2 - reach)], added[min(rounds - 1, rounds // 2 + reach)]
    spread = f"{low:+.1%} to {high:+.1%}"
    return [
        kind,
        duration(statistics.median(others)),
        f"{statistics.median(added):+.1%}",
        spread,
        *shares,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--against", help="a commit to compare with, in place of no checks")
    args = parser.parse_args()
    with release.checked_out(args.against or release.INSTALLED) as folder:
        rows = [
            launch(
                compare,
                folder,
                bool(args.against),
                kind,
                args.rounds,
                nproc=2,
                config={"device": "cpu"},
            )[0]
            for kind in ("DDP", "FSDP")
        ]
    header = [
        "Wrapper",
        f"A step of {args.against or 'no checks'}",
        "Ours adds",
        "95% interval",
        "In the checks",
        "In all hooks",
    ]
    table("A transformer's step, on two ranks", header, rows)


if __name__ == "__main__":
    main()
