import random

import numpy as np
import pytest
import torch

from runtime_manager.errors import ConfigError
from runtime_manager.process.seeding import seed_for_rank
from runtime_manager.process.streams import streams

seed_everything = streams.seed_everything


def draw():
    return random.random(), np.random.random(), torch.rand(2, dtype=torch.float64).tolist()


def stream(seed, rank=0):
    seed_everything(seed, rank)
    return draw()


@pytest.mark.parametrize("seed", [0, 7, np.int64(7), 2**32 - 1])
def test_rank_0_has_the_plain_stream(seed):
    random.seed(int(seed))
    np.random.seed(seed)
    torch.manual_seed(seed)
    assert draw() == stream(seed)


def test_neighbouring_seeds_and_ranks_differ_in_every_library():
    drawn = [stream(seed, rank) for seed in range(4) for rank in range(4)]
    for library in zip(*drawn, strict=True):
        assert len(set(map(str, library))) == 16
    assert stream(1, 1) == drawn[5]


@pytest.mark.parametrize("seed", [0, 1, 2**31, 2**32 - 1])
def test_ranks_of_a_job_never_share_the_32_bits_that_torch_uses(seed):
    ranks = {*range(20_000), *(2**bit for bit in range(32))}
    seeds = {seed_for_rank(seed, rank) for rank in ranks}
    assert len(seeds) == len(ranks)
    assert all(0 <= derived < 2**32 for derived in seeds)


def test_a_sweep_of_seeds_shares_no_stream():
    assert len({seed_for_rank(seed, rank) for seed in range(64) for rank in range(64)}) == 64 * 64


@pytest.mark.parametrize("seed", [-1, 2**32, 1.0, "1", None, True])
def test_a_bad_seed_changes_nothing(seed):
    expected = stream(3)
    seed_everything(3)
    with pytest.raises(ConfigError, match="seed must be an integer"):
        seed_everything(seed)
    assert draw() == expected
