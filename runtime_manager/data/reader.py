"""Fetching batches through torch's DataLoader, each under the random streams of its place."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, StackDataset, get_worker_info

from runtime_manager.compat import torch_data
from runtime_manager.data.outline import outline
from runtime_manager.data.samplers import attributes
from runtime_manager.process import generators
from runtime_manager.process.streams import streams

Fetch = tuple[object, list[Any]]  # A batch's place and indices.


class Reader:
    """`options` are for the DataLoader.

    Attributes:
        may_draw: Whether a fetch may draw random numbers in this process.
    """

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self.dataset, self.options = dataset, options
        self.has_workers = bool(options.get("num_workers"))
        self.may_draw = not self.has_workers
        self._feed = _Feed()
        self._generator = torch.Generator("cpu")  # Without one, it draws from the global one.
        self._loader, self._settings = self._new_loader(), _settings(dataset)

    def _new_loader(self) -> DataLoader[Any]:
        feed: Any = self._feed
        return DataLoader(
            self.dataset, batch_sampler=feed, generator=self._generator, **self.options
        )

    def once(self, **changes: Any) -> Reader:
        """Another reader for a few batches, with at most one worker, which does not stay."""
        fewer = {"num_workers": int(self.has_workers), "persistent_workers": False}
        return Reader(self.dataset, {**self.options, **fewer, **changes})

    def read(self, fetches: Iterable[Fetch], seed: int) -> Iterator[Any]:
        """Start the workers. Pass what this returns to `fetch`."""
        if self.options.get("persistent_workers"):
            before, self._settings = self._settings, _settings(self.dataset)
            if before != self._settings:  # Their copies of the dataset are out of date.
                self._loader = self._new_loader()
        self._feed.batches = (_Indices(*f) if self.has_workers else f[1] for f in fetches)
        self._generator.manual_seed(seed)
        return torch_data.start(self._loader)

    def fetch(
        self,
        batches: Iterator[Any],
        places: Sequence[object],
        owner: object,
        fetched: list[Any],
        in_background: bool = False,
    ) -> None:
        """Fill `fetched` up to a batch for each place. Then end `owner`'s batch, or begin another.

        After a dataset's error it is filled with None, so that the next step begins with its own.
        """
        try:
            for place in places[len(fetched) :]:
                if self.may_draw:
                    if in_background and fetched:  # The loop's own thread needs the streams too.
                        streams.give_way(owner)
                    streams.begin(owner, place)
                fetched.append(next(batches))
        except Exception as error:
            if self.has_workers and str(error).startswith("DataLoader timed out"):
                raise  # That batch is still to come.
            for _ in places[len(fetched) + 1 :]:
                with contextlib.suppress(Exception):
                    next(batches)
            fetched[:] = [None] * len(places)
            if isinstance(error, StopIteration):
                raise RuntimeError("the dataset raised StopIteration") from error
            raise

    def read_all(self, fetches: Sequence[Fetch]) -> Iterator[Any]:
        """Each batch in turn, with no batch of the streams left open in between."""
        batches, owner = self.read(fetches, 0), object()
        for place, _ in fetches:
            fetched: list[Any] = []
            with streams.lock:
                try:
                    self.fetch(batches, [place], owner, fetched)
                finally:
                    streams.end(owner)
            yield fetched[0]


class Collator(Reader):
    """For steps that hold a stream's samples, in place of indices."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(_AsGiven(), options)
        self.may_draw = options.get("collate_fn") is not None

    def read(self, fetches: Iterable[Fetch], seed: int) -> Iterator[Any]:
        if self.options.get("pin_memory"):
            return super().read(fetches, seed)
        # The DataLoader would add nothing but a tenth of the time, if samples are quick to read.
        return map(self._loader.collate_fn, (samples for _, samples in fetches))


class _AsGiven:
    def __len__(self) -> int:
        return 0

    def __getitems__(self, samples: list[Any]) -> list[Any]:
        return samples


class _Feed:
    """The DataLoader's batch sampler, which must stay one object."""

    batches: Iterator[list[Any]]

    def __iter__(self) -> Iterator[list[Any]]:
        return self.batches


class _Indices(list[Any]):
    """Indices that seed the worker which unpickles them, just before it reads those samples.

    A wrapper around the dataset could seed too, but would stand in its place in
    `get_worker_info()`.
    """

    def __init__(self, place: object, indices: list[Any]) -> None:
        super().__init__(indices)
        self._place = place

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (self._place, list(self))


def _seed_worker(place: object, indices: list[Any]) -> list[Any]:
    if get_worker_info() is not None:
        generators.seed(place, generators.CPU)
    return indices


def nested_datasets(dataset: object, seen: set[int] | None = None) -> Iterator[Any]:
    """It, and all that can be indexed in it, under any wrappers."""
    seen = set() if seen is None else seen
    yield dataset
    held = list(attributes(dataset).values())
    if isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
        held += parts.values() if isinstance(parts, dict) else parts
    for part in held:
        if hasattr(type(part), "__getitem__") and id(part) not in seen:
            seen.add(id(part))
            yield from nested_datasets(part, seen)


def _settings(dataset: Any) -> list[object]:
    """What changes when the user changes the dataset or its transform, as for a new epoch."""
    parts = list(nested_datasets(dataset))[::-1]
    return [len(dataset), outline(parts, trusts_set_epoch=False)]
