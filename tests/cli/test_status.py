"""`runtime-manager status`, on real jobs."""

import contextlib
import json
import os
import pty
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from runtime_manager import DistributedRuntime
from runtime_manager.cli.status import jobs, text
from runtime_manager.cli.status.report import Rank, Report, report_on
from runtime_manager.rendezvous.messages import encode
from runtime_manager.watchdog.messages import Answer, Heartbeat, Question, Status, Wait, Whereabouts
from tests.cli.scenes import follow, play, status
from tests.devices import on_every_device
from tests.processes import process

pytestmark = pytest.mark.slow


def test_each_verdict(ranks, tmp_path):
    with ranks.start(play, tmp_path, nproc=4, print_errors=False) as job:
        follow(job, tmp_path, status)


def test_a_single_rank_answers_a_command_that_does_not_import_torch(runtime):
    code = "import sys; from runtime_manager.cli import main; main(); print('torch' in sys.modules)"
    with runtime:
        next(iter(runtime.data_loader(range(4), 2)))
        with process("-c", code, "status", os.getpid()) as command:
            lines = command.communicate(timeout=30)[0].splitlines()
    assert lines[0] == "The job is running on 1 rank, at step 1." and lines[-1] == "False"
    assert status(os.getpid()) == (1, "")


def own_address():
    (job,) = jobs.find_jobs(os.getpid())
    return next(each for each in job if each.pid == os.getpid())


def reply_to(data, address):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(20)
        connection.connect(address.name)
        with contextlib.suppress(ConnectionError):
            connection.sendall(data)
            return connection.recv(100)
    return b""


def test_bad_requests_are_dropped_and_the_job_goes_on(runtime, caplog):
    question = encode(Question(1)).encode() + b"\n"
    bad = [b"\xff\n", b"[" * 200 + b"\n", b'{"@": []}\n', b"x" * 10**7, b" " * 300 + question]
    with runtime, contextlib.ExitStack() as stack:
        for data in (*bad, encode(Heartbeat(1)).encode() + b"\n", question.replace(b"1", b'"1"')):
            assert reply_to(data, own_address()) == b""
        for _ in range(30):  # These never ask.
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(own_address().name)
        assert reply_to(question, own_address())
    assert not caplog.records


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be another user")
def test_another_user_gets_no_answer(runtime, ranks):
    def as_nobody(name):
        os.seteuid(65534)
        return reply_to(encode(Question(1)).encode() + b"\n", name), jobs.find_jobs(name.pid)

    with runtime:
        address = own_address()
        named = type("Named", (), {"name": address.name, "pid": address.pid})
        assert ranks.run(as_nobody, named, nproc=1, quick_exit=True)[0].value == (b"", [])


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_a_rank_that_has_finished_waits_for_the_rest(manager):
    manager.all_reduce(1)
    if manager.is_main:
        return
    deadline = time.monotonic() + 20
    while not (report := json.loads(status(os.getpid(), "--json")[1]))["waiting_for"]:
        assert time.monotonic() < deadline
    assert report["waiting_for"] == [1] and report["ranks"][0]["state"] == "waiting"


@pytest.mark.distributed(world_size=2)
def test_a_wait_in_another_thread_counts_only_if_the_job_stands_still(manager):
    spare = manager.new_group([0, 1])
    with ThreadPoolExecutor(2) as pool:
        if manager.is_main:
            pool.submit(spare.barrier)
        time.sleep(1)
        asked = manager.is_main and pool.submit(status, os.getpid(), "--json")
        while not manager.sync_any(asked and asked.done()):
            time.sleep(0.01)
        still = manager.is_main and status(os.getpid(), "--json")
        time.sleep(3 * manager.rank)
        if manager.rank:
            spare.barrier()
    if manager.is_main:
        assert [json.loads(x[1])["waiting_for"] for x in (asked.result(), still)] == [[], [1]]


def test_the_thread_takes_no_signal_that_the_script_has_blocked(runtime):
    with runtime:
        status(os.getpid())
        (thread,) = (each for each in threading.enumerate() if each.name == "runtime-watchdog")
        listed = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
    assert int(listed.partition("SigBlk:")[2].split()[0], 16) >> (signal.SIGTERM - 1) & 1


def test_watch_redraws_in_a_terminal_shows_the_rate_and_ends_with_the_job(runtime):
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    seen, deadline = b"", time.monotonic() + 30
    with runtime, contextlib.ExitStack() as stack:
        for descriptor in (screen, terminal):
            stack.callback(os.close, descriptor)
        arguments = "-m", "runtime_manager", "status", "--watch", os.getpid()
        command = stack.enter_context(process(*arguments, stdout=terminal))
        for _ in runtime.data_loader(range(4), 2).steps(10**9):
            time.sleep(0.01)
            with contextlib.suppress(BlockingIOError):
                seen += os.read(screen, 10_000)
            if b"Steps a second: " in seen or time.monotonic() > deadline:
                break
        runtime.shutdown()
        assert command.wait(30) == 0
    assert seen.count(b"\x1b[H") == 2 and 0 < float(seen.split()[-1]) <= 100


def test_a_rank_that_has_only_just_joined_a_deadlock_counts_for_the_blame():
    def answer(rank, group, waited):
        wait = Wait(group, 1, range(3), "barrier()", 60, -waited, ours=True, thread=1)
        now = Status(0, rank, 0.0, [wait], {group: 1}, "", "")
        return Answer(0, now, Whereabouts(1, [], [], "barrier"), None, None, [], [], False, "")

    by_rank = {0: answer(0, "world", 1.1), 1: answer(1, "spare", 1.1), 2: answer(2, "world", 0.9)}
    job = [SimpleNamespace(rank=0, pid=1, world_size=3)]
    report = report_on(jobs.Answers(job, by_rank, None, [], []))
    assert report.waiting_for == [1] and "ranks 0-2 wait for each other" in report.verdict


def test_scattered_ranks_fit_a_screen_and_names_cannot_steer_it():
    ranks = [
        Rank(
            at, "a\x1b]0;b\x07\x9b", 1, "running", None, at, [], (f"x\r\n{at % 30}.py:1 in f",) * 3
        )
        for at in range(64)
    ]
    lines = text.of_report(Report("It waits.", [41], "run\n\u202e", ranks, False)).split("\n")
    assert len(lines) <= 22 and all(map(str.isprintable, lines))
    assert lines[2].startswith("ranks 11, 41: running")


def test_the_readme_shows_an_answer_as_it_is_printed():
    shown = (Path(__file__).parents[2] / "README.md").read_text().split("```text\n")[1]
    verdict, _, _, *places, _, usual = (shown := shown.split("\n```")[0]).splitlines()
    call = "all_reduce(mean) key='loss' float32[]"
    ranks = [Rank(at, "", 1, "waiting", call, 1200, [], (usual.strip(),), 14) for at in range(64)]
    ranks[41] = Rank(41, "node6", 7120, "running", None, 1199, [], (*map(str.strip, places),))
    assert text.of_report(Report(verdict, [41], None, ranks, False)) == shown


def idle(folder):
    with DistributedRuntime(device="cpu") as manager:
        manager.barrier()
        (folder / str(os.getpid())).touch()
        time.sleep(120)


def test_a_tree_of_two_levels_answers_through_one_rank(ranks, tmp_path):
    with ranks.start(idle, tmp_path, nproc=11) as job:
        assert job.wait_until(lambda: len(os.listdir(tmp_path)) == 11, 60)
        (found,) = jobs.find_jobs(job.ranks[0].pid)
        assert sorted(jobs.ask(found[-1:], 10).by_rank) == [*range(11)]
