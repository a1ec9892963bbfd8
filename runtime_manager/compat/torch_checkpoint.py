"""The private API of torch's serialization and of torch.distributed.checkpoint."""

from __future__ import annotations

import ctypes
import io
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import _weights_only_unpickler
from torch.distributed.checkpoint import filesystem

INDEX_VERSION = filesystem.CURRENT_DCP_VERSION
rebuild_subclass = torch._tensor._rebuild_from_type_v2  # Calls its first argument with its third.
get_layout = torch.serialization._get_layout


def stored_at(file: str, offset: int, length: int, checksum: str) -> Any:
    """An item's entry in the index. torch's readers pass over the checksum."""
    entry = filesystem._StorageInfo(file, offset, length)
    vars(entry)["checksum"] = checksum
    return entry


def safe_globals() -> dict[str, Any]:
    """By name, what `torch.load(weights_only=True)` builds, with what the user has added."""
    added = _weights_only_unpickler._get_user_allowed_globals()
    return {**_weights_only_unpickler._get_allowed_globals(), **added}


def tensor_in(data: bytes) -> Any:
    """`torch.load(weights_only=True)` with no copy, as from a mapped file.

    The tensor is a view of `data`. Never write to it, and keep `data` for as long.
    """
    address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0
    memory = (ctypes.c_char * len(data)).from_address(address)
    whole = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    with torch.serialization._open_zipfile_reader(io.BytesIO(data)) as archive:
        return torch.serialization._load(
            archive, "cpu", _weights_only_unpickler, overall_storage=whole, encoding="utf-8"
        )


def load_with(data: bytes, unpickler: type, place: Callable[[Any, str], Any]) -> Any:
    """`torch.load`, less its ways into TorchScript and old formats, which go past `unpickler`."""
    module = types.SimpleNamespace(Unpickler=unpickler)
    with torch.serialization._open_zipfile_reader(io.BytesIO(data)) as archive:
        return torch.serialization._load(archive, place, module, encoding="utf-8")
