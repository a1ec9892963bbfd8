"""Bring the ranks' output to wherever the caller's `sys.stdout` or `sys.stderr` leads."""

from __future__ import annotations

import codecs
import io
import os
from contextlib import suppress
from typing import TextIO


class Output:
    """`fd` is for the ranks: the stream's own, or a pipe whose `source` end `copy` drains."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.source: int | None = None
        # Only a real file is trusted: a notebook's stream has a descriptor, but not the cell's.
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError, ValueError):
                stream.flush()
                self.fd = os.dup(stream.fileno())
                return
        self.source, self.fd = os.pipe()
        os.set_blocking(self.source, False)

    def copy(self) -> None:
        if self.source is None:
            return
        with suppress(BlockingIOError):
            text = self._decoder.decode(os.read(self.source, 1 << 20))
            if self._stream is not None:
                self._stream.write(text)

    def close(self) -> None:
        try:
            self.copy()
        finally:
            os.close(self.fd)
            if self.source is not None:
                os.close(self.source)
