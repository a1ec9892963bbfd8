"""What each micro-batch of a step weighs, and where its random numbers come from."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from runtime_manager.comm import Communicator
from runtime_manager.data import MicroBatches
from runtime_manager.errors import name_ranks
from runtime_manager.process.streams import streams

Weight = Callable[[Any], object] | Literal["samples"]


class Weighed(NamedTuple):
    batch: Any
    amount: float
    at: object  # Its place within the step.


def weigh(comm: Communicator, batches: Iterable[Any], weight: Weight) -> list[Weighed]:
    """Those that weigh more than 0."""
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be a list of micro-batches, not a {type(batches).__name__}. Give "
            "data_loader a micro_batch_size, or put a single batch in a list."
        )
    if not (callable(weight) or (isinstance(weight, str) and weight == "samples")):
        raise TypeError(f'weight must be a function of a batch, or "samples", not {weight!r}.')
    cut_over = batches.ranks if isinstance(batches, MicroBatches) else None
    if cut_over is not None and set(cut_over) != set(comm.ranks):
        raise ValueError(
            f"the loader cut this step over {name_ranks(cut_over)}, but the gradients are averaged "
            f"over {name_ranks(comm.ranks)}. Give data_loader the data-parallel ranks, as in "
            'group="dp".'
        )
    if (step := _as_step(batches)) is not None:
        pairs = zip(step, step.sizes.items(), strict=True)
        weighed = [Weighed(batch, _amount(batch, size, weight), at) for batch, (at, size) in pairs]
    elif isinstance(weight, str):
        raise ValueError(
            'weight="samples" needs a step of a loader with micro_batch_size, or what to_device '
            "makes of one, in its own order, since only that knows its batches' sizes. For other "
            "batches, pass a function, as in lambda batch: len(batch[0])."
        )
    else:
        numbered = enumerate(batches)
        weighed = [Weighed(b, _as_weight(weight(b)), (comm.rank, at)) for at, b in numbered]
        if weight is len and weighed and _has_fields(weighed[0].batch):
            warnings.warn(
                "weight=len counts this batch's fields, and not its samples, so uneven batches "
                "would weigh the same. Pass the length of one field, as in lambda batch: "
                "len(batch[0]).",
                stacklevel=6,
            )
    return [each for each in weighed if each.amount]


def next_place(batches: Iterable[Any]) -> object:
    """The place of a new accumulation over these, for the random streams."""
    if (step := _as_step(batches)) is None:
        return streams.initial_seed(), streams.next_number("accumulations")
    step.accumulations[0] += 1
    return step.place, step.accumulations[0]


def _as_step(batches: Iterable[Any]) -> MicroBatches | None:
    """A step to which the user has added batches, or from which taken any, is just a list."""
    if isinstance(batches, MicroBatches) and len(batches) == len(batches.sizes):
        return batches
    return None


def _amount(batch: Any, samples: int, weight: Weight) -> float:
    if isinstance(weight, str):
        return samples
    if weight is len and isinstance(batch, list | tuple | Mapping) and len(batch) != samples:
        raise ValueError(
            f"weight=len counts the {len(batch)} fields of this {type(batch).__name__}, and not "
            f'its {samples} samples. Pass weight="samples".'
        )
    return _as_weight(weight(batch))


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
