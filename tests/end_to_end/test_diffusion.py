"""`examples/diffusion.py`: stopped on two ranks and resumed on three, against one process."""

import pytest
import torch

from tests.end_to_end.examples import run_example, stop_example
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("dtype", "limit"),
    [("float64", 1e-9), pytest.param("float32", 1e-4, marks=pytest.mark.workloads)],
)
def test_it_ends_with_the_weights_of_one_process(ranks, tmp_path, dtype, limit):
    def train(name, nproc, steps, *options):
        options = "--out", tmp_path / name, "--steps", steps, "--dtype", dtype, *options
        assert values(ranks.run(run_example, "diffusion", *options, nproc=nproc)) == [0] * nproc
        weights = torch.load(tmp_path / name / "average.pt").values()
        return torch.cat([each.flatten() for each in weights])

    expected = train("one", 1, 20)
    for name, options in {"ddp": [], "fsdp": ["--fsdp"]}.items():
        assert (train(name, 2, 11, *options) - expected).abs().max() > 10 * limit
        difference = (train(name, 3, 20, *options) - expected).abs().max()
        print(f"{name} in {dtype}: the weights differ by at most {difference:.1e}")
        assert difference < limit


def test_a_stopped_run_does_not_pass_for_a_finished_one(ranks, tmp_path):
    assert values(ranks.run(stop_example, "diffusion", "--out", tmp_path, nproc=2)) == [1, 1]
