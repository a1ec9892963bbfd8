"""`check_replicas` and its fingerprints: all that differs is found, and nothing else."""

import dataclasses
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from runtime_manager import MismatchError
from runtime_manager.state.fingerprints import fingerprints
from tests import simulator
from tests.devices import on_accelerators, on_every_device, on_simulator
from tests.training import adam, build, kinds, texts, train_step, wrap

pytestmark = pytest.mark.slow

COMMON = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64]
DTYPES = [
    *COMMON,
    *(torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.uint64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex32, torch.complex64, torch.complex128),
]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_bit_two_rows_and_two_signs(dtype):
    draw, width = random.Random(0), dtype.itemsize
    # The second has rows of a block's length, whose elements meet the same keys.
    for rows, columns in [(5, 7), (3, 2**16 // width)]:
        data = torch.randint(
            256, (rows, columns, width), dtype=torch.uint8, generator=torch.manual_seed(0)
        )
        changed = [data]
        for byte, bit in itertools.product(range(width), range(8)):
            changed.append(data.clone())
            changed[-1][draw.randrange(rows), draw.choice([0, columns - 1]), byte] ^= 1 << bit
        changed += [data[[1, 0, *range(2, rows)]], data[[*range(rows - 2), -1, -2]]]
        for first, second in [
            ((0, 0), (0, 1)),
            ((0, 1), (0, 3)),
            ((0, 3), (1, 3)),
            ((1, 1), (-1, -1)),
        ]:
            changed.append(data.clone())
            changed[-1][(*first, -1)] ^= 128
            changed[-1][(*second, -1)] ^= 128
        digests = fingerprints([each.view(dtype) for each in changed])
        assert len(set(digests)) == len(changed)


def test_bools():
    masks = list(map(torch.tensor, itertools.product([False, True], repeat=6)))
    assert len(set(fingerprints(masks))) == 64


def test_only_the_elements_count():
    x = torch.randn(6, 5).half()
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view(6, 5)
    assert len(set(fingerprints([x, x.T.contiguous().T, shifted, nn.Parameter(x)]))) == 1
    z = torch.randn(3, dtype=torch.complex64)
    assert len(set(fingerprints([z.conj(), z.conj().resolve_conj()]))) == 1
    x.untyped_storage().resize_(0)  # As FSDP does. `numpy()` would have forbidden it for good.


@on_accelerators
@pytest.mark.distributed(world_size=1)
def test_a_device_gives_the_cpus_fingerprints(manager):
    tensors = [torch.randn(size).half() for size in (0, 1, 7, 2**15 + 3, 2**23 + 2**15 + 9)]
    assert fingerprints(manager.to_device(tensors)) == fingerprints(tensors)


@on_every_device
@pytest.mark.distributed(world_size=4)
def test_healthy_runs_pass_and_one_bit_on_one_rank_does_not(manager):
    for kind in kinds(manager):
        model, name = wrap(kind, build())
        optimizer, share = adam(model), manager.group(name).rank if name else manager.rank
        for step in range(2):
            manager.check_replicas(model, optimizer, buffers=True)
            train_step(model, optimizer, [texts(4, 4 * step + share)])
        manager.check_replicas(model, optimizer, model.parameters())
        manager.check_finite(model, optimizer)

        weight = manager.unwrap(model).module[1].norm.weight.detach()
        if manager.rank == 3:
            local = weight.to_local() if kind != "ddp" else weight
            local.copy_(torch.nextafter(local.cpu(), torch.tensor(9.0)))
        if kind == "fsdp":  # No other rank has that shard.
            manager.check_replicas(model)
            continue
        with pytest.raises(
            MismatchError, match=r"1 of \d+ .*\n  \w*Model.module.1.norm.weight\n"
        ) as caught:
            manager.check_replicas(model)
        assert caught.value.ranks == (3,)


@dataclasses.dataclass
class Holder:
    item: object


@pytest.mark.distributed(world_size=3)
def test_values_modes_and_buffers(manager):
    def differs(words, *targets, ranks=(0,), **options):
        with pytest.raises(MismatchError, match=words) as caught:
            manager.check_replicas(*targets, **options)
        assert caught.value.ranks == ranks

    pairs = [
        (0.0, -0.0),
        ("a", "b"),
        (None, 0),
        ([1] * 99, [1] * 98 + [2]),
        ({"a"}, {"b"}),
        (np.zeros(3), np.ones(3)),
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32)),
        (torch.zeros(2, 3), torch.zeros(3, 2)),
        (torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse()),
        ({"a": 1}, {"a": 1, "b": torch.ones(1)}),
    ]
    for usual, odd in pairs:
        manager.check_replicas(Holder(usual), odd, float("nan"))
        differs(r"argument 1\.item", 0, Holder(odd if manager.is_main else usual))
    manager.check_replicas(dict.fromkeys(("ab", "ba", "ab")[manager.rank], 1))
    differs("rank 2: 2", manager.rank, ranks=(1, 2))

    model = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())
    model[0].running_mean.add_(manager.is_main)
    manager.check_replicas(model)
    differs(r"(?s)Sequential.0.running_mean.*broadcast_parameters", model, buffers=True)
    model[1].train(not manager.is_main)
    differs(r"(?s)Sequential.1.training.*eval\(\)", model)

    if group := manager.new_group([1, 2]):
        manager.check_replicas(model, group=group)
        differs("rank 2: 2", manager.rank, ranks=(2,), group=group)
    with pytest.raises(TypeError, match=r"argument 0\['x'\], a object"):
        manager.check_replicas({"x": object()})
    with pytest.raises(TypeError, match="something to check"):
        manager.check_replicas()


@pytest.mark.distributed(world_size=4)
def test_what_ddp_leaves_to_each_rank_is_not_accused(manager):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    torch.manual_seed(manager.rank)
    experts = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        experts, ["1.weight"]
    )
    torch.manual_seed(0)
    mesh = manager.device_mesh(dp=2, tp=2)
    split = parallelize_module(nn.Sequential(nn.Linear(2, 4)), mesh["tp"], {"0": ColwiseParallel()})
    for model in (manager.wrap_ddp(experts), manager.wrap_ddp(split, device_mesh=mesh["dp"])):
        manager.check_replicas(model, optimizer := adam(model))
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
        manager.check_replicas({"model": model}, optimizer)


@pytest.mark.distributed(world_size=4)
def test_a_tie_between_two_holders_goes_against_the_rank_at_fault(manager):
    model, _ = wrap("hsdp", build())
    train_step(
        model, optimizer := torch.optim.SGD(model.parameters(), 1 + manager.is_main), [texts(4)]
    )
    with pytest.raises(MismatchError) as caught:
        manager.check_replicas(model, optimizer)
    assert caught.value.ranks == (0,)

    bias = model.head.bias.detach()
    whole = bias.full_tensor()
    with pytest.raises(MismatchError, match=r"rank 3: float64\[11\]\n") as caught:
        manager.check_replicas(whole if manager.rank == 3 else bias)
    assert caught.value.ranks == (3,)


@pytest.mark.distributed(world_size=2)
def test_a_check_in_the_middle_of_fsdps_forward(manager):
    def check(*_):
        manager.check_replicas(model)
        manager.check_finite(model)

    model, _ = wrap("fsdp", build())
    model.module[0].up.register_forward_pre_hook(check)
    torch.testing.assert_close(model(texts(4)), build()(texts(4)))


@on_simulator
@pytest.mark.distributed(world_size=2)
def test_each_check_waits_for_the_device_once(manager):
    manager.check_replicas(torch.ones(1, device="cpu" if manager.is_main else manager.device))
    for kind in ("ddp", "tp"):
        model, _ = wrap(kind, build())
        train_step(model, optimizer := adam(model), [texts(4)])
        model(manager.to_device(texts(4))).backward()
        values = manager.to_device([torch.ones(n, dtype=d) for n in (1, 9) for d in COMMON])
        for check in (manager.check_replicas, manager.check_finite):
            before = simulator.host_syncs(), len(simulator.calls())
            check(model, optimizer, values)
            assert (simulator.host_syncs() - 1, len(simulator.calls())) == before


@pytest.mark.distributed(world_size=3, config={"device": "cpu"})
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_quantized_weights_are_compared(manager, layer):
    def quantized(seed):
        torch.manual_seed(seed)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer(4, 4)))

    manager.check_replicas(quantized(0))
    with pytest.raises(MismatchError, match=r"Sequential\.0\._") as caught:
        manager.check_replicas(quantized(manager.rank == 2))
    assert caught.value.ranks == (2,)


@pytest.mark.distributed(world_size=3, config={"device": "cpu"})
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_layer_that_one_rank_has_frozen_differs(manager, kind):
    model, _ = wrap(kind, build())
    manager.unwrap(model).embedding.requires_grad_(manager.rank != 1)
    with pytest.raises(MismatchError, match=r"(?s)embedding.weight.*rank 1: frozen"):
        manager.check_replicas(model)
