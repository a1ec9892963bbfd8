"""The rows of docs/migrating.md for Accelerate, each beside its call on the same ranks."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from runtime_manager import CheckpointError

pytestmark = pytest.mark.workloads
on_three_ranks = pytest.mark.distributed(3, timeout=120, config={"device": "cpu"})


def accelerator(**options):
    from accelerate import Accelerator

    return Accelerator(cpu=True, **options)


def linear(seed):
    torch.manual_seed(seed)
    return nn.Linear(4, 1)


@on_three_ranks
def test_identity_turns_and_triggers(manager, tmp_path):
    theirs = accelerator()
    assert (theirs.process_index, theirs.num_processes) == (manager.rank, manager.world_size)
    assert theirs.is_main_process == manager.is_main
    assert theirs.on_main_process(lambda: 1)() == manager.main_only(lambda: 1)()

    turns = [theirs.main_process_first(), theirs.local_main_process_first()]
    for index, turn in enumerate([*turns, manager.main_first(), manager.main_first(local=True)]):
        with turn:
            assert (tmp_path / f"turn{index}").exists() != manager.is_main
            (tmp_path / f"turn{index}").touch()
    for index, barrier in enumerate([theirs.wait_for_everyone, manager.barrier]):
        (tmp_path / f"barrier{index}-{manager.rank}").touch()
        barrier()
        assert len(list(tmp_path.glob(f"barrier{index}-*"))) == 3

    assert not theirs.check_trigger() and not manager.should_stop()
    if manager.rank == 1:
        theirs.set_trigger()
        manager.request_stop()
    assert [theirs.check_trigger(), theirs.check_trigger()] == [True, False]
    assert [manager.should_stop(), manager.should_stop()] == [True, True]
    assert [manager.sync_any(manager.rank == 1), manager.sync_any(False)] == [True, False]


@on_three_ranks
def test_collectives_and_data(manager):
    theirs = accelerator()
    x = torch.tensor([1.0, manager.rank])
    assert_close(manager.all_reduce(x, "mean"), theirs.reduce(x, "mean"))
    for value in x, x.sum(), {"x": x, "pair": (x, x[None])}:
        assert_close(manager.all_gather(value), theirs.gather(value))
    tokens = torch.ones(2, manager.rank + 1, dtype=torch.int64)
    padded = theirs.pad_across_processes(tokens, dim=1, pad_index=-100)
    assert_close(manager.all_gather(tokens, pad_value=-100), theirs.gather(padded))

    x.requires_grad_()
    assert manager.all_gather(x).requires_grad and not theirs.gather(x).requires_grad
    for mean, gradient in (manager.all_reduce, 1.0), (theirs.reduce, 1 / 3):
        assert_close(torch.autograd.grad(mean(x, "mean")[0], x)[0][0].item(), gradient)

    for items in list(range(7)), torch.arange(4), {"a": [1, 2, 3, 4], "b": [5, 6, 7, 8]}, [1, 2]:
        ours = manager.shard(items)
        with theirs.split_between_processes(items) as share:
            assert_close(ours, share)

    prepared = theirs.prepare(DataLoader(range(10), 2))
    loader = manager.data_loader(range(10), 2 * manager.world_size)
    assert [batch.tolist() for batch in prepared] == [
        [[0, 1], [6, 7]],
        [[2, 3], [8, 9]],
        [[4, 5], [0, 1]],
    ][manager.rank]
    assert [manager.to_device(batch).tolist() for batch in loader] == [
        [[0, 1], [6, 7]],
        [[2, 3], [8]],
        [[4, 5], [9]],
    ][manager.rank]
    assert_close([*map(manager.all_gather, loader)], [*map(theirs.gather_for_metrics, prepared)])


@on_three_ranks
def test_training_and_checkpoints(manager, tmp_path):
    theirs = accelerator(gradient_accumulation_steps=2)
    plain, ours = linear(manager.rank), manager.wrap_ddp(manager.place_module(linear(manager.rank)))
    prepared, their_optimizer = theirs.prepare(plain, torch.optim.SGD(plain.parameters(), lr=0.1))
    optimizer = torch.optim.SGD(ours.parameters(), lr=0.1)
    assert theirs.unwrap_model(prepared) is plain and manager.unwrap(ours) is ours.module

    for share in torch.randn(2, 2, 5, 4):
        for x in share:
            with theirs.accumulate(prepared):
                theirs.backward(prepared(x).square().mean())
                their_optimizer.step()
                their_optimizer.zero_grad()
        for x, scale in manager.accumulate(ours, list(share), weight=len):
            (ours(x).square().mean() * scale).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(ours.state_dict(), prepared.state_dict())

    weights = {name: value.clone() for name, value in theirs.get_state_dict(prepared).items()}
    assert_close(manager.full_state_dict(ours), weights if manager.is_main else None)

    state = {"model": ours, "optimizer": optimizer}
    theirs.save_state(tmp_path / "theirs")
    manager.save_checkpoint(tmp_path / "ours", state)
    next_draw = torch.rand(2)
    for model, load in (
        (plain, lambda: theirs.load_state(tmp_path / "theirs")),
        (ours.module, lambda: manager.load_checkpoint(tmp_path / "ours", state)),
    ):
        nn.init.zeros_(model.weight)
        load()
        assert_close((model.state_dict(), torch.rand(2)), (weights, next_draw))
    for missing_ok in (False, True):  # Else a run that was carried over would start from nothing.
        with pytest.raises(CheckpointError, match="with the library that wrote it"):
            manager.load_checkpoint(tmp_path / "theirs", state, missing_ok=missing_ok)


@on_three_ranks
def test_only_their_wrapper_brings_autocast(manager):
    theirs = accelerator(mixed_precision="bf16")
    dtypes = []
    for wrap in theirs.prepare, manager.wrap_ddp:
        layer = linear(0)
        layer.register_forward_hook(lambda module, inputs, output: dtypes.append(output.dtype))
        wrap(nn.Sequential(layer))(torch.ones(4))
    assert dtypes == [torch.bfloat16, torch.float32]
