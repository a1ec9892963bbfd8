"""Each private part of torch that modules rely on still does what it did."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.compat import torch_modules
from tests.modules import stateful

pytestmark = pytest.mark.filterwarnings("ignore")
one_rank = pytest.mark.distributed(world_size=1, config={"device": "cpu"})


def test_who_writes_and_reads_a_state_dict():
    plain, hooked, quantized = nn.Linear(1, 1), stateful.hooked()[0], stateful.dynamic()[0].linear
    assert torch_modules.EXTRA_STATE_KEY in stateful.Tempered().state_dict()
    for ask in (torch_modules.changes_state_dict, torch_modules.loads_own_keys):
        assert [ask(plain), ask(hooked), ask(quantized)] == [False, True, True]
    for ask in (torch_modules.saves_own_keys, torch_modules.is_quantized_layer):
        assert [ask(plain), ask(hooked), ask(quantized)] == [False, False, True]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_what_torchscript_holds():
    scripted = torch.jit.script(stateful.dynamic()[0].linear)
    assert torch_modules.is_quantized_layer(scripted)
    assert torch_modules.attributes_of(scripted)["scale"] == 1
    (packed,) = scripted.children()
    assert any(map(torch_modules.is_script_object, torch_modules.attributes_of(packed).values()))

    layer = nn.Linear(1, 1, bias=False).eval()
    assert list(torch_modules.graph_constants(torch.jit.script(layer))) == []
    frozen = torch.jit.freeze(torch.jit.script(layer))
    assert list(torch_modules.graph_constants(frozen)) == [layer.weight]


def test_wrappers():
    dense, subclass, wrapper = torch.ones(2), stateful.Scaled.random(), stateful.Packed.random()
    assert list(map(torch_modules.is_wrapper, (dense, subclass, wrapper))) == [False, False, True]
    torch_modules.flatten_as_ddp(subclass)
    with pytest.raises(NotImplementedError):
        torch_modules.flatten_as_ddp(wrapper)


@one_rank
def test_a_dtensor_leaves_meta_in_place(manager):
    from torch.distributed.tensor import DTensor

    mesh = manager.device_mesh(tp=1)
    empty, full = (DTensor.from_local(torch.ones(2, device=d), mesh) for d in ("meta", "cpu"))
    torch_modules.swap_data(empty, full)
    torch_modules.local_tensor(empty).add_(1)
    assert full.is_meta and not empty.is_meta and empty.full_tensor().tolist() == [2, 2]


@one_rank
def test_ddp_ignores_what_is_hidden_and_calls_an_unlisted_hook(manager):
    def hook(calls, bucket):
        calls.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    model, calls = stateful.NOT_DENSE["coo"](), []
    model._ddp_params_and_buffers_to_ignore = theirs = ["1.bias"]
    with torch_modules.hidden_from_ddp(model, ["0.term"]):
        ddp = DistributedDataParallel(model, process_group=manager.process_group)
    assert model._ddp_params_and_buffers_to_ignore is theirs
    ddp.register_comm_hook(calls, hook)
    torch_modules.unlist_comm_hook(ddp)
    ddp(stateful.INPUT).sum().backward()
    assert calls == [16] and "hook at" not in repr(ddp.__getstate__())


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_the_collectives_of_ddp_and_fsdp_are_announced(manager):
    calls, x = [], torch.ones(2, 2)
    ddp = DistributedDataParallel(nn.BatchNorm1d(2))
    torch_modules.before_buffer_broadcast(ddp, lambda: calls.append("buffers"))
    ddp(x)
    sharded = manager.wrap_fsdp(nn.Linear(2, 2))
    torch_modules.before_fsdp_collectives(sharded, lambda name, group: calls.append(name))
    sharded(x).sum().backward()
    assert calls == ["buffers", "all-gather", "reduce-scatter"]
