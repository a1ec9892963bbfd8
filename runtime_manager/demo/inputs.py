"""What the demo trains on, and with which settings. Nothing here needs torch."""

from __future__ import annotations

from pathlib import Path

CONTEXT = 64  # Bytes that the model sees at once.
WIDTH = 64
HEADS = 4
LAYERS = 2
BATCH = 24  # Windows in a step, over all ranks together.
LEARNING_RATE = 5e-3
WARMUP_STEPS = 20
SEED = 0

_SHORTEST = 10 * (CONTEXT + 1)  # The tenth that is held out must fill a window.


class DemoError(Exception):
    """A problem with the user's files, which one line explains."""


def read_text(path: Path | None) -> bytes:
    """Return the file's bytes, or by default the language reference that ships with Python."""
    if path is None:
        try:
            from pydoc_data.topics import topics
        except ImportError:
            raise DemoError("this Python has no pydoc_data; pass --text FILE") from None
        return "\n".join(topics[name] for name in sorted(topics)).encode()
    try:
        text = path.read_bytes()
    except OSError as error:
        raise DemoError(f"cannot read --text {path}: {error.strerror}") from None
    if len(text) < _SHORTEST:
        size = f"too short: it has {len(text)} bytes" if text else "empty"
        raise DemoError(f"--text {path} is {size}; the demo needs at least {_SHORTEST} bytes")
    return text
