"""Ranks that disagree, and bad arguments: a clear error on all, and a runtime that goes on."""

import threading
import time

import numpy as np
import pytest
import torch

from runtime_manager import DistributedRuntimeError, MismatchError

ones = torch.ones

# What the last rank does, what the others do, and what the error must show.
DISAGREEMENTS = [
    (lambda m: m.all_reduce(1, "max"), lambda m: m.all_reduce(1), "max.*sum|sum.*max"),
    (lambda m: m.all_reduce(ones(2).int()), lambda m: m.all_reduce(ones(2)), r"int32\[2\]"),
    (lambda m: m.all_reduce(ones(2, 3)), lambda m: m.all_reduce(ones(3, 2)), r"\[2, 3\]"),
    (lambda m: m.all_reduce(ones(10**6)), lambda m: m.all_reduce(ones(1)), "1000000"),
    (lambda m: m.all_reduce({"acc": 1}), lambda m: m.all_reduce({"loss": 1}), "'loss'.*'acc'"),
    (lambda m: m.all_reduce(1.0), lambda m: m.all_reduce(ones(())), "number"),
    (lambda m: m.all_reduce(np.ones(2, "f")), lambda m: m.all_reduce(ones(2)), "numpy"),
    (lambda m: m.all_reduce([1, 2]), lambda m: m.all_reduce((1, 2)), r"\[number"),
    (lambda m: m.all_reduce(1, "mean", weight=1), lambda m: m.all_reduce(1, "mean"), "weighted"),
    (lambda m: m.all_reduce(1, key="a"), lambda m: m.all_reduce(1, key="b"), "key='b'.*key='a'"),
    (lambda m: m.barrier(), lambda m: m.all_reduce(ones(10**6)), r"barrier\(\) +test_agreement.py"),
    (lambda m: m.broadcast(1, src=1), lambda m: m.broadcast(1, src=0), "src=0.*src=1"),
    (lambda m: m.gather(1, dst=1), lambda m: m.gather(1), "dst=1"),
    (lambda m: m.all_gather(ones(1, 4)), lambda m: m.all_gather(ones(2, 3)), r"\[\*, 4\]"),
    (lambda m: m.all_gather(ones(2, 2), dim=1), lambda m: m.all_gather(ones(2, 2)), r"\[2, \*\]"),
    (lambda m: m.sync_any(True), lambda m: m.sync_all(True), "sync_any"),
    (lambda m: m.reduce_scatter(ones(4)), lambda m: m.reduce_scatter(ones(6)), r"\[4\]"),
    (
        lambda m: m.all_to_all([ones(1).long()] * m.world_size),
        lambda m: m.all_to_all([ones(1)] * m.world_size),
        "int64",
    ),
    (
        lambda m: m.all_reduce({f"metric{i}": 1 for i in range(200) if i != 150}),
        lambda m: m.all_reduce({f"metric{i}": 1 for i in range(200)}),
        "metric150",
    ),
    (lambda m: m.all_reduce(1, "avg"), lambda m: m.all_reduce(1), "unknown op 'avg'"),
    (lambda m: m.all_gather_object(lambda: 0), lambda m: m.all_gather_object(0), "pickle"),
    (lambda m: m.sync_any(ones(2)), lambda m: m.sync_any(True), "ambiguous"),
]

BAD_ARGUMENTS = [
    (lambda m: m.all_reduce(1, "avg"), ValueError, "'sum', 'mean', 'max', 'min', 'product'"),
    (lambda m: m.all_reduce("text"), TypeError, "all_gather_object"),
    (lambda m: m.all_reduce({"a": None}), TypeError, "NoneType"),
    (lambda m: m.all_reduce(np.array(["a"])), TypeError, "NumPy array of"),
    (lambda m: m.all_reduce(np.ma.masked_array([1.0])), TypeError, "MaskedArray"),
    (lambda m: m.all_reduce(ones(2).to_sparse()), TypeError, "sparse"),
    (lambda m: m.all_gather(ones(2, device="meta")), TypeError, "meta"),
    (lambda m: m.all_reduce(ones(2).cfloat(), "max"), TypeError, "not defined"),
    (lambda m: m.all_reduce(1j, "min"), TypeError, "not defined"),
    (lambda m: m.all_reduce(1, weight=1), ValueError, "mean"),
    (lambda m: m.all_reduce(1, "mean", weight=-1), ValueError, "negative"),
    (lambda m: m.all_reduce(1, "mean", weight=float("nan")), ValueError, "finite"),
    (lambda m: m.all_reduce(1, "mean", weight=0), ValueError, "all ranks are 0"),
    (lambda m: m.all_reduce(ones(10**5), "mean", weight=0), ValueError, "all ranks are 0"),
    (lambda m: m.all_reduce(ones(2, requires_grad=True), inplace=True), ValueError, "grad"),
    (lambda m: m.all_reduce(ones(2).long(), "mean", inplace=True), ValueError, "cannot hold"),
    (lambda m: m.all_reduce(ones(2).bool(), inplace=True), ValueError, "cannot hold"),
    (lambda m: m.all_reduce(ones(1).expand(3), inplace=True), ValueError, "expanded"),
    (lambda m: m.all_reduce(1.0, inplace=True), TypeError, "Python number"),
    (lambda m: m.all_reduce(1, key=[]), TypeError, "unhashable"),
    (lambda m: m.reduce(1, dst=m.world_size), ValueError, "not a rank"),
    (lambda m: m.reduce(1, dst=None), TypeError, "must be an int"),
    (lambda m: m.broadcast(1, src=-1), ValueError, "not a rank"),
    (lambda m: m.all_gather([1, 2]), TypeError, "all_gather_object"),
    (lambda m: m.all_gather(ones(2), dim=1), ValueError, "out of range"),
    (lambda m: m.reduce_scatter(ones(())), ValueError, "out of range"),
    (lambda m: m.all_to_all([ones(1)] * 7), ValueError, "got 7"),
    (lambda m: m.barrier(timeout=-1), ValueError, "positive"),
    # Only src can see these, so they are a mismatch with any number of ranks.
    (lambda m: m.scatter([0] * 7), MismatchError, "got 7"),
    (lambda m: m.broadcast(threading.Lock()), MismatchError, "pickle"),
    (lambda m: m.broadcast(ones(2).to_sparse()), MismatchError, "sparse"),
]


def test_disagreements(manager):
    last = manager.world_size - 1
    for odd, usual, shown in DISAGREEMENTS if last else ():
        with pytest.raises(MismatchError, match=f"(?s){shown}") as caught:
            (odd if manager.rank == last else usual)(manager)
        assert caught.value.ranks == (last,)
        assert manager.all_reduce(1) == manager.world_size
    assert manager.all_reduce(1, key="a") == manager.world_size


def test_bad_arguments(manager):
    for call, kind, shown in BAD_ARGUMENTS:
        with pytest.raises(kind, match=shown):
            call(manager)
        assert manager.all_reduce(1) == manager.world_size


@pytest.mark.parametrize("length", [2, 100_000])
def test_inplace_cannot_carry_a_peers_graph(manager, length):
    x = ones(length, requires_grad=manager.rank == 1)
    if manager.is_distributed:
        with pytest.raises(MismatchError, match="inplace"):
            manager.all_reduce(x, inplace=manager.rank == 0)
    assert x.sum() == length
    y = x.detach()
    assert manager.all_reduce(y, inplace=manager.rank == 0)[0] == manager.world_size


def test_two_threads_in_one_group_get_an_error(manager, tmp_path):
    waiting = threading.Thread(target=manager.barrier)
    if manager.is_main and manager.is_distributed:
        waiting.start()
        while manager._comm.call is None:
            time.sleep(0.01)
        with pytest.raises(DistributedRuntimeError, match="two threads"):
            manager.all_reduce(1)
        (tmp_path / "go").touch()
        waiting.join()
    else:
        while manager.is_distributed and not (tmp_path / "go").exists():
            time.sleep(0.01)
        manager.barrier()
    assert manager.all_reduce(1) == manager.world_size


def test_threads_may_use_different_groups(manager):
    groups = [manager.new_group(range(manager.world_size)) for _ in range(2)]
    totals = {}

    def work(index):
        totals[index] = sum(groups[index].all_reduce(ones(300) * index).sum() for _ in range(20))

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads[:: -1 if manager.rank else 1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {0: 0, 1: 6000 * manager.world_size}
