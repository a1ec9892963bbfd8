"""torch's planners, writer and reader, with the runtime's collectives between their steps.

`dcp.save` and `dcp.load` would talk through torch's object collectives, which nothing checks, and
report a rank's failure as a `BaseException` that names no file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.serialization import default_restore_location

from runtime_manager.checkpoint.call import explained
from runtime_manager.checkpoint.entries import Route, key_of
from runtime_manager.comm import Lockstep

_FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


class _SavePlanner(dcp.DefaultSavePlanner):
    def transform_object(self, write_item: dcp.WriteItem, object: Any) -> Any:
        return object  # What is no tensor has been pickled already.


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # Without the path, whose pickle differs between versions of Python.


def write(
    call: Lockstep,
    partial: Path,
    items: Mapping[str, Tensor | io.BytesIO],
    routes: Mapping[str, Route],
    balance: bool,
) -> None:
    """Write every rank's items, and then torch's index of them.

    An item that several ranks have is written by the lowest or, with `balance`, by any one.
    """
    group = call.group
    planner = _SavePlanner(dedup_save_to_lowest_rank=not balance, **_FLAT)
    # Copying ahead opens a stream on the accelerator, even in a job that does not use it.
    writer = _Writer(partial, per_thread_copy_ahead=0 if call.comm.device.type == "cpu" else 10**7)
    planner.set_up_planner(dict(items), is_coordinator=group.is_main)
    writer.set_up_storage_writer(group.is_main)
    plan = writer.prepare_local_plan(planner.create_local_plan())

    offers = group.gather_object((plan, {key: routes[key] for key in items}), key=call.title)
    plans = None
    if offers is not None:
        plans, metadata = planner.create_global_plan([plan for plan, _ in offers])
        merged = {key: route for _, theirs in offers[::-1] for key, route in theirs.items()}
        metadata = dataclasses.replace(metadata, planner_data=merged)
        plans = writer.prepare_global_plan(plans)
    plan = group.scatter(plans, key=call.title)

    with explained(f"cannot write into {partial.parent}"), _without_crc32():
        written = writer.write_data(planner.finish_plan(plan), planner).wait()
    if (results := group.gather_object(written, key=call.title)) is not None:
        with explained(f"cannot write into {partial.parent}"):
            writer.finish(metadata, results)


@contextlib.contextmanager
def _without_crc32() -> Iterator[None]:
    """`torch.load` never checks the sum that `torch.save` spends a fifth of its time on."""
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(before)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, reader: Reader) -> None:
        super().__init__(**_FLAT)
        self._reader = reader

    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        key = read_item.dest_index.fqn
        with explained(f"cannot unpickle {key!r} from {self._reader.checkpoint}"):
            self.state_dict[key] = torch.load(value, self._place, weights_only=False)

    def _place(self, storage: Any, location: str) -> Any:
        """What was on the saving rank's accelerator goes to this rank's device."""
        device = "cpu" if location == "cpu" else str(self._reader.device)
        return default_restore_location(storage, device)


class Reader:
    """Reads a checkpoint's items for one rank. It does not communicate.

    Attributes:
        targets: By key, the tensors that a load has chosen to read the stored ones into.
    """

    def __init__(self, checkpoint: Path, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.targets: dict[str, Tensor] = {}
        self._reader = dcp.FileSystemReader(checkpoint)
        with explained(f"cannot read {checkpoint / '.metadata'}", "The checkpoint is damaged."):
            self._metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(self._metadata, False)
        self.keys = self._metadata.state_dict_metadata.keys()

    def shape(self, key: str) -> list[int]:
        stored: Any = self._metadata.state_dict_metadata[key]
        return list(stored.size)

    def is_sharded(self, key: str) -> bool:
        stored: Any = self._metadata.state_dict_metadata[key]
        return len(stored.chunks) > 1

    def read_object(self, route: Route) -> Any:
        return self.read_into({key_of(route): None})[key_of(route)]

    def read_into(self, targets: dict[str, Any]) -> dict[str, Any]:
        """Fill the tensors of `targets` with this rank's parts, and replace its other values."""
        planner = _LoadPlanner(self)
        planner.set_up_planner(targets, self._metadata)
        self._reader.read_data(planner.create_local_plan(), planner).wait()
        return planner.state_dict
