"""`check_finite`."""

import math

import numpy as np
import pytest
import torch

from runtime_manager import MismatchError, NonFiniteError
from tests.training import build, gradients, texts, wrap

DTYPES = [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float64, torch.complex64]


def forms(number):
    yield from (
        number,
        np.float32(number),
        complex(0, number),
        [1, "a", number],
        np.array([1, number]),
    )
    yield torch.tensor([0, number]).to_sparse()
    for dtype in DTYPES:
        for position in (0, 37, -1):
            tensor = torch.ones(100)
            tensor[position] = number
            yield tensor.to(dtype)


@pytest.mark.parametrize("number", [math.nan, math.inf, -math.inf])
def test_every_form_of_a_number(runtime, number):
    word = "NaN" if math.isnan(number) else "an infinity"
    for value in forms(number):
        with pytest.raises(NonFiniteError, match=rf"rank 0: argument 1\['x'\] has {word}"):
            runtime.check_finite(torch.ones(2), {"x": value})
    runtime.check_finite(list(forms(5e4)), None, 10**400, torch.ones(0), torch.arange(3))


def test_an_infinity_that_is_meant_passes(runtime):
    model = build()
    model.scale.fill_(-math.inf)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    runtime.check_finite(model, optimizer, scheduler)
    scheduler.best = math.nan
    with pytest.raises(NonFiniteError, match=r"\['best'\] has NaN"):
        runtime.check_finite(scheduler)
    optimizer.state[model.head.weight]["moment"] = model.scale
    with pytest.raises(NonFiniteError, match=r"SGD.state\['embedding.weight'\]\['moment'\]"):
        runtime.check_finite(model, optimizer)


@pytest.mark.distributed(world_size=3)
def test_shards_groups_and_bad_arguments(manager):
    model, _ = wrap("fsdp", build())
    loss = model(texts(6))
    manager.check_finite(loss, model)
    loss.backward()
    (alone := build())(texts(6)).backward()
    torch.testing.assert_close(gradients(model), gradients(alone))

    if manager.rank == 1:
        model.module[0].up.bias.grad.to_local()[0] = math.inf
    with pytest.raises(NonFiniteError, match=r"rank 1: \w*Model.module.0.up.bias.grad") as caught:
        manager.check_finite(model)
    assert caught.value.ranks == (1,)
    if group := manager.new_group([0, 2]):
        with pytest.raises(NonFiniteError) as caught:
            manager.check_finite([0, 0, math.nan][manager.rank], model, group=group)
        assert caught.value.ranks == (2,)
    with pytest.raises(MismatchError, match="rank 0: TypeError"):
        manager.check_finite(object() if manager.is_main else 1)


def test_parameters_count_with_their_gradients(runtime):
    layer = torch.nn.Linear(1, 1)
    layer.bias.grad = torch.tensor([math.nan])
    for target in (layer.parameters(), dict(layer.named_parameters()), layer.bias):
        with pytest.raises(NonFiniteError, match=r"\.grad has NaN"):
            runtime.check_finite(target)


def test_a_mask_may_be_infinite_and_no_buffer_may_be_nan(runtime):
    layer = torch.nn.BatchNorm1d(1)
    layer.register_buffer("mask", torch.tensor([-math.inf]))
    runtime.check_finite(layer)
    for name, value in [("running_var", math.nan), ("running_var", math.inf), ("mask", math.nan)]:
        getattr(layer, name).fill_(value)
        with pytest.raises(NonFiniteError, match=f"BatchNorm1d.{name} has"):
            runtime.check_finite(layer)
        getattr(layer, name).fill_(1)
