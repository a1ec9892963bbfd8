"""`accumulate` and `no_sync`, against the gradients of one process."""

import contextlib
import random

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from runtime_manager import MismatchError
from tests.devices import on_every_device
from tests.training import build, count_tokens, gradients, kinds, texts, wrap


def backward(manager, model, batches, **options):
    scales = []
    for batch, scale in manager.accumulate(model, batches, weight=count_tokens, **options):
        (model(manager.to_device(batch)) * scale).backward()
        scales.append(scale)
    return scales


def expected(batches):
    model = build()
    if batches and count_tokens(rows := torch.cat(batches)):
        model(rows).backward()
    return gradients(model)


def counting(ddp):
    """Return a list that gets an item whenever DDP communicates."""
    calls = []
    ddp.register_comm_hook(None, lambda _, bucket: calls.append(1) or allreduce_hook(None, bucket))
    return calls


@pytest.mark.slow
@on_every_device
@pytest.mark.distributed(world_size=[1, 3, 4])
def test_uneven_and_empty_shares_give_the_gradients_of_one_process(manager):
    draw = random.Random(manager.world_size)
    for kind in kinds(manager):
        model, name = wrap(kind, build())
        group = manager.group(name) if name else manager
        for _ in range(3 if "compiled" in kind else 5):
            everyone = [
                [texts(draw.randint(1, 3), draw.randrange(999)) for _ in range(draw.randint(0, 3))]
                for _ in range(group.world_size)
            ]
            scales = backward(manager, model, everyone[group.rank])
            longest = max(sum(bool(count_tokens(b)) for b in theirs) for theirs in everyone)
            assert len(scales) == longest and all(type(scale) is float for scale in scales)
            torch.testing.assert_close(gradients(model), expected(sum(everyone, [])))  # noqa: RUF017
            assert all(
                type(p.grad) is type(p.data) for p in model.parameters() if p.grad is not None
            )
            model.zero_grad()
        assert backward(manager, model, [torch.full((2, 5), -1)]) == []


@pytest.mark.distributed(world_size=2)
def test_ddp_communicates_only_in_the_last_iteration(manager):
    batches = [texts(4, seed) for seed in range(4)]
    for options, rounds in [
        ({}, 1),
        ({"find_unused_parameters": True}, 1),
        ({"static_graph": True}, 3),
    ]:
        model = manager.wrap_ddp(build(), **options)
        calls = counting(model)
        for _ in range(2):
            model.zero_grad()
            calls.clear()
            backward(manager, model, batches[:3] if manager.is_main else batches[3:])
            assert len(calls) == rounds
            torch.testing.assert_close(gradients(model), expected(batches))


@pytest.mark.distributed(world_size=2)
def test_leaving_early_leaves_the_settings(manager):
    model, batches = manager.wrap_ddp(build()), [texts(4)] * 3

    def begin():
        return manager.accumulate(model, batches, weight=len)

    held = begin()
    for _ in held:
        assert not model.require_backward_grad_sync
        break
    assert model.require_backward_grad_sync
    with pytest.raises(KeyError) as still_held:
        for _ in held:
            raise KeyError
    assert model.require_backward_grad_sync and still_held

    next(held := begin())
    held.close()
    assert model.require_backward_grad_sync and list(held) == []

    next(held := enumerate(begin()))  # Nothing can tell that this one was left.
    assert [model.require_backward_grad_sync for _ in begin()] == [False, False, True]
    with manager.no_sync(model):
        assert [model.require_backward_grad_sync for _ in begin()] == [False] * 3
    assert model.require_backward_grad_sync


@pytest.mark.distributed(world_size=2)
def test_a_model_that_the_user_averages_needs_a_group(manager):
    model, batches = build(), [texts(3, seed) for seed in range(2)]
    with pytest.raises(ValueError, match="averages its gradients over no ranks"):
        backward(manager, model, batches)
    with pytest.raises(MismatchError, match="over no ranks"):
        backward(manager, (manager.wrap_ddp(model), model)[manager.rank], batches)
    model = build()
    backward(manager, model, [batches[manager.rank]], group=manager.process_group)
    torch.testing.assert_close(manager.all_reduce(gradients(model), "mean"), expected(batches))


@pytest.mark.distributed(world_size=4)
def test_a_step_that_was_cut_over_other_ranks_is_refused(manager):
    model, _ = wrap("tp", build())
    (step,) = manager.data_loader(texts(8), 8, micro_batch_size=1)
    for batches in (step, manager.to_device(step)):
        with pytest.raises(ValueError, match=r'over ranks 0-3, but.*group="dp"'):
            backward(manager, model, batches)
    parts = [manager.wrap_ddp(nn.Linear(1, 1), group=group) for group in ("dp", "tp")]
    with pytest.raises(ValueError, match="over different ranks"):
        backward(manager, nn.ModuleList(parts), [])


@pytest.mark.distributed(world_size=2)
def test_a_bad_weight_on_one_rank_raises_on_all(manager):
    model = manager.wrap_ddp(build())
    for bad in (-1, float("nan"), float("inf"), torch.ones(1), "3", None):
        with pytest.raises(MismatchError, match="weight must return") as caught:
            manager.accumulate(model, [1, bad][: manager.rank + 1], weight=lambda batch: batch)
        assert caught.value.ranks == (1,)
    with pytest.raises(TypeError, match="micro_batch_size"):
        manager.accumulate(model, texts(2), weight=len)
    with pytest.raises(TypeError, match="weight must be a function"):
        manager.accumulate(model, [], weight=4)
    weight = 1 + 2 * manager.rank
    assert list(manager.accumulate(model, [weight], weight=float)) == [(weight, weight / 2)]


@pytest.mark.slow
@on_every_device
@pytest.mark.distributed(world_size=2)
def test_no_sync_holds_back_communication(manager):
    batches = [torch.randint(11, (2, 5), generator=torch.manual_seed(seed)) for seed in range(4)]
    first, second = manager.to_device(manager.shard(batches))
    for kind in sorted(set(kinds(manager)) - {"tp"}):
        model, _ = wrap(kind, build())
        with contextlib.suppress(KeyError), manager.no_sync(model):
            (model(first) / 2).backward()
            raise KeyError
        grad = next(model.parameters()).grad
        assert (
            grad is None if kind == "fsdp" else len(set(manager.all_gather(grad.sum().item()))) == 2
        )
        with manager.no_sync(model, enabled=False):
            (model(second) / 2).backward()
        torch.testing.assert_close(gradients(model), expected(batches))


def test_no_sync_does_nothing_to_a_plain_module(runtime):
    with runtime.no_sync(model := build()):
        model(texts(4)).backward()
    torch.testing.assert_close(gradients(model), expected([texts(4)]))


@pytest.mark.parametrize("batch", [{"x": torch.ones(3)}, [torch.ones(3, 2), torch.ones(3)]])
def test_a_length_that_counts_fields_is_warned_of(runtime, batch):
    with pytest.warns(UserWarning, match="counts this batch's fields") as caught:
        runtime.accumulate(build(), [batch], weight=len)
    assert caught[0].filename == __file__
