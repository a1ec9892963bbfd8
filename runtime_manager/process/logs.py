"""Logging with several ranks."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from runtime_manager.compat.cpython import disabled_log_level
from runtime_manager.errors import ConfigError


class RankFilter(logging.Filter):
    """Gives each record the present `rank` of `identity`, the runtime."""

    def __init__(self, identity: Any) -> None:
        super().__init__()
        self._identity = identity

    def filter(self, record: logging.LogRecord) -> bool:
        try:
            record.rank = self._identity.rank
        except ConfigError:  # That very error may be what is being logged.
            record.rank = "?"
        return True


@contextlib.contextmanager
def warnings_only() -> Iterator[None]:
    """Drop every record below WARNING, for a block."""
    root = logging.getLogger()
    level, disabled = root.level, disabled_log_level()
    root.setLevel(max(level, logging.WARNING))
    logging.disable(max(disabled, logging.WARNING - 1))  # For loggers with a level of their own.
    try:
        yield
    finally:
        logging.disable(disabled)
        root.setLevel(level)
