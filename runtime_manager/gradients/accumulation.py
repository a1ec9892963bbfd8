"""One optimizer step over several micro-batches a rank, with the gradients of one process."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.comm import Communicator, Group, Signature, communicator_of
from runtime_manager.gradients.synchronization import averaging_group, ddp_modules, reraise
from runtime_manager.gradients.weights import Weighed, Weight, next_place, weigh
from runtime_manager.job.groups import Groups
from runtime_manager.process.streams import streams
from runtime_manager.step.ddp import reducer_of
from runtime_manager.step.reducer import Reducer

_T = TypeVar("_T")

_SIGNATURE = Signature("accumulate()")
_under_way: weakref.WeakSet[_Accumulation[Any]] = weakref.WeakSet()


def accumulate(
    groups: Groups, group: Group | None, model: nn.Module, batches: Iterable[_T], weight: Weight
) -> Iterator[tuple[_T, float]]:
    try:
        comm = communicator_of(group := group or averaging_group(groups, model))
    except (TypeError, ValueError) as error:
        communicator_of(groups.world).run("accumulate", reraise, error)
    wrappers, weighed, (counts, weights) = comm.run("accumulate", _agree, model, batches, weight)
    total = math.fsum(weights)
    scaled = [each._replace(amount=each.amount * comm.size / total) for each in weighed]

    # Every rank must join each forward and backward, so one that runs short repeats a batch.
    spare = scaled[-1].batch if scaled else None
    if total and 0 in counts:
        lender = next(rank for rank, count in enumerate(counts) if count)
        # Beside a string it travels as an object, so it arrives without a graph.
        _, lent = group.broadcast(("batch", spare), src=lender, key="accumulate")
        spare = spare if scaled else lent
    scaled += [
        Weighed(spare, 0.0, ("spare", comm.rank, at)) for at in range(len(scaled), max(counts))
    ]
    # With a static graph, DDP fails in a first backward that does not communicate.
    wrappers = [ddp for ddp in wrappers if not ddp.static_graph]
    return _Accumulation(model, wrappers, scaled, next_place(batches))


def is_accumulating() -> bool:
    """Whether an iteration that makes gradients is open."""
    return any(each.is_open for each in _under_way)


def _agree(
    comm: Communicator, model: nn.Module, batches: Iterable[Any], weight: Weight
) -> tuple[list[DistributedDataParallel], list[Weighed], Any]:
    wrappers, weighed = ddp_modules(model), weigh(comm, batches, weight)
    mine = len(weighed), math.fsum(each.amount for each in weighed)
    return wrappers, weighed, comm.exchange(_SIGNATURE, None, mine)


@contextlib.contextmanager
def _keeping_buffers(model: nn.Module) -> Iterator[None]:
    """One that has another shape afterwards is a cache that has grown, and stays."""
    before = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
        and buffer.layout is torch.strided
        and 0 not in buffer.stride()
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in before:
            if getattr(getattr(module, name, None), "shape", None) == values.shape == buffer.shape:
                setattr(module, name, buffer)
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(values)  # A backward may be yet to come.


class _Accumulation(Iterator[tuple[_T, float]]):
    """Yields each batch and its scale, with DDP's synchronisation off for all but the last.

    A generator would not do: `break` does not close one that the caller holds by name, and DDP
    would then never average again. Here each `for` has a generator that only it holds.
    """

    def __init__(
        self,
        model: nn.Module,
        wrappers: list[DistributedDataParallel],
        scaled: list[Weighed],
        place: object,
    ) -> None:
        self._model, self._wrappers, self._left, self._place = model, wrappers, scaled[::-1], place
        self.is_open = False
        self._restore = contextlib.ExitStack()
        self._averagings: list[tuple[DistributedDataParallel, Reducer, int]] = []
        self._owner = object()  # Of the random streams, which would keep this object alive.
        weakref.finalize(self, streams.end, self._owner)
        _under_way.add(self)

    def __next__(self) -> tuple[_T, float]:
        for each in list(_under_way):  # An `enumerate` that is held may keep an earlier one open.
            if each is self or not set(self._wrappers).isdisjoint(each._wrappers):
                each._restore.close()
                each.is_open = False
        if not self._left:
            streams.end(self._owner)
            self._finish()
            raise StopIteration
        batch, scale, at = self._left.pop()
        for ddp in self._wrappers:
            reducer = reducer_of(ddp)
            if self._left:
                self._restore.enter_context(reducer.accumulating(ddp) if reducer else ddp.no_sync())
            elif reducer:
                self._averagings.append((ddp, reducer, reducer.averagings))
        if not scale:
            self._restore.enter_context(_keeping_buffers(self._model))
        streams.begin_training(self._owner, (self._place, at))
        self.is_open = torch.is_grad_enabled()
        return batch, scale

    def __iter__(self) -> Iterator[tuple[_T, float]]:
        try:
            while self._left:
                yield next(self)
        finally:
            self._end_iteration()
        self._finish()

    def _end_iteration(self) -> None:
        self.is_open = False
        streams.end(self._owner)
        self._restore.close()

    def _finish(self) -> None:
        """The last iteration may have made no backward, as after `continue`."""
        before, self._averagings = self._averagings, []
        for ddp, reducer, count in before:
            if reducer.averagings == count:
                reducer.finish_accumulation(ddp)

    def close(self) -> None:
        self._end_iteration()
        self._left.clear()
        self._averagings.clear()
