"""Each private part of torch that modules rely on still does what it did."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from runtime_manager.compat import torch_ddp, torch_fsdp, torch_modules, torch_tensors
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
    assert list(map(torch_tensors.is_wrapper, (dense, subclass, wrapper))) == [False, False, True]
    torch_ddp.flatten_as_ddp(subclass)
    with pytest.raises(NotImplementedError):
        torch_ddp.flatten_as_ddp(wrapper)


@one_rank
def test_a_dtensor_leaves_meta_in_place(manager):
    from torch.distributed.tensor import DTensor

    mesh = manager.device_mesh(tp=1)
    empty, full = (DTensor.from_local(torch.ones(2, device=d), mesh) for d in ("meta", "cpu"))
    torch_tensors.swap_contents(empty, full)
    torch_tensors.local_tensor(empty).add_(1)
    assert full.is_meta and not empty.is_meta and empty.full_tensor().tolist() == [2, 2]


@one_rank
def test_ddp_ignores_what_is_hidden_and_calls_an_unlisted_hook(manager):
    def hook(calls, bucket):
        calls.append(bucket.buffer().numel())
        return allreduce_hook(None, bucket)

    model, calls = stateful.NOT_DENSE["coo"](), []
    model._ddp_params_and_buffers_to_ignore = theirs = ["1.bias"]
    with torch_ddp.hidden_from_ddp(model, ["0.term"]):
        ddp = DistributedDataParallel(model, process_group=manager.process_group)
    assert model._ddp_params_and_buffers_to_ignore is theirs
    ddp.register_comm_hook(calls, hook)
    torch_ddp.unlist_comm_hook(ddp)
    ddp(stateful.INPUT).sum().backward()
    assert calls == [16] and "hook at" not in repr(ddp.__getstate__())


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_the_collectives_of_ddp_and_fsdp_are_announced(manager):
    calls, x = [], torch.ones(2, 2)
    ddp = DistributedDataParallel(nn.BatchNorm1d(2))
    torch_ddp.before_buffer_broadcast(ddp, lambda: calls.append("buffers"))
    ddp(x)
    assert calls == ["buffers"]

    class Listener:
        def __getattr__(self, event):
            return lambda: calls.append((event, group.is_outermost, group.has_gradients()))

    sharded = fully_shard(nn.Linear(2, 2), mesh=manager.device_mesh(dp=2))
    (group,) = torch_fsdp.param_groups(sharded)
    group.listen(Listener())
    assert (group.name, group.copies(), group.all_reduces) == ("the Linear", [], True)
    assert [each and each.size() for each in group.process_groups()] == [2, None]
    loss = sharded(x).sum()
    assert group.stays_whole and group.copies()[0] is sharded.weight is not group.shards()[0]
    loss.backward()
    no, yes = (False, False), (True, True)
    assert list(dict.fromkeys(calls[1:])) == [
        ("before_forward", True, no),
        ("before_all_gather", True, no),
        ("after_forward", True, no),
        ("before_backward", False, no),
        ("after_backward", False, yes),
        ("before_reduce", False, no),
    ]
    sharded(x)
    group.reshard()
    assert not group.is_whole and sharded.weight is group.shards()[0]


@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_ddp_tells_of_join_and_of_a_reduction_that_is_half_done(manager):
    ddp = DistributedDataParallel(nn.Linear(2, 2))
    assert not torch_ddp.ddp_may_join(ddp)
    with ddp.join():
        assert torch_ddp.ddp_may_join(ddp)
    ddp(torch.ones(2))
    ddp.module.bias.sum().backward()
    assert torch_ddp.ddp_is_unfinished(ddp)
    ddp.module.weight.sum().backward()
    assert not torch_ddp.ddp_is_unfinished(ddp)


def test_a_tensors_hooks_and_version_can_be_read():
    old, new = (torch.ones(1, requires_grad=True) for _ in range(2))
    handle = old.register_hook(torch.neg)
    torch_tensors.share_hooks(old, new)
    assert torch.autograd.grad(new.sum(), new) == (-1,)
    assert torch_tensors.gradient_hooks(new) == [torch.neg]
    handle.remove()
    new.detach().add_(1)
    assert not torch_tensors.gradient_hooks(new) and torch_tensors.version(new) == 1
    with torch.inference_mode():
        assert torch_tensors.version(torch.ones(1)) == 0


def test_layer_versions_follow_their_paths():
    source, target = nn.Sequential(nn.BatchNorm1d(1)).state_dict(), OrderedDict()
    torch_modules.copy_versions(source, target, lambda path: path.removeprefix("0"))
    target.update(nn.BatchNorm1d(1).state_dict())
    del target["num_batches_tracked"]  # Which only a state of an old version may lack.
    with pytest.raises(RuntimeError, match="num_batches_tracked"):
        nn.BatchNorm1d(1).load_state_dict(target)


def test_the_name_of_a_checkpoint_wrappers_child():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = nn.Linear(1, 1)
    assert checkpoint_wrapper(layer).get_submodule(torch_modules.CHECKPOINT_WRAPPED) is layer


@one_rank
def test_what_ddp_averages_ignores_and_hides(manager):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    layer = nn.Linear(2, 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, ["bias"])
    assert list(map(torch_ddp.is_marked_as_ignored, layer.parameters())) == [False, True]
    (averaged,) = torch_ddp.ddp_parameters(manager.wrap_ddp(layer))
    assert averaged is layer.weight and torch_ddp.hidden_layout(averaged) is None

    mesh = manager.device_mesh(dp=1, tp=1)
    split = parallelize_module(nn.Linear(2, 2), mesh["tp"], ColwiseParallel())
    weight, _ = torch_ddp.ddp_parameters(manager.wrap_ddp(split, device_mesh=mesh["dp"]))
    layout = torch_ddp.hidden_layout(weight)
    assert layout.device_mesh == mesh["tp"] and layout.placements[0].is_shard(0)


@one_rank
def test_fsdps_mesh_its_whole_copies_and_its_switch(manager):
    mesh = manager.device_mesh(dp=1)
    model = manager.wrap_fsdp(nn.Linear(2, 2), mesh=mesh)
    shard = model.weight
    assert torch_fsdp.fsdp_units(model) == [model] and torch_fsdp.fsdp_meshes(model) == [mesh]
    with torch_fsdp.fsdp_no_sync(model):
        output = model(torch.ones(2))
        assert torch_fsdp.fsdp_shards()[model.weight] is shard is not model.weight
        output.sum().backward()
    assert shard.grad is None
    model(torch.ones(2)).sum().backward()
    assert shard.grad.full_tensor().tolist() == [[2, 2]] * 2
