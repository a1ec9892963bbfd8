"""The frames by which the watchdog knows where torch blocks."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from runtime_manager.compat import blocking


def seen(question, call):
    """The true answers to a question about each frame that a call runs in, as it goes native."""
    answers = []
    sys.setprofile(lambda frame, event, _: event != "call" and answers.append(question(frame)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return list(filter(None, answers))


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_each_kind_of_wait_has_its_frame(manager):
    x = torch.ones(1, requires_grad=True)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    calls = {
        blocking.in_c10d: dist.barrier,
        blocking.waits_for_collective: functional.all_reduce(x.data, "sum", dist.group.WORLD).wait,
        blocking.in_ddp: lambda: ddp(x).sum().backward(),
    }
    for question, call in calls.items():
        assert seen(question, call), question
        assert not seen(question, lambda: x + 1), question
    assert seen(blocking.in_ddp, x.sum().backward)
    name, ranks = seen(blocking.group_being_made, lambda: dist.new_group([0, 1]))[0]
    assert (int(name) + 1, ranks) == (int(dist.new_group().group_name), [0, 1])


def test_a_look_at_a_namespace_of_operators_that_is_being_made_runs_none_of_its_code():
    def look(frame, event, _):
        if event == "call":
            looked.append((frame.f_code.co_name, blocking.may_wait(frame)))

    looked = []
    sys.setprofile(look)
    try:
        torch.ops.a_new_namespace.name  # noqa: B018
    finally:
        sys.setprofile(None)
    assert ("__init__", False) in looked and not any(waits for _, waits in looked)


def test_only_a_wait_for_a_whole_device_counts_as_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "_get_device_index", lambda *_, **__: 0)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", id, raising=False)
    assert seen(blocking.synchronizes, torch.accelerator.synchronize)
    for method in (torch.cuda.Stream.synchronize, torch.cuda.Event.synchronize):
        assert method.__code__.co_varnames[:1] == ("self",)


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_a_receive_knows_its_source(manager):
    if manager.rank:
        return dist.send(torch.ones(1), 0)
    (work := dist.irecv(torch.ones(1))).wait()
    assert blocking.source_of(work) == 1


def test_a_native_method_is_wrapped_and_put_back():
    future, original = torch.futures.Future(), vars(blocking.Future)["wait"]
    future.set_result(1)
    with blocking.wrapping(blocking.Future, "wait", lambda wait: lambda self: wait(self) + 1):
        assert future.wait() == 2
    assert vars(blocking.Future)["wait"] is original
