"""Resuming from `--out`, and refusing one that belongs to another run."""

from __future__ import annotations

import hashlib
import io
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime_manager.demo import inputs
from runtime_manager.demo.inputs import DemoError

if TYPE_CHECKING:
    from runtime_manager.runtime import DistributedRuntime

SINGLE_FILE = "checkpoint.pt"  # The demo's first format, which it reads and no longer writes.
_FIX = "delete it or choose another --out"


def identify(text: bytes) -> dict[str, object]:
    """Return all that a run must share with the one it resumes. The step count is not part."""
    settings = {name: value for name, value in vars(inputs).items() if name.isupper()}
    return {"text": hashlib.sha256(text).hexdigest(), "settings": settings}


def require_writable(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise DemoError(f"--out {out} must be a writable directory: {error.strerror}") from None


def resume(manager: DistributedRuntime, out: Path, state: dict[str, Any], steps: int) -> None:
    """Load what `out` holds into `state`, if it holds anything."""
    run = state["run"]
    is_single = (path := out / SINGLE_FILE).exists() and not any(
        out.glob("checkpoint_*/manifest.json")
    )
    if manager.broadcast(is_single):
        _load_single_file(path, manager.run_on_main(path.read_bytes), state)
    else:
        manager.load_checkpoint(out, state, missing_ok=True)
    if differing := [name for name in run if state["run"][name] != run[name]]:
        raise DemoError(f"{out} was trained with different {' and '.join(differing)}; {_FIX}")
    if state["step"] > steps:
        raise DemoError(f"{out} is at step {state['step']}, past --steps {steps}; {_FIX}")


def _load_single_file(path: Path, data: bytes, state: dict[str, Any]) -> None:
    """It has no position in the data, since its batches were drawn with replacement."""
    import torch

    try:
        saved = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        state.update(run=saved["run"], step=saved["step"])
        for name in ("model", "optimizer"):
            state[name].load_state_dict(saved[name])
    except Exception:
        raise DemoError(f"{path} is damaged, or is no checkpoint of this demo; {_FIX}") from None
