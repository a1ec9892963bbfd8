"""Start a fork server, and ask it for ranks."""

from __future__ import annotations

import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path

from runtime_manager.environ import CALLERS_TERMINAL
from runtime_manager.errors import StartupError
from runtime_manager.spawn import protocol, serialization
from runtime_manager.spawn.job import Job

RUNTIME_MODULES = ("torch", "numpy.random", "runtime_manager.runtime")
# DDP and the optimizers import these on first use, for over a second in each rank.
TRAINING_MODULES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")

_IMPORT_SECONDS = 600.0  # A cold network file system can take minutes over torch.
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "__import__('runtime_manager.spawn.server').spawn.server.main("
    "int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split())"
)
_IDENTITY = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_ADDRESS = ("MASTER_ADDR", "MASTER_PORT", "INIT_METHOD")
_OUTER_NAMES = {
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "NODE_RANK",
    *(f"RUNTIME_MANAGER_{name}" for name in _IDENTITY + _ADDRESS),
}
_OUTER_PREFIXES = ("TORCHELASTIC_", "_RUNTIME_MANAGER_")


class RankServer(AbstractContextManager["RankServer"]):
    """A process that has imported `preload`, and forks ranks for any number of jobs.

    A rank has the caller's variables, directory, `sys.path` and output as they are when its job
    starts. What libraries read at import, such as `OMP_NUM_THREADS`, dates from the server's start.
    """

    def __init__(self, preload: Sequence[str]) -> None:
        if not hasattr(os, "fork"):
            raise StartupError("local ranks need fork, which Windows lacks: use WSL or one rank.")
        self._control, theirs = protocol.socket_pair()
        self._log = protocol.nameless_file()
        self._ready = False
        flags = ["-O"] * sys.flags.optimize + ["-B"] * sys.dont_write_bytecode
        flags += [f"-W{option}" for option in sys.warnoptions]
        arguments = [str(theirs.fileno()), str(os.getpid()), " ".join(preload)]
        home = str(Path(__file__).parents[2])  # `sys.path` may name it by a relative path.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-c", _BOOTSTRAP, *arguments, *_search_path(), home],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                # An import that asks whether CUDA is there must not spoil it for the forks.
                env={**_inherited_variables(), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                # Out of reach of a signal to the caller's group, so that it can clean up after it.
                start_new_session=True,
            )

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(
        self,
        fn: Callable[..., object],
        *args: object,
        nproc: int,
        quick_exit: bool = False,
        print_errors: bool = False,
        held_signals: Iterable[int] = (),
    ) -> Job:
        """Run `fn(*args)` in `nproc` processes that have the variables of ranks.

        No runtime is started, and a rank that fails does not end the others. With `quick_exit`,
        ranks run their atexit handlers but skip the interpreter's teardown. `held_signals` stay
        blocked until `fn` unblocks them. End the job before the server is closed.
        """
        try:
            call = serialization.dump_call((fn, args))
        except Exception as error:
            raise TypeError(
                f"the function or an argument cannot be sent to the ranks: {error}. Make what "
                "cannot be pickled (locks, open files, generators) inside the function."
            ) from error
        self._wait_until_ready()
        resources = ExitStack()
        # While this is bound, no other job is given the port. Rank 0 can still listen on it.
        reservation = resources.enter_context(socket.socket())
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        spec = protocol.JobSpec(
            environments=self._environments(nproc, reservation.getsockname()[1]),
            cwd=os.getcwd(),
            path=_search_path(),
            argv=list(sys.argv),
            module_files=serialization.module_files(),
            call=call,
            held_signals=tuple(held_signals),
            print_errors=print_errors,
            quick_exit=quick_exit,
        )
        if sys.platform != "linux":
            reservation.close()  # Elsewhere, two sockets cannot share an address this way.
        return Job(self._control, spec, resources)

    def close(self) -> None:
        try:
            if self._ready:
                with suppress(OSError, subprocess.TimeoutExpired):
                    self._control.shutdown(socket.SHUT_WR)
                    self._process.wait(5)
        finally:
            self._process.kill()
            self._process.wait()
            self._control.close()
            self._log.close()

    def _wait_until_ready(self) -> None:
        if not self._ready:
            self._control.settimeout(_IMPORT_SECONDS)
            with suppress(OSError):
                self._ready = bool(self._control.recv(1))
            self._control.settimeout(None)
        if not (self._ready and self.alive):
            log = protocol.read_text(self._log)
            raise StartupError(
                "the process that forks the ranks has died, or is stuck importing. Check that "
                f"`{sys.executable} -c 'import torch'` works.\n{log}".strip()
            )

    def _environments(self, nproc: int, port: int) -> list[dict[str, str]]:
        shared = {
            **_inherited_variables(),
            "WORLD_SIZE": str(nproc),
            "LOCAL_WORLD_SIZE": str(nproc),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "_RUNTIME_MANAGER_LAUNCH": secrets.token_hex(8),
        }
        if os.isatty(0):
            shared[CALLERS_TERMINAL] = os.ttyname(0)
        return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc)]


def _search_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def _inherited_variables() -> dict[str, str]:
    """Return the caller's variables, less those that place it in a job of its own."""
    return {
        name: value
        for name, value in os.environ.items()
        if name.upper() not in _OUTER_NAMES and not name.startswith(_OUTER_PREFIXES)
    }
