"""Each use of what is private to CPython, so that a new Python that breaks one is noticed here."""

import gc
import linecache
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

from runtime_manager.compat import cpython


def test_the_raw_environment_follows_os_environ(monkeypatch):
    before = dict(cpython.RAW_ENVIRON)
    assert type(cpython.RAW_ENVIRON) is dict and before == cpython.RAW_ENVIRON
    monkeypatch.setenv("A_NEW_VARIABLE", "1")
    assert before != cpython.RAW_ENVIRON


def test_a_source_put_in_the_cache_is_shown(monkeypatch):
    monkeypatch.setitem(cpython.SOURCE_CACHE, "<cell>", (6, None, ["x = 1\n"], "<cell>"))
    assert linecache.getline("<cell>", 1) == "x = 1\n"


def test_the_disabled_log_level_is_the_latest_given():
    logging.disable(logging.INFO)
    try:
        assert cpython.disabled_log_level() == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


def exit_with_what_was_inherited():
    os._exit(cpython.inherited_by_children()["status"])


def test_a_spawned_child_inherits(monkeypatch):
    monkeypatch.setitem(cpython.inherited_by_children(), "status", 7)
    child = multiprocessing.get_context("spawn").Process(target=exit_with_what_was_inherited)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 7


def test_a_leaked_object_is_never_freed():
    value = {1}
    reference = weakref.ref(value)
    cpython.leak(value)
    del value
    gc.collect()
    assert reference() == {1}


def status_seen_by_a_finalizer():
    def main():
        status = cpython.watch_exit_status()

        def report():  # Before Python 3.12.4, the exception is still in flight.
            os._exit(10 + (status() or sys.exc_info()[1].code))

        cpython.at_multiprocessing_exit(report)
        sys.exit(7)

    child = multiprocessing.get_context("fork").Process(target=main)
    child.start()
    child.join()
    return child.exitcode


def test_the_exit_status_is_known_to_a_finalizer(ranks):
    assert cpython.watch_exit_status()() is None
    assert ranks.run(status_seen_by_a_finalizer, nproc=1, quick_exit=True)[0].value == 17


def test_a_thread_blocked_in_c_shows_the_frame_that_called_it():
    lock = threading.Lock()

    def blocked():
        lock.acquire()

    thread = threading.Thread(target=blocked)
    with lock:
        thread.start()
        deadline = time.monotonic() + 10
        while cpython.top_frames()[thread.ident].f_code is not blocked.__code__:
            assert time.monotonic() < deadline
            time.sleep(0.001)
    thread.join()
    assert thread.ident not in cpython.top_frames()


WALK_AMID_GARBAGE = """
import gc, threading, time
from runtime_manager.compat import cpython

class Garbage:
    def __init__(self): self.cycle = self
    def __del__(self): time.sleep(1e-4)

def recurse(depth): return recurse(depth - 1) if depth else time.sleep(1e-5)

def run():
    while True:
        recurse(400)
        time.sleep(1e-5)

(thread := threading.Thread(target=run, daemon=True)).start()
gc.set_threshold(50)
for _ in range(2000):
    Garbage()
    frame = cpython.top_frames()[thread.ident]
    while frame:
        frame = frame.f_back
print(gc.isenabled())
gc.disable()
cpython.top_frames()
print(gc.isenabled())
"""


def test_a_running_threads_stack_is_read_safely_while_finalizers_release_the_gil():
    command = [sys.executable, "-c", WALK_AMID_GARBAGE]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.split()) == (0, ["True", "False"]), done.stderr


def test_a_thread_that_only_another_can_wake_is_told_from_one_with_a_timeout():
    event = threading.Event()
    waiter, sleeper = (threading.Thread(target=event.wait, args=[t]) for t in (None, 60))
    joiner = threading.Thread(target=waiter.join)
    with ThreadPoolExecutor(1) as pool:
        idle = pool.submit(threading.current_thread).result()
        for thread in (waiter, sleeper, joiner):
            thread.start()
        time.sleep(0.2)
        frames = [cpython.top_frames()[thread.ident] for thread in (waiter, joiner, idle, sleeper)]
        found = list(map(cpython.waits_for_a_thread, frames))
        event.set()
    assert found == [True, True, True, False]


def test_the_owner_of_a_lock_is_known():
    lock = threading.RLock()
    assert cpython.owner_of(lock) == 0
    with lock:
        assert cpython.owner_of(lock) == threading.get_ident()


def test_a_debuggers_assignment_reaches_the_function():
    def assign():
        frame = sys._getframe(1)
        frame.f_locals["value"] = 2
        cpython.store_variables(frame)

    value = 1
    assign()
    assert value == 2
