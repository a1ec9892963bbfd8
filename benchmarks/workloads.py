"""The work that is timed, as each library does it. Every result is checked before timing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from runtime_manager import DistributedRuntime
from runtime_manager.demo import train
from runtime_manager.demo.model import ByteTransformer

OURS, RAW = "ours", "torch.distributed"


@dataclass
class Work:
    name: str
    target: float
    contenders: dict[str, Callable[[], Any]]
    is_right: Callable[[Callable[[], Any]], bool]
    large: bool = False


class Peers:
    """The other libraries, all on the runtime's process group."""

    def __init__(self, manager: DistributedRuntime) -> None:
        import accelerate
        import ignite.distributed
        import lightning_fabric

        self.accelerator = accelerate.Accelerator(cpu=True)
        self.accelerate = accelerate.utils
        self.fabric = lightning_fabric.Fabric(
            accelerator="cpu", strategy="ddp", devices=manager.world_size
        )
        self.fabric.launch()
        self.ignite = ignite.distributed
        sizes = self.accelerator.num_processes, self.fabric.world_size, self.ignite.get_world_size()
        assert set(sizes) == {manager.world_size}, sizes


def raw_all_reduce(tensor: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(tensor)
    return tensor


def reducers(peers: Peers) -> dict[str, Callable[[torch.Tensor], Any]]:
    return {
        RAW: raw_all_reduce,
        "Accelerate": lambda tensor: peers.accelerator.reduce(tensor, "sum"),
        "Fabric": lambda tensor: peers.fabric.all_reduce(tensor, reduce_op="sum"),
        "Ignite": peers.ignite.all_reduce,
    }


def small_work(manager: DistributedRuntime, peers: Peers) -> Iterator[Work]:
    n, me = manager.world_size, manager.rank
    barriers = {
        OURS: manager.barrier,
        RAW: dist.barrier,
        "Accelerate": peers.accelerator.wait_for_everyone,
        "Fabric": peers.fabric.barrier,
        "Ignite": peers.ignite.barrier,
    }
    yield Work("`barrier`", 100, barriers, lambda call: call() is None)

    flag = me == 1
    if flag:
        manager.request_stop()
    flags = {
        name: lambda reduce=reduce: bool(reduce(torch.tensor(int(flag))))
        for name, reduce in reducers(peers).items()
    }
    yield Work("`sync_any`", 50, {OURS: lambda: manager.sync_any(flag), **flags}, lambda c: c())
    yield Work("`should_stop`", 50, {OURS: manager.should_stop, **flags}, lambda c: c())

    records = [{"rank": rank, "loss": 0.5, "split": "train"} for rank in range(n)]
    mine = records[me]

    def raw_gather() -> list[Any]:
        gathered = [None] * n
        dist.all_gather_object(gathered, mine)
        return gathered

    gathers = {
        OURS: lambda: manager.all_gather_object(mine),
        RAW: raw_gather,
        "Accelerate": lambda: peers.accelerate.gather_object([mine]),
        "Ignite": lambda: peers.ignite.all_gather(mine),
    }
    yield Work("`all_gather_object`, small dict", 50, gathers, lambda call: call() == records)

    yield tensor_work(manager, peers, "`all_reduce`, one element", 20, 4, inplace=False)

    metrics = {f"metric{index}": float(index) for index in range(16)}

    def packed(reduce: Callable[[torch.Tensor], Any]) -> dict[str, float]:
        totals = reduce(torch.tensor(list(metrics.values()), dtype=torch.float64))
        return dict(zip(metrics, totals.tolist(), strict=True))

    sums = {name: lambda reduce=reduce: packed(reduce) for name, reduce in reducers(peers).items()}
    expected = {name: n * value for name, value in metrics.items()}
    sums = {OURS: lambda: manager.all_reduce(metrics), **sums}
    yield Work("`all_reduce`, dict of 16 floats", 20, sums, lambda call: call() == expected)


def tensor_work(
    manager: DistributedRuntime, peers: Peers, name: str, target: float, nbytes: int, inplace: bool
) -> Work:
    tensor = torch.zeros(nbytes // 4)

    def is_right(call: Callable[[], Any]) -> bool:
        ramp = torch.arange(len(tensor)) % 1000
        tensor.copy_(ramp + manager.rank)
        n = manager.world_size
        right = call().equal((n * ramp + n * (n - 1) // 2).float())
        tensor.zero_()  # Repeated sums must not run into infinities.
        return bool(right)

    contenders = {who: lambda f=reduce: f(tensor) for who, reduce in reducers(peers).items()}
    contenders = {OURS: lambda: manager.all_reduce(tensor, inplace=inplace), **contenders}
    return Work(name, target, contenders, is_right, large=nbytes >= 1 << 20)


def many_parameters() -> list[torch.Tensor]:
    """288 tensors and 72 MiB: weights of 510 KiB, each with a bias of 2 KiB."""
    return [torch.zeros(shape) for _ in range(144) for shape in ((255, 512), (512,))]


def large_work(manager: DistributedRuntime, peers: Peers) -> Iterator[Work]:
    for label, nbytes, target in (
        ("64 KiB", 64 << 10, 15),
        ("1 MiB", 1 << 20, 5),
        ("64 MiB", 64 << 20, 2),
    ):
        yield tensor_work(manager, peers, f"`all_reduce` in place, {label}", target, nbytes, True)

    tensors = many_parameters()

    def is_right(call: Callable[[], Any]) -> bool:
        for index, tensor in enumerate(tensors):
            tensor.fill_(index + manager.rank)
        call()
        return all(bool((tensor == index).all()) for index, tensor in enumerate(tensors))

    broadcasts = {
        OURS: lambda: manager.broadcast_parameters(tensors),
        RAW: lambda: [dist.broadcast(tensor, 0) for tensor in tensors],
        "Accelerate": lambda: peers.accelerate.broadcast(tensors),
    }
    yield Work("`broadcast_parameters`, 288 tensors, 72 MiB", 3, broadcasts, is_right, large=True)


def rank_work(manager: DistributedRuntime, peers: Peers) -> Work:
    accelerator, thousand = peers.accelerator, range(1000)
    reads = {
        OURS: lambda: [manager.rank for _ in thousand],
        "Accelerate": lambda: [accelerator.process_index for _ in thousand],
    }
    return Work("`manager.rank`, 1,000 reads", 1, reads, lambda call: call()[0] == dist.get_rank())


def training_work(manager: DistributedRuntime) -> Iterator[Work]:
    windows, _ = train.split(bytes(range(256)) * 400)

    def stepper(wrap: Callable[[Any], Any]) -> Callable[[], torch.Tensor]:
        torch.manual_seed(0)
        ddp = wrap(ByteTransformer())
        optimizer = torch.optim.AdamW(ddp.parameters())
        return lambda: train.train_step(manager, ddp, optimizer, windows, 0)

    ours, plain = stepper(manager.wrap_ddp), stepper(DistributedDataParallel)
    for _ in range(3):
        torch.testing.assert_close(ours(), plain())
    steps = {OURS: ours, RAW: plain}
    yield Work("The demo's step", 1.1, steps, lambda call: bool(call().isfinite()), large=True)

    loops = {
        OURS: lambda: (manager.all_reduce(ours().item()), manager.should_stop()),
        RAW: lambda: (raw_all_reduce(plain()).item(), bool(raw_all_reduce(torch.tensor(0)))),
    }
    name = "The demo's step, with its loss and stop flag"
    yield Work(name, 1.1, loops, lambda call: call()[0] > 0, large=True)
