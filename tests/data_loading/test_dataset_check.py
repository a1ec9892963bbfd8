"""Datasets that differ between ranks or runs are refused, and those that only seem to are not."""

import collections
import random
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from runtime_manager import MismatchError


class Made:
    def __init__(self, sample, length=64):
        self.sample, self.length = sample, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


def different(seed):
    order = random.Random(seed).sample(range(64), 64)
    yield order
    yield [f"/data/{index}.png" for index in order]
    yield [{"tokens": list(range(index, 99))} for index in order]
    yield TensorDataset(torch.randn(64, 3, generator=torch.manual_seed(seed)), torch.arange(64))
    yield Made(lambda index: (torch.rand(3), order[index] % 2))
    yield Subset(Made(lambda index: torch.rand(3)), order)
    yield [[seed], [1 - seed]]
    yield [(f"<p>{each} words</p>", index) for index, each in enumerate(order)]
    yield Subset(Made(lambda index: torch.rand(3)), collections.deque(order))


def alike(seed):
    own, pictures = np.random.default_rng(seed), np.random.default_rng(9).random((64, 8))
    for chance in (0.02, 0.1, 0.5):
        yield Made(lambda index, p=chance: pictures[index][:: -1 if own.random() < p else 1])
    yield Made(lambda index: (pictures[index] + np.random.rand(), index))
    yield Made(lambda index: pictures[index] * (1 + 1e-4 * seed))
    yield Made(lambda index: {"path": Path(f"/host{seed}/{index}"), "host": seed})
    yield Made(lambda index: (index, f"copy{seed}_{index}", object(), time.time()))
    yield Made(lambda index: (f"/host {seed}/{index}.png".encode(), torch.rand(1)))
    yield Made(lambda index: index // bool(seed))
    yield Made(lambda index: torch.full((2,), torch.nan, dtype=torch.bfloat16), 2)


@pytest.mark.distributed(world_size=2)
def test_between_ranks(manager):
    for dataset in different(manager.rank):
        with pytest.raises(MismatchError, match=r"dataset of rank 1.*check_dataset=False"):
            manager.data_loader(dataset, 2)
        manager.data_loader(dataset, 2, check_dataset=False)
    assert all(len(manager.data_loader(dataset, 2)) for dataset in alike(manager.rank))


def test_at_a_resume(runtime):
    def resume(first, second, **options):
        state = runtime.data_loader(first, 2).state_dict()
        runtime.data_loader(second, 2, **options).load_state_dict(state)

    for pair in zip(different(0), different(1), strict=True):
        with pytest.raises(ValueError, match=r"another dataset.*check_dataset=False"):
            resume(*pair)
        resume(*pair, check_dataset=False)
    for seed in range(10):
        for pair in zip(alike(seed + 1), alike(seed + 2), strict=True):
            resume(*pair)


def test_a_transform_that_is_a_module_does_not_make_the_dataset_one_that_may_grow(runtime):
    first, second = (Made(int, length) for length in (50, 100))
    first.transform = second.transform = torch.nn.Sequential()
    state = runtime.data_loader(first, 2).state_dict()
    with pytest.raises(ValueError, match="length 50"):
        runtime.data_loader(second, 2).load_state_dict(state)


def test_it_takes_little_memory_and_reads_few_samples(runtime):
    read = []
    tracemalloc.start()
    runtime.data_loader(Subset(Made(read.append, 10**8), range(10**8)), 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**7 and len(read) <= 64
