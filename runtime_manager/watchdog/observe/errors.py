"""Keeping an error in the watchdog from failing the job that it watches."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

logger = logging.getLogger("runtime_manager")

_logged: set[type[Exception]] = set()


@contextlib.contextmanager
def harmless() -> Iterator[None]:
    """Swallow an error of the block, and log the first of each type."""
    try:
        yield
    except Exception as error:
        if type(error) not in _logged:
            _logged.add(type(error))
            logger.warning("the watchdog met an error, and may miss a hang", exc_info=True)
