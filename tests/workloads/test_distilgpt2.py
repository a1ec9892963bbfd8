"""Real weights, loaded on rank 0 only, against the same model in one process.

Run with `-s` to see the measured peak memory.
"""

import sys
from pathlib import Path

import pytest
import torch

pytestmark = [pytest.mark.workloads, pytest.mark.timeout(900)]

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
STEPS, ROWS, LENGTH = 4, 6, 12  # Six rows split evenly over two ranks and over three.
CLOSE = {"rtol": 1e-4, "atol": 1e-3}  # The logits are near -100, in float32.
MIB = 2**20


def on_ranks(world_size):
    return pytest.mark.distributed(world_size, timeout=600, config={"device": "cpu"})


def load(folder, *, meta=False):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.from_pretrained(folder, use_cache=False, **NO_DROPOUT)
    if not meta:
        return AutoModelForCausalLM.from_pretrained(folder, config=config).train()
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def distribute(manager, method, model):
    if method == "place_module":
        return manager.place_module(model)
    return manager.wrap_fsdp(model, blocks=["GPT2Block"])


def sgd(model):
    """Not Adam, which turns the rounding error of a gradient near zero into a full step."""
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)


def train(model, optimizer, batches, manager=None):
    losses = []
    for batch in batches:
        tokens = manager.shard(batch) if manager else batch
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(manager.all_reduce(loss.item(), "mean") if manager else loss.item())
    return losses


@torch.no_grad()
def logits(model, batches):
    return model(batches[0, :1]).logits


def is_tied(model):
    return model.lm_head.weight is model.transformer.wte.weight


@pytest.fixture(scope="module")
def folder():
    pytest.importorskip("transformers")
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def batches(folder):
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    count = STEPS * ROWS * LENGTH
    tokens = AutoTokenizer.from_pretrained(folder)(topics["execmodel"][:3000]).input_ids
    return torch.tensor(tokens[:count]).view(STEPS, ROWS, LENGTH)


@pytest.fixture(scope="module")
def alone(folder, batches):
    """What one process gets."""
    model = load(folder)
    before = logits(model, batches)
    losses = train(model, sgd(model), batches)
    after = logits(model, batches)
    assert (after - before).abs().max() > 1, "training must move far beyond the tolerance"
    return {"before": before, "losses": losses, "after": after}


@on_ranks(2)
@pytest.mark.parametrize("method", ["place_module", "wrap_fsdp"])
def test_logits_and_training_match_one_process(manager, method, folder, batches, alone):
    model = distribute(manager, method, load(folder, meta=not manager.is_main))
    assert is_tied(model)
    torch.testing.assert_close(logits(model, batches), alone["before"], **CLOSE)

    wrapped = manager.wrap_ddp(model) if method == "place_module" else model
    losses = train(wrapped, sgd(model), batches, manager)
    assert losses == pytest.approx(alone["losses"], abs=1e-4)
    assert is_tied(model)
    torch.testing.assert_close(logits(model, batches), alone["after"], **CLOSE)


@on_ranks(2)
@pytest.mark.parametrize("method", ["place_module", "wrap_fsdp"])
def test_dropout_runs_on_no_rank_if_the_source_is_in_eval_mode(manager, method, folder, batches):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder)
    expected = logits(model, batches)
    if not manager.is_main:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    assert model.training != manager.is_main
    torch.testing.assert_close(
        logits(distribute(manager, method, model), batches), expected, **CLOSE
    )


def memory(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@on_ranks([2, 3])
@pytest.mark.parametrize("method", ["place_module", "wrap_fsdp"])
def test_peak_memory_on_a_meta_rank(manager, method, folder):
    model = load(folder, meta=not manager.is_main)
    sizes = [tensor.nbytes for tensor in (*model.parameters(), *model.buffers())]
    needed = sum(sizes)
    if method == "wrap_fsdp":
        needed = needed / manager.world_size + max(sizes)

    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory("VmRSS")
    distribute(manager, method, model)
    peak = max(manager.all_gather(memory("VmHWM") - before)[1:])
    limit = needed + 64 * MIB
    manager.print(f"\n{method} on {manager.world_size}: {peak / MIB:.0f} of {limit / MIB:.0f} MiB")
    assert sum(sizes) / manager.world_size < peak <= limit


def run_from_checkpoint(manager, folder, batches, checkpoint, resume):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = distribute(manager, "wrap_fsdp", load(folder, meta=not manager.is_main))
    optimizer = sgd(model)

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if resume:
        saved = state()
        dcp.load(saved, checkpoint_id=checkpoint)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
    losses = train(model, optimizer, batches[2:] if resume else batches[:2], manager)
    if not resume:
        dcp.save(state(), checkpoint_id=checkpoint)
    return losses, is_tied(model), logits(model, batches)


def test_a_checkpoint_of_two_ranks_resumes_on_three(folder, batches, alone, tmp_path):
    from runtime_manager import launch

    def run(nproc, resume):
        arguments = folder, batches, tmp_path, resume
        return launch(
            run_from_checkpoint, *arguments, nproc=nproc, config={"device": "cpu"}, timeout=400
        )

    first, _, _ = run(2, resume=False)[0]
    for rest, tied, after in run(3, resume=True):
        assert first + rest == pytest.approx(alone["losses"], abs=1e-4)
        assert tied
        torch.testing.assert_close(after, alone["after"], **CLOSE)
