"""Environment variables: reading a value as people write it, and setting some for a block."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# The terminal of the process that called `launch`, whose ranks have no standard input.
CALLERS_TERMINAL = "_RUNTIME_MANAGER_TERMINAL"


def clean(text: str) -> str:
    """Drop spaces, and the quotes that `docker --env-file` leaves in a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] in "\"'" else text


@contextmanager
def variables(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables for a block; None removes one. What the user changes meanwhile is kept."""
    before = {name: os.environ.get(name) for name in changes}
    _assign(changes)
    try:
        yield
    finally:
        _assign({name: before[name] for name in changes if os.environ.get(name) == changes[name]})


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
