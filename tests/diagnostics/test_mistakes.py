"""Six mistakes that raise nothing, made as a new user would make them. Rank 2 is the odd one."""

import logging
import time

import pytest
import torch

from runtime_manager import MismatchError, NonFiniteError
from tests.devices import on_every_device
from tests.training import adam, build, texts, wrap

pytestmark = [on_every_device, pytest.mark.distributed(world_size=3)]


def backward(manager, model, step=0):
    model(manager.to_device(texts(6, seed=3 * step + manager.rank))).backward()


def train(manager, model, optimizer, steps=2):
    for step in range(steps):
        backward(manager, model, step)
        optimizer.step()
        optimizer.zero_grad()


def accused(manager, *targets):
    with pytest.raises(MismatchError) as caught:
        manager.check_replicas(*targets)
    assert manager.all_reduce(1) == 3
    return caught.value.ranks, str(caught.value)


def test_a_learning_rate_that_differs(manager, tmp_path):
    for kind in ("ddp", "fsdp"):
        model, _ = wrap(kind, build())
        optimizer = torch.optim.SGD(model.parameters(), 0.3 if manager.rank == 2 else 0.1)
        train(manager, model, optimizer)
        ranks, text = accused(manager, model, optimizer)
        assert ranks == (2,) and "same settings" in text
        assert "SGD.param_groups[0]['lr']\n    ranks 0-1: 0.1\n    rank 2: 0.3" in text

    records = []
    logging.getLogger("runtime_manager").addFilter(records.append)
    saved = manager.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer})
    warned = ["['lr']" in r.getMessage() and "rank 2" in r.getMessage() for r in records]
    assert warned == [True] * manager.is_main
    manager.load_checkpoint(saved, {"model": model, "optimizer": optimizer})
    manager.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer})
    assert optimizer.param_groups[0]["lr"] == 0.1 and len(records) == len(warned)


def test_a_step_that_one_rank_skips(manager):
    for kind in ("fsdp", "ddp"):
        model, _ = wrap(kind, build())
        train(manager, model, optimizer := adam(model))
        backward(manager, model)
        if manager.rank != 2:
            optimizer.step()
        ranks, text = accused(manager, model, optimizer)
        assert ranks == (2,) and "sync_any" in text
        assert "['embedding.weight']['step']" in text and "rank 2: 2.0, float32[]" in text
    ranks, text = accused(manager, model)
    assert ranks == (2,) and "Model.embedding.weight" in text and "skip" in text


def test_a_scheduler_on_each_ranks_own_loss(manager):
    model, _ = wrap("ddp", build())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer := adam(model), patience=0)
    for loss in (1.0, 1.1 if manager.rank == 2 else 0.9):
        train(manager, model, optimizer, 1)
        scheduler.step(loss)
    for target, name in [(optimizer, "['lr']"), (scheduler, "['best']")]:
        ranks, text = accused(manager, model, target)
        assert ranks == (2,) and name in text and "ReduceLROnPlateau, needs" in text


def test_a_forward_pass_through_the_unwrapped_module(manager):
    model, _ = wrap("ddp", build())
    train(manager, manager.unwrap(model), optimizer := adam(model))
    ranks, text = accused(manager, model, optimizer)
    assert ranks == (1, 2) and "Model.embedding.weight" in text and "unwrapped module" in text


def test_a_nan_that_begins_on_one_rank(manager):
    model, _ = wrap("ddp", build())
    loss = model(manager.to_device(texts(6))) * torch.tensor(1.5 - manager.rank).log()
    with pytest.raises(NonFiniteError, match=r"rank 2: argument 0\['loss'\] has NaN") as caught:
        manager.check_finite({"loss": loss}, model)
    assert caught.value.ranks == (2,) and isinstance(caught.value, FloatingPointError)

    loss.backward()
    with pytest.raises(NonFiniteError, match=r"(?s)ranks 0-2: Model.*grad.*begin on rank 2"):
        manager.check_finite(model, loss)
    adam(model).step()
    with pytest.raises(NonFiniteError, match="An earlier step") as caught:
        manager.check_finite(model)
    assert caught.value.ranks == (0, 1, 2)


def test_a_slow_rank(manager):
    model, _ = wrap("ddp", build())
    train(manager, model, optimizer := adam(model))
    manager.straggler_report()
    for _ in range(8):
        time.sleep(0.3 if manager.rank == 2 else 0)
        train(manager, model, optimizer, 1)
    report = manager.straggler_report()
    assert report.slow_ranks == (2,) and "The others wait for rank 2" in str(report), str(report)
