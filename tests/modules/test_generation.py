"""`generate` under FSDP."""

import pytest
import torch

from runtime_manager import MismatchError
from tests.devices import on_every_device
from tests.pretrained.models import Block, Model, whole


def step(model, device):
    model(torch.arange(4, device=device)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()


@on_every_device
@pytest.mark.distributed(world_size=3)
def test_each_rank_has_its_own_prompt_length_and_branches(manager):
    prompt, count = torch.arange(manager.rank + 1), 4 * manager.rank
    for reshards in (None, True, False):
        plain = Model()
        model = manager.wrap_fsdp(Model(), blocks=Block, reshard_after_forward=reshards)
        model.blocks[0].set_modules_to_forward_prefetch([model.blocks[1]])
        for mode in (torch.inference_mode, torch.no_grad):
            with mode():
                found = model.generate(prompt.to(manager.device), count)
            assert torch.equal(found.cpu(), plain.generate(prompt, count))
            step(model, manager.device)
            step(plain, "cpu")
        torch.testing.assert_close(whole(model), whole(plain))


@pytest.mark.distributed(world_size=2)
def test_an_error_on_one_rank_is_one_on_all_and_training_goes_on(manager):
    model, plain = manager.wrap_fsdp(Model(), blocks=Block), Model()
    with pytest.raises(Exception, match="index out of range"):
        model.generate(torch.tensor([99 * manager.rank]), 3)
    with pytest.raises(MismatchError, match=r"generate\(\)"):
        model.generate(torch.tensor([0]), 3) if manager.is_main else manager.barrier()
    step(model, "cpu")
    step(plain, "cpu")
    torch.testing.assert_close(whole(model), whole(plain))
