"""Short digests of tensors' bits, computed where the tensors are.

Each block of 32-bit words is multiplied by fixed random 64-bit keys and summed, and the sums are
hashed on the host. Two different blocks have the same sum with a chance of about 2^-32, whatever
the difference. 64-bit words would be faster, but then two flipped signs could cancel. Integer sums
do not depend on the order in which a device or its threads add.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from runtime_manager.comm.tensors import byte_view

_BLOCK = 1 << 14  # Words. Their keys stay in a CPU's cache.
_BLOCKS_ON_DEVICE = 256  # At once. Their products take 32 MiB.


def fingerprints(tensors: Sequence[Tensor]) -> list[bytes]:
    """Return a digest of each plain tensor's elements, and wait for each device only once."""
    sums = [list(_sums(tensor)) for tensor in tensors]
    by_device: dict[torch.device, list[Tensor]] = {}
    for tensor, own in zip(tensors, sums, strict=True):
        by_device.setdefault(tensor.device, []).extend(own)
    on_host = {
        device: iter(torch.cat(parts).cpu().split([len(part) for part in parts]))
        for device, parts in by_device.items()
        if parts
    }
    digests = []
    for tensor, own in zip(tensors, sums, strict=True):
        data = b"".join(next(on_host[tensor.device]).numpy().tobytes() for _ in own)
        digests.append(hashlib.blake2b(data, digest_size=8).digest())
    return digests


def _sums(tensor: Tensor) -> Iterator[Tensor]:
    if not tensor.numel():
        return
    data = byte_view(tensor.detach().resolve_conj().resolve_neg().contiguous())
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
