"""Short digests of tensors' bits, computed where the tensors are.

Each block of 32-bit words is multiplied by fixed random 64-bit keys and summed, and the sums are
hashed on the host. Two different blocks have the same sum with a chance of about 2^-32, whatever
the difference. 64-bit words would be faster, but then two flipped signs could cancel. Integer sums
do not depend on the order in which a device or its threads add.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from runtime_manager.comm.tensors import byte_view, dtype_name
from runtime_manager.compat import torch_ddp
from runtime_manager.compat.torch_tensors import is_dtensor
from runtime_manager.state.leaves import plain_parts, read_back

_BLOCK = 1 << 14  # Words. Their keys stay in a CPU's cache.
_BLOCKS_ON_DEVICE = 256  # At once. Their products take 32 MiB.


def describe_values(values: Sequence[Any], placed_alike: bool = False) -> list[str]:
    """For each value, a short text that is equal only where the bits are.

    If they are `placed_alike`, a tensor on a CPU is compared only with others on CPUs, and gets a
    hash that is several times as quick there, and that no device computes.
    """
    parts = [plain_parts(value) if isinstance(value, Tensor) else [] for value in values]
    flat = [part for own in parts for part in own]
    summed = iter(fingerprints([each for each in flat if not (placed_alike and each.is_cpu)]))
    digests = (_hash(each) if placed_alike and each.is_cpu else next(summed) for each in flat)
    texts = []
    for value, own in zip(values, parts, strict=True):
        if isinstance(value, Tensor):
            bits = "".join(next(digests)[:12] for _ in own)
            texts.append(f"{outline_of(value)}, fingerprint {bits}")
        elif len(text := repr(value)) > 80:
            texts.append(f"{reprlib.repr(value)}, fingerprint {digest(text)[:12]}")
        else:
            texts.append(text)
    return texts


def digest(data: object) -> str:
    return hashlib.blake2b(repr(data).encode(), digest_size=16).hexdigest()


def outline_of(value: object) -> str:
    """A tensor's dtype, shape and placements, as text; nothing for any other value."""
    if not isinstance(value, Tensor):
        return ""
    if nn.parameter.is_lazy(value) or value.is_nested or torch_ddp.hidden_layout(value):
        return dtype_name(value.dtype)
    spread: Any = value
    layout = (spread.placements, spread.device_mesh.shape) if is_dtensor(value) else None
    is_frozen = not value.requires_grad and isinstance(value, nn.Parameter)
    return _outline(value.dtype, value.shape, is_frozen, layout)


@functools.lru_cache(maxsize=256)  # A model's layers repeat a few shapes.
def _outline(dtype: torch.dtype, shape: torch.Size, is_frozen: bool, layout: Any) -> str:
    text = f"{'frozen ' * is_frozen}{dtype_name(dtype)}{list(shape)}"
    return text if layout is None else f"{text} as {layout[0]} on {layout[1]}"


def fingerprints(tensors: Sequence[Tensor]) -> list[str]:
    """Return a digest of each plain tensor's elements, and wait for each device only once."""
    return list(map(digest, read_back([list(_sums(tensor)) for tensor in tensors])))


def _bytes_of(tensor: Tensor) -> Tensor:
    return byte_view(tensor.detach().resolve_conj().resolve_neg().contiguous())


def _hash(tensor: Tensor) -> str:
    """Making a view for NumPy would take as long as hashing half a megabyte."""
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = _bytes_of(tensor)
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return xxhash.xxh3_64_hexdigest(memory if tensor.nbytes else b"")


def _sums(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.numel():
        return
    data = _bytes_of(tensor)
    if data.storage_offset() % 4:
        data = data.clone()
    whole = len(data) // 4 * 4
    words = data[:whole].view(torch.int32)
    full = len(words) // _BLOCK * _BLOCK
    for rows in (words[:full].view(-1, _BLOCK), words[None, full:], data[None, whole:]):
        if not rows.numel():
            continue
        keys = _keys(rows.device)[: rows.shape[1]]
        if rows.is_cpu:  # torch has no product of mixed integers that does not store each term.
            yield torch.from_numpy(np.einsum("ij,j->i", np.from_dlpack(rows), keys.numpy()))
        else:
            yield from (each.to(keys).mul_(keys).sum(1) for each in rows.split(_BLOCKS_ON_DEVICE))


@functools.cache
def _keys(device: torch.device) -> Tensor:
    keys = np.random.RandomState(0).randint(-(2**63), 2**63, _BLOCK, dtype=np.int64) | 1
    with torch.inference_mode(False):
        return torch.from_numpy(keys).to(device, non_blocking=True)
