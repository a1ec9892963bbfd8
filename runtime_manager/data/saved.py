"""Reading a loader's stored state, and refusing one that does not fit its dataset."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from runtime_manager.data.batching import Batching
from runtime_manager.data.fingerprint import Fingerprint
from runtime_manager.data.order import Position
from runtime_manager.data.reader import nested_datasets
from runtime_manager.data.samplers import attributes
from runtime_manager.state.leaves import has_state

_REQUIRED = ("epoch", "samples", "length", "seed", "shuffle")  # The first stored states have these.
_FIX = "so its position means nothing here. Use the same dataset, or leave the loader out of what"


def read_position(state: Mapping[str, Any], present: Position, batching: Batching) -> Position:
    if not isinstance(state, Mapping) or not all(isinstance(state.get(f), int) for f in _REQUIRED):
        raise ValueError(f"a loader's state has a number under each of {_REQUIRED}, not {state!r}")
    position = present._replace(**{f: state[f] for f in Position._fields if f in state})
    if ("shards" in state) != (present.progress is not None):
        raise ValueError(f"of this state and the loader, only one is a stream's, {_FIX} you load.")
    is_indexed = state.get("sampler") is None and "shards" not in state
    is_past_end = is_indexed and position.samples > position.length
    if min(position.epoch, position.samples) < 0 or is_past_end:
        raise ValueError(f"this state has a position outside the dataset: {position}")
    if "step" in state:
        return position
    earlier = position.epoch * batching.count(position.length)
    return position._replace(step=earlier + batching.count(position.samples))


def require_same_dataset(
    state: Mapping[str, Any], position: Position, dataset: Any, fingerprint: Fingerprint | None
) -> None:
    """A dataset with a state of its own may have changed since its loader was made, and grown."""
    parts = (e for part in nested_datasets(dataset) for e in (part, *attributes(part).values()))
    may_change = any(has_state(each) and not isinstance(each, nn.Module) for each in parts)
    if len(dataset) < position.length or (len(dataset) > position.length and not may_change):
        raise ValueError(
            f"this state is that of a dataset of length {position.length}, and the loader's has "
            f"length {len(dataset)}, {_FIX} you load."
        )
    if may_change or not (fingerprint and state.get("dataset")):
        return
    if difference := fingerprint.difference(Fingerprint.parse(state["dataset"])):
        raise ValueError(
            f"this state is that of another dataset: {difference}, {_FIX} you load. If you have "
            "changed the samples on purpose, pass check_dataset=False to data_loader."
        )
