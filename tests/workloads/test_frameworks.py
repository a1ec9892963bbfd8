"""The runtime inside a run of Accelerate or Lightning Fabric, and they inside its run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.processes import free_port

pytestmark = pytest.mark.workloads

SCRIPT = Path(__file__).with_name("frameworks.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
PACKAGES = {"accelerate": "accelerate", "fabric": "lightning_fabric"}


@pytest.mark.parametrize("owner", ["theirs", "ours"])
@pytest.mark.parametrize("framework", PACKAGES)
def test_training_together_matches_one_process(framework, owner):
    pytest.importorskip(PACKAGES[framework])
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*TORCHRUN, *address, SCRIPT, framework, owner]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, _ = job.communicate(timeout=150)
        finally:
            job.terminate()  # Unlike a kill, this lets torchrun end its ranks.
    assert job.returncode == 0
    assert {"rank 0 passed", "rank 1 passed"} <= set(output.splitlines())
