"""A call in a thread of its own, for a wait that nothing can wake."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class BackgroundCall:
    """Starts `function` in a daemon thread. An executor's thread would be joined at exit.

    Attributes:
        ended: Free once the function has ended. A lock, since waiting for one adds no frame.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.ended = threading.Lock()
        self.ended.acquire()
        self._outcome: Future[Any] = Future()
        self.result = self._outcome.result
        threading.Thread(
            target=self._run, args=[function], name="runtime-wait", daemon=True
        ).start()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            self._outcome.set_result(function())
        except BaseException as error:
            self._outcome.set_exception(error)
        self.ended.release()
