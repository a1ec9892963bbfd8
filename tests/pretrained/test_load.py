"""`empty_parameters` and `weights=`."""

import json
import sys

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from runtime_manager import PlacementError
from tests.checkpoint.helpers import logged
from tests.devices import on_every_device
from tests.pretrained.models import Block, Model, assert_same, whole


def write(manager, path, tensors):
    if manager.is_main:
        path.parent.mkdir(exist_ok=True)
        save_file({key: each.clone() for key, each in tensors.items()}, path)
    manager.barrier()
    return path


def empty(manager, **options):
    with manager.empty_parameters():
        return Model(9, **options)


def calls(manager):
    return manager.place_module, lambda x, **options: manager.wrap_fsdp(x, blocks=Block, **options)


def test_empty_parameters_keeps_ties_buffers_and_what_was_there_before(runtime):
    before = nn.Linear(2, 2)
    with runtime.empty_parameters():
        model, memory = Model(), torch.ones(4)
        model.a, model.b = nn.Parameter(memory[:3]), nn.Parameter(memory[1:], False)
        model.c = model.d = own = nn.Parameter(torch.randn(2) * 2)
        model.old, model.view = before.weight, nn.Parameter(before.bias.detach())
    assert [n for n, x in model.named_parameters() if not x.is_meta] == ["old", "view"]
    assert model.head.weight is model.embedding.weight and model.c is model.d is own
    assert model.a.untyped_storage() is model.b.untyped_storage() and model.b.storage_offset() == 1
    assert model.a.requires_grad and not model.b.requires_grad
    assert torch.equal(model.turns, Model().turns) and not nn.Linear(1, 1).weight.is_meta


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_a_file_a_folder_and_a_checkpoint_each_fill_a_module(manager, tmp_path):
    state = (saved := Model()).state_dict()
    file = write(manager, tmp_path / "one" / "any.safetensors", state)
    del state["head.weight"]
    parts = {key: f"{len(key) % 2}.safetensors" for key in state}
    for name in sorted({*parts.values()}):
        write(
            manager, tmp_path / name, {k: x.double() for k, x in state.items() if parts[k] == name}
        )
    index = tmp_path / "model.safetensors.index.json"
    manager.run_on_main(index.write_text, json.dumps({"weight_map": parts}), "utf-8-sig")
    model = manager.wrap_fsdp(Model())
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "step": 1}
    manager.save_checkpoint(tmp_path / "run", state)
    for call in calls(manager):
        for path in (file, file.parent, str(tmp_path), tmp_path / "run"):
            with logged() as said:
                model = call(empty(manager), weights=path)
            assert_same(model, saved)
            assert model.head.weight is model.embedding.weight and not said
        assert model.scale.device == model.head.weight.device == manager.device
        assert_same(call(Model(manager.rank + 1), weights=file), saved)
    assert not {"transformers", "peft"} & sys.modules.keys()


@pytest.mark.distributed(world_size=2)
def test_what_is_not_stored_and_what_is_stored_apart(manager, tmp_path):
    state = (saved := Model(tied=False)).state_dict()
    scale, weight = state.pop("scale"), state.pop("blocks.2.up.weight")
    path = write(manager, tmp_path / "model.safetensors", state | {"old": torch.ones(1)})

    def init(model):
        assert model.blocks[2].up.bias.is_meta
        model.blocks[2].up.weight.copy_(weight)

    for call in calls(manager):
        model = empty(manager)
        model.scale.copy_(scale + manager.rank)
        with pytest.raises(PlacementError, match=r"weights lack 'blocks.2.up.weight'"):
            call(model, weights=path)
        with pytest.raises(PlacementError, match=r"init left 'blocks.2.up.weight' unfilled"):
            call(model, weights=path, init=id)
        assert model.head.weight is model.embedding.weight and model.head.weight.is_meta
        with logged() as said:
            assert_same(call(model, weights=path, init=init), saved)
        assert len(said) == manager.is_main
        assert all("'blocks.2.up.weight', 'scale', and has 'old'" in each for each in said)


@pytest.mark.distributed(world_size=2)
def test_what_is_refused(manager, tmp_path):
    state = Model().state_dict()
    cut = write(manager, tmp_path / "cut" / "model.safetensors", state)
    manager.run_on_main(lambda: cut.write_bytes(cut.read_bytes()[:-1]))
    index = json.dumps({"weight_map": {"scale": "gone.safetensors"}})
    manager.run_on_main((tmp_path / "index.json").write_text, index)
    two = manager.save_checkpoint(tmp_path / "two", {"a": Model(), "b": Model()})
    own = [write(manager, tmp_path / f"of{rank}", Model(rank).state_dict()) for rank in range(2)]
    for path, message in {
        tmp_path / "gpt2": "gpt2 does not exist. Nothing is downloaded",
        cut.parent: r"cannot read .*cut/model.safetensors",
        tmp_path / "index.json": r"cannot read .*gone.safetensors",
        write(manager, tmp_path / "a", {"weight": torch.ones(1)}): "nothing in .*a fits",
        write(
            manager, tmp_path / "b", state | {"scale": torch.ones(1)}
        ): r"'scale' in .*b .* \[1\]",
        two: "must hold one module, .* has 'a', 'b'",
        own[manager.rank]: "ranks disagree on the tensors",
    }.items():
        for call in calls(manager):
            with pytest.raises(PlacementError, match=message):
                call(empty(manager), weights=path)


@pytest.mark.distributed(world_size=4)
def test_after_tensor_parallelism(manager, tmp_path):
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 5))

    path = write(manager, tmp_path / "model.safetensors", build().state_dict())
    mesh = manager.device_mesh(dp=2, tp=2)
    with manager.empty_parameters():
        model = build()
    parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    assert_same(manager.wrap_fsdp(model, mesh=mesh["dp"], weights=path), build())


def test_by_default_only_the_buffers_in_the_state_dict_are_cast(runtime, tmp_path):
    path = write(runtime, tmp_path / "model.safetensors", Model().state_dict())
    for cast_buffers, kept in (None, ["turns"]), (True, []), (False, ["scale", "turns"]):
        for options in {}, {"weights": path}:
            model = runtime.place_module(
                Model(), dtype=torch.half, cast_buffers=cast_buffers, **options
            )
            assert [n for n, x in whole(model).items() if x.dtype != torch.half] == kept


def test_a_tie_through_data_is_stored_once_and_data_may_be_assigned(runtime, tmp_path):
    with runtime.empty_parameters():
        model = nn.Sequential(nn.Linear(2, 2, False), nn.Linear(2, 2, False))
        model[0].weight.data = torch.eye(2)
        model[1].weight.data = model[0].weight.data
    assert model[0].weight.is_meta and model[0].weight.requires_grad
    path = write(runtime, tmp_path / "a.safetensors", {"0.weight": (value := torch.rand(2, 2))})
    assert runtime.place_module(model, weights=path)[1].weight.equal(value)


def test_quantized_weights_are_refused(runtime, tmp_path):
    stored = {"weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "weight_scale": torch.ones(1)}
    path = write(runtime, tmp_path / "a.safetensors", stored)
    with pytest.raises(PlacementError, match="no place for its scale 'weight_scale'"):
        runtime.place_module(nn.Linear(2, 2, False), weights=path)
