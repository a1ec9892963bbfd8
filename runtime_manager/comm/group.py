"""The public collectives, written once for the runtime and for its groups."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm import gradients, sharding
from runtime_manager.comm.communicator import EVERY_RANK, Communicator
from runtime_manager.comm.ops.all_gather import all_gather
from runtime_manager.comm.ops.all_reduce import all_reduce
from runtime_manager.comm.ops.all_to_all import all_to_all
from runtime_manager.comm.ops.broadcast import broadcast
from runtime_manager.comm.ops.flags import any_equals, barrier
from runtime_manager.comm.ops.objects import gather_object
from runtime_manager.comm.ops.reduce_scatter import reduce_scatter
from runtime_manager.comm.ops.scatter import scatter
from runtime_manager.comm.signature import Signature
from runtime_manager.compat.torch_api import eager_only

Op = Literal["sum", "mean", "max", "min", "product"]
_T = TypeVar("_T")

_SYNC_ANY, _SYNC_ALL = Signature("sync_any()"), Signature("sync_all()")


class Collectives:
    """Every rank of the group must make the same calls, in the same order.

    A *value* is a tensor, a NumPy array, a number, or mappings, dataclasses, lists and tuples of
    them. `key` is a label that must agree across ranks and appears in errors. `src` and `dst` are
    ranks within the group. Ranks that disagree all raise `MismatchError`, and can go on.
    """

    _comm: Communicator | None

    def _idle_comm(self) -> Communicator:
        """The communicator to use while `_comm` is None."""
        raise NotImplementedError

    def _position(self) -> tuple[int, int]:
        """This rank and the group's size."""
        raise NotImplementedError

    @eager_only
    def barrier(
        self, *, timeout: float | timedelta | str | None = None, key: object = None
    ) -> None:
        """Wait for this rank's device, then for all ranks.

        Args:
            timeout: The longest wait, for the device too, in place of the run's.

        Raises:
            CollectiveTimeoutError: A rank did not arrive in time.
        """
        (self._comm or self._idle_comm()).run("barrier", barrier, key, timeout)

    @eager_only
    def all_reduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        weight: float | None = None,
        inplace: bool = False,
        key: object = None,
    ) -> Any:
        """Reduce a value over all ranks.

        Args:
            value: This rank's term.
            op: "sum", "mean", "max", "min" or "product".
            weight: This rank's weight in a "mean".
            inplace: Whether to overwrite the tensors and arrays of `value`.

        Returns:
            A value of the same nesting, with the same bits on every rank.

        Raises:
            MismatchError: The ranks differ in `op`, nesting, shapes or dtypes.
        """
        return (self._comm or self._idle_comm()).run(
            "all_reduce",
            all_reduce,
            key,
            value,
            op,
            weight,
            inplace,
            EVERY_RANK,
            gradients.of_all_reduce,
        )

    @eager_only
    def reduce(
        self,
        value: Any,
        op: Op = "sum",
        *,
        dst: int = 0,
        weight: float | None = None,
        key: object = None,
    ) -> Any:
        """`all_reduce`, with the result on `dst` only.

        Returns:
            Elsewhere None, or empty tensors through which to backpropagate.
        """
        return (self._comm or self._idle_comm()).run(
            "reduce", all_reduce, key, value, op, weight, False, dst, gradients.of_all_reduce
        )

    @eager_only
    def broadcast(self, obj: Any = None, *, src: int = 0, key: object = None) -> Any:
        """Return a copy of `src`'s value, or of any picklable object, on every rank.

        Raises:
            MismatchError: The ranks differ in `src`, or its object cannot be sent.
        """
        return (self._comm or self._idle_comm()).run(
            "broadcast", broadcast, key, obj, src, gradients.of_broadcast
        )

    @eager_only
    def all_gather(
        self, value: Any, *, dim: int = 0, pad_value: float | None = None, key: object = None
    ) -> Any:
        """Concatenate every rank's value in rank order.

        Args:
            value: This rank's part. It may also hold None, and lists or tuples of strings. A rank
                with nothing may pass `[]` for such a list, and `torch.tensor([])` for any tensor.
            dim: Along which to concatenate. Lengths along it may differ.
            pad_value: With a number, the other dimensions may differ too, and are padded with it.

        Returns:
            A value of the same nesting, in which each number has become a list.

        Raises:
            MismatchError: The ranks' values do not fit together.
        """
        return (self._comm or self._idle_comm()).run(
            "all_gather",
            all_gather,
            key,
            value,
            dim,
            pad_value,
            EVERY_RANK,
            gradients.of_all_gather,
        )

    @eager_only
    def gather(
        self,
        value: Any,
        *,
        dst: int = 0,
        dim: int = 0,
        pad_value: float | None = None,
        key: object = None,
    ) -> Any:
        """`all_gather`, with the result on `dst` only.

        Returns:
            Elsewhere None, or empty tensors through which to backpropagate.
        """
        return (self._comm or self._idle_comm()).run(
            "gather", all_gather, key, value, dim, pad_value, dst, gradients.of_all_gather
        )

    @eager_only
    def reduce_scatter(
        self, tensor: Tensor, op: Op = "sum", *, dim: int = 0, key: object = None
    ) -> Tensor:
        """Reduce over all ranks, and return this rank's part, as `torch.tensor_split` cuts it."""
        return (self._comm or self._idle_comm()).run(
            "reduce_scatter",
            reduce_scatter,
            key,
            tensor,
            op,
            dim,
            None,
            gradients.of_reduce_scatter,
        )

    @eager_only
    def scatter(
        self, items: Sequence[Any] | Tensor | None = None, *, src: int = 0, key: object = None
    ) -> Any:
        """Return `src`'s `items[rank]`, which may be any picklable object."""
        return (self._comm or self._idle_comm()).run(
            "scatter", scatter, key, items, src, gradients.of_scatter
        )

    @eager_only
    def all_to_all(self, tensors: Sequence[Tensor], *, key: object = None) -> list[Tensor]:
        """Return each rank's `tensors[rank]`. Shapes may differ."""
        return (self._comm or self._idle_comm()).run(
            "all_to_all", all_to_all, key, tensors, gradients.of_all_to_all
        )

    @eager_only
    def all_gather_object(self, obj: _T, *, key: object = None) -> list[_T]:
        """Return every rank's picklable object, in rank order."""
        comm = self._comm or self._idle_comm()
        objects: list[_T] = comm.run("all_gather_object", gather_object, key, obj, EVERY_RANK)
        return objects

    @eager_only
    def gather_object(self, obj: _T, *, dst: int = 0, key: object = None) -> list[_T] | None:
        """`all_gather_object`, with the result on `dst` and None elsewhere."""
        comm = self._comm or self._idle_comm()
        objects: list[_T] | None = comm.run("gather_object", gather_object, key, obj, dst)
        return objects

    @eager_only
    def sync_any(self, flag: object, *, key: object = None) -> bool:
        """Whether `flag` is true on any rank."""
        comm = self._comm or self._idle_comm()
        return comm.run("sync_any", any_equals, key, _SYNC_ANY, flag, True)

    @eager_only
    def sync_all(self, flag: object, *, key: object = None) -> bool:
        """Whether `flag` is true on every rank."""
        comm = self._comm or self._idle_comm()
        return not comm.run("sync_all", any_equals, key, _SYNC_ALL, flag, False)

    def shard(self, items: Any) -> Any:
        """This rank's contiguous share, with nothing padded or dropped. It does not communicate.

        Shares are uneven, so this is for evaluation; train with `DistributedSampler`.

        Args:
            items: A sequence, tensor or indexable dataset, or a mapping of equally long ones.

        Raises:
            ValueError: The columns of a mapping differ in length.
        """
        return sharding.shard(items, *self._position())


class Group(Collectives):
    """Some of the job's ranks. Get one from `new_group`, `group` or `local_group`."""

    def __init__(self, comm: Communicator, process_group: Callable[[], dist.ProcessGroup]) -> None:
        self._comm: Communicator = comm
        self._process_group = process_group

    @property
    def rank(self) -> int:
        """This rank's place in the group."""
        return self._comm.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the group."""
        return self._comm.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job, in the group's order."""
        return self._comm.ranks

    @property
    def is_main(self) -> bool:
        """Whether this is the group's first rank."""
        return self._comm.rank == 0

    @property
    def process_group(self) -> dist.ProcessGroup:
        """torch's group of the same ranks, for raw torch.distributed calls."""
        return self._process_group()

    def _position(self) -> tuple[int, int]:
        return self._comm.rank, self._comm.size

    def __copy__(self) -> Group:
        return self

    def __deepcopy__(self, memo: object) -> Group:
        return self

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, ranks={self.ranks})"


def communicator_of(group: Group) -> Communicator:
    return group._comm
