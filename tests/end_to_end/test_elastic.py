"""The guide's script under its elastic torchrun command, while one host goes and another comes."""

import re
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.end_to_end.hosts import output

pytestmark = pytest.mark.slow

GUIDE = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()
SECTIONS = GUIDE[GUIDE.index("## Survive preemption") :]
SCRIPT, COMMAND = (re.search(f"```{x}\n(.*?)```", SECTIONS, re.S)[1] for x in ("python", "bash"))

# The run is short, so it stands still wherever the hosts are about to change.
BEFORE = """
import os, pathlib, time, torch
from torch.optim.optimizer import register_optimizer_step_post_hook

@register_optimizer_step_post_hook
def pause(*_):
    size, is_lost = manager.world_size, pathlib.Path("lost").exists()
    if manager.is_main:
        print("step", loader.step, "on", size, flush=True)
    stands_at = {(1, False): 1, (2, False): 12, (1, True): 16}.get((size, is_lost))
    if "ALONE" not in os.environ and stands_at and loader.step >= stands_at:
        pathlib.Path(f"stands at {stands_at}").touch()
        while not manager.should_stop():
            time.sleep(0.05)
"""
AFTER = """
if os.environ.get("RANK", "0") == "0":
    torch.save(model.module.state_dict(), "weights.pt")
"""


def await_file(path, shell):
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline and shell.poll() is None, output(shell, 1)
        time.sleep(0.05)


def terminate_torchrun(shell):
    family = psutil.Process(shell.pid).children(recursive=True)
    (torchrun,) = (each for each in family if "--nnodes" in each.cmdline())
    torchrun.terminate()
    shell.wait(40)


# Without a warning, the steps since the save at step 10 are repeated.
@pytest.mark.parametrize(("is_warned", "resumes_at"), [(False, 11), (True, 13)])
def test_a_host_is_lost_for_good_and_another_joins(hosts, tmp_path, is_warned, resumes_at):
    first, second = hosts
    for host in hosts:
        host.resolve({other.name: other.address for other in hosts})
    for folder in (tmp_path, alone := tmp_path / "alone"):
        folder.mkdir(exist_ok=True)
        (folder / "train.py").write_text(BEFORE + SCRIPT + AFTER)
    (tmp_path / "job.sh").write_text(COMMAND)
    command = f"bash job.sh {first.address}"
    with first.start(command, tmp_path) as stays:
        with second.start(command, tmp_path) as leaves:
            await_file(tmp_path / "stands at 12", stays)
            (tmp_path / "lost").touch()
            if is_warned:
                terminate_torchrun(leaves)
        first.run("python train.py", alone, ALONE="1")
        await_file(tmp_path / "stands at 16", stays)
        second.configure("hostname gamma")  # torchrun knows a host by its name.
        for host in hosts:
            host.resolve({first.name: first.address, "gamma": second.address})
        with second.start(command, tmp_path) as joins:
            log = output(joins, 50) + output(stays, 10)

    steps = [tuple(map(int, each)) for each in re.findall(r"step (\d+) on (\d+)", log)]
    assert {(12, 2), (resumes_at, 1), (16, 1), (17, 2), (21, 2)} <= {*steps}
    assert {(resumes_at - 1, 1), (16, 2)}.isdisjoint(steps)
    found, expected = (torch.load(folder / "weights.pt") for folder in (tmp_path, alone))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
