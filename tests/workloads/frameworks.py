"""A script for torchrun: `frameworks.py accelerate|fabric theirs|ours`, by who makes the group."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

from runtime_manager import DistributedRuntime


class Accelerate:
    def __init__(self):
        from accelerate import Accelerator

        self.accelerator = Accelerator(cpu=True)
        self.rank = self.accelerator.process_index
        self.local_rank = self.accelerator.local_process_index
        self.world_size = self.accelerator.num_processes
        self.prepare = self.accelerator.prepare
        self.backward = self.accelerator.backward
        self.gather = self.accelerator.gather


class Fabric:
    def __init__(self):
        import lightning_fabric

        self.fabric = lightning_fabric.Fabric(accelerator="cpu", devices=2, strategy="ddp")
        self.fabric.launch()
        self.rank = self.fabric.global_rank
        self.local_rank = self.fabric.local_rank
        self.world_size = self.fabric.world_size
        self.prepare = self.fabric.setup
        self.backward = self.fabric.backward

    def gather(self, tensor):
        return self.fabric.all_gather(tensor).flatten()


def check_gather(framework):
    assert framework.gather(torch.tensor([framework.rank + 1])).tolist() == [1, 2]


def train_together(manager, framework):
    """We place the model and average the loss; they wrap it and run backward."""
    for name in ("rank", "local_rank", "world_size"):
        assert getattr(manager, name) == getattr(framework, name), name
    torch.manual_seed(0)
    batches = torch.randn(3, 8, 4, dtype=torch.float64)
    reference = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)).double()
    model = manager.place_module(copy.deepcopy(reference).to("cpu" if manager.is_main else "meta"))
    wrapped, optimizer = framework.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    reference_optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)

    for batch in batches:
        expected = (reference(batch) - batch).square().mean()
        expected.backward()
        share = manager.shard(batch)
        loss = (wrapped(share) - share).square().mean()
        framework.backward(loss)
        for stepper in (optimizer, reference_optimizer):
            stepper.step()
            stepper.zero_grad()
        torch.testing.assert_close(manager.all_reduce(loss.item(), "mean"), expected.item())
        check_gather(framework)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def inside_theirs(make):
    framework = make()
    group = dist.group.WORLD
    for _ in range(2):
        with DistributedRuntime(device="cpu") as manager:
            assert manager.process_group is group and not manager.owns_process_group
            assert manager.sources["rank"] == "process_group"
            train_together(manager, framework)
        assert dist.group.WORLD is group
        check_gather(framework)
    # Or a gloo thread may still be freeing that call's tensors at exit, which aborts the process.
    dist.destroy_process_group()
    return framework.rank


def inside_ours(make):
    with DistributedRuntime(device="cpu") as manager:
        group = manager.process_group
        framework = make()
        assert dist.group.WORLD is group and manager.owns_process_group
        train_together(manager, framework)
    assert not dist.is_initialized()
    return framework.rank


if __name__ == "__main__":
    make = {"accelerate": Accelerate, "fabric": Fabric}[sys.argv[1]]
    rank = {"theirs": inside_theirs, "ours": inside_ours}[sys.argv[2]](make)
    sys.stdout.write(f"rank {rank} passed\n")
