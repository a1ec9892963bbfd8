"""The loops that people write around a loader, unbroken and through a save and a load."""

import contextlib
import functools
import itertools
import multiprocessing
import warnings

import pytest
import torch
from torch.utils.data import Subset, get_worker_info

from runtime_manager import CheckpointError, DistributedRuntimeError


def make(runtime, length=6, size=2, **options):
    return runtime.data_loader(range(length), size, collate_fn=list, **options)


def test_steps_go_across_epochs_and_on_after_a_break(runtime):
    steps = (loader := make(runtime)).steps(5)
    for _ in steps:
        break
    assert len(steps) == 4
    assert [(loader.step, b) for b in steps] == [(2, [2, 3]), (3, [4, 5]), (4, [0, 1]), (5, [2, 3])]
    assert (len(steps), list(loader.steps(2)), list(loader), loader.epoch) == (0, [], [[4, 5]], 2)


def test_steps_over_no_samples_are_an_error(runtime):
    loader = make(runtime, 0, micro_batch_size=1)
    for call in (loader.peek, lambda: next(loader.steps(1))):
        with pytest.raises(ValueError, match="no step"):
            call()


@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": [5, 3, 1, 0, 2]}], ids=str)
def test_peek_gives_the_next_step_and_moves_nothing(runtime, options):
    loader = make(runtime, **options)
    expected = loader.peek()
    for step in loader.steps(7):
        state = loader.state_dict()
        assert step == expected
        expected = loader.peek()
        assert loader.state_dict() == state


def test_end_epoch_ends_a_for_and_does_nothing_between_epochs(runtime):
    (loader := make(runtime)).end_epoch()
    assert [loader.end_epoch() or batch for batch in loader] == [[0, 1]] and loader.epoch == 1
    assert [loader.end_epoch() or batch for batch in loader.steps(3)] == [[0, 1]] * 2


def test_a_state_from_the_step_that_ends_an_epoch_resumes_with_an_empty_pass(runtime):
    for ends_early in (False, True):
        loader = make(runtime)
        (*_, state) = [(ends_early and loader.end_epoch()) or loader.state_dict() for _ in loader]
        (loader := make(runtime)).load_state_dict(state)
        assert (loader.epoch, list(loader), loader.epoch, len(list(loader))) == (0, [], 1, 3)
        loader.load_state_dict(state)
        with pytest.warns(UserWarning, match=r"loader\.epoch") as caught:
            list(loader)
        assert caught[0].filename == __file__


def test_zip_and_islice_complete_a_pass_with_its_last_step(runtime, tmp_path):
    first, second = loaders = [make(runtime), make(runtime)]
    for epoch in range(3):
        runtime.load_checkpoint(tmp_path, {"loaders": loaders}, missing_ok=True)
        assert len(list(itertools.islice(zip(first, second, strict=False), 3 + epoch))) == 3
        runtime.save_checkpoint(tmp_path, {"loaders": loaders})
    assert (first.epoch, second.epoch) == (3, 3)


class Bar:
    """Like tqdm's, it keeps what it was given."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        for item in self.items:  # noqa: UP028
            yield item


@pytest.mark.parametrize("keep", [Bar, iter])
def test_a_kept_iterator_does_not_make_a_finished_loop_run_again(runtime, keep):
    def rest(loader):
        (resumed := make(runtime)).load_state_dict(loader.state_dict())
        return resumed.epoch, len(list(resumed))

    first, second = make(runtime), make(runtime)
    kept, inside = keep(zip(first, second, strict=False)) if keep else None, []
    for _ in kept:
        try:
            raise KeyError
        except KeyError:
            inside.append(rest(second))
        assert rest(second) == inside[-1]
    assert inside == [(0, 2), (0, 1), (0, 0)] and rest(first) == rest(second) == (1, 3)

    kept = keep(enumerate(first))
    for _ in kept:
        first.end_epoch()
        assert rest(first) == (1, 0)
        break
    assert rest(first) == (2, 3)


def test_a_loop_that_may_run_again_over_its_iterator_is_not_over(runtime):
    steps, epochs = iter(loader := make(runtime)), []
    for _ in range(3):
        for _ in itertools.islice(steps, 1):
            pass
        epochs.append(loader.epoch)
    assert epochs == [0, 0, 0]


def test_a_step_that_times_out_is_still_to_come(runtime):
    released = multiprocessing.Event()
    options = {"num_workers": 1, "timeout": 0.2, "multiprocessing_context": "fork"}
    loader = runtime.data_loader(range(2), 1, collate_fn=lambda b: released.wait() and b, **options)
    with pytest.raises(RuntimeError, match="timed out"):
        next(steps := iter(loader))
    released.set()
    found = []
    while loader.epoch == 0:
        with contextlib.suppress(RuntimeError):
            found += itertools.islice(steps, 1)
    assert found == [[0], [1]]


def test_end_epoch_ends_one_whose_first_step_has_raised(runtime):
    loader = runtime.data_loader(range(2), 1, collate_fn=lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(loader)
    loader.end_epoch()
    assert loader.epoch == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_a_step_that_raises_is_skipped_only_if_the_caller_goes_on(runtime, workers):
    def collate(batch):
        return 1 // (batch != [2]) * batch

    options = {"micro_batch_size": 1, "collate_fn": collate, "num_workers": workers}
    for begin in (iter, lambda loader: loader.steps(3)):
        steps = begin(loader := runtime.data_loader(range(6), 2, **options))
        next(steps)
        with pytest.raises(ZeroDivisionError):
            next(steps)
        assert loader.state_dict()["samples"] == 2
        assert (next(steps), loader.step) == ([[4], [5]], 2)


def test_a_first_save_warns_of_an_epoch_that_a_look_has_used_up(runtime, tmp_path, caplog):
    next(iter(loader := make(runtime)))
    for _ in range(loader.epoch, 2):
        list(loader)
        runtime.save_checkpoint(tmp_path, {"loader": loader})
    assert caplog.text.count("loader.peek()") == 1


def test_a_new_for_may_not_drop_what_a_resume_would_train_on(runtime, tmp_path):
    next(iter(loader := make(runtime)))
    runtime.load_checkpoint(tmp_path, {"loader": loader}, missing_ok=True)
    with pytest.raises(DistributedRuntimeError, match=r"peek.*steps.*end_epoch"):
        iter(loader)
    loader.end_epoch()
    assert (loader.epoch, len(list(loader))) == (1, 3)


def test_a_first_state_has_its_step_worked_out(runtime):
    state = {"epoch": 2, "samples": 2, "length": 6, "seed": 0, "shuffle": False}
    (loader := make(runtime)).load_state_dict(state)
    assert [(loader.step, batch) for batch in loader] == [(8, [2, 3]), (9, [4, 5])]


class KnowsItsEpoch:
    epoch = 0

    def __len__(self):
        return 1

    def __getitem__(self, index):
        assert get_worker_info() is not None
        return self.epoch, get_worker_info().seed


def test_persistent_workers_stay_until_the_dataset_changes(runtime):
    options = {"num_workers": 1, "persistent_workers": True}
    loader = runtime.data_loader(Subset(dataset := KnowsItsEpoch(), [0]), 1, **options)
    loader.peek()
    seen = []
    for dataset.epoch in (0, 1, 1, 2):
        seen += [(epoch.item(), seed.item()) for epoch, seed in loader]
    assert [epoch for epoch, _ in seen] == [0, 1, 1, 2] and seen[1] == seen[2]


def test_persistent_workers_see_new_items_and_a_changed_transform(runtime):
    dataset = Subset([], [0])
    dataset.transform = functools.partial(int)
    options = {"num_workers": 1, "persistent_workers": True, "check_dataset": False}
    loader = runtime.data_loader(dataset, 1, collate_fn=with_strength, **options)
    for item, strength in ((0, 0), (1, 0), (1, 1)):
        dataset.dataset[:], dataset.transform.strength = [item], strength
        assert list(loader) == [([item], strength)]


def with_strength(batch):
    return batch, get_worker_info().dataset.transform.strength


class Growing(list):
    def state_dict(self):
        return {"items": list(self)}

    def load_state_dict(self, state):
        self[:] = state["items"]


def test_a_dataset_with_a_state_is_loaded_before_its_loader(runtime, tmp_path):
    def begin():
        dataset = Growing(range(2))
        return {"loader": runtime.data_loader(dataset, 2, collate_fn=list), "dataset": dataset}

    (state := begin())["dataset"] += [2, 3]
    next(state["loader"].steps(1))
    runtime.save_checkpoint(tmp_path, state)
    runtime.load_checkpoint(tmp_path, state := begin())
    assert list(state["loader"]) == [[2, 3]]

    state = {"step": 0, "loader": make(runtime)}
    runtime.save_checkpoint(tmp_path, {"step": 1, "loader": make(runtime, 8)})
    with pytest.raises(CheckpointError, match="length 8"):
        runtime.load_checkpoint(tmp_path, state)
    assert state["step"] == 0


@pytest.mark.distributed(world_size=3)
def test_micro_batches_are_those_of_one_rank(manager):
    warnings.simplefilter("error")
    model = manager.wrap_ddp(manager.place_module(torch.nn.BatchNorm1d(1)))
    (step,) = manager.data_loader(torch.arange(100.0)[:, None], 100, micro_batch_size=16)
    assert manager.all_gather_object(list(map(len, step))) == [[16] * 3, [16, 16], [16, 4]]
    for x, scale in manager.accumulate(model, step, weight="samples"):
        (model(x).sum() * scale).backward()
    assert model.module.num_batches_tracked == len(step)


def test_the_weight_of_a_loaders_batch_is_its_samples(runtime):
    model, pairs = torch.nn.Linear(1, 1), [(torch.ones(1), torch.ones(1))] * 4
    (step,) = runtime.data_loader(pairs, 4, micro_batch_size=3)
    scales = [s for _, s in runtime.accumulate(model, runtime.to_device(step), weight="samples")]
    assert scales == [0.75, 0.25]
    with pytest.raises(ValueError, match=r'2 fields.*3 samples.*weight="samples"'):
        runtime.accumulate(model, step, weight=len)
    with pytest.raises(ValueError, match="needs a step of a loader"):
        runtime.accumulate(model, list(step), weight="samples")
    step.sort(key=lambda batch: len(batch[0]))
    with pytest.raises(ValueError, match="in its own order"):
        runtime.accumulate(model, step, weight="samples")
