"""NCCL pairs calls by their order alone, so ours must never meet DDP's, FSDP's or the user's."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime, MismatchError
from tests.accelerator.jobs import mine, run
from tests.devices import on_accelerators
from tests.watchdog.faults import values


def assert_right_or_mismatch(outcomes, expected):
    if not all(type(outcome.error) is MismatchError for outcome in outcomes):
        torch.testing.assert_close(values(outcomes), [expected] * len(outcomes))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.extra, self.last = (nn.Linear(4, 4, bias=False) for _ in range(3))

    def encode(self, rows, with_extra):
        hidden = self.first(self.first.weight.new_ones(rows, 4))
        return self.extra(hidden) if with_extra else hidden

    def forward(self, rows, with_extra):
        return self.last(DistributedRuntime().all_reduce(self.encode(rows, with_extra)))


def gradients(rows, users):
    with DistributedRuntime(timeout=20) as manager:
        model = manager.place_module(Branching())
        ddp = manager.wrap_ddp(model, find_unused_parameters=True, bucket_cap_mb=1e-5)
        ddp(rows, manager.rank in users).sum().backward()
        return [parameter.grad.cpu() for parameter in model.parameters()]


def gradients_in_one_process(rows, users):
    model = Branching()
    model.last(sum(model.encode(rows, rank in users) for rank in range(2))).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


@on_accelerators
@pytest.mark.parametrize("rows", [4, 3], ids=["as-large-as-a-bucket", "smaller"])
def test_a_layer_that_one_rank_uses_beside_a_collective_in_the_model(ranks, device, rows):
    outcomes = run(ranks, device, gradients, rows, [0])
    assert_right_or_mismatch(outcomes, gradients_in_one_process(rows, [0]))


@on_accelerators
def test_a_layer_that_all_ranks_use_is_no_mismatch(ranks, device):
    expected = gradients_in_one_process(4, [0, 1])
    torch.testing.assert_close(values(run(ranks, device, gradients, 4, [0, 1])), [expected] * 2)


def in_opposite_orders(manager, theirs, ours):
    if manager.is_main:
        return theirs(), ours()
    return tuple(reversed((ours(), theirs())))


def beside_a_raw_collective():
    with DistributedRuntime(timeout=20) as manager:
        raw, x = mine(manager) + 1, mine(manager) + 100
        work, total = in_opposite_orders(
            manager, lambda: dist.all_reduce(raw, async_op=True), lambda: manager.all_reduce(x)
        )
        work.wait()
        return raw.item(), total.item()


@on_accelerators
def test_the_users_asynchronous_collective_in_another_order(ranks, device):
    assert_right_or_mismatch(run(ranks, device, beside_a_raw_collective), (3.0, 201.0))


def beside_fsdp():
    with DistributedRuntime(timeout=20) as manager:
        model = nn.Linear(1, 2, bias=False)
        nn.init.constant_(model.weight, 7)
        manager.wrap_fsdp(model)
        x = mine(manager)
        handle, gathered = in_opposite_orders(
            manager, lambda: model.unshard(async_op=True), lambda: manager.all_gather(x)
        )
        handle.wait()
        return model.weight.flatten().tolist(), gathered.tolist()


@on_accelerators
def test_fsdps_gather_in_another_order(ranks, device):
    assert_right_or_mismatch(run(ranks, device, beside_fsdp), ([7.0, 7.0], [0.0, 1.0]))


@on_accelerators
@pytest.mark.distributed(world_size=2, config={"timeout": 20})
@pytest.mark.parametrize("collective", ["all_reduce", "all_gather"])
def test_backward_through_one_call_on_both_devices(manager, collective):
    for _ in range(100):  # autograd has a thread for each device, and they race.
        leaves = [torch.ones(3, device=d, requires_grad=True) for d in ("cpu", manager.device)]
        on_cpu, on_device = getattr(manager, collective)(leaves)
        (on_cpu.sum().to(manager.device) + 10 * on_device.sum()).backward()
        assert [leaf.grad.tolist() for leaf in leaves] == [[2] * 3, [20] * 3]
