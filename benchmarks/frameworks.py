"""What happens here, in Accelerate and in Lightning Fabric, when each is tried on CPU ranks.

python -m benchmarks.frameworks

It needs `pip install accelerate lightning-fabric`. A cell shows the library's plain way, and then
one option after another until the job is done.
"""

from __future__ import annotations

import os
import re
import resource
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from benchmarks import libraries
from benchmarks.libraries import Library, Part, mean_loss
from benchmarks.timing import table
from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES
from runtime_manager.spawn.outcome import Outcome
from tests.ranks import RankServer

LIBRARIES = (libraries.Ours, libraries.WithAccelerate, libraries.WithFabric)
PACKAGES = ("runtime-manager", "accelerate", "lightning-fabric", "torch")
RANKS, ODD_RANK, SAMPLES = 3, 1, 101
TIMEOUT, DEADLINE = 5.0, 30.0
ROUNDING = 1e-5  # The relative distance that float32 sums in another order stay within.
TOKENS = ((3, 20), (12, 5), (30, 7))  # In each batch of each rank.

Verdict = tuple[bool, str]  # Whether the job was done, and what was seen.
Problem = Callable[[], tuple[nn.Module, Any]]


@dataclass(frozen=True)
class Trial:
    server: RankServer
    library: type[Library]
    option: str
    timeout: float = DEADLINE

    def run(
        self, work: Callable[..., object], *args: object, nproc: int = RANKS, frozen: bool = False
    ) -> list[Outcome]:
        """Run `work(library, *args)` on new ranks, and end them all."""
        # The store is outside the ranks, as under torchrun. Their own would listen on any address.
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        store = dist.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        env = {
            "MASTER_PORT": str(store.port),
            "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        call = (self.library, self.option, self.timeout, work, *args)
        with self.server.start(on_rank, *call, nproc=nproc, env=env, quick_exit=True) as job:
            awaited = [each for r, each in enumerate(job.ranks) if not frozen or r != ODD_RANK]
            job.wait_until(
                lambda: all(each.left_function or not each.alive for each in awaited), DEADLINE
            )
            return job.finish()

    def result(self, work: Callable[..., object], *args: object, nproc: int = RANKS) -> Any:
        """Rank 0's result, of work that should not fail: a mistake of ours must not fill a cell."""
        outcomes = self.run(work, *args, nproc=nproc)
        for outcome in outcomes:
            if not outcome.returned:
                raise outcome.error or RuntimeError(outcome.headline())
        return outcomes[0].value


def on_rank(
    library: type[Library], option: str, timeout: float, work: Callable[..., object], *args: object
) -> object:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # gloo aborts in some cells.
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with ExitStack() as stack:
        started = library(option, timeout, stack)
        started.barrier()
        began = time.monotonic()
        try:
            return work(started, *args)
        except Exception as error:
            vars(error)["seconds"] = time.monotonic() - began
            raise


def breakdown(outcomes: Sequence[Outcome]) -> str:
    """How the job ended, if not by returning on all ranks."""
    errors = [each.error for each in outcomes if each.error]
    for error in errors:
        if "seconds" not in vars(error):
            raise error  # At start-up, so it says nothing about the row.
    if any(each.unfinished and not each.left_function for each in outcomes):
        return f"hangs for over {DEADLINE:g} s"
    for each in outcomes:
        if not each.left_function and (each.exit_code or 0) < 0:
            return f"a rank dies of {signal.Signals(-(each.exit_code or 0)).name}"
    return f"error after {max(vars(e)['seconds'] for e in errors):.1f} s" if errors else ""


def other_shape(library: Library) -> object:
    return library.reduce(torch.ones(8 if library.rank == ODD_RANK else 4), "sum")


def other_op(library: Library) -> object:
    return library.reduce(torch.ones(4), "max" if library.rank == ODD_RANK else "sum")


def skip(library: Library) -> None:
    if library.rank != ODD_RANK:
        library.reduce(torch.ones(4), "sum")
    library.barrier()


def freeze(library: Library) -> object:
    if library.rank == ODD_RANK:
        time.sleep(0.1)  # So that its last message of the barrier is out.
        os.kill(os.getpid(), signal.SIGSTOP)
    return library.reduce(torch.ones(4), "sum")


def skip_a_step(library: Library) -> object:
    """Returns how far the ranks' weights are apart."""
    plain, data = problem()
    model, optimizer = library.wrap_both(plain, torch.optim.SGD(plain.parameters(), lr=0.05))
    for step in range(20):
        library.backward(mean_loss(model, data))
        if step or library.rank != ODD_RANK:
            optimizer.step()
        optimizer.zero_grad()
    own = parameters_to_vector(plain.parameters()).detach()
    return (library.reduce(own.clone(), "sum") / library.size - own).norm()


def fault(work: Callable[[Library], object], trial: Trial) -> Verdict:
    outcomes = replace(trial, timeout=TIMEOUT).run(work, frozen=work is freeze)
    others = [each for each in outcomes if each.rank != ODD_RANK]
    if not (ending := breakdown(others if work is freeze else outcomes)):
        return False, f"no error, returns {outcomes[0].value.tolist()}"
    name = re.compile(rf"\b(ranks?|process) {ODD_RANK}\b", re.IGNORECASE)
    named = sum(bool(name.search(str(each.error))) for each in others)
    naming = f"named on {named} of {len(others)} peers" if named else "not named"
    return bool(named), f"{ending}, {naming}"


def uneven_gather(trial: Trial) -> Verdict:
    parts = [torch.arange(2.0 + rank) + 10 * rank for rank in range(RANKS)]
    outcomes = trial.run(lambda library: library.gather_uneven(parts[library.rank]))
    if ending := breakdown(outcomes):
        return False, ending
    right = all(each.value.equal(torch.cat(parts)) for each in outcomes)
    return right, "right" if right else "wrong values"


def problem() -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    return nn.Linear(8, 1), torch.randn(SAMPLES, 8)


def compare(found: Tensor, expected: Tensor) -> Verdict:
    distance = float((found - expected).norm() / expected.norm())
    same = distance < ROUNDING
    return same, f"same ({distance:.0e})" if same else f"{distance:.1%} off"


def evaluation(trial: Trial) -> Verdict:
    def evaluate(library: Library) -> Tensor:
        with torch.no_grad():
            return library.evaluate(*problem())

    model, data = problem()
    outputs = trial.result(evaluate)
    right = len(outputs) == SAMPLES and compare(outputs, model(data).detach())[0]
    return right, f"{len(outputs)} outputs{', in order' * right}"


def gradient(model: nn.Module) -> Tensor:
    return parameters_to_vector(p.grad for p in model.parameters() if p.grad is not None)


def accumulation(trial: Trial) -> Verdict:
    totals = [sum(counts) for counts in TOKENS]

    def accumulate(library: Library) -> Tensor:
        model, data = problem()
        own = data[: sum(totals)].split(totals)[library.rank]
        library.accumulate(model, own.split(TOKENS[library.rank]))
        return gradient(model)

    model, data = problem()
    mean_loss(model, data[: sum(totals)]).backward()
    return compare(trial.result(accumulate), gradient(model))


def streamed() -> tuple[nn.Module, Any]:
    model, data = problem()
    return model, libraries.Stream(data[:96])


def with_dropout() -> tuple[nn.Module, Any]:
    model, data = problem()
    return nn.Sequential(nn.Dropout(0.1), model), data


def train(library: Library, folder: Path, part: Part, make: Problem = problem) -> Tensor:
    model, data = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    library.train(model, optimizer, data, folder, part)
    return parameters_to_vector(model.parameters()).detach()


def resumption(trial: Trial, make: Problem = problem) -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "run")
        # Each library shuffles in its own way, so each is held to its own single process.
        alone = trial.result(train, folder, "whole", make, nproc=1)
        trial.result(train, folder, "start", make, nproc=2)
        return compare(trial.result(train, folder, "rest", make, nproc=3), alone)


def dropout(trial: Trial) -> Verdict:
    found, alone = (trial.result(train, None, "whole", with_dropout, nproc=n) for n in (RANKS, 1))
    return compare(found, alone)


def flipped_bit(trial: Trial) -> Verdict:
    with tempfile.TemporaryDirectory() as name:
        weights = trial.result(train, folder := Path(name, "run"), "start").numpy()[:8].tobytes()
        files = [each for each in folder.rglob("*") if each.is_file()]
        (file,) = (each for each in files if weights in each.read_bytes())
        damaged = weights[:3] + bytes([weights[3] ^ 0x80]) + weights[4:]
        file.write_bytes(file.read_bytes().replace(weights, damaged))
        ending = breakdown(trial.run(train, folder, "rest"))
    return bool(ending), ending or "no error"


def forward_dtype(library: Library) -> torch.dtype:
    (model, data), seen = problem(), []
    # The wrappers cast what they return to float32, so look at a layer inside.
    model.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    library.wrap(nn.Sequential(model))(data)
    dtype: torch.dtype = seen[0]
    return dtype


def mixed_precision(trial: Trial) -> Verdict:
    dtype = trial.result(forward_dtype, nproc=2)
    return dtype == torch.bfloat16, f"runs in {str(dtype).removeprefix('torch.')}"


CHECKS = ("", libraries.DEBUG, libraries.DETAIL)
ROWS: dict[str, tuple[Callable[[Trial], Verdict], tuple[str, ...]]] = {
    "One rank sums another shape": (partial(fault, other_shape), CHECKS),
    "One rank asks for max, the others for sum": (partial(fault, other_op), CHECKS),
    "One rank skips a sum, and goes on to a barrier": (partial(fault, skip), CHECKS),
    "One rank freezes": (partial(fault, freeze), CHECKS),
    "Gather uneven lengths": (uneven_gather, ("", libraries.OBJECTS, libraries.PADDED)),
    f"Evaluate {SAMPLES} samples": (evaluation, ("", libraries.TRIMMED)),
    "Accumulate uneven token counts: one process's gradient?": (
        accumulation,
        ("", libraries.WEIGHED),
    ),
    f"Stop on 2 ranks in an epoch of {SAMPLES}, resume on 3: one process's weights?": (
        resumption,
        ("", libraries.DROP_LAST),
    ),
    "The same, for an `IterableDataset` of 96 samples": (
        partial(resumption, make=streamed),
        ("", libraries.SPLIT),
    ),
    "Dropout: one process's weights?": (dropout, ("", libraries.DROP_LAST)),
    "One rank skips an optimizer step": (partial(fault, skip_a_step), CHECKS),
    "Load a checkpoint with one flipped bit": (flipped_bit, ("",)),
    "Mixed precision": (mixed_precision, (libraries.BF16,)),
}


def cell(
    server: RankServer,
    library: type[Library],
    attempt: Callable[[Trial], Verdict],
    options: Sequence[str],
) -> str:
    notes = []
    for option in options:
        if option and option not in library.options:
            continue
        done, seen = attempt(Trial(server, library, option))
        notes.append(f"with {option}: {seen}" if option else seen)
        if done:
            break
    return "; ".join(notes)


def main() -> None:
    print(", ".join(f"{package} {version(package)}" for package in PACKAGES))
    with RankServer((*RUNTIME_MODULES, *TRAINING_MODULES, libraries.__name__)) as server:
        table(
            f"{RANKS} CPU ranks, with a timeout of {TIMEOUT:g} s where one of them goes wrong",
            ["Case", *(library.name for library in LIBRARIES)],
            (
                [title, *(cell(server, library, *row) for library in LIBRARIES)]
                for title, row in ROWS.items()
            ),
        )


if __name__ == "__main__":
    main()
