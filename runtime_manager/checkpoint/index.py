"""torch's index of a checkpoint's items, with a checksum for each."""

from __future__ import annotations

import dataclasses
import enum
import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import filesystem, metadata, planner

from runtime_manager.checkpoint.entries import Route
from runtime_manager.checkpoint.manifest import Manifest, checksum, damaged
from runtime_manager.checkpoint.storage import Location
from runtime_manager.compat import pickles, torch_checkpoint

NAME = ".metadata"
FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


class Written(NamedTuple):
    """What one rank has written, which is all in one file."""

    items: list[dcp.WriteItem]
    places: list[tuple[int, int, str]]  # Each item's offset, length and checksum.
    routes: dict[str, Route]
    is_sound: bool

    @property
    def size(self) -> int:
        return sum(length for _, length, _ in self.places)

    def to_bytes(self) -> bytes:
        return checksum(data := pickle.dumps(tuple(self))).digest() + data

    @classmethod
    def from_bytes(cls, data: bytes) -> Written | None:
        """None for a part of them, as of a file that is still being written."""
        is_whole = checksum(data[8:]).digest() == data[:8]
        return cls(*_Unpickler(io.BytesIO(data[8:])).load()) if is_whole else None


def file_of(rank: int) -> str:
    return f"__{rank}_0.distcp"


def build(shares: Sequence[Written]) -> bytes:
    """torch's planner checks that the ranks' parts of each tensor cover it, and do not overlap."""
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True, **FLAT)
    _, index = planner.create_global_plan([dcp.SavePlan(share.items) for share in shares])
    places = {
        item.index: torch_checkpoint.stored_at(file_of(rank), *place)
        for rank, share in reversed(list(enumerate(shares)))
        for item, place in zip(share.items, share.places, strict=True)
    }
    index = dataclasses.replace(
        index,
        planner_data={key: route for share in shares[::-1] for key, route in share.routes.items()},
        storage_data=places,
        storage_meta=metadata.StorageMeta(),
        version=torch_checkpoint.INDEX_VERSION,
    )
    return pickle.dumps(index, protocol=4)


def read(checkpoint: Location, manifest: Manifest) -> dcp.Metadata:
    data = (file := checkpoint / NAME).read(0, manifest.files.get(NAME))
    if manifest.index_checksum not in (None, checksum(data).hexdigest()):
        raise damaged(file, "does not match its checksum, so the checkpoint")
    try:
        index: dcp.Metadata = _Unpickler(io.BytesIO(data)).load()
    except Exception as error:
        raise damaged(file, f"is not an index ({error}), so the checkpoint") from error
    return index


class _Unpickler(pickle.Unpickler):
    """Builds only torch's descriptions of items."""

    def find_class(self, module: str, name: str) -> Any:
        module, name = pickles.name_in_python_3(module, name)
        if (module, name) == ("builtins", "getattr"):  # Some Pythons pickle an enum's member so.
            return lambda kind, member: enum.EnumMeta.__getitem__(kind, member)
        known = {each.__name__: each for each in (torch, torch.serialization, *_MODULES)}
        found = vars(known[module]).get(name) if module in known else None
        is_ours = isinstance(found, type) and known.get(found.__module__) in _MODULES
        if is_ours and (dataclasses.is_dataclass(found) or isinstance(found, enum.EnumMeta)):
            return found
        if isinstance(found, torch.dtype) or found in (torch.Size, torch_checkpoint.get_layout):
            return found
        raise pickle.UnpicklingError(f"it needs {module}.{name}, which is no part of one")


_MODULES = filesystem, metadata, planner
