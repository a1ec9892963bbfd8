"""One optimizer step over several micro-batches a rank, with the gradients of one process."""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Communicator, Group, Signature, communicator_of
from runtime_manager.data import MicroBatches
from runtime_manager.errors import name_ranks
from runtime_manager.gradients.synchronization import averaging_group, ddp_modules, reraise
from runtime_manager.job.groups import Groups
from runtime_manager.step.ddp import reducer_of
from runtime_manager.step.reducer import Reducer

_T = TypeVar("_T")

_SIGNATURE = Signature("accumulate()")
_under_way: weakref.WeakSet[_Accumulation[Any]] = weakref.WeakSet()


def accumulate(
    groups: Groups,
    group: Group | None,
    model: nn.Module,
    batches: Iterable[_T],
    weight: Callable[[_T], object],
) -> Iterator[tuple[_T, float]]:
    try:
        comm = communicator_of(group := group or averaging_group(groups, model))
    except (TypeError, ValueError) as error:
        communicator_of(groups.world).run("accumulate", reraise, error)
    wrappers, weighed, (counts, weights) = comm.run("accumulate", _agree, model, batches, weight)
    total = math.fsum(weights)
    pairs = [(batch, amount * comm.size / total) for batch, amount in weighed]

    # Every rank must join each forward and backward, so one that runs short repeats a batch.
    spare = pairs[-1][0] if pairs else None
    if total and 0 in counts:
        lender = next(rank for rank, count in enumerate(counts) if count)
        # Beside a string it travels as an object, so it arrives without a graph.
        _, lent = group.broadcast(("batch", spare), src=lender, key="accumulate")
        spare = spare if pairs else lent
    padding: list[Any] = [(spare, 0.0)] * (max(counts) - len(pairs))
    # With a static graph, DDP fails in a first backward that does not communicate.
    return _Accumulation(pairs + padding, [ddp for ddp in wrappers if not ddp.static_graph])


def _agree(
    comm: Communicator, model: nn.Module, batches: Iterable[_T], weight: Callable[[_T], object]
) -> tuple[list[DistributedDataParallel], list[tuple[_T, float]], Any]:
    wrappers = ddp_modules(model)
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list of micro-batches, not a {type(batches).__name__}. Give "
            "data_loader a micro_batch_size, or put a single batch in a list."
        )
    if not callable(weight):
        raise TypeError(f"weight must be a function of a batch, not {weight!r}.")
    cut_over = batches.ranks if isinstance(batches, MicroBatches) else None
    if cut_over is not None and set(cut_over) != set(comm.ranks):
        raise ValueError(
            f"the loader cut this step over {name_ranks(cut_over)}, but the gradients are averaged "
            f"over {name_ranks(comm.ranks)}. Give data_loader the data-parallel ranks, as in "
            'group="dp".'
        )
    weighed = [(batch, amount) for batch in batches if (amount := _as_weight(weight(batch)))]
    if weight is len and weighed and _has_fields(weighed[0][0]):
        warnings.warn(
            "weight=len counts this batch's fields, and not its samples, so uneven batches would "
            "weigh the same. Pass the length of one field, as in lambda batch: len(batch[0]).",
            stacklevel=5,
        )
    mine = len(weighed), math.fsum(amount for _, amount in weighed)
    return wrappers, weighed, comm.exchange(_SIGNATURE, None, mine)


def _has_fields(batch: object) -> bool:
    """Whether this is a mapping, or tensors of one length that are too unlike to be samples."""
    if isinstance(batch, list | tuple) and all(isinstance(item, Tensor) for item in batch):
        kinds = {(item.shape, item.dtype) for item in batch}
        return len(kinds) > 1 and len({shape[:1] for shape, _ in kinds}) == 1
    return isinstance(batch, Mapping)


def _as_weight(given: Any) -> float:
    amount = given.item() if getattr(given, "ndim", None) == 0 else given
    if not isinstance(amount, numbers.Real):
        shape = f" of shape {list(given.shape)}" if hasattr(given, "shape") else ""
        raise TypeError(
            f"weight must return a number or a 0-d tensor, not a {type(given).__name__}{shape}."
        )
    if not 0 <= float(amount) < math.inf:
        raise ValueError(f"weight must return a finite number of at least 0, not {amount}.")
    return float(amount)


class _Accumulation(Iterator[tuple[_T, float]]):
    """Yields the pairs, with DDP's synchronisation off for all but the last.

    A generator would not do: `break` does not close one that the caller holds by name, and DDP
    would then never average again. Here each `for` has a generator that only it holds.
    """

    def __init__(
        self, pairs: list[tuple[_T, float]], wrappers: list[DistributedDataParallel]
    ) -> None:
        self._pairs = pairs[::-1]
        self._wrappers = wrappers
        self._restore = contextlib.ExitStack()
        self._averagings: list[tuple[DistributedDataParallel, Reducer, int]] = []
        _under_way.add(self)

    def __next__(self) -> tuple[_T, float]:
        for each in list(_under_way):  # An `enumerate` that is held may keep an earlier one open.
            if not set(self._wrappers).isdisjoint(each._wrappers):
                each._restore.close()
        if not self._pairs:
            self._finish()
            raise StopIteration
        for ddp in self._wrappers:
            reducer = reducer_of(ddp)
            if len(self._pairs) > 1:
                self._restore.enter_context(reducer.accumulating(ddp) if reducer else ddp.no_sync())
            elif reducer:
                self._averagings.append((ddp, reducer, reducer.averagings))
        return self._pairs.pop()

    def __iter__(self) -> Iterator[tuple[_T, float]]:
        with self._restore:
            while self._pairs:
                yield next(self)
        self._finish()

    def _finish(self) -> None:
        """The last iteration may have made no backward, as after `continue`."""
        before, self._averagings = self._averagings, []
        for ddp, reducer, count in before:
            if reducer.averagings == count:
                reducer.finish_accumulation(ddp)

    def close(self) -> None:
        self._restore.close()
        self._pairs.clear()
        self._averagings.clear()
