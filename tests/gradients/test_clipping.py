"""`clip_grad_norm_`, against torch's own in one process."""

import math

import pytest
import torch
from torch import nn

from runtime_manager import MismatchError
from tests.devices import on_every_device
from tests.training import build, gradients, kinds, texts, wrap

pytestmark = pytest.mark.slow


def with_gradient(*values, dtype=torch.float32):
    parameter = nn.Parameter(torch.zeros(len(values), dtype=dtype))
    parameter.grad = torch.tensor(values, dtype=dtype)
    return parameter


@on_every_device
@pytest.mark.distributed(world_size=[1, 4])
def test_the_norm_and_the_gradients_are_those_of_one_process(manager):
    for kind in kinds(manager):
        model, _ = wrap(kind, build())
        for limit, order in [(0.1, 2.0), (0.1, 1), (0.01, "inf"), (0.2, 3.5), (math.inf, 2)]:
            alone, own = build(), [with_gradient(0.3, -0.1), with_gradient(0.3, -0.1)]
            alone(texts(6)).backward()
            expected = nn.utils.clip_grad_norm_([*alone.parameters(), own[0]], limit, order)
            model.zero_grad()
            model(manager.to_device(texts(6))).backward()
            norm = manager.clip_grad_norm_([*model.parameters(), own[1]], limit, order)
            assert type(norm) is torch.Tensor and len(set(manager.all_gather(norm.item()))) == 1
            torch.testing.assert_close(norm.cpu(), expected)
            torch.testing.assert_close(gradients(model), gradients(alone))
            torch.testing.assert_close(own[1].grad, own[0].grad)


@pytest.mark.distributed(world_size=2)
def test_a_gradient_that_is_still_a_sum_over_ranks(manager):
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = manager.device_mesh(tp=2)
    parameter = nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Replicate()]))
    terms = torch.tensor([[1.0, 5.0], [2.0, -1.0]])
    parameter.grad = DTensor.from_local(terms[manager.rank], mesh, [Partial()])
    assert manager.clip_grad_norm_(parameter, 1) == 5
    torch.testing.assert_close(parameter.grad.full_tensor(), torch.tensor([0.6, 0.8]))


@pytest.mark.distributed(world_size=4)
def test_what_is_wrong_on_one_rank_reaches_all(manager):
    model, _ = wrap("tp", build())
    model(texts(6)).backward()
    with pytest.raises(MismatchError, match="max_norm must be at least 0"):
        manager.clip_grad_norm_(model, -1 if manager.rank == 3 else 1)
    with pytest.raises(MismatchError, match="max_norm=2"):
        manager.clip_grad_norm_(model, 2 if manager.rank == 3 else 1)
    if manager.rank == 3:
        model.module[0].up.weight.grad.to_local().fill_(math.nan)
    assert manager.clip_grad_norm_(model, 1, math.inf).isnan()


def test_half_precision_neither_overflows_nor_rounds(runtime):
    parameter = with_gradient(60_000, 60_000, dtype=torch.float16)
    assert runtime.clip_grad_norm_([parameter, parameter], 2**0.5) == pytest.approx(60_000 * 2**0.5)
    assert parameter.grad.tolist() == pytest.approx([1, 1], rel=2e-3)


def test_nothing_to_clip(runtime):
    assert runtime.clip_grad_norm_(build(), 1) == 0
    with pytest.warns(UserWarning, match="used up"):
        assert runtime.clip_grad_norm_(iter([]), 1) == 0
    with pytest.raises(TypeError, match="not a SGD"):
        runtime.clip_grad_norm_(torch.optim.SGD([with_gradient(1)]), 1)
    with pytest.raises(ValueError, match="norm_type"):
        runtime.clip_grad_norm_(build(), 1, 0)


@pytest.mark.distributed(world_size=2)
def test_the_whole_copies_that_a_forward_leaves_stand_for_their_shards(manager):
    model, _ = wrap("fsdp", build())
    model(texts(6)).backward()
    expected = manager.clip_grad_norm_(model, math.inf)
    model(texts(6))
    assert manager.clip_grad_norm_(model.parameters(), math.inf) == expected
    with pytest.raises(MismatchError, match="not a tuple"):
        manager.clip_grad_norm_(model.named_parameters() if manager.rank else model, 1)
