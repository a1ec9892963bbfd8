"""One checkpoint file, which is always whole."""

from __future__ import annotations

import hashlib
import io
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from runtime_manager.demo import inputs
from runtime_manager.demo.inputs import DemoError

NAME = "checkpoint.pt"


def identify(text: bytes) -> dict[str, object]:
    """Return all that a run must share with the one it resumes. The step count is not part."""
    settings = {name: value for name, value in vars(inputs).items() if name.isupper()}
    return {"text": hashlib.sha256(text).hexdigest(), "settings": settings}


def serialize(state: dict[str, Any]) -> bytes:
    """Return the checkpoint's bytes, in the CPU's memory."""
    torch.save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def save(out: Path, data: bytes) -> None:
    """Write beside the checkpoint, then rename: a kill at any moment leaves the old or the new."""
    partial = out / f".{NAME}.{os.getpid()}.partial"
    try:
        for stale in out.glob(f".{NAME}.*.partial"):
            stale.unlink()
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(out / NAME)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise DemoError(f"cannot save to --out {out}: {error}") from None


def load(out: Path, run: dict[str, object], steps: int) -> dict[str, Any] | None:
    """Return the state to resume from, if any. Refuse an `out` that this run cannot use."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise DemoError(f"--out {out} must be a writable directory: {error.strerror}") from None
    path = out / NAME
    if not path.exists():
        return None
    fix = "delete it or choose another --out"
    try:
        state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        differing = [name for name in run if state["run"][name] != run[name]]
        done = state["step"]
    except Exception:
        raise DemoError(f"{path} is damaged, or is no checkpoint of this demo; {fix}") from None
    if differing:
        raise DemoError(f"{path} was trained with different {' and '.join(differing)}; {fix}")
    if done > steps:
        raise DemoError(f"{path} is at step {done}, past --steps {steps}; {fix}")
    return state
