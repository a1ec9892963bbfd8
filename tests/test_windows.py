"""One rank, in a Python from which the names that Windows lacks are deleted."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import _signal, enum, mmap, os, select, signal, socket, sys
import torch, torch._dynamo, torch.distributed.fsdp  # Their Linux builds need these names.

SIGNALS = ["SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"]
LACKING = {
    os: "fork register_at_fork sched_getaffinity memfd_create posix_fallocate pread killpg "
        "setpgid getuid sysconf uname WNOHANG O_CLOEXEC O_NONBLOCK",
    signal: "pthread_sigmask sigwaitinfo setitimer siginterrupt SIG_BLOCK SIG_UNBLOCK SIG_SETMASK "
        + " ".join(set(signal.Signals.__members__) - set(SIGNALS)),
    socket: "AF_UNIX MSG_DONTWAIT MSG_NOSIGNAL send_fds recv_fds SO_REUSEPORT TCP_INFO",
    select: "poll epoll POLLIN",
    mmap: "MAP_SHARED PROT_READ PROT_WRITE",
}
for module, names in LACKING.items():
    for name in names.split():
        vars(module).pop(name, None)
signal.Signals = enum.IntEnum("Signals", {name: getattr(_signal, name) for name in SIGNALS})
sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)

from runtime_manager import DistributedRuntime, StartupError, launch
from runtime_manager.cli import main

assert DistributedRuntime().all_reduce(3) == 3
with DistributedRuntime(stop_signals=["SIGTERM"]) as manager:
    model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
    model(manager.to_device(torch.ones(2))).backward()
    assert model.module.weight.grad.tolist() == [[1, 1]] and not manager.should_stop()
assert main(["doctor"]) == main(["demo", "--steps", "1"]) == 0
try:
    launch(print, nproc=2)
except StartupError as error:
    print(error)
"""


def test_one_rank_runs_and_local_ranks_are_refused(quick_start):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=120, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("which Windows lacks: use WSL or one rank.\n")
