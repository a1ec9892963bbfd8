"""What the first release pickled still loads. `data/pickles/make.py` wrote the files."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import runtime_manager
from runtime_manager import DistributedRuntime, RuntimeConfig

PICKLES = Path(__file__).parent / "data" / "pickles"


class WithoutFilterAndPin(pickle.Unpickler):
    """The file also holds a log filter and a precision pin, which are nobody's stored data."""

    def find_class(self, module, name):
        return Stub if name.endswith(("Filter", "Pin")) else super().find_class(module, name)


class Stub:
    pass


def test_objects(runtime):
    with (PICKLES / "objects.pickle").open("rb") as file:
        old = WithoutFilterAndPin(file).load()
    assert old["class"] is DistributedRuntime and old["manager"] is runtime
    fields = {"timeout": 90, "seed": 1, "seed_per_rank": False, "stop_signals": ["SIGTERM"]}
    assert old["config"] == RuntimeConfig(**fields)
    assert len(old["errors"]) == 8
    for name, error in old["errors"].items():
        assert type(error) is getattr(runtime_manager, name)
        assert (str(error), error.ranks) == ("text", (1, 2))


def test_the_manager_loads_where_nothing_has_been_imported(quick_start):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).rank)"
    data = b"cruntime_manager.runtime.manager\nDistributedRuntime\n(tR."  # As those files name it.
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
