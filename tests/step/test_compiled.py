"""Faults in loops whose optimizer is compiled, so that none of its hooks runs."""

import copy
import functools

import pytest
import torch
from torch import nn

from runtime_manager import DistributedRuntimeError
from tests.step.models import Net, own_batch, sgd, train, wrapped

pytestmark = [pytest.mark.slow, pytest.mark.distributed(world_size=2)]


def compiled_sgd(module):
    optimizer = sgd(module)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    return optimizer


def go_wrong(manager, mistake):
    data, net = functools.partial(own_batch, manager), Net()
    optimizer, other = compiled_sgd(net), compiled_sgd(nn.Linear(1, 1))
    model = wrapped(manager, "fsdp" if mistake == "early" else "ddp", net)
    train(model, optimizer, data, 2)
    if mistake == "converted":
        net.float().double()
    for step in range(11):
        is_unwrapped = mistake == "always" or (mistake == "once" and step == 0)
        train(net if is_unwrapped else model, optimizer, data, 1)
        other.step()


def test_they_are_errors_at_the_forward_after_the_tenth_step_at_the_latest(manager):
    causes = dict.fromkeys(["always", "once"], "unwrapped module")
    for mistake, cause in {**causes, "converted": "converted", "early": "after wrap_fsdp"}.items():
        torch.compiler.reset()
        with pytest.raises(DistributedRuntimeError, match=cause):
            go_wrong(manager, mistake)


def test_noise_between_the_steps_is_no_fault(manager):
    optimizer = compiled_sgd(model := wrapped(manager, "ddp"))
    for step in range(16):
        model.module.stem.bias.detach().add_(manager.rank)
        model(own_batch(manager, step)).backward()
        model.module.stem.bias.detach().sub_(manager.rank)
        optimizer.step()
        optimizer.zero_grad()
    assert (manager.full_state_dict(model) is not None) == manager.is_main


def test_nor_are_local_steps_or_a_long_inner_loop(manager):
    data, model = functools.partial(own_batch, manager), wrapped(manager, "ddp")
    inner, outer = compiled_sgd(model), sgd(model)
    for _ in range(2):
        before = copy.deepcopy(model.state_dict())
        train(model.module, inner, data, 12)
        model.load_state_dict(before)
        train(model, outer, data, 1)
    with model.no_sync():
        train(model, inner, data, 4)
    assert (manager.full_state_dict(model) is not None) == manager.is_main


def test_a_step_on_what_fsdp_holds_back_is_an_error(manager):
    optimizer = compiled_sgd(model := wrapped(manager, "fsdp"))
    with manager.no_sync(model), pytest.raises(DistributedRuntimeError, match="holds back"):
        train(model, optimizer, functools.partial(own_batch, manager), 2)
