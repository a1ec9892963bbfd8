"""What a checkpoint can hold, what torch's tools make of it, and `full_state_dict`."""

import collections
import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict

from runtime_manager import CheckpointError, MismatchError
from tests.devices import on_every_device
from tests.training import adam, build, kinds, texts, train_step, weights, whole, wrap

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "data" / "checkpoints" / "format_1"


@dataclasses.dataclass
class Best:
    loss: float
    weights: torch.Tensor


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_plain_values_come_back_as_they_were(runtime, tmp_path):
    values = {
        "grown": [1.5, 2.5],
        "empty": {},
        "none": None,
        "counter": collections.Counter({3: 1}),
        "keys": {1: torch.ones(1), "1": torch.zeros(2), (2, "a"): {"a.b": torch.ones(())}},
        "mixed": (torch.arange(3), [torch.eye(2).T, "text", ()], {}),
        "ordered": collections.OrderedDict(b=torch.ones(1, dtype=torch.bfloat16), a=torch.ones(0)),
        "object": Best(0.5, torch.ones(2)),
        "array": np.arange(3),
        "sparse": torch.eye(2).to_sparse(),
        "tensor": torch.tensor(0.37),
    }
    runtime.save_checkpoint(tmp_path, values)
    old = torch.tensor(0)
    state = dict.fromkeys(values, old) | {"grown": []}
    runtime.load_checkpoint(tmp_path, state)
    assert repr(state) == repr(values) and old == 0


def test_objects_are_filled_in_place_at_any_depth(runtime, tmp_path):
    def make(seed):
        models, alpha = [build(seed), build(seed + 1)], nn.Parameter(torch.tensor(seed + 0.5))
        optimizer = torch.optim.Adam([alpha, *models[0].parameters(), *models[1].parameters()])
        return {"gan": {"models": models, "step": seed}, "alpha": alpha, "optimizer": (optimizer,)}

    saved, state = make(0), make(5)
    (saved["alpha"] * sum(model(texts(3)) for model in saved["gan"]["models"])).backward()
    saved["optimizer"][0].step()
    runtime.save_checkpoint(tmp_path, saved)
    held = [state["alpha"], *state["gan"]["models"], *state["optimizer"]]
    runtime.load_checkpoint(tmp_path, state)
    assert state["gan"]["step"] == 0 and state["alpha"] is held[0] and held[0] == saved["alpha"]
    torch.testing.assert_close(weights(held[2]), weights(saved["gan"]["models"][1]))
    states = [each.state_dict()["state"] for each in (held[3], saved["optimizer"][0])]
    torch.testing.assert_close(*states)


def test_an_optimizer_is_matched_by_name_or_else_by_position(runtime, tmp_path):
    model = build()
    train_step(model, optimizer := adam(model), [texts(4)])
    runtime.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer})
    for order, with_model in [(-1, True), (1, False)]:
        other = build(1)
        loaded = torch.optim.AdamW(list(other.parameters())[::order], foreach=True)
        runtime.load_checkpoint(
            tmp_path, {"optimizer": loaded, **({"model": other} if with_model else {})}
        )
        for mine, theirs in zip(other.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(loaded.state.get(mine), optimizer.state.get(theirs))
        assert (loaded.param_groups[0]["lr"], loaded.param_groups[0]["foreach"]) == (0.05, True)


def test_float32_state_of_a_bfloat16_parameter_is_not_rounded(runtime, tmp_path):
    parameter = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, loaded = (torch.optim.SGD([parameter]) for _ in range(2))
    saved.state[parameter]["master"] = torch.tensor([1.0001, 1.0002])
    runtime.save_checkpoint(tmp_path, {"optimizer": saved})
    runtime.load_checkpoint(tmp_path, {"optimizer": loaded})
    assert torch.equal(loaded.state[parameter]["master"], saved.state[parameter]["master"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_modules_with_more_than_dense_tensors(runtime, tmp_path):
    from torch.ao.quantization import PerChannelMinMaxObserver

    def make():
        model = nn.Sequential(nn.LazyLinear(3), Counting(3, 3), PerChannelMinMaxObserver())
        model.register_buffer("edges", torch.rand(3, 3).to_sparse())
        return model

    (saved := make())(torch.randn(4, 2))
    saved[1].seen = {"ids": torch.arange(5), "name": "a"}
    runtime.save_checkpoint(tmp_path, {"model": saved})
    runtime.load_checkpoint(tmp_path, {"model": (loaded := make())})
    assert repr(loaded.state_dict()) == repr(saved.state_dict())
    assert repr(runtime.full_state_dict(loaded)) == repr(saved.state_dict())


@pytest.mark.distributed(world_size=2)
def test_shards_outside_a_module(manager, tmp_path):
    def average(model):
        return {name: parameter.detach() * 2 for name, parameter in model.named_parameters()}

    model, other = wrap("fsdp", build())[0], wrap("fsdp", build(1))[0]
    manager.save_checkpoint(tmp_path, {"average": average(model)})
    for present in (average(other), None):
        manager.load_checkpoint(tmp_path, state := {"average": present})
        assert {type(t).__name__ for t in state["average"].values()} == {
            "DTensor" if present else "Tensor"
        }
        loaded = {name: whole(tensor) for name, tensor in state["average"].items()}
        torch.testing.assert_close(loaded, average(build()))
    with pytest.raises(CheckpointError, match=r"'best'.*DTensor inside an object"):
        manager.save_checkpoint(tmp_path, {"best": Best(0, model.head.bias)})


@pytest.mark.distributed(world_size=2)
def test_a_tensor_that_is_still_a_sum_over_ranks(manager, tmp_path):
    from torch.distributed.tensor import DTensor, Partial

    terms = DTensor.from_local(torch.ones(2) + manager.rank, manager.device_mesh(tp=2), [Partial()])
    manager.save_checkpoint(tmp_path, state := {"momentum": terms})
    manager.load_checkpoint(tmp_path, state)
    assert state["momentum"].full_tensor().tolist() == [3, 3]


@pytest.mark.distributed(world_size=2)
def test_torchs_own_tools_read_it(manager, tmp_path):
    model, _ = wrap("fsdp", build())
    train_step(model, optimizer := adam(model), [texts(4)])
    saved = manager.save_checkpoint(tmp_path, {"model": model, "optimizer": optimizer, "step": 3})

    dcp_to_torch_save(saved, file := tmp_path / f"{manager.rank}.pt")
    converted = torch.load(file)
    (plain := build(1)).load_state_dict(converted["model"])
    torch.testing.assert_close(weights(plain), weights(model))
    assert converted["step"] == 3 and converted["optimizer"]["param_groups"][0]["lr"] == 0.05

    other, _ = wrap("fsdp", build(1))
    state = dict(zip(("model", "optimizer"), get_state_dict(other, adam(other)), strict=True))
    dcp.load(state, checkpoint_id=saved)
    torch.testing.assert_close(weights(other), weights(model))
    moment = state["optimizer"]["state"]["embedding.weight"]["exp_avg"]
    torch.testing.assert_close(whole(moment), whole(optimizer.state[model.head.weight]["exp_avg"]))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.distributed(world_size=[1, 2, 3])
def test_each_format_opens_whole(manager, tmp_path, version):
    from tests.data.checkpoints import make

    stored = FORMAT_1.with_name(f"format_{version}")
    run = manager.run_on_main(shutil.copytree, stored, tmp_path / "run")
    state = make.build(manager)
    per_rank = {"position": None} if manager.world_size == 2 else None
    manager.load_checkpoint(run, state, per_rank=per_rank)
    expected = torch.load(stored / "expected.pt")
    assert (state["step"], state["losses"]) == (1, {1: [0.5, torch.tensor(0.25)]})
    if per_rank:
        assert per_rank == {"position": 10 + manager.rank}
        assert make.draws() == expected["draws"][manager.rank]
    torch.testing.assert_close(make.finish(manager, state), expected["weights"])
    if per_rank and version > 1:
        manager.load_checkpoint(run, own := {"generator": None})
        assert own["generator"].random() == np.random.default_rng(manager.rank).random()
    assert manager.save_checkpoint(run, state, keep=1).name == "checkpoint_00000002"
    assert not (run / "checkpoint_00000001").exists()


@on_every_device
@pytest.mark.distributed(world_size=[2, 4])
def test_full_state_dict_is_a_whole_copy_with_its_ties(manager):
    for kind in kinds(manager):
        model, _ = wrap(kind, build())
        model(manager.to_device(texts(2)))  # FSDP keeps the root whole after this.
        state = manager.full_state_dict(model)
        assert (state is None) != manager.is_main
        with torch.no_grad():
            for tensor in model.state_dict().values():
                tensor.zero_()
        if manager.is_main:
            torch.testing.assert_close(state, build().state_dict(), rtol=0, atol=0)
            assert state["head.weight"] is state["embedding.weight"]
            assert {type(tensor) for tensor in state.values()} == {torch.Tensor}


@pytest.mark.distributed(world_size=2)
def test_wrappers_at_any_depth_leave_no_prefix(manager, tmp_path):
    def nested(seed):
        model = build(seed)
        model.module[0] = torch.compile(checkpoint_wrapper(model.module[0]), backend="eager")
        model.module[1] = checkpoint_wrapper(torch.compile(model.module[1], backend="eager"))
        return nn.ModuleDict({"module": torch.compile(manager.wrap_ddp(model), backend="eager")})

    plain = nn.ModuleDict({"module": build()})
    if state := manager.full_state_dict(nested(0)):
        torch.testing.assert_close(state, plain.state_dict())
    manager.save_checkpoint(tmp_path, {"model": plain, "optimizer": adam(plain)})
    manager.load_checkpoint(tmp_path, {"model": (model := nested(1)), "optimizer": adam(model)})
    torch.testing.assert_close(weights(model), weights(plain))
    with pytest.raises(MismatchError, match=r"'weight'|'bias'"):
        manager.full_state_dict(nn.Linear(1, 1 + manager.rank))


@pytest.mark.distributed(world_size=4)
def test_ddp_over_tensor_parallelism_is_refused(manager, tmp_path):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = manager.device_mesh(dp=2, tp=2)
    split = parallelize_module(
        nn.Sequential(nn.Linear(2, 4), nn.Linear(2, 2)), mesh["tp"], {"0": ColwiseParallel()}
    )
    model = manager.wrap_ddp(split, device_mesh=mesh["dp"])
    optimizer = adam(model)
    model(torch.ones(2)).sum().backward()
    for state in ({"model": model}, {"optimizer": optimizer}):
        with pytest.raises(CheckpointError, match="wrap_fsdp"):
            manager.save_checkpoint(tmp_path, state)
    for call in (manager.full_state_dict, lambda model: manager.clip_grad_norm_(model, 1)):
        with pytest.raises(TypeError, match="wrap_fsdp"):
            call(model)


class Trainer:
    def __init__(self, seed):
        self.model, _ = wrap("fsdp", build(seed))
        self.optimizer = adam(self.model)

    def state_dict(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def load_state_dict(self, state):
        for name, part in vars(self).items():
            part.load_state_dict(state[name])

    def step(self):
        train_step(self.model, self.optimizer, [texts(4)])
        return weights(self.model)


@pytest.mark.distributed(world_size=2)
def test_an_object_of_the_users_around_shards_and_in_inference_mode(manager, tmp_path):
    (saved := Trainer(0)).step()
    trainers = Trainer(1), Trainer(2)
    with torch.inference_mode():
        manager.save_checkpoint(tmp_path, {"trainer": saved, **vars(saved)})
        manager.load_checkpoint(tmp_path, {"trainer": trainers[0], **vars(trainers[1])})
        assert bool(manager.full_state_dict(saved.model)) == manager.is_main
    torch.testing.assert_close([each.step() for each in trainers], [saved.step()] * 2)


@pytest.mark.distributed(world_size=2)
def test_what_a_load_could_not_reach_is_refused(manager, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, _ = wrap("fsdp", build())
    config = {"activation": nn.GELU()}
    manager.save_checkpoint(tmp_path, {"some": dict(model.named_parameters()), "config": config})
    manager.load_checkpoint(tmp_path, state := {"config": None})
    assert type(state["config"]["activation"]) is nn.GELU
    model(texts(4))
    for call in (manager.save_checkpoint, manager.load_checkpoint):
        with pytest.raises(CheckpointError, match=r"reshard\(\)"):
            call(tmp_path, {"some": dict(model.named_parameters())})
    zero = ZeroRedundancyOptimizer(build().parameters(), torch.optim.SGD)
    for value, words in [(Best(0, build()), "nothing trains"), (zero, "one rank only")]:
        with pytest.raises(CheckpointError, match=words):
            manager.save_checkpoint(tmp_path, {"value": value})


def test_weights_that_are_tied_only_now_must_be_equal(runtime, tmp_path):
    untied = build()
    untied.head.weight = nn.Parameter(untied.head.weight.detach().clone())
    runtime.save_checkpoint(tmp_path, {"model": untied})
    runtime.load_checkpoint(tmp_path, {"model": (tied := build(1))})
    torch.testing.assert_close(tied.state_dict(), untied.state_dict())
    nn.init.zeros_(untied.head.weight)
    runtime.save_checkpoint(tmp_path, {"model": untied})
    with pytest.raises(CheckpointError, match=r"'model.embedding.weight', 'model.head.weight' are"):
        runtime.load_checkpoint(tmp_path, {"model": tied})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.distributed(world_size=2, config={"device": "cpu"})
def test_the_first_fsdp_is_refused(manager, tmp_path):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(nn.Linear(4, 4), device_id=manager.device)
    with pytest.raises(CheckpointError, match="Use wrap_fsdp"):
        manager.save_checkpoint(tmp_path, {"model": model})
    assert list(tmp_path.glob("checkpoint_*")) == []
