"""A job of four ranks that gets into one situation after another, and what its status must be."""

import contextlib
import ctypes
import io
import json
import os
import signal
import time

import torch

from runtime_manager import DistributedRuntime
from runtime_manager.checkpoint import writer
from runtime_manager.cli import main

SECRET = "a value that must not be shown"
ODD_KEY = "val\x1b[2J\nloss"


def status(*arguments):
    """The exit code and the output, which must come in time."""
    began = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = main(["status", *map(str, arguments)])
    assert time.monotonic() - began < 3
    return code, output.getvalue()


def play(folder):
    """Each scene lasts until the test makes a file with its name."""

    def dawdle(scene, held=SECRET):
        while not (folder / scene).exists():
            time.sleep(0.02)

    with DistributedRuntime(device="cpu", shared_memory=False) as manager:
        rank, model = manager.rank, manager.wrap_ddp(torch.nn.Linear(2, 2))
        manager.save_checkpoint(folder / "run", {"model": model})
        for _ in manager.data_loader(range(100), 4).steps(10**9):
            time.sleep(0.01)
            if manager.sync_any((folder / "healthy").exists()):
                break
        if rank == 2:
            dawdle("slow")
        manager.all_reduce(1.0, key=ODD_KEY)
        if rank == 3:  # It wakes at a signal.
            signal.signal(signal.SIGUSR2, lambda *_: None)
            ctypes.PyDLL(None).pause()
        manager.barrier()
        if rank == 1:
            write = writer.write
            writer.write = lambda *args: dawdle("save") or write(*args)
        manager.save_checkpoint(folder / "run", {"model": model})
        if rank == 3:
            dawdle("ddp")
        model(torch.ones(2)).sum().backward()
        spare = manager.new_group(range(4))
        (spare if rank == 1 else manager).barrier()


def follow(job, folder, ask):
    """`ask(pid, *options)` runs the command on the host of ranks 2 and 3."""
    pids = [rank.pid for rank in job.ranks]

    def until(is_there):
        found = []

        def look():
            code, output = ask(pids[2], "--json")
            found[:] = [code == 0 and json.loads(output)]
            return found[0] and is_there(found[0], found[0]["ranks"])

        assert job.wait_until(look, 60), found
        assert SECRET not in json.dumps(found)
        return found[0], found[0]["ranks"]

    def states(ranks):
        return "".join(each["state"][0] for each in ranks)

    def wait_in_save(ranks):
        """An answer may still have the wait of a moment ago, in the scene before."""
        calls = (ranks[rank]["call"] for rank in (0, 2, 3))
        return states(ranks) == "wrww" and all(x.startswith("save_checkpoint") for x in calls)

    report, ranks = until(lambda x, ranks: ranks[0]["step"] and not x["waiting_for"])
    assert report["verdict"].startswith("The job is running on 4 ranks, at step")
    assert report["last_checkpoint"] == str(min((folder / "run").glob("[!.]*")))
    assert [(each["rank"], each["pid"]) for each in ranks] == [*enumerate(pids)]
    assert all(any("scenes.py:" in place for place in each["stack"]) for each in ranks)

    for stopped in (0, 2):
        os.kill(pids[stopped], signal.SIGSTOP)
        report, ranks = until(lambda x, _: x["waiting_for"] == [stopped])  # noqa: B023
        assert ranks[stopped] | {"host": None} == dict.fromkeys(ranks[0]) | {
            "rank": stopped,
            "pid": pids[stopped],
            "state": "silent",
        }
        assert f"rank {stopped}, which is" in report["verdict"] and ranks[3]["stack"], report
        os.kill(pids[stopped], signal.SIGCONT)
        until(lambda _, ranks: "s" not in states(ranks))  # It is silent until its next heartbeat.

    (folder / "healthy").touch()
    report, ranks = until(lambda x, ranks: x["waiting_for"] and states(ranks) == "wwrw")
    assert report["waiting_for"] == [2] and "rank 2, which is at scenes.py:" in report["verdict"]
    assert ranks[0]["call"].startswith("all_reduce") and ranks[2]["call"] is None
    _, _, odd, *_, usual, _, _, _ = lines = ask(pids[3])[1].splitlines()
    assert odd.startswith("rank 2 (host") and usual.startswith("ranks 0-1, 3: waiting")
    assert all(map(str.isprintable, lines))

    (folder / "slow").touch()
    report, ranks = until(lambda x, ranks: x["waiting_for"] == [3] and states(ranks) == "wwws")
    assert "holds the GIL" in report["verdict"] and ranks[3]["stack"] is None

    os.kill(pids[3], signal.SIGUSR2)
    report, ranks = until(lambda x, ranks: x["waiting_for"] and wait_in_save(ranks))
    assert report["waiting_for"] == [1]

    (folder / "save").touch()
    report, ranks = until(lambda x, ranks: x["waiting_for"] and states(ranks) == "wwwr")
    assert report["waiting_for"] == [3] and "DDP" in ranks[0]["call"]
    assert report["last_checkpoint"] == str(max((folder / "run").glob("[!.]*")))

    (folder / "ddp").touch()
    report, _ = until(lambda x, _: "deadlock" in x["verdict"])
    assert report["waiting_for"] == [1]

    job.signal(signal.SIGKILL)
    assert job.wait(10) and ask(pids[2]) == (1, "")
