"""The token by which one thread ends the waits of all the others."""

from __future__ import annotations

from collections.abc import Callable


class AbortToken:
    """Set once, from any thread, when the job has failed. Every wait of ours polls it.

    Attributes:
        make_error: Makes the job's error, anew for each caller. None while the job is healthy.
        delivered: Whether some call has raised that error, so that the user knows of it.
    """

    def __init__(self) -> None:
        self.make_error: Callable[[], Exception] | None = None
        self.delivered = False

    def abort(self, make_error: Callable[[], Exception]) -> None:
        self.make_error = make_error

    def mark_delivered(self) -> None:
        self.delivered = True

    def check(self) -> None:
        if self.make_error is not None:
            self.delivered = True
            raise self.make_error()
