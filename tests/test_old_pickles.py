"""What the first release pickled still loads. `data/pickles/make.py` wrote the files."""

import logging
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runtime_manager
from runtime_manager import DistributedRuntime, RuntimeConfig

PICKLES = Path(__file__).parent / "data" / "pickles"


def test_objects(runtime):
    old = pickle.loads((PICKLES / "objects.pickle").read_bytes())
    assert old["class"] is DistributedRuntime and old["manager"] is runtime
    assert old["methods"] == [runtime.worker_init_fn, runtime.all_reduce, runtime.start]
    assert old["config"] == RuntimeConfig(timeout=90, seed=1, stop_signals=["SIGTERM"])
    assert old["log_filter"].filter(record := logging.makeLogRecord({})) and record.rank == 0
    with old["pin"]:
        assert torch.backends.fp32_precision == "ieee"
    assert len(old["errors"]) == 8
    for name, error in old["errors"].items():
        assert type(error) is getattr(runtime_manager, name)
        assert (str(error), error.ranks) == ("text", (1, 2))


def test_they_load_where_nothing_has_been_imported(quick_start):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)['manager'].rank)"
    data = (PICKLES / "objects.pickle").read_bytes()
    assert subprocess.check_output([sys.executable, "-c", code], input=data, timeout=120) == b"0\n"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the files hold classes of torch 2.13")
@pytest.mark.distributed(world_size=[1, 2], config={"device": "cpu"})
def test_a_ddp_model_that_holds_the_manager(manager):
    ddp = torch.load(PICKLES / f"ddp_of_{manager.world_size}.pt", weights_only=False)
    assert ddp.module.manager is manager
    output = ddp(torch.full((2,), manager.rank + 1.0))
    output.backward()
    assert output.item() == 6 * (manager.rank + 1)
    assert ddp.module.weight.grad.tolist() == [[(manager.world_size + 1) / 2] * 2]
