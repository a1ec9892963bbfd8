"""The `demo` command. It imports torch late, so that a mistyped name fails at once."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import TYPE_CHECKING

from runtime_manager.cli.ranks import run_on_ranks
from runtime_manager.demo.checkpoint import require_writable
from runtime_manager.demo.inputs import DemoError, read_text
from runtime_manager.errors import CheckpointError

if TYPE_CHECKING:
    from runtime_manager.runtime import DistributedRuntime

_SIGNALS = [name for name in ("SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_CONFIG = {"precision": "fp32", "stop_signals": _SIGNALS}


def run_demo(nproc: int | None, path: Path | None, steps: int, out: Path | None) -> None:
    text = read_text(path)
    if out:
        require_writable(out)
    if refusal := run_on_ranks(_train, text, steps, out, nproc=nproc, defaults=_CONFIG):
        raise DemoError(refusal)


def _train(manager: DistributedRuntime, text: bytes, steps: int, out: Path | None) -> str:
    """Return what is wrong with `out`, if anything. All ranks find that, so none has failed."""
    from runtime_manager.demo.train import train

    try:
        train(manager, text, steps, out)
    except (CheckpointError, DemoError) as error:
        return " ".join(str(error).split())
    return ""
