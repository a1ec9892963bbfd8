"""The fork server, and the supervisor that it forks for each job.

Neither starts a thread or touches CUDA, so both are safe to fork. Each ends when its parent does.
"""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import pickle
import signal
import socket
import sys
import time
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import psutil

from runtime_manager.spawn import protocol
from runtime_manager.spawn.rank import Rank, skip_teardown_if_asked

_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# A scheduler signals every process of a job, and only the ranks should react.
_BLOCKED = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def main(control_fd: int, caller: int, preload: list[str]) -> NoReturn:
    atexit.register(skip_teardown_if_asked)  # Registered first, so it runs last.
    # Only a rank returns from here. It exits through the interpreter, as a script would.
    _serve(socket.socket(fileno=control_fd), caller, preload).run()


def _serve(control: socket.socket, caller: int, preload: list[str]) -> Rank:
    signal.pthread_sigmask(signal.SIG_SETMASK, _BLOCKED)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, exit codes are lost.
    _end_with(caller)
    gc.disable()
    for name in preload:
        import_module(name)
    if config := sys.modules.get("runtime_manager.config"):
        config.RuntimeConfig()  # pydantic builds its validator at first use: 50 ms in each rank.
    gc.freeze()  # Else each rank's collections copy every page that holds an object of torch's.
    gc.enable()
    control.sendall(b"+")
    server = os.getpid()
    while True:
        _reap()
        if not protocol.readable([control.fileno()], _POLL_SECONDS):
            continue
        request, fds, _, _ = socket.recv_fds(control, 1, 5)
        if not request:
            break
        if _fork() == 0:
            control.close()
            return _supervise(server, *fds)
        for fd in fds:
            os.close(fd)
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


def _end_with(caller: int) -> None:
    """Exit when the caller does.

    A timer checks that, since it works during imports too. The socket's end would not tell if a
    fork of the caller still held it open.
    """

    def check(*_: object) -> None:
        if os.getppid() != caller:
            os._exit(0)

    signal.signal(signal.SIGALRM, check)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, _POLL_SECONDS, _POLL_SECONDS)


def _supervise(server: int, link_fd: int, spec_fd: int, events: int, *streams: int) -> Rank:
    """Fork the ranks and report their exits. End all that is left once the caller lets go."""
    supervisor = os.getpid()
    link = socket.socket(fileno=link_fd)
    pids: list[int] = []
    try:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # Orphans of ranks become our children.
        with open(spec_fd, "rb") as file:
            spec: protocol.JobSpec = pickle.load(file)
        # A rank unblocks these once it has handlers of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, spec.held_signals)
        for rank in range(len(spec.environments)):
            files = socket.recv_fds(link, 1, 2)[1]
            if (pid := _fork()) == 0:
                link.close()
                os.setpgid(0, pids[0] if pids else 0)
                _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                return Rank(spec, rank, *files, events, *streams)
            pids.append(pid)
            with suppress(OSError):  # Both sides set it, so it holds whichever runs first.
                os.setpgid(pid, pids[0])
            for fd in files:
                os.close(fd)
            protocol.post(events, protocol.FORKED, rank, pid)
        _report_exits(server, link_fd, events, pids)
    except BaseException:
        traceback.print_exc()
        if os.getpid() != supervisor:
            os._exit(1)
    _end_descendants(pids)
    os._exit(0)


def _report_exits(server: int, link: int, events: int, pids: list[int]) -> None:
    alive = {pid: rank for rank, pid in enumerate(pids)}
    wakeup, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    while os.getppid() == server:
        for pid, code in _reap().items():
            if pid in alive:
                protocol.post(events, protocol.EXITED, alive.pop(pid), code)
        ready = protocol.readable([link, wakeup], _POLL_SECONDS)
        if link in ready:
            return
        if ready:
            os.read(wakeup, 4096)


def _end_descendants(pids: list[int]) -> None:
    if sys.platform != "linux" and pids:
        with suppress(OSError):
            os.killpg(pids[0], signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            # Each death hands us the next generation, even one that left the process group.
            if os.waitpid(-1, os.WNOHANG)[0] == 0:
                for child in psutil.Process().children():
                    with suppress(psutil.Error):
                        child.kill()
                time.sleep(0.002)


def _reap() -> dict[int, int]:
    codes = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            codes[child[0]] = os.waitstatus_to_exitcode(child[1])
    return codes


def _fork() -> int:
    with warnings.catch_warnings():
        # Python counts the idle pool of NumPy's BLAS as threads, but that pool handles forks.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(n) for n in (value, 0, 0, 0)))
