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
# Three steps an epoch, in uneven shares. In the last, two of three ranks have nothing.
OPTIONS = ["--paragraphs", "15", "--batch-size", "7", "--micro-batch-size", "2"]


def test_without_dropout_one_process_trains_as_plain_torch_on_whole_batches(tmp_path):
    pytest.importorskip("transformers")
    from examples import finetune_gpt2 as example
    from runtime_manager import DistributedRuntime

    options = example.parse(["--out", "unused", *OPTIONS, "--dropout", "0"])
    model, dataset = load(options.model), example.load_dataset(options)  # It has no dropout on.
    before = flat(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    order = DistributedRuntime().data_loader(range(len(dataset)), 7, shuffle=True, seed=0)
    for indices in [*order, *order]:
        model(**example.collate([dataset[index] for index in indices])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    error = train_alone(tmp_path, "--dropout", "0") - flat(model)
    assert error.double().norm() < 1e-3 * (flat(model) - before).double().norm()


def train_alone(out, *options):
    with process(EXAMPLE, "--out", out, *OPTIONS, *options) as job:
        stderr = job.communicate(timeout=600)[1]
    assert job.returncode == 0, stderr
    return flat(load(out / "model"))


def load(name):
    return pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(name)


@pytest.fixture(scope="module", params=["float32", "float64"])
def one_process(request, tmp_path_factory):
    """The dtype, and the weights before and after training with dropout."""
    before = flat(load("distilbert/distilgpt2"))
    after = train_alone(tmp_path_factory.mktemp("alone"), "--dtype", request.param)
    return request.param, before, after


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize("wrappers", ["ddp ddp", "fsdp fsdp"])
def test_stop_on_two_ranks_and_resume_on_three(one_process, tmp_path, wrappers):
    dtype, before, after = one_process
    first, second = (
        [EXAMPLE, "--out", tmp_path, *OPTIONS, "--dtype", dtype, *["--fsdp"] * (name == "fsdp")]
        for name in wrappers.split()
    )
    with process(*torchrun(2), *first) as job:
        assert any(line.startswith("step 1:") for line in job.stdout), job.stderr.read()
        job.children()[-1].send_signal(signal.SIGTERM)
        stderr = job.communicate(timeout=300)[1]
    assert job.returncode == 1 and not (tmp_path / "model").exists(), stderr
    assert "PeerError" not in stderr, stderr
    with process(*torchrun(3), *second) as job:
        stdout, stderr = job.communicate(timeout=600)
    assert job.returncode == 0, stderr
    steps = [int(line.split()[1].rstrip(":")) for line in stdout.splitlines()[:-1]]
    assert stdout.splitlines()[-1].startswith("sample: 'A function is ")
    assert 1 < steps[0] <= 3 and steps[-1] == 6

    model = load(tmp_path / "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    error = (flat(model) - after).double().norm() / (after - before).double().norm()
    print(f"{wrappers}: the difference is {error:.1e} of the distance that training moved them")
    print(f"in {dtype}, no weight differs by more than {(flat(model) - after).abs().max():.1e}")
    assert error < 1e-3 and (dtype == "float32" or (flat(model) - after).abs().max() < 1e-9)


def test_an_adapter_under_fsdp_is_that_of_one_process(tmp_path):
    from safetensors.torch import load_file

    for name, start, flags in ("alone", (), ()), ("two", torchrun(2), ["--fsdp"]):
        with process(*start, EXAMPLE, "--out", tmp_path / name, *OPTIONS, "--lora", *flags) as job:
            stderr = job.communicate(timeout=600)[1]
        assert job.returncode == 0, stderr
    alone, two = (load_file(each) for each in tmp_path.glob("*/model/adapter_model.safetensors"))
    assert len(alone) == 12 and all(each.any() for each in alone.values())
    assert all((two[name] - each).norm() < 1e-2 * each.norm() for name, each in alone.items())


def test_few_lines_mention_the_runtime():
    words = ("manager", "DistributedRuntime")
    lines = EXAMPLE.read_text().splitlines()
    assert 0 < sum(any(word in line for word in words) for line in lines) <= 17
