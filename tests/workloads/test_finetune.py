"""`examples/finetune_gpt2.py`: stopped on two ranks and resumed on three, against one process.

Run with `-s` to see how close the weights are.
"""

import signal
from pathlib import Path

import pytest
import torch

from tests.processes import process, torchrun

pytestmark = [pytest.mark.workloads, pytest.mark.timeout(1200)]

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_gpt2.py"
# Five steps an epoch, in uneven shares. In the last, two of three ranks have nothing.
OPTIONS = ["--paragraphs", "29", "--batch-size", "7", "--micro-batch-size", "2", "--dropout", "0"]


@pytest.fixture(scope="module")
def one_process():
    """The weights before and after training on whole batches, by torch alone but for the order."""
    pytest.importorskip("transformers")
    from examples import finetune_gpt2 as example
    from runtime_manager import DistributedRuntime

    options = example.parse(["--out", "unused", *OPTIONS])
    model, dataset = example.load_model(options), example.load_dataset(options)
    before = flat(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    order = DistributedRuntime().data_loader(range(len(dataset)), 7, shuffle=True, seed=0)
    for indices in [*order, *order]:
        model(**example.collate([dataset[index] for index in indices])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return before, flat(model)


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("wrappers", ["ddp ddp", "fsdp fsdp", "fsdp ddp"])
def test_stop_on_two_ranks_and_resume_on_three(one_process, tmp_path, wrappers):
    from transformers import AutoModelForCausalLM

    first, second = (
        [EXAMPLE, "--out", tmp_path, *OPTIONS, *["--fsdp"] * (name == "fsdp")]
        for name in wrappers.split()
    )
    with process(*torchrun(2), *first) as job:
        assert any(line.startswith("step 2:") for line in job.stdout), job.stderr.read()
        job.children()[-1].send_signal(signal.SIGTERM)
        stderr = job.communicate(timeout=300)[1]
    assert job.returncode == 0 and not (tmp_path / "model").exists(), stderr
    with process(*torchrun(3), *second) as job:
        stdout, stderr = job.communicate(timeout=600)
    assert job.returncode == 0, stderr
    steps = [int(line.split()[1].rstrip(":")) for line in stdout.splitlines()]
    assert 2 < steps[0] <= 5 and steps[-1] == 10

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    before, after = one_process
    error = (flat(model) - after).double().norm() / (after - before).double().norm()
    print(f"{wrappers}: the difference is {error:.1e} of the distance that training moved them")
    assert error < 1e-3


def test_few_lines_mention_the_runtime():
    words = ("manager", "DistributedRuntime")
    lines = EXAMPLE.read_text().splitlines()
    assert 0 < sum(any(word in line for word in words) for line in lines) <= 12
