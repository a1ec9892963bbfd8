"""The public collectives, written once for the runtime and for its groups."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from runtime_manager.comm import moving, objects
from runtime_manager.comm.backends.buffers import buckets, dense
from runtime_manager.comm.calls import Call, signature
from runtime_manager.comm.channel import Channel
from runtime_manager.comm.inplace import require_overwritable, write_back
from runtime_manager.comm.reducing import reduce_value
from runtime_manager.comm.values import describe_leaf, flatten
from runtime_manager.compat.torch_api import eager_only
from runtime_manager.config import to_duration

Op = Literal["sum", "mean", "max", "min", "product"]
_T = TypeVar("_T")

_BARRIER = signature("barrier")
_YES, _NO = b"\1", b"\0"


class Collectives:
    """Every rank of the group must make the same calls, in the same order.

    A *value* is a tensor, a NumPy array, a number, or dicts, lists and tuples of them. `key` is a
    label that must agree across ranks and appears in errors. `src` and `dst` are ranks within the
    group. Ranks that disagree all raise `MismatchError`.
    """

    _channel: Channel | None

    def _open_channel(self) -> Channel:
        """The channel to use while `_channel` is None."""
        raise NotImplementedError

    def _position(self) -> tuple[int, int]:
        """This rank and the group's size."""
        raise NotImplementedError

    @eager_only
    def barrier(
        self, *, timeout: float | timedelta | str | None = None, key: object = None
    ) -> None:
        """Wait for this rank's device, then for all ranks."""
        channel = self._channel or self._open_channel()
        if timeout is None and key is None and not channel.has_accelerator:
            channel.meet(_BARRIER)
            return
        try:
            call = signature("barrier", key)
            limit = None if timeout is None else to_duration(timeout).total_seconds()
        except Exception as error:
            channel.refuse("barrier", error)
        if channel.has_accelerator and channel.obstacle is None:
            torch.accelerator.synchronize(channel.device)
        with channel:
            channel.timeout = limit
            channel.agree(call)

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
        """Reduce a value over all ranks. `weight` makes a "mean" a weighted one."""
        channel = self._channel or self._open_channel()
        return reduce_value(channel, "all_reduce", key, value, op, weight, inplace)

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
        """`all_reduce`, with the result on `dst` only."""
        channel = self._channel or self._open_channel()
        return reduce_value(channel, "reduce", key, value, op, weight, dst=dst)

    @eager_only
    def broadcast(self, obj: Any = None, *, src: int = 0, key: object = None) -> Any:
        """Return `src`'s value, or any picklable object, on every rank."""
        return objects.broadcast(self._channel or self._open_channel(), key, obj, src)

    @eager_only
    def all_gather(self, value: Any, *, dim: int = 0, key: object = None) -> Any:
        """Concatenate every rank's value in rank order. Lengths along `dim` may differ."""
        channel = self._channel or self._open_channel()
        return moving.gather_value(channel, "all_gather", key, value, dim)

    @eager_only
    def gather(self, value: Any, *, dst: int = 0, dim: int = 0, key: object = None) -> Any:
        """`all_gather`, with the result on `dst` only."""
        channel = self._channel or self._open_channel()
        return moving.gather_value(channel, "gather", key, value, dim, dst)

    @eager_only
    def reduce_scatter(
        self, tensor: Tensor, op: Op = "sum", *, dim: int = 0, key: object = None
    ) -> Tensor:
        """Reduce over all ranks, and return this rank's part, as `torch.tensor_split` cuts it."""
        return moving.reduce_scatter(self._channel or self._open_channel(), key, tensor, op, dim)

    @eager_only
    def scatter(
        self, items: Sequence[Any] | Tensor | None = None, *, src: int = 0, key: object = None
    ) -> Any:
        """Return `src`'s `items[rank]`."""
        return objects.scatter(self._channel or self._open_channel(), key, items, src)

    @eager_only
    def all_to_all(self, tensors: Sequence[Tensor], *, key: object = None) -> list[Tensor]:
        """Return each rank's `tensors[rank]`. Lengths may differ."""
        return moving.all_to_all(self._channel or self._open_channel(), key, tensors)

    @eager_only
    def all_gather_object(self, obj: _T, *, key: object = None) -> list[_T]:
        """Return every rank's picklable object, in rank order."""
        return objects.all_gather_object(self._channel or self._open_channel(), key, obj)

    @eager_only
    def gather_object(self, obj: _T, *, dst: int = 0, key: object = None) -> list[_T] | None:
        """`all_gather_object`, with the result on `dst` only."""
        return objects.gather_object(self._channel or self._open_channel(), key, obj, dst)

    @eager_only
    def sync_any(self, flag: object, *, key: object = None) -> bool:
        """Whether `flag` is true on any rank."""
        return find_flag(self._channel or self._open_channel(), "sync_any", key, flag, _YES)

    @eager_only
    def sync_all(self, flag: object, *, key: object = None) -> bool:
        """Whether `flag` is true on every rank."""
        return not find_flag(self._channel or self._open_channel(), "sync_all", key, flag, _NO)

    def shard(self, items: Any) -> Any:
        """This rank's contiguous share of a sequence, tensor or dataset: none padded or dropped.

        Shares are uneven, so this is for evaluation; train with `DistributedSampler`.
        """
        if isinstance(items, Mapping | torch.utils.data.IterableDataset) or not (
            hasattr(items, "__len__") and hasattr(items, "__getitem__")
        ):
            raise TypeError(
                f"shard needs a sequence, tensor or indexable dataset, not a {type(items).__name__}"
            )
        rank, size = self._position()
        each, extra = divmod(len(items), size)
        start, stop = (each * r + min(r, extra) for r in (rank, rank + 1))
        if isinstance(items, list | tuple | range | str | bytes) or hasattr(items, "__array__"):
            return items[start:stop]
        return torch.utils.data.Subset(items, range(start, stop))


class Group(Collectives):
    """Some of the job's ranks. Get one from `new_group`, `group` or `local_group`."""

    def __init__(self, channel: Channel, process_group: Callable[[], dist.ProcessGroup]) -> None:
        self._channel: Channel = channel
        self._process_group = process_group

    @property
    def rank(self) -> int:
        """This rank's place in the group."""
        return self._channel.rank

    @property
    def world_size(self) -> int:
        return self._channel.size

    @property
    def ranks(self) -> tuple[int, ...]:
        """The members' ranks in the job, in the group's order."""
        return self._channel.ranks

    @property
    def is_main(self) -> bool:
        return self._channel.rank == 0

    @property
    def process_group(self) -> dist.ProcessGroup:
        return self._process_group()

    def _position(self) -> tuple[int, int]:
        return self._channel.rank, self._channel.size

    def __copy__(self) -> Group:
        return self

    def __deepcopy__(self, memo: object) -> Group:
        return self

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, ranks={self.ranks})"


def channel_of(group: Group) -> Channel:
    return group._channel


def find_flag(
    channel: Channel, method: str, key: object, flag: object, sought: bytes = _YES
) -> bool:
    """Whether any rank's flag is the one sought."""
    try:
        call = signature(method, key)
        mine = _YES if flag else _NO
    except Exception as error:
        channel.refuse(method, error)
    messages = channel.meet(call, mine)
    return mine is sought or sought + messages[0][1:] in messages


def compare(group: Group, label: str, summary: str) -> list[str] | None:
    """None if every rank has the same summary, else all of them. Agreeing costs only a digest."""
    channel = group._channel
    with channel:
        if len(set(channel.agree(signature(label), Call(summary).head))) == 1:
            return None
        return channel.tell(signature(label), summary)


def overwrite(group: Group, tensors: Sequence[Tensor], *, src: int, key: str | None) -> None:
    """Broadcast into existing tensors, with at most a bucket of them copied at a time."""
    channel = group._channel
    try:
        src = channel.require_rank("src", src)
        # The device is left out: src may well hold on the CPU what the others hold on a GPU.
        structure = flatten(list(tensors), [], lambda tensor: describe_leaf(tensor, None))
        call = signature("broadcast_parameters", key, f"src={src}", structure)
        for tensor in tensors if channel.rank != src else ():
            require_overwritable(tensor)
    except Exception as error:
        channel.refuse("broadcast_parameters", error)
    accelerated = any(tensor.device.type == channel.accelerator_type for tensor in tensors)
    with channel:
        accelerated = any(channel.tell(call, accelerated))
        transport, device = channel.lane(accelerated)
        for run in buckets([tensor.nbytes for tensor in tensors]) if channel.size > 1 else ():
            targets = tensors[run.start : run.stop]
            staged = [dense(target, device) for target in targets]
            transport.broadcast(staged, src)
            if channel.rank != src:
                write_back(targets, staged)
