"""Ranks share their random streams outside a batch, and each batch has its own."""

import logging
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from runtime_manager import DistributedRuntime, MismatchError, PeerError
from runtime_manager.process import generators
from tests import simulator
from tests.devices import on_every_device, on_simulator


def draw():
    on_device = torch.rand((), device=DistributedRuntime().device, dtype=torch.float64)
    return [*draw_on_cpu(), on_device.item()]


def draw_on_cpu():
    return [random.random(), np.random.randn(), torch.rand((), dtype=torch.float64).item()]


class Drawing:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draw_on_cpu()


def loader_of(manager, **options):
    return manager.data_loader(Drawing(), 4, collate_fn=list, **options)


def flat(value):
    return [x for each in value for x in flat(each)] if isinstance(value, list) else [value]


def wrapped(manager, **options):
    return manager.wrap_ddp(manager.place_module(nn.Linear(1, 1)), **options)


def epoch(manager, model, **options):
    """For each step, each micro-batch's samples and what its iteration draws."""
    steps = loader_of(manager, micro_batch_size=1, **options)
    return [[[b, draw()] for b, _ in manager.accumulate(model, s, weight=len)] for s in steps]


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_a_batch_draws_the_same_on_any_ranks_and_workers_after_any_draws(manager):
    alone = [manager.new_group([rank]) for rank in range(2)][manager.rank]
    models = wrapped(manager, group=alone), wrapped(manager)
    manager.seed_everything(3)
    expected = epoch(manager, models[0], group=alone)
    for workers in (0, 2):
        manager.seed_everything(3)
        draw()
        found = epoch(manager, models[1], num_workers=workers)
        assert found == [step[2 * manager.rank :][:2] for step in expected]


@on_every_device
@pytest.mark.distributed(world_size=2, config={"seed": 0})
def test_nothing_repeats(manager):
    model, drawn = wrapped(manager), []
    for _ in range(2):
        loader = loader_of(manager)
        drawn += [[batch, draw()] for _ in range(2) for batch in loader]
        for step in loader_of(manager, micro_batch_size=1):
            for batches in (step, manager.to_device(step), [1], [1] * manager.rank):
                drawn += [draw() for _ in manager.accumulate(model, batches, weight=bool)]
    everyone = flat(manager.all_gather_object(drawn))
    assert len(set(everyone)) == len(everyone) > 500


def through_zip(manager, model):
    for _ in zip(loader_of(manager), loader_of(manager), strict=False):
        draw()


def through_break(manager, model):
    for _ in (held := loader_of(manager).steps(9)):
        for _ in (also_held := manager.accumulate(model, [1, 1], weight=bool)):
            draw()
            break
        break
    return held, also_held


def through_an_exception(manager, model):
    with pytest.raises(ZeroDivisionError) as held:
        for _ in loader_of(manager):
            draw()[0] / 0
    with pytest.raises(ZeroDivisionError) as also_held:
        list(manager.data_loader(Drawing(), 4, collate_fn=lambda batch: draw()[0] / 0))
    return held, also_held


def through_a_thread(manager, model):
    loader = loader_of(manager)
    (thread := threading.Thread(target=next, args=[held := iter(loader)])).start()
    thread.join()
    return held


def through_a_dropped_iterator(manager, model):
    next(iter(loader_of(manager)))
    next(manager.accumulate(model, [1, 1], weight=bool))
    loader_of(manager).peek()


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_the_shared_streams_are_untouched(manager):
    model = wrapped(manager)
    manager.seed_everything(1)
    expected = draw(), draw()
    loops = through_zip, through_break, through_an_exception, through_a_thread
    for loop in (*loops, through_a_dropped_iterator, epoch):
        manager.seed_everything(1)
        first = draw()  # NumPy now holds the second of a pair of normal numbers.
        held = loop(manager, model)
        assert (first, draw()) == expected, (loop, held)


def test_an_evaluation_inside_a_step_leaves_that_steps_draws(runtime):
    def steps(evaluate):
        runtime.seed_everything(0)
        loader, other = loader_of(runtime), loader_of(runtime)
        return [(draw(), evaluate and [draw() for _ in other], draw())[::2] for _ in loader]

    assert steps(True) == steps(False)


def test_a_kept_iterator_keeps_its_body_until_the_streams_are_set(runtime, tmp_path):
    runtime.seed_everything(0)
    expected = draw()
    runtime.seed_everything(0)
    next(held := iter(loader_of(runtime)))
    assert draw() != expected
    runtime.save_checkpoint(tmp_path, {})
    for set_streams in (
        lambda: runtime.seed_everything(0),
        lambda: runtime.load_checkpoint(tmp_path, {}),
    ):
        set_streams()
        next(held := iter(loader_of(runtime)))
        set_streams()
        del held
        assert draw() == expected


def test_a_loader_for_each_epoch_draws_the_same_after_a_resume(runtime, tmp_path):
    runtime.seed_everything(0)
    first = list(loader_of(runtime))
    runtime.save_checkpoint(tmp_path, {})
    second = list(loader_of(runtime))
    runtime.seed_everything(5)
    runtime.load_checkpoint(tmp_path, {})
    assert list(loader_of(runtime)) == second != first


@pytest.mark.distributed(world_size=2)
def test_the_order_follows_a_seed_that_all_ranks_gave(manager):
    def order(seed):
        seed()
        return manager.all_gather(manager.data_loader(range(20), 20, shuffle=True).peek()).tolist()

    default = order(lambda: torch.manual_seed(1))
    assert order(lambda: manager.seed_everything(42 + manager.rank)) == default
    first, second = (order(lambda s=s: manager.seed_everything(s)) for s in (1, 2))
    assert default != first != second and sorted(first) == list(range(20))


def body_and_iteration(per_rank):
    with DistributedRuntime(seed=0, seed_per_rank=per_rank) as manager:
        model = wrapped(manager)
        manager.seed_everything(0, per_rank=per_rank)
        expected = [draw() for _ in range(4)]
        manager.seed_everything(0, per_rank=per_rank)
        drawn = [draw() for _ in loader_of(manager)]
        assert drawn + [draw() for _ in manager.accumulate(model, [1], weight=bool)] == expected
        return drawn


@pytest.mark.parametrize("per_rank", [False, True])
def test_seed_per_rank_leaves_the_generators_alone_in_training(ranks, per_rank):
    first, second = (each.value for each in ranks.run(body_and_iteration, per_rank, nproc=2))
    assert first and (first != second) == per_rank


def test_numpys_state_is_read_as_numpy_reads_it():
    np.random.seed(0)
    for count in range(300):  # Past the end of the key, with and without a kept normal number.
        np.random.randn(count % 4)
        expected = generators.capture(generators.CPU)
        aside = generators.capture(generators.CPU, will_seed=True)
        np.random.randn(count % 3)
        generators.restore(aside, generators.CPU)
        assert generators.as_plain(aside) == generators.capture(generators.CPU) == expected


def save_shared(folder):
    with DistributedRuntime(seed=0) as manager:
        draw()
        for _ in loader_of(manager):
            manager.save_checkpoint(folder, {}, keep=1)
        return draw()


def save_after_the_main_rank_has_drawn(folder):
    with DistributedRuntime(seed=0) as manager:
        manager.is_main and draw()
        manager.save_checkpoint(folder, {})
        return draw()


def test_ranks_that_share_them_go_on_from_the_first_ranks_on_another_number(ranks, tmp_path):
    saved = ranks.run(save_after_the_main_rank_has_drawn, tmp_path, nproc=2)[0].value
    assert saved and [o.value for o in ranks.run(load_shared, tmp_path, nproc=3)] == [saved] * 3


def test_pretrained_weights_do_not_bring_their_order(runtime, tmp_path):
    def order(seed, *folder):
        runtime.shutdown()
        runtime.start().seed_everything(seed)
        (runtime.load_checkpoint if folder else runtime.save_checkpoint)(tmp_path, {})
        return runtime.data_loader(range(50), 50, shuffle=True).peek().tolist()

    assert order(1) == order(1, tmp_path) != order(2, tmp_path) == order(2)


def test_a_seeding_that_fork_rng_undoes_makes_nothing_repeat(runtime):
    runtime.seed_everything(0)
    drawn = []
    for _ in range(3):
        drawn += [draw()[2] for _ in runtime.accumulate(nn.Linear(1, 1), [[1]], weight=len)]
        drawn += [draw()[2] for _ in loader_of(runtime)]
        with torch.random.fork_rng([]):
            runtime.seed_everything(1234)
    assert len(set(drawn)) == 12


@pytest.mark.distributed(world_size=2)
def test_a_mismatch_in_a_batch_names_the_draws(manager):
    for _ in loader_of(manager).steps(1):
        with pytest.raises(MismatchError, match="seed_per_rank=False"):
            manager.all_reduce(torch.zeros(random.randrange(10**4)))


def load_shared(folder):
    with DistributedRuntime(seed=1) as manager:
        manager.load_checkpoint(folder, {})
        return draw()


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(2, 3), (1, 2)], ids=str)
def test_shared_streams_are_restored_on_any_ranks(ranks, device, tmp_path, sizes):
    saved = ranks.run(device.wrap(save_shared), tmp_path, nproc=sizes[0])[0].value
    loaded = ranks.run(device.wrap(load_shared), tmp_path, nproc=sizes[1])
    assert saved and [each.value for each in loaded] == [saved] * sizes[1]


@pytest.mark.distributed(world_size=2)
def test_ranks_that_train_on_the_same_draws_get_one_warning(manager):
    def warnings_of(seed, steps, draws=True):
        manager.seed_everything(seed)
        optimizer, records = torch.optim.SGD((model := wrapped(manager)).parameters()), []
        logging.getLogger("runtime_manager").addFilter(note := records.append)
        for _ in steps:
            model(torch.rand(1) if draws else torch.ones(1)).backward()
            optimizer.step()
        logging.getLogger("runtime_manager").removeFilter(note)
        return manager.all_reduce(sum("seed_per_rank" in each.getMessage() for each in records))

    assert warnings_of(0, manager.data_loader(range(100), 2)) == 0
    assert warnings_of(0, range(50), draws=False) == 0
    assert [warnings_of(0, range(50)) for _ in range(2)] == [1, 0]


class FailsOnRank1(Drawing):
    def __getitem__(self, index):
        return draw_on_cpu()[0] / (torch.distributed.get_rank() != 1)


def fail_in_a_fetch():
    with DistributedRuntime(seed=0) as manager:
        for batch in manager.data_loader(FailsOnRank1(), 4):
            manager.all_gather(batch)


def test_a_dataset_that_raises_on_one_rank_is_an_error_on_all(ranks):
    first, second = (o.error for o in ranks.run(fail_in_a_fetch, nproc=2, print_errors=False))
    assert isinstance(first, PeerError) and first.ranks == (1,)
    assert isinstance(second, ZeroDivisionError)


@on_simulator
@pytest.mark.distributed(world_size=2)
def test_a_batch_does_not_wait_for_the_device(manager):
    model, loader = wrapped(manager), loader_of(manager, micro_batch_size=1)
    before = simulator.host_syncs()
    assert sum(len(list(manager.accumulate(model, step, weight=len))) for step in loader) == 6
    assert simulator.host_syncs() == before
