"""`data_loader`, against the order that one rank gets and plain slicing of it."""

import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    StackDataset,
    Subset,
    get_worker_info,
    random_split,
)

from runtime_manager import DistributedLoader, DistributedRuntimeError, MismatchError


class Recording:
    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return index


class Drawing(Recording):
    def __getitem__(self, index):
        assert type(get_worker_info().dataset) is Drawing
        return random.random(), np.random.rand(), torch.rand(()).item()


def subgroups(manager):
    """A group of each size that this rank is in, by size. Size 1 is this rank alone."""
    groups = {1: [manager.new_group([r]) for r in range(manager.world_size)][manager.rank]}
    groups |= {n: manager.new_group(range(n)) for n in range(2, manager.world_size + 1)}
    return groups


def expected_steps(order, size, ranks, micro, drop_last):
    steps = [order[at : at + size] for at in range(0, len(order), size)]
    if steps and len(steps[-1]) < size and drop_last:
        steps.pop()
    elif len(steps) > 1 and len(steps[-1]) < ranks and micro is None:
        steps[-2:] = [steps[-2] + steps[-1]]
    return steps


def check_steps(group, steps, expected, micro, size):
    for step, whole in zip(steps, expected, strict=True):
        mine = np.array_split(whole, group.world_size)[group.rank].tolist()
        cut = [mine[at : at + micro] for at in range(0, len(mine), micro)] if micro else mine
        if micro and -(-size // micro) >= group.world_size:
            batches = [whole[at : at + micro] for at in range(0, len(whole), micro)]
            cut = [
                batches[i]
                for i in np.array_split(range(len(batches)), group.world_size)[group.rank]
            ]
        assert step == cut


@pytest.mark.slow
@pytest.mark.distributed(world_size=4)
def test_any_stop_resumes_on_any_ranks_with_any_sizes(manager):
    warnings.filterwarnings("ignore", "with drop_last")
    groups, draw = subgroups(manager), random.Random(0)

    def settings():
        ranks, micro = draw.randint(1, 4), draw.choice([None, 1, 2, 5])
        return ranks, micro, draw.randint(1 if micro else ranks, 11), draw.random() < 0.3

    def make(dataset, ranks, micro, size, drop_last, **options):
        options |= {"micro_batch_size": micro, "drop_last": drop_last, "collate_fn": list}
        options |= {"check_dataset": False}
        return groups[ranks] and manager.data_loader(dataset, size, group=groups[ranks], **options)

    for _ in range(200):
        length, first, second = draw.randint(4, 40), settings(), settings()
        options = {"shuffle": draw.random() < 0.8, "seed": draw.randrange(2**32)}
        alone = make(range(length), 1, None, length, False, **options)
        orders = [next(iter(alone)) for _ in range(3)]
        assert all(sorted(order) == list(range(length)) for order in orders)

        ranks, micro, size, drop_last = first
        expected = [expected_steps(o, size, ranks, micro, drop_last) for o in orders]
        taken, state = draw.randint(0, len(expected[1])), None
        if (loader := make(range(length), *first, **options)) is not None:
            check_steps(groups[ranks], list(loader), expected[0], micro, size)
            assert (len(loader), loader.epoch) == (len(expected[0]), 1)
            steps = list(itertools.islice(held := iter(loader), taken))
            check_steps(groups[ranks], steps, expected[1][:taken], micro, size)
            state = loader.state_dict()
            held.close()
            assert groups[ranks].all_gather_object(state) == [state] * ranks

        state, dataset = manager.broadcast(state), Recording(length)
        rest = orders[1][sum(map(len, expected[1][:taken])) :]
        ranks, micro, size, drop_last = second
        if (loader := make(dataset, *second)) is None:
            continue
        loader.load_state_dict(state)
        assert (loader.epoch, loader.state_dict()) == (1, state)
        if micro is None and 0 < len(rest) < ranks and not drop_last:
            with pytest.raises(ValueError, match=r"rest of the resumed epoch.*micro_batch_size"):
                iter(loader)
            continue
        for order in (rest, orders[2]):
            expected = expected_steps(order, size, ranks, micro, drop_last)
            check_steps(groups[ranks], list(loader), expected, micro, size)
            assert set(dataset.read) <= set(order)
        assert loader.epoch == 3


@pytest.mark.distributed(world_size=3, config={"seed": 5})
def test_gathered_steps_are_the_data_and_a_weighted_loss_is_exact(manager):
    data = torch.arange(46, dtype=torch.float64).view(23, 2)
    loader = manager.data_loader(data, 7)
    assert isinstance(loader, DistributedLoader) and loader.dataset is data
    assert loader.state_dict()["seed"] == 5
    model = manager.wrap_ddp(torch.nn.Linear(2, 1).double())
    gathered = []
    for x in loader:
        gathered.append(manager.all_gather(x))
        manager.all_reduce(model(x).mean(), "mean", weight=len(x)).backward()
        torch.testing.assert_close(model.module.weight.grad[0], gathered[-1].mean(0))
        model.zero_grad()
    assert torch.equal(torch.cat(gathered), data) and list(map(len, gathered)) == [7, 7, 9]


def test_a_break_keeps_the_position_until_the_next_for(runtime):
    loader = runtime.data_loader(range(6), 2)
    for _ in loader:
        break
    assert (loader.epoch, loader.state_dict()["samples"]) == (0, 2)
    assert [(loader.epoch, batch[0]) for batch in loader] == [(1, 0), (1, 2), (1, 4)]
    assert (loader.epoch, loader.state_dict()["samples"]) == (2, 0)


@pytest.mark.parametrize("interruption", [iter, lambda x: x.load_state_dict(x.state_dict())])
def test_a_pass_cannot_go_on_once_the_position_has_moved(runtime, interruption):
    loader = runtime.data_loader(range(6), 2)
    with pytest.raises(DistributedRuntimeError, match="one position"):
        for _ in loader:
            interruption(loader)


def test_an_epoch_that_drop_last_leaves_empty_is_warned_of(runtime):
    with pytest.warns(UserWarning, match="every epoch is empty") as caught:
        assert list(runtime.data_loader(range(3), 4, drop_last=True)) == []
    assert caught[0].filename == __file__


def test_a_dataset_may_grow_between_epochs(runtime):
    loader = runtime.data_loader(data := [0, 1, 2], 8)
    list(loader)
    data.append(3)
    assert loader.state_dict()["length"] == 4 and next(iter(loader)).tolist() == data


def test_a_state_that_does_not_fit_is_refused(runtime):
    loader = runtime.data_loader(range(6), 2)
    state = loader.state_dict()
    for change, words in [
        ({"length": 7}, "length 7"),
        ({"samples": 9}, "outside"),
        ({"seed": ""}, "number"),
    ]:
        with pytest.raises(ValueError, match=words):
            loader.load_state_dict(state | change)
    assert loader.state_dict() == state


@pytest.mark.parametrize("workers", [0, 1])
def test_iterating_leaves_the_global_random_state_alone(runtime, workers):
    def states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    assert len(list(runtime.data_loader(range(9), 2, shuffle=True, num_workers=workers))) == 5
    assert states() == before


@pytest.mark.distributed(world_size=2, config={"seed": 0})
def test_workers_draw_by_rank_and_epoch_and_resume(manager):
    def make(**options):
        return manager.data_loader(Drawing(14), 4, micro_batch_size=1, collate_fn=list, **options)

    loader = make(num_workers=2, persistent_workers=True)
    epochs = [list(loader), list(loader)]
    numbers = manager.all_gather(torch.tensor([b for e in epochs for step in e for b in step]))
    assert numbers.unique().numel() == 2 * 14 * 3

    manager.seed_everything(0)
    loader = make(num_workers=1)
    assert list(loader) == epochs[0] and next(iter(loader)) == epochs[1][0]
    state = loader.state_dict()
    assert state["samples"] == 4  # Not what was prefetched.
    (loader := make(num_workers=2)).load_state_dict(state)
    assert list(loader) == epochs[1][1:]

    peers = list(make(num_workers=1, group=subgroups(manager)[1]))
    assert manager.all_gather_object(peers) == [peers] * 2


@pytest.mark.distributed(world_size=2)
def test_ranks_that_differ_are_told(manager):
    rank = manager.rank
    for dataset, options, words in [
        (range(8 + rank), {}, "length=9"),
        (range(8), {"seed": rank}, "seed=1"),
        (range(8), {"shuffle": rank}, "shuffle=True"),
        (range(8), {"micro_batch_size": rank + 1}, "micro_batch_size=2"),
        (range(8), {"micro_batch_size": 1 - rank}, "rank 1: ValueError: micro_batch_size"),
    ]:
        with pytest.raises(MismatchError, match=words) as caught:
            manager.data_loader(dataset, 4, **options)
        assert caught.value.ranks == (1,)

    split, _ = random_split(range(20), [15, 5], torch.Generator().manual_seed(rank))
    wrapper = Recording(15)
    wrapper.inner = split
    for dataset in (
        split,
        Subset(split, range(9)),
        ConcatDataset([range(3), split]),
        StackDataset(x=wrapper),
    ):
        with pytest.raises(MismatchError, match="random_split"):
            manager.data_loader(dataset, 4)
    assert len(manager.data_loader(Subset(range(9), torch.tensor([3, 1])), 2)) == 1


@pytest.mark.distributed(world_size=2)
def test_a_peek_on_one_rank_is_a_mismatch(manager):
    loader = manager.data_loader(range(8), 4, shuffle=True)
    with pytest.raises(MismatchError, match=r"iter\(loader\)"):
        if manager.is_main:
            next(iter(loader))
        for batch in loader:
            manager.all_gather(batch)


@pytest.mark.distributed(world_size=2)
def test_what_would_undo_the_rules_is_refused(manager):
    for name in ("batch_sampler", "batch_size", "generator", "in_order", "misspelt"):
        with pytest.raises((TypeError, ValueError), match=name):
            manager.data_loader(range(8), 4, **{name: False})
    with pytest.raises(TypeError, match="to Shards as read"):
        manager.data_loader(iter(range(9)), 4)
    for length, size, words in [(1, 4, "dataset"), (8, 1, "global_batch_size")]:
        with pytest.raises(ValueError, match=f"{words}.*micro_batch_size"):
            manager.data_loader(range(length), size)
    with pytest.raises(TypeError, match="global_batch_size must be an int"):
        manager.data_loader(range(8), 4.0)
    assert list(manager.data_loader([], 4, micro_batch_size=1)) == []
