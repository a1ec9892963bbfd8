"""`data_loader`: checking its arguments, and that all ranks have those and the same data."""

from __future__ import annotations

import warnings
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from runtime_manager.comm import Lockstep, lockstep
from runtime_manager.data.batching import Batching
from runtime_manager.data.fingerprint import Fingerprint, fingerprint
from runtime_manager.data.lane_workers import OPTIONS
from runtime_manager.data.loader import DistributedLoader
from runtime_manager.data.order import Position
from runtime_manager.data.reader import Collator, Reader
from runtime_manager.data.sampled import Sampled
from runtime_manager.data.samplers import nested_samplers
from runtime_manager.data.sharded import Sharded
from runtime_manager.data.shards import Stream, is_stream
from runtime_manager.data.sources import Indexed, Source
from runtime_manager.errors import MismatchError, name_ranks, outliers, require_count
from runtime_manager.process import seeding
from runtime_manager.process.streams import streams

_REFUSED = {
    "batch_size": "pass global_batch_size, which counts the samples of all ranks",
    "generator": "pass seed",
}


@lockstep
def data_loader(
    call: Lockstep,
    dataset: Any,
    global_batch_size: int | None,
    *,
    micro_batch_size: int | None,
    shuffle: bool,
    seed: int | None,
    configured_seed: int | None,
    drop_last: bool,
    sampler: Any,
    batch_sampler: Any,
    batches_per_step: int | None,
    check_dataset: bool,
    options: dict[str, Any],
) -> DistributedLoader:
    of_batches = batch_sampler is not None
    if is_stream(dataset):
        has_sampler = of_batches or sampler is not None
        _check_for_stream(micro_batch_size, bool(drop_last), has_sampler)
    else:
        _require_index(dataset)
    sizes = _sizes(of_batches, global_batch_size, micro_batch_size, batches_per_step)
    batching = Batching(*sizes, bool(drop_last), of_batches, call.comm.rank, call.comm.size)
    _check_options(options)
    source: Source
    reader: Reader
    if is_stream(dataset):
        of_workers = {name: each for name, each in options.items() if name in OPTIONS}
        DataLoader([], **options)  # type: ignore[arg-type]  # It checks them.
        source = Sharded(call.comm, Stream(dataset, bool(check_dataset)), batching, of_workers)
        reader = Collator({n: each for n, each in options.items() if n not in OPTIONS})
    else:
        source = _source(dataset, bool(shuffle), sampler, batch_sampler)
        reader = Reader(dataset, _with_prefetching(options, batching))
    length = len(reader.dataset)
    extent = str(source) if isinstance(source, Sharded) else f"length={length}"
    seed = None if seed is None else seeding.require_seed(seed)

    mine = streams.seed, streams.initial_seed(), streams.count("loaders")
    last_seeds, run_seeds, counts = zip(*call.all_gather(mine), strict=True)
    if seed is None:
        is_shared = len(set(last_seeds)) == 1 and streams.seed is not None
        seed = (streams.seed if is_shared else configured_seed) or 0
        if isinstance(source, Sampled) and counts[0]:  # It may be made anew for each epoch.
            seed = seeding.derive_seed(seed, counts[0])
    call.require_same(
        "the arguments",
        f"{extent}, seed={seed}, shuffle={bool(shuffle)}, {batching}, "
        f"sampler={sampler is not None}, check_dataset={bool(check_dataset)}",
        "Every rank must pass the whole dataset, and the same seed and sizes.",
    )
    batching.require_no_empty_share(batching.global_size, "a batch of global_batch_size")
    if isinstance(source, Indexed):
        batching.require_no_empty_share(length, "the dataset")
        if length and not batching.count(length):
            warnings.warn(
                f"with drop_last, {length} samples make no batch of {batching.global_size}, so "
                "every epoch is empty.",
                stacklevel=9,
            )
    is_read = check_dataset and not isinstance(source, Sharded)
    agreed = _require_same_data(call, fingerprint(reader)) if is_read else None
    streams.next_number("loaders")
    position = Position(0, 0, length, seed, bool(shuffle), 0, run_seeds[0], counts[0])
    return DistributedLoader(
        call.comm, dataset, source, batching, reader, source.begin(position), agreed
    )


def _require_index(dataset: Any) -> None:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise TypeError(
            "data_loader needs a dataset with a length and an index, an IterableDataset or Shards, "
            f"and not a {type(dataset).__name__}. For a generator, pass the function that makes it "
            "to Shards as read."
        )


def _check_for_stream(micro_size: int | None, drop_last: bool, has_sampler: bool) -> None:
    if has_sampler:
        raise ValueError("a stream has no indices for a sampler to draw. Pass shuffle=True.")
    if drop_last:
        raise ValueError(
            "a stream refuses drop_last, since several steps near an epoch's end may be short. In "
            "loader.steps(total) every step is full."
        )
    if micro_size is None:
        raise ValueError(
            "a stream needs micro_batch_size, since a rank may get no samples near an epoch's end. "
            "Each step is then a list of batches for accumulate."
        )


def _sizes(
    of_batches: bool, global_size: int | None, micro_size: int | None, per_step: int | None
) -> tuple[int, int | None]:
    if of_batches and per_step is not None and global_size is None and micro_size is None:
        return require_count("batches_per_step", per_step), 1
    if of_batches or per_step is not None:
        raise TypeError(
            "a batch_sampler goes with batches_per_step, the number of its batches in a step over "
            "all ranks, and not with global_batch_size or micro_batch_size."
        )
    micro_size = None if micro_size is None else require_count("micro_batch_size", micro_size)
    return require_count("global_batch_size", global_size), micro_size


def _source(dataset: Any, shuffle: bool, sampler: Any, batch_sampler: Any) -> Source:
    if shuffle + (sampler is not None) + (batch_sampler is not None) > 1:
        raise ValueError("shuffle, sampler and batch_sampler each set the order: pass only one.")
    if (given := sampler if batch_sampler is None else batch_sampler) is None:
        return Indexed(dataset)
    for _, each in nested_samplers(given):
        if isinstance(each, DistributedSampler) and each.num_replicas > 1:
            raise ValueError(
                "data_loader divides the samples among the ranks itself, so a DistributedSampler "
                "would leave most of them out. Pass shuffle=True, or the sampler that one process "
                "would use."
            )
    return Sampled(given, batch_sampler is not None)


def _check_options(options: dict[str, Any]) -> None:
    for name in sorted(options.keys() & _REFUSED.keys()):
        raise TypeError(
            f"data_loader cuts the batches itself, and takes no {name}: {_REFUSED[name]}."
        )
    if not options.get("in_order", True):
        raise ValueError("data_loader refuses in_order=False, which would mix the steps' samples.")


def _with_prefetching(options: dict[str, Any], batching: Batching) -> dict[str, Any]:
    workers = options.get("num_workers")
    if workers and batching.micro_size and options.get("prefetch_factor") is None:
        # A step takes all its batches at once, so the workers must have that many ready.
        each_takes = batching.micro_size * batching.world_size * workers
        return {**options, "prefetch_factor": max(2, -(-batching.global_size // each_takes))}
    return options


def _require_same_data(call: Lockstep, mine: Fingerprint) -> Fingerprint:
    """Return the first rank's fingerprint, less the fields that any rank has found augmented."""
    everyone = [Fingerprint(*each) for each in call.all_gather(tuple(mine))]
    first = everyone[0]
    stable = {n: v for n, v in first.fields.items() if all(n in each.fields for each in everyone)}
    agreed = first._replace(fields=stable)
    differences = dict(zip(call.comm.ranks, map(agreed.difference, everyone), strict=True))
    if other := [rank for rank, difference in differences.items() if difference]:
        same = [rank for rank in differences if rank not in other]
        error = MismatchError(
            f"the dataset of {name_ranks(other)} is not that of {name_ranks(same)}: "
            f"{differences[other[0]]}. The ranks would repeat some samples and miss others, or "
            "train on each other's validation samples. Sort lists of files, and give each shuffle, "
            "random_split or random data one seed for all ranks. If the datasets are meant to "
            "differ, pass check_dataset=False." + streams.advice(),
            outliers([same, other]),
        )
        raise call.comm.raised_by_all(error)
    return agreed
