"""A sampler gives the ranks together what it gives one process."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)

from runtime_manager import MismatchError

DATA = range(100)


def weighted(generator=None, count=9000):
    return WeightedRandomSampler(range(1, 101), count, generator=generator)


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        self.generator.shuffle(order := list(DATA))
        return iter(order)


SEEDED = {
    "weighted": lambda: weighted(torch.Generator().manual_seed(1), 150),
    "random": lambda: RandomSampler(DATA, generator=torch.Generator().manual_seed(1)),
    "numpy": lambda: OwnGenerator(np.random.default_rng(1)),
    "legacy numpy": lambda: OwnGenerator(np.random.RandomState(1)),
    "python": lambda: OwnGenerator(random.Random(1)),
}


@pytest.mark.distributed(world_size=2)
def test_one_with_a_generator_gives_torchs_epochs_through_breaks_and_resumes(manager):
    for make in SEEDED.values():
        plain, state = DataLoader(DATA, 10, sampler=make()), None
        for taken in (None, 3, None, None):
            expected, found = list(itertools.islice(plain, taken)), []
            for part in (2, taken and taken - 2):
                loader = manager.data_loader(DATA, 10, sampler=make())
                state and loader.load_state_dict(state)
                found += map(manager.all_gather, itertools.islice(loader, part))
                part == 1 and loader.end_epoch()
                state = loader.state_dict()
            assert torch.equal(torch.cat(found), torch.cat(expected))


@pytest.mark.distributed(world_size=2)
def test_each_epoch_draws_anew_alike_on_all_ranks_and_after_a_resume(manager):
    torch.manual_seed(manager.rank)
    before, loader = torch.get_rng_state(), manager.data_loader(DATA, 500, sampler=weighted())
    epochs = [[(manager.all_gather(b), loader.state_dict()) for b in loader] for _ in range(2)]
    first, second = (torch.cat([batch for batch, _ in each]) for each in epochs)
    assert len(loader) == 18 and not torch.equal(first, second)
    assert abs(first.double().mean() - 66) < 1 and torch.equal(torch.get_rng_state(), before)

    alone = [manager.new_group([rank]) for rank in range(2)][manager.rank]
    loader = manager.data_loader(DATA, 7, sampler=weighted(), group=alone)
    loader.load_state_dict(state := epochs[1][16][1])
    assert torch.equal(torch.cat(list(loader)), second[8500:])
    for other in ({"sampler": RandomSampler(DATA, True, 9000)}, {"sampler": weighted(count=9)}, {}):
        with pytest.raises(ValueError, match="sampler"):
            manager.data_loader(DATA, 7, **other).load_state_dict(state)


class InPlace:
    def __init__(self, shuffle=random.shuffle):
        self.order, self.shuffle = list(DATA), shuffle

    def __iter__(self):
        self.shuffle(self.order)
        return iter(self.order)


class Counting:
    epochs = 0

    def __iter__(self):
        yield from np.random.default_rng(self.epochs).permutation(100)
        self.epochs += 1


class ByClass:
    def __init__(self):
        self.generators = [np.random.default_rng(seed) for seed in range(2)]
        self.cycles = {"all": itertools.cycle(range(49))}

    def __iter__(self):
        for each in self.generators:
            yield from (next(self.cycles["all"]) + each.integers(50) for _ in range(50))


class SeededByEpoch(OwnGenerator):
    def set_epoch(self, epoch):
        self.generator = random.Random(epoch)


class Wrapping:
    def __init__(self):
        self.parts = [SEEDED["random"]()]

    def __iter__(self):
        return itertools.chain(*self.parts)


@pytest.mark.parametrize(
    "make",
    [
        InPlace,
        lambda: InPlace(random.Random(0).shuffle),
        Counting,
        Wrapping,
        ByClass,
        lambda: SeededByEpoch(None),
        lambda: RandomSampler(DATA, generator=torch.default_generator),
    ],
)
def test_one_that_remembers_earlier_epochs_resumes_at_any_step(runtime, make):
    def run(state=None):
        loader = runtime.data_loader(DATA, 40, sampler=make(), seed=0, collate_fn=list)
        loader.peek()
        state and loader.load_state_dict(state)
        for step in loader.steps(10):
            loader.step == 4 and loader.end_epoch()
            yield step, loader.state_dict()

    steps, states = zip(*run(), strict=True)
    assert len({tuple(step) for step in steps}) >= 9  # `Counting` repeats an unfinished epoch.
    for done, state in enumerate(states, 1):
        assert tuple(step for step, _ in run(state)) == steps[done:]


class Resumable:
    done = level = 0

    def __iter__(self):
        for index in range(self.done, 1000):
            self.done += 1
            yield index % 100

    def state_dict(self):
        return {"done": self.done, "level": self.level}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_one_that_counts_its_draws_may_be_in_the_state(runtime, tmp_path):
    def begin():
        return {"sampler": (s := Resumable()), "loader": runtime.data_loader(DATA, 30, sampler=s)}

    for _ in (state := begin())["loader"].steps(3):
        state["sampler"].level += 1
    runtime.save_checkpoint(tmp_path, state)
    runtime.load_checkpoint(tmp_path, state := begin())
    rest = torch.cat(list(state["loader"])).tolist()
    assert rest == [index % 100 for index in range(90, 1000)] and state["sampler"].level == 3


def test_a_loader_for_each_epoch_draws_anew_unless_it_is_given_a_seed(runtime):
    def orders(make, **options):
        loaders = (runtime.data_loader(DATA, 100, sampler=make(n), **options) for n in range(3))
        return len({tuple(each.peek().tolist()) for each in loaders})

    def at_epoch(epoch):
        (sampler := DistributedSampler(DATA, 1, 0)).set_epoch(epoch)
        return sampler

    assert orders(lambda _: weighted()) == orders(at_epoch) == 3
    assert orders(lambda _: weighted(), seed=0) == 1


def test_a_peek_does_not_fix_the_weights(runtime):
    (loader := runtime.data_loader(DATA, 100, sampler=(sampler := weighted(count=100)))).peek()
    sampler.weights[1:] = 0
    assert [batch.max() for batch in loader] == [0]


def test_an_endless_one_has_steps_and_no_length(runtime):
    loader = runtime.data_loader(DATA, 60, sampler=itertools.cycle(DATA))
    assert [batch[0] for batch in loader.steps(4)] == [0, 60, 20, 80] and loader.epoch == 0
    with pytest.raises(TypeError, match=r"steps\(total\)"):
        len(loader)


def test_set_epoch_is_called(runtime):
    sampler, plain = (DistributedSampler(DATA, 1, 0) for _ in range(2))
    batches = BatchSampler(sampler, 100, False)
    loader = runtime.data_loader(DATA, batch_sampler=batches, batches_per_step=1, collate_fn=list)
    for epoch in range(2):
        plain.set_epoch(epoch)
        assert list(loader) == [[list(plain)]]


@pytest.mark.distributed(world_size=2)
def test_a_batch_sampler_gives_micro_batches_of_any_size(manager):
    batches = [[0], [1, 2, 3], [4, 5], [6, 7, 8, 9]]
    loader = manager.data_loader(DATA, batch_sampler=batches, batches_per_step=3, collate_fn=list)
    steps, model = list(loader), manager.wrap_ddp(manager.place_module(torch.nn.Linear(1, 1)))
    assert steps == [[batches[:2], batches[3:]], [batches[2:3], []]][manager.rank]
    scales = [scale for _, scale in manager.accumulate(model, steps[0], weight="samples")]
    assert scales == [[1 / 3, 1], [2 / 3, 0]][manager.rank] and len(loader) == 2


class FailsOnRank1(list):
    def __iter__(self):
        if torch.distributed.get_rank() == 1:
            raise OSError(random.random())
        return super().__iter__()


@pytest.mark.distributed(world_size=2)
def test_samplers_that_would_go_wrong_are_errors_on_all_ranks(manager):
    with pytest.raises(ValueError, match="DistributedSampler"):
        manager.data_loader(DATA, 4, sampler=DistributedSampler(DATA))
    with pytest.raises(ValueError, match="only one"):
        manager.data_loader(DATA, 4, sampler=DATA, shuffle=True)
    before = random.getstate()
    for sampler in (OwnGenerator(random.Random(manager.rank)), FailsOnRank1(DATA)):
        with pytest.raises(MismatchError, match="rank 1"):
            iter(manager.data_loader(DATA, 4, sampler=sampler))
    assert random.getstate() == before
