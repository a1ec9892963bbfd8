"""`all_gather_object` and `gather_object`, and what `broadcast` and `scatter` share with them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from runtime_manager.comm import serialization, tree
from runtime_manager.comm.communicator import EVERY_RANK, Communicator, PayloadError
from runtime_manager.comm.ops.routing import Sends, transfer
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import TensorSpec, describe

# The longest pickle that travels as metadata, which every rank hears.
FOR_ALL, FOR_ONE = 256 << 10, 1 << 10


class _Metadata(NamedTuple):
    pickle: bytes | None
    manifest: bytes
    may_fail: bool


@functools.lru_cache(maxsize=256)
def signature_of(name: str, root_name: str, root: int | None) -> Signature:
    return Signature(f"{name}({'' if root is None else f'{root_name}={root}'})")


def serialize(
    obj: Any, longest: int, as_value: bool = False
) -> tuple[bytes | None, list[Tensor], tuple[TensorSpec, ...], bool, list[Any] | None]:
    """What `serialization.dumps` returns, with the tensors' specs before its flag.

    Last come the leaves, if `as_value` and the object is a value that holds tensors.
    """
    try:
        data, tensors, may_fail = serialization.dumps(obj, longest)
        leaves = None
        if as_value and (len(tensors) or type(obj) not in tree.NUMBER_TYPES):
            leaves = tree.plain_leaves(obj)
            if leaves and data != serialization.ONE_TENSOR:
                tree.flatten([leaf for leaf in leaves if isinstance(leaf, Tensor)], [], [])
        return data, tensors, tuple(map(describe, tensors)), may_fail, leaves
    except Exception as error:
        raise PayloadError from error


def deserialize(
    comm: Communicator, may_fail: bool, pickles: Sequence[Any], tensors: Sequence[list[Tensor]]
) -> list[Any]:
    """Load objects. A class of the user's may fail to load on one rank, and all must learn that."""
    if not may_fail:
        return list(map(serialization.loads, pickles, tensors))
    comm.prepare()
    objects = list(map(serialization.loads, pickles, tensors))
    comm.confirm()
    return objects


def gather_object(comm: Communicator, key: object, obj: Any, dst: Any) -> Any:
    if dst is EVERY_RANK:
        dst, signature = None, signature_of("all_gather_object", "", None)
    else:
        signature = signature_of("gather_object", "dst", dst := comm.require_rank("dst", dst))
    data, tensors, specs, may_fail, _ = serialize(obj, FOR_ALL if dst is None else FOR_ONE)
    counts: tuple[int, ...] = (len(specs),)
    if dst is not None and specs:
        counts = tuple(len(specs) * (rank == dst) for rank in range(comm.size))
    sends = Sends(comm, specs, counts, False, comm.size)

    mine = tuple.__new__(_Metadata, (data, sends.manifest, may_fail))
    pickles, manifests, risks = zip(*comm.exchange(signature, key, mine, sends.buckets, tensors))  # noqa: B905
    received = transfer(comm, sends, tensors, manifests)
    keeps = dst is None or dst == comm.rank
    objects = deserialize(comm, any(risks), pickles if keeps else (), received)
    return objects if keeps else None
