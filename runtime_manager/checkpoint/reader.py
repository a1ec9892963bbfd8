"""Reading the items that torch's planner asks for, each verified before it is used."""

from __future__ import annotations

import collections
import contextlib
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.serialization import default_restore_location

from runtime_manager.checkpoint import index
from runtime_manager.checkpoint.entries import Route, key_of
from runtime_manager.checkpoint.manifest import Manifest, checksum, damaged
from runtime_manager.checkpoint.storage import Location
from runtime_manager.checkpoint.trust import Trust
from runtime_manager.compat import torch_checkpoint
from runtime_manager.errors import CheckpointError

_TOGETHER = 1 << 20  # Neighbours are read with one request, up to so many bytes.


class Reader:
    """Reads for one rank, and does not communicate. With no `trust`, it unpickles anything.

    Attributes:
        targets: By key, the tensors that a load has chosen to read the stored ones into.
    """

    def __init__(
        self, checkpoint: Location, manifest: Manifest, device: torch.device, trust: Trust | None
    ) -> None:
        self.checkpoint, self.manifest, self.device = checkpoint, manifest, device
        self.targets: dict[str, Tensor] = {}
        self._trust = trust
        self._index = index.read(checkpoint, manifest)
        self.keys = self._index.state_dict_metadata.keys()

    @property
    def has_tensors(self) -> bool:
        stored = self._index.state_dict_metadata.values()
        return any(isinstance(each, dcp.TensorStorageMetadata) for each in stored)

    def shape(self, key: str) -> list[int]:
        stored: Any = self._index.state_dict_metadata[key]
        return list(stored.size)

    def is_sharded(self, key: str) -> bool:
        stored: Any = self._index.state_dict_metadata[key]
        return len(stored.chunks) > 1

    def read_object(self, route: Route) -> Any:
        return self.read_objects([key_of(route)])[key_of(route)]

    def read_objects(self, keys: Iterable[str]) -> dict[str, Any]:
        values = {}
        for item, data in self._read(map(MetadataIndex, keys)):
            with self._decoding(item):
                if self._trust is None:
                    value = torch.load(
                        io.BytesIO(data), self._place, weights_only=False, mmap=False
                    )
                else:
                    value = torch_checkpoint.load_with(data, self._trust.unpickler, self._place)
            values[item.fqn] = value
        return values

    def read_tensors(
        self, targets: dict[str, Tensor], use: Callable[[str, Tensor, Tensor], object]
    ) -> None:
        """Call `use` with each key, each piece of its target on this rank, and what is stored."""
        planner = dcp.DefaultLoadPlanner(**index.FLAT)
        planner.set_up_planner(targets, self._index)
        requests = collections.defaultdict(list)
        for request in planner.create_local_plan().items:
            requests[request.storage_index].append(request)
        for item, data in self._read(requests):
            with self._decoding(item):
                stored = torch_checkpoint.tensor_in(data)
                for request in requests[item]:
                    box = zip(request.storage_offsets, request.lengths, strict=True)
                    part = stored[tuple(slice(start, start + length) for start, length in box)]
                    target = planner.resolve_tensor(request).detach()
                    if part.shape != target.shape:
                        raise ValueError(f"its shape is {list(stored.shape)}")
                    use(item.fqn, target, part)
                del stored, part, data

    def _read(self, items: Iterable[MetadataIndex]) -> Iterator[tuple[MetadataIndex, bytes]]:
        places = [(self._index.storage_data[item], item) for item in items]
        places.sort(key=lambda pair: (pair[0].relative_path, pair[0].offset))
        for neighbours in _runs(places):
            first, last = neighbours[0][0], neighbours[-1][0]
            if first.relative_path not in self.manifest.files:
                raise damaged(self.checkpoint / index.NAME, "names another file, so the checkpoint")
            file = self.checkpoint / first.relative_path
            try:
                data = file.read(first.offset, last.offset + last.length)
            except FileNotFoundError:
                raise CheckpointError(
                    f"{file} was deleted during the load, as by the `keep` of a job that saves "
                    "there. Load again, or let that job keep more."
                ) from None
            starts = [place.offset - first.offset for place, _ in neighbours]
            parts = [
                data[at : at + p.length] for at, (p, _) in zip(starts, neighbours, strict=True)
            ]
            del data
            for place, item in neighbours:
                if (
                    self.manifest.index_checksum
                    and checksum(parts[0]).hexdigest() != place.checksum
                ):
                    fault = f"does not match its checksum for {item.fqn!r}, so the checkpoint"
                    raise damaged(file, fault)
                yield item, parts.pop(0)  # It is held nowhere here, since it may be large.

    @contextlib.contextmanager
    def _decoding(self, item: MetadataIndex) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            file = self.checkpoint / self._index.storage_data[item].relative_path
            kind = "" if isinstance(error, CheckpointError) else f"{type(error).__name__}: "
            raise CheckpointError(f"cannot read {item.fqn!r} from {file}: {kind}{error}") from error

    def _place(self, storage: Any, location: str) -> Any:
        """What was on the saving rank's accelerator goes to this rank's device."""
        return default_restore_location(storage, "cpu" if location == "cpu" else str(self.device))


def _runs(places: list[tuple[Any, MetadataIndex]]) -> list[list[tuple[Any, MetadataIndex]]]:
    runs: list[list[tuple[Any, MetadataIndex]]] = []
    for place, item in places:
        first = runs[-1][0][0] if runs else None
        is_near = first and place.offset + place.length - first.offset <= _TOGETHER
        if not (first and is_near and first.relative_path == place.relative_path):
            runs.append([])
        runs[-1].append((place, item))
    return runs
