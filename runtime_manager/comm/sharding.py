"""Cutting data into the ranks' contiguous shares."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

from torch.utils.data import IterableDataset, Subset

from runtime_manager import nested


def bounds(length: int, rank: int, size: int) -> tuple[int, int]:
    """Where the share of `rank` starts and stops. The first ranks get the longer ones."""
    each, extra = divmod(length, size)
    return each * rank + min(rank, extra), each * (rank + 1) + min(rank + 1, extra)


def shard(items: Any, rank: int, size: int) -> Any:
    if isinstance(items, Mapping):
        return _shard_columns(items, rank, size)
    start, stop = bounds(_length(items), rank, size)
    if isinstance(items, list | tuple | range | str | bytes) or hasattr(items, "__array__"):
        return items[start:stop]
    return Subset(items, range(start, stop))


def _length(items: Any, name: str = "") -> int:
    indexable = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    # As a column, a string is one item that every rank would get a few letters of.
    single = getattr(items, "ndim", 1) == 0 or (name and isinstance(items, str | bytes | Mapping))
    if not indexable or single or isinstance(items, IterableDataset):
        raise TypeError(
            "shard needs a sequence, tensor or indexable dataset, or a mapping of those, "
            f"not a {type(items).__name__}{name}"
        )
    return len(items)


def _shard_columns(columns: Any, rank: int, size: int) -> Any:
    lengths = {key: _length(column, f" under {key!r}") for key, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"shard needs equally long columns, and their lengths are {lengths}")
    shares = [shard(columns[key], rank, size) for key in lengths]
    holder = columns if isinstance(columns, MutableMapping) else {}
    return nested.rebuild(holder, nested.MAPPING, lengths, shares)
