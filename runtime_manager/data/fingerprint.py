"""Telling whether two datasets hold the same samples in the same order, from a few of them.

Each is read twice, under different seeds. A field that ever differs between the two reads is
augmented, and one that is the same in all samples may be the host's name, so neither counts.
Augmentation may still leave a few samples equal by chance, so many must differ for a verdict.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import re
import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset

from runtime_manager import nested
from runtime_manager.data.reader import Reader, nested_datasets

_SAMPLES, _SECONDS = 32, 2.0
_FEWEST_DIFFERENT = 6
_FIELDS, _DEPTH, _ELEMENTS, _INDICES = 16, 4, 4096, 1 << 16
# Of a field's spread over the samples. Processors and image decoders do not round alike.
_TOLERANCE = 0.02
_TEXT = " (text)"
_PROSE, _BINARY = re.compile(r"[^/\\]*[\s<]"), re.compile(r"[\0-\b\ufffd]")

Fields = dict[str, Any]  # By name: a float that stands for a field, its checksum, or its text.


class Fingerprint(NamedTuple):
    length: int
    subsets: int  # A checksum of the indices of its `Subset`s.
    fields: dict[str, list[Any]]  # For each sample that was read.

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> Fingerprint:
        return Fingerprint(*json.loads(text))

    def difference(self, other: Fingerprint) -> str:
        """How the datasets certainly differ, or nothing."""
        if self.length != other.length:
            return ""
        if self.subsets != other.subsets:
            return "the indices of a Subset differ"
        different, agree = [], False
        indices = [_summary(np.array([each])) for each in _indices(self.length)]
        for name in filter(other.fields.__contains__, self.fields):
            pairs = list(zip(self.fields[name], other.fields[name], strict=False))
            is_exact = not all(isinstance(mine, float) for mine, _ in pairs)
            limit = 0 if is_exact else _TOLERANCE * float(np.std(pairs))
            count = sum(abs(mine - theirs) > limit for mine, theirs in pairs)
            agree |= count == 0 and self.fields[name] != indices[: len(self.fields[name])]
            if count >= max(_FEWEST_DIFFERENT, len(pairs) // 4):
                different.append(name)
        # Beside a field that agrees and is not just the index, other text is most likely another
        # host's name for a file.
        different = [name for name in different if not (agree and name.endswith(_TEXT))]
        return f"{different[0]} has other values at the same indices" if different else ""


def _indices(length: int) -> list[int]:
    """Those of the samples that are read: one from each equal part, in a scattered order."""
    parts = (13 * each % _SAMPLES for each in range(_SAMPLES))
    return [(part * length + part**2 * 2654435761 % (length or 1)) // _SAMPLES for part in parts]


def fingerprint(reader: Reader) -> Fingerprint:
    length = len(reader.dataset)
    reads = list(_read_twice(reader, _indices(length))) if length else []
    fields = {}
    for name in reads[0][0] if reads else ():
        first, second = ([each.get(name) for each in side] for side in zip(*reads, strict=True))
        if first != second or None in first or len(set(first)) < 2:
            continue
        if name.endswith(_TEXT):
            fields[name] = [_checksum(_difference(each, first[0])) for each in first]
        else:
            fields[name] = first
    return Fingerprint(length, _checksum_of_subsets(reader.dataset), fields)


def _read_twice(reader: Reader, indices: list[int]) -> Iterator[tuple[Fields, Fields]]:
    fetches = [(("check", at, again), [i]) for at, i in enumerate(indices) for again in (0, 1)]
    reads = reader.once(collate_fn=_fields_of, pin_memory=False).read_all(fetches)
    deadline = None  # From the first sample on, since a worker may be slow to start.
    # The loop may never ask for a sample that raises, and if it does, it gets the error then.
    with contextlib.suppress(Exception):
        for pair in zip(reads, reads, strict=True):
            yield pair
            if time.monotonic() > (deadline := deadline or time.monotonic() + _SECONDS):
                return


def _fields_of(batch: Any) -> Fields:
    return fields_of(batch[0] if isinstance(batch, list) and len(batch) == 1 else batch)


def fields_of(sample: Any) -> Fields:
    return dict(itertools.islice(_fields(sample, "sample", _DEPTH), _FIELDS))


def differ(first: Fields, second: Fields, in_all: bool) -> bool:
    """Whether two samples differ in any field, or `in_all`."""
    differences = [not _are_close(each, second.get(name)) for name, each in first.items()]
    return any(differences) and (all(differences) or not in_all)


def _are_close(first: object, second: object) -> bool:
    """Processors and image decoders do not round alike."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)
    return first == second


def _fields(value: Any, name: str, depth: int) -> Iterator[tuple[str, float | int | str]]:
    found = nested.children(value)
    if isinstance(value, str | bytes | os.PathLike):
        yield _text_field(name, os.fspath(value)[:_ELEMENTS])
    elif found is None or (found[0] == nested.LIST and len(value) > _FIELDS):
        with contextlib.suppress(RuntimeError, TypeError):  # As for a nested or quantized tensor.
            if (numbers := _numbers(value)) is not None:
                yield name, _summary(numbers)
            elif depth and isinstance(value, list):
                yield from _fields(value[:4], name, depth)
    elif depth and found[0] != nested.SET:
        for step, item in itertools.islice(nested.named(found), _FIELDS):
            yield from _fields(item, name + step, depth - 1)


def _text_field(name: str, given: str | bytes) -> tuple[str, int | str]:
    """What has no space before its first slash may be a path, whose folder does not count."""
    text = given.decode(errors="replace") if isinstance(given, bytes) else given
    if _BINARY.search(text):
        return name, _checksum(text)
    return name + _TEXT, text if _PROSE.match(text) else re.split(r"[/\\]", text.rstrip("/"))[-1]


def _difference(text: str, first: str) -> str:
    """Without the start and the end that it shares with the first sample's, such as a host."""
    start = _in_common(text, first)
    end = _in_common(text[start:][::-1], first[start:][::-1])
    return text[start : len(text) - end]


def _in_common(one: str, other: str) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _numbers(value: Any) -> np.ndarray | None:
    """At most `_ELEMENTS` of them, from all over a tensor, an array, an image or a list."""
    if isinstance(value, list) and nested.are_scalars(value[:_ELEMENTS]):
        value = np.asarray(value[:_ELEMENTS])
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        value = value.detach().flatten()[:: _stride(value.numel(), _ELEMENTS)].cpu()
        value = value.resolve_conj().resolve_neg()
        value = (value.double() if value.is_floating_point() else value).numpy()
    if not (isinstance(value, int | float) or hasattr(type(value), "__array_interface__")):
        return None
    array = np.asarray(value)
    return array.flat[:: _stride(array.size, _ELEMENTS)] if array.dtype.kind in "biuf" else None


def _summary(numbers: np.ndarray) -> float | int:
    if numbers.dtype.kind != "f" and numbers.dtype != np.uint8:
        return zlib.crc32(numbers.astype("<i8").tobytes())
    finite = np.clip(np.nan_to_num(numbers.astype(np.float64)), -1e30, 1e30)
    return float(finite @ np.cos(np.arange(len(finite)) ** 2.0))


def _stride(count: int, most: int) -> int:
    return max(1, -(-count // most))


def _checksum_of_subsets(dataset: object) -> int:
    checksum = 0
    for indices in (each.indices for each in nested_datasets(dataset) if isinstance(each, Subset)):
        places = range(0, len(indices), _stride(len(indices), _INDICES))
        is_array = isinstance(indices, torch.Tensor | np.ndarray)
        some: Any = indices[:: places.step] if is_array else [indices[at] for at in places]
        some = np.asarray(some.cpu() if torch.is_tensor(some) else some)
        if some.dtype.kind in "iu":
            checksum = zlib.crc32(some.astype("<i8").tobytes(), checksum)
    return checksum
