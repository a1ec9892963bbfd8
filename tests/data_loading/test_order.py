"""The shuffle: a permutation, an even one, and the same in every release."""

import collections

import numpy as np
import pytest

from runtime_manager.data.order import Permutation


def order(length, seed=0, epoch=0):
    return Permutation(length, seed, epoch)(np.arange(length)).tolist()


@pytest.mark.parametrize("length", [1, 2, 7, 63, 64, 65, 1000, 100_003])
def test_every_index_comes_once(length):
    assert sorted(order(length)) == list(range(length))


def test_the_order_never_changes():
    """Stored checkpoints hold positions in it."""
    assert order(10, seed=3, epoch=2) == [8, 4, 2, 0, 6, 9, 7, 5, 1, 3]
    assert Permutation(10**10, 0, 0)(np.array([0, 10**10 - 1])).tolist() == [2268579029, 7187686704]


def test_seeds_and_epochs_do_not_stand_in_for_each_other():
    orders = {tuple(order(30, seed, epoch)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_all_orders_of_a_few_samples_are_equally_likely():
    counts = collections.Counter(tuple(order(3, seed)) for seed in range(600))
    chi_squared = sum((count - 100) ** 2 / 100 for count in counts.values())
    assert len(counts) == 6 and chi_squared < 20.5  # The 99.9th percentile.


def test_neighbours_in_a_sorted_dataset_are_spread_as_by_chance():
    tenths = np.array(order(100_000)) // 10_000
    pairs = np.bincount(tenths[:-1] * 10 + tenths[1:], minlength=100)
    assert ((pairs - 1000) ** 2 / 1000).sum() < 126  # The 99.9th percentile.
