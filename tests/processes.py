"""Starting a new interpreter, so that none of its processes outlives the test."""

import contextlib
import socket
import subprocess
import sys

import psutil


@contextlib.contextmanager
def process(*arguments, **streams):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **streams}
    with psutil.Popen([sys.executable, *map(str, arguments)], start_new_session=True, **pipes) as p:
        try:
            yield p
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [*p.children(recursive=True), p]:
                    member.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def torchrun(nproc):
    address = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return ["-m", "torch.distributed.run", "--nproc-per-node", nproc, *address]
