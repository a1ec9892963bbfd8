"""Ranks that stay alive and run one program after another, and the verdict on what they report."""

import contextlib
import gc
import logging
import socket
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import Client, Connection, wait
from typing import NamedTuple

import numpy as np

from runtime_manager import CollectiveTimeoutError, DistributedRuntime, DistributedRuntimeError
from tests.devices import Device

TIMEOUT = 15
# What plain torch says to the same programs.
_TORCH_RAISES = (
    "Encountered gradient which is undefined",
    "Expected to mark a variable ready only once",
    "Expected to have finished reduction",
)
_TORCH_SAYS = "find_unused_parameters=True was specified", "Grad strides do not match"
_PYTHON_SAYS = "use of fork() may lead to deadlocks"  # From 3.12, beside gloo's threads alone too.


class Report(NamedTuple):
    rank: int
    seen: dict
    alike: dict
    warnings: list
    error: str = ""
    is_ours: bool = False  # Whether it is an error of the runtime's, and came before the timeout.


def serve(address, job):
    """A rank. An error leaves its `with` block, as in a script, and it then starts a new run."""
    logged = []
    logging.getLogger("runtime_manager").addFilter(lambda r: logged.append(r) and False)
    config = {"shared_memory": job.shared_memory, "mixed_precision": job.mixed_precision}
    with Client(address) as parent:
        program = parent.recv()
        while True:
            training = None
            gc.collect()
            gc.freeze()  # Else each program and each shutdown would search all that lasts.
            try:
                with DistributedRuntime(timeout=TIMEOUT, **config) as manager:
                    while True:
                        began, training, rank = time.monotonic(), None, manager.rank
                        logged.clear()
                        gc.collect()
                        with warnings.catch_warnings(record=True) as caught:
                            warnings.simplefilter("always")
                            (training := program.on(manager)).run()
                            manager.barrier()
                        said = [str(each.message) for each in caught]
                        said += [r.getMessage() for r in logged if r.levelno >= logging.WARNING]
                        said = [text for text in said if not text.startswith(_TORCH_SAYS)]
                        said = [text for text in said if _PYTHON_SAYS not in text]
                        parent.send(Report(rank, training.seen, training.alike, said))
                        program = parent.recv()
            except EOFError:
                return
            except Exception as error:
                hung = (
                    isinstance(error, CollectiveTimeoutError) and time.monotonic() > began + TIMEOUT
                )
                is_ours = isinstance(error, DistributedRuntimeError) and not hung
                is_ours |= str(error).startswith(_TORCH_RAISES)
                text = repr(error) if is_ours else "".join(traceback.format_exception(error)[-3:])
                seen = training.seen if training else {}
                parent.send(Report(rank, seen, {}, [], text, is_ours))
            DistributedRuntime.reset()
            program = parent.recv()


class Jobs(contextlib.AbstractContextManager):
    """One living job of each kind. A job that may be out of step is replaced."""

    def __init__(self, server):
        self._server, self._living, self._started = server, {}, {}

    def __exit__(self, *error):
        for job in list(self._living):
            self._end(job)

    def check(self, program):
        """Return "healthy", "right" or "error" for what the program was. Else raise."""
        (answer := program.answer()).run()
        with tempfile.TemporaryDirectory() as folder:
            for part in program.parts(folder):
                reports = self._run(part)
                if any(each.error or each.warnings for each in reports):
                    break
        return verdict(answer, reports)

    def _run(self, part):
        connections = self._connections(part.job)
        try:
            for connection in connections:
                connection.send(part)
            reports = _receive(connections)
        except (EOFError, ConnectionError):
            (started := self._started[part.job]).wait(2)
            ends = [(x.exit_code, x.traceback, x.stack) for x in started.finish()]
            self._end(part.job)
            raise AssertionError(f"a rank has aborted: {ends}") from None
        except BaseException:
            self._end(part.job)
            raise
        if len({bool(each.error) for each in reports}) > 1:
            self._end(part.job)
        return reports

    def _connections(self, job):
        if job not in self._living:
            stack = contextlib.ExitStack()
            self._living[job] = stack, (connections := [])
            with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
                listener.bind(address := f"{folder}/socket")
                listener.listen()
                listener.settimeout(60)
                rank = Device(job.device).wrap(serve)
                started = self._server.start(
                    rank, address, job, nproc=job.ranks, print_errors=False
                )
                self._started[job] = stack.enter_context(started)
                for _ in range(job.ranks):
                    connections.append(
                        stack.enter_context(Connection(listener.accept()[0].detach()))
                    )
        return self._living[job][1]

    def _end(self, job):
        self._living.pop(job)[0].close()


def _receive(connections):
    reports, waiting, deadline = [], list(connections), time.monotonic() + 2 * TIMEOUT
    while waiting:
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        assert ready, f"a hang, after {[each.error for each in reports]}"
        for connection in ready:
            waiting.remove(connection)
            reports.append(connection.recv())
    return sorted(reports, key=lambda each: each.rank)


def verdict(answer, reports):
    errors = "\n".join(f"rank {each.rank}: {each.error}" for each in reports if each.error)
    assert not errors or answer.faults, f"a healthy program has failed\n{errors}"
    assert not errors or all(each.is_ours for each in reports), f"not an error for all\n{errors}"
    for report in reports:
        for name, value in report.seen.items():
            # Before the error a rank may look at anything, but no export may be wrong.
            if name in answer.seen and (not errors or "export" in name):
                limit = answer.tolerance(name)
                close = np.allclose(value, answer.seen[name], limit, limit, equal_nan=True)
                assert close, f"other values on rank {report.rank} for {name}; {answer.faults}"
    if errors:
        return "error"
    said = [each.warnings for each in reports]
    assert answer.faults or not any(said), f"a healthy program has been warned: {said}"
    unseen = answer.seen.keys() - {name for each in reports for name in each.seen}
    assert not unseen, f"no rank has seen {unseen}"
    assert all(each.alike == reports[0].alike for each in reports), "the ranks' evaluations differ"
    return "right" if answer.faults else "healthy"
