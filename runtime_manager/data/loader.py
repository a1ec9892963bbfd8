"""`DistributedLoader`: torch's DataLoader, with a position that all ranks share."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, StackDataset, Subset

from runtime_manager.comm import Communicator, Lockstep, Signature, lockstep
from runtime_manager.data.order import Batching
from runtime_manager.data.sampler import BatchSampler, Position, as_array
from runtime_manager.errors import DistributedRuntimeError, require_count
from runtime_manager.process import seeding

_REFUSED = {
    "batch_size": "pass global_batch_size, which counts the samples of all ranks",
    "sampler": "pass shuffle=True, or put a torch Subset around the dataset",
    "batch_sampler": "pass global_batch_size and micro_batch_size",
    "generator": "pass seed",
}


class MicroBatches(list[Any]):
    """One rank's part of a step. `ranks` are those that share it, for `accumulate` to check."""

    def __init__(self, batches: Iterable[Any] = (), ranks: tuple[int, ...] | None = None) -> None:
        super().__init__(batches)
        self.ranks = ranks


class DistributedLoader:
    """This rank's share of each step of a dataset. `DistributedRuntime.data_loader` makes one.

    Each `for` over it is the next epoch, and starting one is collective. An epoch's order depends
    on the seed, the epoch and the dataset's length, and never on the number of ranks, so a run can
    stop on some ranks and resume on others. Its length is the number of steps in a whole epoch.

    Example:
        >>> loader = manager.data_loader(range(10), 4)
        >>> [manager.all_gather(batch).tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
        >>> loader.epoch
        1
    """

    def __init__(
        self,
        comm: Communicator,
        dataset: Any,
        batching: Batching,
        position: Position,
        options: dict[str, Any],
    ) -> None:
        self._comm = comm
        self._dataset = dataset
        self._batching = batching
        self._position = position
        self._handed_out = position.samples  # Apart, since it changes at every step.
        self._pass: object = None  # Stands for the pass that has begun and not ended.
        self._sampler = BatchSampler(batching, position, bool(options.get("num_workers")))
        self._generator = torch.Generator()  # Without one, DataLoader draws from the global one.
        self._loader = DataLoader(
            dataset, batch_sampler=self._sampler, generator=self._generator, **options
        )

    @property
    def dataset(self) -> Any:
        """The dataset that was given to `data_loader`. Not collective.

        Example:
            >>> len(manager.data_loader(range(10), 4).dataset)
            10
        """
        return self._dataset

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. Not collective.

        It goes up when a pass ends. After a `break` it stays, until the next `for`.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> [loader.epoch for _ in loader], loader.epoch
            ([0, 0, 0], 1)
        """
        return self._position.epoch

    def __len__(self) -> int:
        """The number of steps in a whole epoch, which is the same on all ranks."""
        return self._batching.count(len(self._dataset))

    def __iter__(self) -> Iterator[Any]:
        """Begin the next epoch or, after `load_state_dict`, the rest of the saved one. Collective.

        Raises:
            MismatchError: The ranks are not all beginning the same epoch.
            ValueError: There is no `micro_batch_size`, and fewer samples are left than ranks.
        """
        position = self._comm.run("iter(loader)", self._agree_on_next_pass)
        self._move_to(position)
        self._pass = object()
        self._sampler.seek(position)
        seed = seeding.derive_seed("workers", position.seed, position.epoch, position.samples)
        self._generator.manual_seed(seeding.seed_for_rank(seed, self._batching.rank))
        return self._steps(iter(self._loader), self._pass)

    def state_dict(self) -> dict[str, Any]:
        """Return the position, which is the same on all ranks. Not collective.

        Returns:
            The epoch, the number of samples that it has handed out, the dataset's length, the seed
            and `shuffle`. Samples that workers have only prefetched do not count.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> [loader.state_dict()["samples"] for _ in loader]
            [4, 8, 10]
        """
        length = self._position.length if self._handed_out else len(self._dataset)
        return self._position._replace(samples=self._handed_out, length=length)._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` give the rest of the saved epoch. Not collective.

        Args:
            state: What `state_dict` returned, on any number of ranks and with any batch sizes. Its
                seed and `shuffle` replace this loader's.

        Raises:
            ValueError: `state` is not a loader's, or is that of a dataset of another length.

        Example:
            >>> first, second = (manager.data_loader(range(10), size) for size in (4, 3))
            >>> _ = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> [manager.all_gather(batch).tolist() for batch in second]
            [[4, 5, 6], [7, 8, 9]]
        """
        fields = Position._fields
        if not isinstance(state, Mapping) or not all(isinstance(state.get(f), int) for f in fields):
            raise ValueError(f"a loader's state has a number under each of {fields}, not {state!r}")
        position = Position(*(state[field] for field in fields))
        if position.length != len(self._dataset):
            raise ValueError(
                f"this state is that of a dataset of length {position.length}, and the loader's "
                f"has length {len(self._dataset)}, so its position means nothing here. Use the "
                "same dataset, or leave the loader out of what you load."
            )
        if position.epoch < 0 or not 0 <= position.samples <= position.length:
            raise ValueError(f"this state has a position outside the dataset: {state!r}")
        self._move_to(position)

    def _move_to(self, position: Position) -> None:
        self._position, self._handed_out, self._pass = position, position.samples, None

    def _agree_on_next_pass(self, comm: Communicator) -> Position:
        position, length = self._position, len(self._dataset)
        if self._pass is not None:  # The latest one was left early.
            position = position._replace(epoch=position.epoch + 1, samples=0)
        if position.samples == 0:  # The dataset may grow between epochs.
            position = position._replace(length=length)
            self._batching.require_no_empty_share(length, "the dataset")
        elif (rest := position.length - position.samples) and not self._batching.drop_last:
            self._batching.require_no_empty_share(rest, "the rest of the resumed epoch")
        comm.exchange(Signature("iter(loader)", _describe(self._batching, position)))
        return position

    def _steps(self, batches: Iterator[Any], this_pass: object) -> Iterator[Any]:
        if self._pass is not this_pass:
            raise self._superseded()
        position, whole = self._position, self._batching.micro_size is None
        for starts, _, own in self._batching.steps(position.samples, position.length):
            size = starts.step
            for start in starts:
                if whole:
                    step = next(batches)
                else:
                    step = MicroBatches([next(batches) for _ in own], self._comm.ranks)
                self._handed_out = start + size
                yield step
                if self._pass is not this_pass:
                    raise self._superseded()
        next(batches, None)  # DataLoader stops its workers when it finds its end.
        self._move_to(position._replace(epoch=position.epoch + 1, samples=0))

    def _superseded(self) -> DistributedRuntimeError:
        rank = self._comm.ranks[self._comm.rank]
        return DistributedRuntimeError(
            f"rank {rank} went on with a pass over a loader that has since begun another pass, or "
            "loaded a state. A loader has one position: start a new `for`, or make another one.",
            [rank],
        )


@lockstep
def data_loader(
    call: Lockstep,
    dataset: Any,
    global_batch_size: int,
    micro_batch_size: int | None,
    shuffle: bool,
    seed: int,
    drop_last: bool,
    options: dict[str, Any],
) -> DistributedLoader:
    batching = Batching(
        require_count("global_batch_size", global_batch_size),
        None if micro_batch_size is None else require_count("micro_batch_size", micro_batch_size),
        bool(drop_last),
        call.comm.rank,
        call.comm.size,
    )
    position = Position(0, 0, _length(dataset), seeding.require_seed(seed), bool(shuffle))
    options = _check_options(options, batching)
    call.require_same(
        "the arguments",
        _describe(batching, position),
        "Every rank must pass the whole dataset, and the same seed and sizes.",
    )
    call.require_same(
        "the indices of a Subset",
        f"indices with the digest {_digest_of_subsets(dataset)}",
        "Give random_split a torch.Generator with one seed for all ranks. Else some would train "
        "on the others' validation samples.",
    )
    batching.require_no_empty_share(position.length, "the dataset")
    batching.require_no_empty_share(batching.global_size, "a batch of global_batch_size")
    if position.length and not batching.count(position.length):
        warnings.warn(
            f"with drop_last, {position.length} samples make no batch of {batching.global_size}, "
            "so every epoch is empty.",
            stacklevel=9,
        )
    return DistributedLoader(call.comm, dataset, batching, position, options)


def _describe(batching: Batching, position: Position) -> str:
    return (
        f"epoch {position.epoch} from sample {position.samples}, length={position.length}, "
        f"seed={position.seed}, shuffle={position.shuffle}, "
        f"global_batch_size={batching.global_size}, micro_batch_size={batching.micro_size}, "
        f"drop_last={batching.drop_last}"
    )


def _length(dataset: Any) -> int:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, IterableDataset) or not indexable:
        raise TypeError(
            "data_loader needs a dataset with a length and an index, not an IterableDataset or "
            f"other stream such as this {type(dataset).__name__}. Give each rank a stream of its "
            'own, and pass its batches to accumulate, as in "Train on a stream" in the guide.'
        )
    return len(dataset)


def _check_options(options: dict[str, Any], batching: Batching) -> dict[str, Any]:
    for name in sorted(options.keys() & _REFUSED.keys()):
        raise TypeError(
            f"data_loader cuts the batches itself, and takes no {name}: {_REFUSED[name]}."
        )
    if not options.get("in_order", True):
        raise ValueError("data_loader refuses in_order=False, which would mix the steps' samples.")
    workers = options.get("num_workers")
    if workers and batching.micro_size and options.get("prefetch_factor") is None:
        # A step takes all its batches at once, so the workers must have that many ready.
        each_takes = batching.micro_size * batching.world_size * workers
        return {**options, "prefetch_factor": max(2, -(-batching.global_size // each_takes))}
    return options


def _digest_of_subsets(dataset: object) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for indices in _subset_indices(dataset, set()):
        indices = as_array(indices) if isinstance(indices, range) else indices
        digest.update(np.asarray(indices.cpu() if torch.is_tensor(indices) else indices).tobytes())
    return digest.hexdigest()


def _subset_indices(dataset: object, seen: set[int]) -> Iterator[Any]:
    """Those of every `Subset` in the dataset, under any wrappers."""
    if isinstance(dataset, Subset):
        yield dataset.indices
    held = list(getattr(dataset, "__dict__", {}).values())
    if isinstance(dataset, ConcatDataset | StackDataset):
        parts = dataset.datasets
        held += parts.values() if isinstance(parts, dict) else parts
    for part in held:
        if hasattr(type(part), "__getitem__") and id(part) not in seen:
            seen.add(id(part))
            yield from _subset_indices(part, seen)
