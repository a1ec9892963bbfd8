"""`all_gather_object` and `gather_object`, and what `broadcast` and `scatter` share with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from runtime_manager.comm import autograd, serialization, tree
from runtime_manager.comm.caches import cached
from runtime_manager.comm.communicator import EVERY_RANK, Communicator, PayloadError
from runtime_manager.comm.ops.routing import Sends, transfer
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import TensorSpec, describe

# The longest pickle that travels as metadata, which every rank hears.
FOR_ALL, FOR_ONE = 256 << 10, 1 << 10


@cached
def plan_objects(
    comm: Communicator,
    name: str,
    root: int | None,
    specs: tuple[TensorSpec, ...],
    counts: tuple[int, ...] | None,
    accelerated: bool,
) -> tuple[Signature, Sends]:
    """`counts` are those of `Sends`. Without them, the tensors go to all ranks or to `dst`."""
    option = "dst" if name == "gather_object" else "src"
    if counts is None:
        ranks = range(comm.size) if option == "dst" else [root]
        counts = tuple(len(specs) * (rank == root) for rank in ranks)
    sharers = 1 if name == "broadcast" else comm.size
    signature = Signature(f"{name}({'' if root is None else f'{option}={root}'})")
    return signature, Sends(comm, specs, counts, accelerated, sharers)


def serialize(
    obj: Any, longest: int, as_value: bool = False
) -> tuple[bytes | int, list[Tensor], tuple[TensorSpec, ...], bool, list[Any] | None]:
    """What `serialization.dumps` returns, with the tensors' specs before its flag.

    Last come the leaves, if `as_value` and the object is a value.
    """
    try:
        if as_value and type(obj) is Tensor and not vars(obj):
            return serialization.ONE_TENSOR, [obj], (describe(obj),), False, [obj]
        data, tensors, may_fail = serialization.dumps(obj, longest)
        leaves = tree.plain_leaves(obj) if as_value else None
        for leaf in leaves or ():
            if isinstance(leaf, Tensor):  # A value's tensors must be plain, unlike an object's.
                describe(autograd.wait(leaf))
        return data, tensors, tuple(map(describe, tensors)) if tensors else (), may_fail, leaves
    except Exception as error:
        raise PayloadError from error


def deserialize(
    comm: Communicator, may_fail: bool, pickles: Sequence[Any], tensors: Sequence[list[Tensor]]
) -> list[Any]:
    """Load objects. A class of the user's may fail to load on one rank, and all must learn that."""
    if not may_fail:
        return list(map(serialization.loads, pickles, tensors))
    return comm.all_or_none(lambda: list(map(serialization.loads, pickles, tensors)))


def gather_object(comm: Communicator, key: object, obj: Any, dst: Any) -> Any:
    if dst is EVERY_RANK:
        name, dst, longest = "all_gather_object", None, FOR_ALL
    else:
        name, dst, longest = "gather_object", comm.require_rank("dst", dst), FOR_ONE
    data, tensors, specs, may_fail, _ = serialize(obj, longest)
    signature, sends = plan_objects(comm, name, dst, specs, None, False)

    mine = data, sends.manifest, may_fail
    pickles, manifests, risks = comm.exchange(signature, key, mine, sends.buckets, tensors)
    received = transfer(comm, sends, tensors, manifests)
    keeps = dst is None or dst == comm.rank
    objects = deserialize(comm, any(risks), pickles if keeps else (), received)
    return objects if keeps else None
