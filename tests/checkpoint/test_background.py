"""Saves in the background."""

import errno
import resource
import threading
import time

import pytest
import torch

from runtime_manager import CheckpointError, DistributedRuntime, PeerError
from runtime_manager.checkpoint import writer
from tests.checkpoint.helpers import Stamped, names, numbers, values
from tests.devices import on_every_device
from tests.processes import process
from tests.training import adam, build, texts, train_step, weights, wrap


def before_each_write(action):
    plain = writer.write
    writer.write = lambda *args: (action(), plain(*args))[1]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
@on_every_device
@pytest.mark.distributed(world_size=2)
def test_training_goes_on_and_the_checkpoint_has_the_state_at_the_call(manager, tmp_path):
    before_each_write((may_write := threading.Semaphore(0)).acquire)
    for kind in ("ddp", "fsdp", "tp"):
        model, _ = wrap(kind, build())
        state = {"model": model, "optimizer": adam(model), "seen": [1]}
        train_step(model, state["optimizer"], [texts(4)])
        path = manager.save_checkpoint(tmp_path, state, keep=1, blocking=False)
        state["seen"].append(2)
        train_step(model, state["optimizer"], [texts(4, 1)])
        expected = weights(model)
        assert not (path / "manifest.json").exists()
        may_write.release()
        until((path / "manifest.json").exists)  # With no call of ours.
        assert (manager.wait_for_checkpoint(), manager.wait_for_checkpoint()) == (path, None)
        assert names(tmp_path) == [path.name] and len(names(path)) == manager.world_size + 2
        manager.load_checkpoint(tmp_path, state)
        train_step(model, state["optimizer"], [texts(4, 1)])
        torch.testing.assert_close((weights(model), state["seen"]), (expected, [1]))


@pytest.mark.distributed(world_size=2)
def test_each_rank_copies_half_into_memory_that_it_keeps(manager, tmp_path):
    def staged():
        return [x for kept in manager._life.checkpointer._stager._kept.values() for x in kept]

    state = {"tensors": [torch.ones(1000) for _ in range(10)], "loss": manager.rank}
    manager.save_checkpoint(tmp_path, state, blocking=False)
    first = staged()
    manager.save_checkpoint(tmp_path, state, blocking=False)
    assert len(first) == 5 and list(map(id, staged())) == list(map(id, first))


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.distributed(world_size=2)
def test_the_next_call_raises_the_error_on_all_ranks(manager, tmp_path, failing):
    stamped = Stamped(manager)
    manager.save_checkpoint(tmp_path, stamped.at(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    large = {"x": torch.zeros(2**20 * (manager.rank == failing))}
    for call in (manager.wait_for_checkpoint, manager.save_checkpoint, manager.load_checkpoint):
        manager.save_checkpoint(tmp_path, stamped.at(2), per_rank=large, keep=1, blocking=False)
        with pytest.raises(CheckpointError, match=r"background failed.*disk is full") as caught:
            call(*[tmp_path, {}] * (call != manager.wait_for_checkpoint))
        assert caught.value.ranks == (failing,) and manager.wait_for_checkpoint() is None
    assert names(tmp_path) == ["checkpoint_00000001"] and stamped.load(tmp_path) == 1


def end_during_a_save(folder, ending):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    try:
        with DistributedRuntime(device="cpu", timeout=2) as manager:
            before_each_write(lambda: time.sleep(0.3 * manager.rank))
            if ending == "full" and manager.rank:
                before_each_write(fail)
            path = manager.save_checkpoint(folder, Stamped(manager).at(1), blocking=False)
            if ending == "clean":
                manager.on_shutdown(lambda _: (path / "manifest.json").read_bytes())
            if ending == "late" and manager.is_main:
                time.sleep(3)  # Longer than a collective may wait.
            if ending == "raise" and manager.rank:
                raise KeyError("a bug")
    except Exception as error:
        return type(error)
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "errors"),
    [
        ("clean", [None, None]),
        ("late", [None, None]),
        ("raise", [PeerError, KeyError]),
        ("full", [CheckpointError, CheckpointError]),
    ],
)
def test_the_shutdown_waits_for_it(ranks, tmp_path, ending, errors):
    outcomes = ranks.run(end_during_a_save, tmp_path, ending, nproc=2, quick_exit=True)
    assert [outcome.value for outcome in outcomes] == errors
    steps = values(ranks, lambda manager: Stamped(manager).load(tmp_path, missing_ok=True))
    assert steps == [int(ending != "full")] * 2


@pytest.mark.slow
def test_a_script_that_just_ends_still_saves(quick_start, tmp_path):
    script = """
import concurrent.futures, sys, time
from runtime_manager import DistributedRuntime
from runtime_manager.checkpoint import writer
plain, executor = writer.write, concurrent.futures.ThreadPoolExecutor()
writer.write = lambda *args: time.sleep(0.5) or executor.submit(plain, *args).result()
DistributedRuntime(device="cpu").save_checkpoint(sys.argv[1], {"step": 1}, blocking=False)
"""
    with process("-c", script, tmp_path) as job:
        _, errors = job.communicate(timeout=100)
    assert (job.returncode, names(tmp_path), numbers(tmp_path)) == (
        0,
        ["checkpoint_00000001"],
        [1],
    ), errors


@on_every_device
@pytest.mark.distributed(world_size=1)
def test_a_save_from_another_thread_has_what_the_device_was_still_to_write(manager, tmp_path):
    tensor = torch.zeros(1 << 16, device=manager.device)
    for blocking in (True, False):
        for _ in range(200):
            tensor.add_(1)
        options = {"args": (tmp_path, {"x": tensor}), "kwargs": {"blocking": blocking}}
        (thread := threading.Thread(target=manager.save_checkpoint, **options)).start()
        thread.join()
        manager.load_checkpoint(tmp_path, state := {"x": None})
        assert state["x"].device == tensor.device and torch.equal(state["x"], tensor)


@pytest.mark.distributed(world_size=1)
def test_no_object_is_pickled_by_two_threads(manager, tmp_path):
    """Before Python 3.12, that can give it two dicts, and a later collection then crashes."""
    picklers = {}

    def reduce(chunk, protocol):
        picklers.setdefault(id(chunk), {chunk.offsets: chunk})[threading.get_ident()] = None
        return object.__reduce_ex__(chunk, protocol)

    torch.distributed.checkpoint.ChunkStorageMetadata.__reduce_ex__ = reduce
    manager.save_checkpoint(tmp_path, {"weight": torch.ones(2)}, blocking=False)
    manager.wait_for_checkpoint()
    assert {len(each) - 1 for each in picklers.values()} == {1}
