"""Reading where threads are, and the places by which the watchdog knows where torch blocks."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from runtime_manager.compat import frames


def seen(question, call):
    """Whether a question is true of any place that a call runs in, as it goes native."""
    answers = []

    def look(frame, event, _):
        place = frames.Place(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)
        answers.append(event != "call" and question(place))

    sys.setprofile(look)
    try:
        call()
    finally:
        sys.setprofile(None)
    return any(answers)


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_each_kind_of_wait_has_its_place(manager):
    x = torch.ones(1, requires_grad=True)
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    sharded = manager.wrap_fsdp(torch.nn.Linear(1, 1))
    for question, call in [
        (frames.in_c10d, dist.barrier),
        (frames.may_wait, functional.all_reduce(x.data, "sum", dist.group.WORLD).wait),
        (frames.may_wait, x.sum().backward),
        (frames.in_model, x.sum().backward),
        (frames.in_model, lambda: sharded(x)),
        (frames.in_model, lambda: ddp(x)),
    ]:
        assert seen(question, call), question
        assert not seen(question, lambda: x + 1), question


def test_only_a_wait_for_a_whole_device_counts_as_one(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "_get_device_index", lambda *_, **__: 0)
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", id, raising=False)
    assert seen(frames.synchronizes, torch.accelerator.synchronize)
    for method in (torch.cuda.synchronize, torch.cuda.Stream.synchronize):
        place = frames.Place(method.__code__.co_filename, 0, "synchronize")
        assert frames.synchronizes(place) == (method is torch.cuda.synchronize)


def test_a_thread_blocked_in_c_shows_the_calls_that_led_there():
    lock = threading.Lock()

    def blocked():
        lock.acquire()

    thread = threading.Thread(target=blocked)
    with lock:
        thread.start()
        deadline = time.monotonic() + 10
        while (place := frames.innermost_places()[thread.ident]).function != "blocked":
            assert time.monotonic() < deadline
            time.sleep(0.001)
        stack = frames.stack_of(thread.ident)
    thread.join()
    assert place == (__file__, blocked.__code__.co_firstlineno + 1, "blocked") == stack[-1]
    assert [each.function for each in stack[:-1]] == ["_bootstrap", "_bootstrap_inner", "run"]
    assert thread.ident not in frames.innermost_places() and not frames.stack_of(thread.ident)


def test_a_thread_that_only_another_can_wake_is_told_from_one_with_a_timeout():
    event = threading.Event()
    waiter, sleeper = (threading.Thread(target=event.wait, args=[t]) for t in (None, 60))
    joiner = threading.Thread(target=waiter.join)
    with ThreadPoolExecutor(1) as pool:
        idle = pool.submit(threading.current_thread).result()
        for thread in (waiter, sleeper, joiner):
            thread.start()
        time.sleep(0.2)
        places = frames.innermost_places()
        event.set()
    found = [frames.waits_for_a_thread(places[t.ident]) for t in (waiter, joiner, idle, sleeper)]
    assert found == [True, True, True, False]


READ_WHILE_FUNCTIONS_RETURN = """
import gc, sys, threading, time, weakref
from runtime_manager.compat import frames

class Garbage:
    room = [0] * 5  # Without a limit, it could be made faster than it is collected.
    def __init__(self): self.cycle = self, self.room.pop()
    def __del__(self): time.sleep(1e-4), self.room.append(0)

class Local: pass

def recurse(depth):
    local = Local()
    recurse(depth - 1) if depth else time.sleep(1e-5)
    return weakref.ref(local)

def run():
    while True:
        late.append(recurse(200)() is not None)

late = []
sys.setswitchinterval(1e-6)
(thread := threading.Thread(target=run, daemon=True)).start()
gc.freeze(), gc.collect(), gc.set_threshold(50, 1, 1)  # Old garbage is then collected soon too.
while len(late) < 300:
    Garbage.room and Garbage(), frames.stack_of(thread.ident), frames.innermost_places()
print(sum(late), gc.isenabled())
gc.disable()
print(frames.stack_of(thread.ident)[0].function, gc.isenabled())
"""


def test_reading_keeps_no_variable_alive_and_is_safe_while_finalizers_release_the_gil():
    command = [sys.executable, "-c", READ_WHILE_FUNCTIONS_RETURN]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["0", "True", "_bootstrap", "False"], done.stderr


def test_a_thread_handles_an_error_while_it_cleans_up_and_no_longer():
    step, seen = threading.Barrier(2, timeout=30), []

    def pause():
        step.wait(), step.wait()

    def fail(*errors):
        try:
            raise errors[0]
        finally:
            fail(*errors[1:]) if errors[1:] else pause()

    def run():
        pause()
        with contextlib.suppress(RecursionError):
            fail(dist.DistStoreError("first"), RuntimeError("second", []), RecursionError())
        pause()

    (thread := threading.Thread(target=run)).start()
    for _ in range(3):
        step.wait()
        seen.append(list(map(repr, frames.handled_errors(thread.ident))))
        step.wait()
    thread.join()
    assert seen == [[], ["RuntimeError('second')", "DistError('first')"], []]
    assert frames.handled_errors(thread.ident) == []


def test_a_cycle_of_errors_ends():
    try:
        raise ValueError
    except ValueError as error:
        error.__context__ = error
        assert frames.handled_errors(threading.get_ident()) == []
