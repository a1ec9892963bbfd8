"""The `demo` command. It imports torch late, so that a mistyped name fails at once."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_manager.cli.ranks import run_on_ranks
from runtime_manager.demo.inputs import read_text

if TYPE_CHECKING:
    from runtime_manager.runtime import DistributedRuntime

_SIGNALS = [name for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_CONFIG = {"precision": "fp32", "stop_signals": _SIGNALS}


def run_demo(nproc: int | None, path: Path | None, steps: int, out: Path | None) -> None:
    text = read_text(path)
    if out:
        from runtime_manager.demo import checkpoint

        checkpoint.load(out, checkpoint.identify(text), steps)  # Refuse it before any rank starts.
    run_on_ranks(_train, text, steps, out, nproc=nproc, defaults=_CONFIG)


def _train(manager: DistributedRuntime, text: bytes, steps: int, out: Path | None) -> None:
    from runtime_manager.demo.train import train

    train(manager, text, steps, out)
