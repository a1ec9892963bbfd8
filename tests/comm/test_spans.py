"""Our calls in torch's profiler."""

import json
import time

import pytest
import torch

from runtime_manager.comm.backends.shm.segment import missing_kernel
from runtime_manager.compat.torch_profiler import IS_ON, PROFILER
from tests.devices import on_every_device


def profile():
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])


def spans_of(profiler, file):
    profiler.export_chrome_trace(str(file))
    events = json.loads(file.read_text())["traceEvents"]
    ours = (each for each in events if each["name"].startswith("runtime_manager::"))
    return {each["name"].removeprefix("runtime_manager::"): each["dur"] for each in ours}


def test_one_rank_has_spans_whatever_the_key(runtime, tmp_path):
    with profile() as profiler:
        assert PROFILER[IS_ON]
        runtime.all_gather({"a": [torch.ones(3)], "b": torch.ones(2).numpy()}, key='it\'s "é"\n')
        runtime.barrier()
        with pytest.raises(TypeError):
            runtime.all_reduce(object())
    assert not PROFILER[IS_ON]
    names = spans_of(profiler, tmp_path / "trace").keys()
    assert names == {"all_gather key='it?'s ????n' 20 bytes", "barrier", "all_reduce"}


@on_every_device
@pytest.mark.distributed(world_size=2)
def test_a_trace_of_a_step_and_a_save(manager, tmp_path):
    model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(4, 2)))
    with profile() as profiler:
        manager.barrier()
        (loss := model(torch.ones(4, device=manager.device)).sum()).backward()
        if manager.is_main:
            time.sleep(0.3)
        manager.all_reduce(loss.detach(), key="loss")
        for blocking in (True, False):
            manager.save_checkpoint(tmp_path / "run", {"model": model}, blocking=blocking)
        manager.load_checkpoint(tmp_path / "run", {"model": model})
    spans = spans_of(profiler, tmp_path / f"trace{manager.rank}")
    assert manager.is_main or spans["all_reduce key='loss' 4 bytes"] > 100_000
    assert {"save_checkpoint", "load_checkpoint"} < spans.keys()
    for step in ("write", "copy"):
        assert any(x.startswith(f"{step} in save_checkpoint") and "bytes" in x for x in spans)
    if manager.device.type == "cpu" and not missing_kernel():
        assert "DDP's gradient all-reduce of model 1 40 bytes" in spans
