"""The demo, as its command runs it, on an accelerator and on the CPU."""

import contextlib
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from runtime_manager import DistributedRuntime
from runtime_manager.cli import main
from tests import simulator
from tests.accelerator.jobs import die, run
from tests.devices import CPU, on_accelerators, on_simulator
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow

DEMO = ["demo", "--steps", "20"]


def val_loss(output):
    return float(output.rpartition("val_loss=")[2])


def demo():
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(DEMO) == 0
    return DistributedRuntime().device.type, output.getvalue()


@pytest.fixture(scope="module")
def cpu_loss(ranks):
    ((_, output),) = values(run(ranks, CPU, demo, nproc=1))
    return val_loss(output)


@on_accelerators
@pytest.mark.parametrize("nproc", [1, 2])
def test_the_loss_is_the_cpus(ranks, device, nproc, cpu_loss):
    used, output = values(run(ranks, device, demo, nproc=nproc))[0]
    print(f"loss {val_loss(output)}, and {cpu_loss} on the CPU")
    assert used == device.type and val_loss(output) == pytest.approx(cpu_loss, abs=1e-4)


@pytest.mark.simulator
def test_the_command_starts_its_own_ranks_on_the_simulator(cpu_loss):
    folder = Path(simulator.__file__).parent
    path = os.pathsep.join(map(str, [folder / "site", folder.parents[1]]))
    done = subprocess.run(
        [sys.executable, "-m", "runtime_manager", *DEMO, "--nproc", "2"],
        env={**os.environ, "PYTHONPATH": path, "RUNTIME_MANAGER_DEVICE": "sim"},
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert done.returncode == 0, done.stderr
    assert val_loss(done.stdout) == pytest.approx(cpu_loss, abs=1e-4)


def die_while_saving(out):
    """The peer dies after the last step, with a collective on the weights still to run."""
    should_stop, optimizers = DistributedRuntime.should_stop, []

    def with_a_last_collective(manager):
        stopping = should_stop(manager)
        if manager.rank == 1:
            time.sleep(0.3)
            die()
        weight = optimizers[0].param_groups[0]["params"][0].detach()
        torch.distributed.broadcast(weight.fill_(torch.nan), src=1)
        return stopping

    register_optimizer_step_post_hook(lambda optimizer, *_: optimizers.append(optimizer))
    DistributedRuntime.should_stop = with_a_last_collective
    return main(["demo", "--steps", "1", "--out", str(out)])


@on_simulator
def test_no_checkpoint_holds_what_an_aborted_collective_left(ranks, device, tmp_path):
    survivor, _ = run(ranks, device, die_while_saving, tmp_path)
    assert list(tmp_path.iterdir()) == []
    assert (survivor.value, survivor.unfinished) == (1, False)
