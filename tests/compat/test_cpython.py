"""Each use of what is private to CPython, so that a new Python that breaks one is noticed here."""

import contextlib
import gc
import linecache
import logging
import multiprocessing
import os
import subprocess
import sys
import weakref
from multiprocessing import forkserver

import pytest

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


@pytest.mark.parametrize(
    ("handler", "raises"),
    [
        ("finally: ask()", True),
        ("finally:\n if ask: ask()", True),
        ("except KeyError: ask(); print(); raise", True),
        ("except KeyError as error: ask(); raise ValueError from error", True),
        ("except KeyError: ask()", False),
        ("except KeyError as error: ask(); print(error)", False),
        ("except KeyError:\n ask()\n if not ask: raise", False),
        ("except KeyError:\n with suppress(): ask()", False),
        ("except KeyError:\n for _ in 'a': ask()", False),
        ("except KeyError:\n try: ask()\n finally: print()", False),
    ],
)
def test_a_handler_that_goes_on_to_raise_is_told_from_one_that_may_not(handler, raises):
    def ask():
        answers.append(cpython.will_be_raised_again(sys.exc_info()[1]))

    answers = []
    with contextlib.suppress(KeyError, ValueError):
        exec(f"try: {{}}[0]\n{handler}", {"ask": ask, "suppress": contextlib.suppress})
    assert answers == [raises]


EXIT_WITH_A_FAILURE = """
import atexit, ctypes, sys
import pytest

from runtime_manager.compat import cpython

atexit.register(print, "handler")
atexit.register(cpython.fail_at_exit)
unclosed = open(sys.argv[1], "w")
unclosed.write("kept")
ctypes.CDLL(None).puts(b"native")
"""


def test_a_failure_at_exit_sets_the_status_and_skips_nothing(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = [sys.executable, "-c", EXIT_WITH_A_FAILURE, tmp_path / "file"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, sorted(done.stdout.split())) == (1, ["handler", "native"]), done.stderr
    assert (tmp_path / "file").read_text() == "kept"


def test_a_module_joins_those_that_the_fork_server_preloads(monkeypatch):
    monkeypatch.setattr(forkserver._forkserver, "_preload_modules", [])
    multiprocessing.set_forkserver_preload(["theirs"])
    for _ in range(2):
        cpython.preload_in_fork_server("ours")
    assert forkserver._forkserver._preload_modules == ["theirs", "ours"]


def test_a_debuggers_assignment_reaches_the_function():
    def assign():
        frame = sys._getframe(1)
        frame.f_locals["value"] = 2
        cpython.store_variables(frame)

    value = 1
    assign()
    assert value == 2
