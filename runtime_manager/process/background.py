"""A call in a thread that can be left behind, for a wait that nothing can wake."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class BackgroundCall(Generic[_T]):
    """Starts `function` in a daemon thread. An executor's thread would be joined at exit."""

    def __init__(self, function: Callable[[], _T]) -> None:
        self._values: list[_T] = []
        self._errors: list[BaseException] = []
        self._ended = threading.Event()
        try:
            threading.Thread(None, self._run, "runtime-call", [[function]], daemon=True).start()
        except RuntimeError:  # Early releases of Python 3.12 start no thread at exit.
            self._run([function])

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def result(self) -> _T:
        """Return or raise what the function did. Ask once, after it has ended."""
        if self._errors:
            raise self._errors.pop()
        return self._values.pop()

    def _run(self, handed_over: list[Callable[[], _T]]) -> None:
        # This thread lets go of the function, and so of its arguments, before the caller goes on.
        try:
            self._values.append(handed_over.pop()())
        except BaseException as error:
            self._errors.append(error)
        self._ended.set()
        del self  # The error's traceback holds this frame, which would make a cycle.
