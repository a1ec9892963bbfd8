"""`examples/pretrain.py`: stopped twice, and resumed on other ranks and workers."""

import gzip
import json
import random

import pytest
import torch

from tests.end_to_end.examples import run_example, stop_example
from tests.watchdog.faults import values

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], id="files"),
        pytest.param(["--fsdp"], id="fsdp", marks=pytest.mark.long),
        pytest.param(["--hugging-face"], id="hugging_face", marks=pytest.mark.long),
    ],
)
def test_it_ends_with_the_weights_of_one_process(ranks, tmp_path, monkeypatch, options):
    def train(name, nproc, workers, steps, *more):
        arguments = "--data", tmp_path, "--out", tmp_path / name, "--dtype", "float64", *more
        arguments += "--interleave", 5, "--workers", workers, "--steps", steps
        assert values(ranks.run(run_example, "pretrain", *arguments, nproc=nproc)) == [0] * nproc
        weights = torch.load(tmp_path / name / "model.pt").values()
        return torch.cat([each.flatten() for each in weights])

    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    draw = random.Random(0)
    for number in range(7):  # About five steps, so that each stop is in another epoch.
        texts = ("".join(draw.choices("abcé ", k=draw.randrange(200))) for _ in range(2 + number))
        text = "".join(json.dumps({"text": each}) + "\n" for each in texts)
        (tmp_path / f"{number}.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    expected = train("one", 1, 0, 10)
    train("stopped", 2, 2, 3, *options)
    assert (train("stopped", 3, 0, 7, *options) - expected).abs().max() > 1e-4
    difference = (train("stopped", 1, 3, 10, *options) - expected).abs().max()
    print(f"{options}: the weights differ by at most {difference:.1e}")
    assert difference < 1e-9


def test_a_stopped_run_does_not_pass_for_a_finished_one(ranks, tmp_path):
    line = json.dumps({"text": "abc " * 2000})
    (tmp_path / "0.jsonl.gz").write_bytes(gzip.compress(line.encode()))
    arguments = "--data", tmp_path, "--out", tmp_path / "run"
    assert values(ranks.run(stop_example, "pretrain", *arguments, nproc=2)) == [1, 1]
