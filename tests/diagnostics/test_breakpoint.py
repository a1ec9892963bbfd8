"""`breakpoint`, typed into through a pseudo-terminal."""

import contextlib
import os
import pty
import select
import time

import pytest

from runtime_manager import ConfigError, MismatchError
from runtime_manager.environ import CALLERS_TERMINAL
from tests.processes import process, torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import bdb, sys
from runtime_manager import DistributedRuntime, PeerError, launch

def train(manager):
    secret = 40 + manager.rank
    manager.breakpoint(1)
    assert manager.all_gather(secret) == [40, 7]
    manager.breakpoint()
    secret = "stepped"
    manager.print("then", manager.all_reduce(1))
    try:
        manager.breakpoint(1)
    except (bdb.BdbQuit, PeerError) as error:
        manager.print("ended by", manager.all_gather_object(repr(error)))

config = {"device": "cpu", "timeout": 5, "heartbeat_timeout": 4}
if sys.argv[1] == "launch":
    launch(train, nproc=2, config=config | {"shared_memory": False})
else:
    with DistributedRuntime(config) as manager:
        train(manager)
"""


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, ""

    def read_until(self, text):
        deadline = time.monotonic() + 90
        while text not in self.unread:
            assert time.monotonic() < deadline, self.unread
            if select.select([self.descriptor], [], [], 0.1)[0]:
                self.unread += os.read(self.descriptor, 4096).decode()
        before, _, self.unread = self.unread.partition(text)
        return before

    def type(self, line):
        """Wait for the prompt, type, and return what came before the prompt."""
        before = self.read_until("(Pdb) ")
        os.write(self.descriptor, f"{line}\n".encode())
        return before


@pytest.mark.parametrize("launcher", ["torchrun", "launch"])
def test_a_session_that_outlasts_the_timeout(quick_start, tmp_path, launcher):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [*torchrun(2) * (launcher == "torchrun"), script, launcher]
    with contextlib.ExitStack() as stack:
        ours, theirs = pty.openpty()
        for descriptor in (ours, theirs):
            stack.callback(os.close, descriptor)
        job = stack.enter_context(process(*command, stdin=theirs, stdout=theirs, stderr=theirs))
        terminal = Terminal(ours)
        assert "train.py(7)train()" in terminal.type("p secret + 100")
        assert "141" in terminal.type("manager.barrier()")
        assert "breakpoint" in terminal.type("secret = 7")
        time.sleep(7)
        terminal.type("tbreak 9")
        terminal.type("c")
        terminal.read_until("train.py(9)train()")  # Rank 1, and not at line 8.
        terminal.type("c")
        terminal.read_until("train.py(9)train()")  # Rank 0.
        terminal.type("n")
        assert "The other ranks go on" in terminal.type("c")
        terminal.read_until("then 2")
        terminal.type("q")
        terminal.read_until("rank 1 left its breakpoint with BdbQuit")
        assert job.wait(60) == 0


@pytest.mark.distributed(world_size=[1, 2])
def test_without_a_terminal_all_ranks_are_told(manager):
    os.environ.pop(CALLERS_TERMINAL, None)  # Under `pytest -s` there may be one.
    last = manager.world_size - 1
    with pytest.raises(ConfigError, match=f"needs a terminal.*rank {last}") as caught:
        manager.breakpoint(last)
    assert caught.value.ranks == (last,)
    with pytest.raises(ValueError, match="rank=5"):
        manager.breakpoint(5)
    if last:
        with pytest.raises(MismatchError, match=r"breakpoint\(rank=1\)"):
            manager.breakpoint(manager.rank)
    assert manager.all_reduce(1) == manager.world_size
