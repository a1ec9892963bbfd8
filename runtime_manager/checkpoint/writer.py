"""The second step of a save: each rank writes its items into one file, in torch's format.

torch's own writer has no checksums, and keeps a copy of each tensor on the host until it ends.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from runtime_manager.checkpoint import index
from runtime_manager.checkpoint.index import Written
from runtime_manager.checkpoint.manifest import checksum
from runtime_manager.checkpoint.snapshot import Snapshot
from runtime_manager.checkpoint.soundness import is_finite
from runtime_manager.checkpoint.storage import Location


def write(snapshot: Snapshot, file: Location) -> Written:
    planner = dcp.DefaultSavePlanner(**index.FLAT)
    planner.set_up_planner(snapshot.items)
    # The small pickles come first and side by side, so that a load gets them with one request.
    items = sorted(planner.create_local_plan().items, key=lambda item: item.tensor_data is not None)
    places, offset, is_sound = [], 0, snapshot.is_sound
    with file.creating() as stream:
        for item in items:
            value, sink = snapshot.contents[key := item.index.fqn], _Sink(stream)
            if isinstance(value, io.BytesIO):
                sink.write(value.getvalue())
            else:
                torch.save(value := _alone_on_cpu(value), sink)  # type: ignore[arg-type]
                if is_sound and key in snapshot.parameters:
                    is_sound = is_finite(value, snapshot.parameters[key])
            places.append((offset, *sink.finish()))
            offset += places[-1][1]
    return Written(items, places, snapshot.routes, is_sound)


def _alone_on_cpu(tensor: Tensor) -> Tensor:
    """`torch.save` writes the whole storage, of which a view may be a small part."""
    tensor = tensor.detach().cpu()
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


class _Sink:
    """Counts and sums one item's bytes. It holds an error back, since torch would hide it."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._sum, self._length = stream, checksum(), 0
        self._errors: list[BaseException] = []

    def write(self, data: Any) -> None:
        if not self._errors:
            try:
                self._sum.update(data)
                self._stream.write(data)
                self._length += len(data)
            except BaseException as error:
                self._errors.append(error)

    def flush(self) -> None:
        """The file is flushed once, at its end."""

    def finish(self) -> tuple[int, str]:
        if self._errors:
            raise self._errors.pop()
        return self._length, self._sum.hexdigest()


@contextlib.contextmanager
def without_crc32() -> Iterator[None]:
    """`torch.load` never checks the sum that `torch.save` spends a fifth of its time on.

    The setting may be the whole process's, so it is not for a save in the background.
    """
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)
