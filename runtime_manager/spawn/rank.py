"""The life of one forked rank: take on the caller's state, run the function, report, exit."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from typing import NoReturn

from runtime_manager.spawn import protocol, serialization

# The frames that lead to the user's function, which a traceback is better without.
_PLUMBING = ("runtime_manager.spawn.", "runtime_manager.pytest_plugin")

current: Rank | None = None


class Rank:
    """This process, as a rank.

    `fds` are its files for reports and for stacks, and the job's event pipe, stdout and stderr.
    """

    def __init__(self, spec: protocol.JobSpec, rank: int, *fds: int) -> None:
        self.spec = spec
        self.loading = True
        self.exit_code: int | None = None
        self._rank = rank
        self._pid = os.getpid()
        self._reports, self._stacks, self._events, *self._streams = fds

    def run(self) -> NoReturn:
        global current
        current = self
        try:
            self._become_callers_child()
            fn, args = serialization.load_call(self.spec.call)
            self.loading = False
            self._report_value(fn(*args))
        except BaseException as error:
            self.report_error(error)
            code = error.code if isinstance(error, SystemExit) else 1
            self.exit_code = code if isinstance(code, int) else int(bool(code))
            if self.spec.print_errors:
                raise  # To `sys.excepthook`, as in a script.
        else:
            self.exit_code = 0
        sys.exit(self.exit_code)

    def report_return(self) -> None:
        """Tell the caller that the user's function is done, though the rank is not."""
        self._send(protocol.Report(final=False))

    def report_error(self, error: BaseException) -> None:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        payload = None
        with suppress(Exception):
            payload = serialization.dump_result(error)
        self._send(protocol.Report(payload, summarize(error), text))

    def _report_value(self, value: object) -> None:
        try:
            payload = serialization.dump_result(value)
        except Exception as error:
            raise TypeError(
                f"the result cannot be pickled ({error}). Return tensors, arrays or plain data."
            ) from None
        self._send(protocol.Report(payload))

    def _send(self, report: protocol.Report) -> None:
        if os.getpid() == self._pid:  # A fork made by the user's function may end up here too.
            _flush()
            with open(self._reports, "ab", closefd=False) as file:
                offset = file.tell()
                pickle.dump(report, file, pickle.HIGHEST_PROTOCOL)
            with suppress(OSError):  # The caller is gone.
                protocol.post(self._events, protocol.REPORTED, self._rank, offset)

    def _become_callers_child(self) -> None:
        for target, source in enumerate(self._streams, 1):
            os.dup2(source, target)
            os.close(source)
        # Line buffers keep the ranks' lines whole, and lose none to a kill.
        for name, fd in (("stdout", 1), ("stderr", 2)):
            stream = open(fd, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
            setattr(sys, name, stream)
        for fd in (self._reports, self._stacks, self._events):
            os.set_inheritable(fd, False)

        faulthandler.enable(self._stacks, all_threads=False)
        faulthandler.register(protocol.STACK_SIGNAL, self._stacks, all_threads=False)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.pthread_sigmask(signal.SIG_SETMASK, self.spec.held_signals)

        os.environ.clear()
        os.environ.update(self.spec.environments[self._rank])
        os.chdir(self.spec.cwd)
        sys.argv[:] = self.spec.argv
        sys.path[:] = self.spec.path
        importlib.invalidate_caches()
        sys.meta_path.append(serialization.CallerModules(self.spec.module_files))

        # Python reseeds `random` after a fork. These would give every rank the same stream.
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()
        if torch := sys.modules.get("torch"):
            torch.default_generator.seed()


def summarize(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    lines = ["<unprintable>"]
    with suppress(Exception):
        lines = str(error).strip().splitlines()
    return ": ".join([type(error).__name__, *lines[:1]])


def skip_teardown_if_asked() -> None:
    """The last atexit handler. What follows it, freeing all of torch, takes about 0.4 s."""
    if current and current.spec.quick_exit and current.exit_code is not None:
        _flush()
        os._exit(current.exit_code & 0xFF)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with suppress(Exception):
                stream.flush()
