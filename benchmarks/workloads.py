"""The work that is timed, as each library does it. Every result is checked before timing.

All take torch tensors and give them back, and allocate a result wherever ours returns a new one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from runtime_manager import DistributedRuntime
from runtime_manager.demo import train
from runtime_manager.demo.inputs import BATCH
from runtime_manager.demo.model import ByteTransformer, mean_loss

Call = Callable[[], Any]
SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "32 MiB": 32 << 20}


@dataclass
class Work:
    """`ours` makes the call for a runtime, so that an earlier commit's can be timed too."""

    name: str
    is_right: Callable[[Call], bool]
    ours: Callable[[Any], Call]
    gloo: Call | None
    mpi: Call | None = None


def gloo_all_reduce(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor)
    return tensor


def gives(expected: Any) -> Callable[[Call], bool]:
    return lambda call: call() == expected


def small_work(manager: DistributedRuntime, mpi: Any) -> Iterator[Work]:
    n, me, world = manager.world_size, manager.rank, mpi and mpi.COMM_WORLD
    yield Work("`barrier`", gives(None), lambda m: m.barrier, dist.barrier, mpi and world.Barrier)

    flag = me == 1
    yield Work(
        "`sync_any`",
        gives(True),
        lambda m: lambda: m.sync_any(flag),
        lambda: bool(gloo_all_reduce(torch.tensor(int(flag)))),
        lambda: world.allreduce(flag, mpi.LOR),
    )
    number = me + 0.5
    yield Work(
        "`all_reduce`, a number",
        gives(n * n / 2),
        lambda m: lambda: m.all_reduce(number),
        lambda: gloo_all_reduce(torch.tensor(number, dtype=torch.float64)).item(),
        lambda: world.allreduce(number),
    )

    metrics = {f"metric{index}": float(index + me) for index in range(16)}

    def packed(reduce: Callable[[Tensor], object]) -> dict[str, float]:
        reduce(totals := torch.tensor(list(metrics.values()), dtype=torch.float64))
        return dict(zip(metrics, totals.tolist(), strict=True))

    yield Work(
        "`all_reduce`, a dict of 16 floats",
        gives({name: n * (value - me) + n * (n - 1) / 2 for name, value in metrics.items()}),
        lambda m: lambda: m.all_reduce(metrics),
        lambda: packed(dist.all_reduce),
        lambda: packed(lambda totals: world.Allreduce(mpi.IN_PLACE, totals.numpy())),
    )

    records = [{"rank": rank, "loss": 0.5, "split": "train"} for rank in range(n)]

    def gloo_gather() -> list[Any]:
        dist.all_gather_object(gathered := [None] * n, records[me])
        return gathered

    yield Work(
        "`all_gather_object`, a small dict",
        gives(records),
        lambda m: lambda: m.all_gather_object(records[me]),
        gloo_gather,
        lambda: world.allgather(records[me]),
    )


def tensor_work(
    manager: DistributedRuntime,
    mpi: Any,
    size: str,
    nbytes: int,
    dtype: torch.dtype = torch.float32,
) -> Iterator[Work]:
    """Each collective on an input of `nbytes` a rank."""
    n, me, world = manager.world_size, manager.rank, mpi and mpi.COMM_WORLD
    length = max(nbytes // dtype.itemsize, 1)
    ramp = (torch.arange(length) % 50).to(dtype)
    x, scratch, total = ramp + me, torch.zeros_like(ramp), n * ramp + n * (n - 1) // 2
    parts = list(x.tensor_split(n))

    def equals(expected: Tensor) -> Callable[[Call], bool]:
        return lambda call: (torch.cat(y) if isinstance(y := call(), list) else y).equal(expected)

    def sums_in_place(call: Call) -> bool:
        scratch.copy_(x)
        call()
        right = scratch.equal(total)
        scratch.zero_()  # Repeated sums must not run into infinities.
        return right

    def by_gloo(function: Callable[[Tensor, Tensor], object], count: int) -> Call:
        def call() -> Tensor:
            function(out := torch.empty(count, dtype=dtype), x)
            return out

        return call

    def by_mpi(name: str, count: int) -> Call:
        function = getattr(world, name, None)

        def call() -> Tensor:
            function(x.numpy(), (out := torch.empty(count, dtype=dtype)).numpy())
            return out

        return call

    def gloo_broadcast() -> Tensor:
        dist.broadcast(out := torch.empty_like(x) if me else x, 0)
        return out

    def mpi_broadcast() -> Tensor:
        world.Bcast((out := torch.empty_like(x) if me else x).numpy())
        return out

    yield Work(
        f"`all_reduce`, {size}",
        equals(total),
        lambda m: lambda: m.all_reduce(x),
        lambda: gloo_all_reduce(x.clone()),
        by_mpi("Allreduce", length),
    )
    yield Work(
        f"`all_reduce` in place, {size}",
        sums_in_place,
        lambda m: lambda: m.all_reduce(scratch, inplace=True),
        lambda: dist.all_reduce(scratch),
        lambda: world.Allreduce(mpi.IN_PLACE, scratch.numpy()),
    )
    yield Work(
        f"`all_gather`, {size}",
        equals(torch.cat([ramp + rank for rank in range(n)])),
        lambda m: lambda: m.all_gather(x),
        by_gloo(dist.all_gather_single, n * length),
        by_mpi("Allgather", n * length),
    )
    yield Work(
        f"`reduce_scatter`, {size}",
        equals(total.tensor_split(n)[me]),
        lambda m: lambda: m.reduce_scatter(x),
        by_gloo(dist.reduce_scatter_single, length // n),
        by_mpi("Reduce_scatter_block", length // n),
    )
    yield Work(
        f"`all_to_all`, {size}",
        equals(torch.cat([ramp.tensor_split(n)[me] + rank for rank in range(n)])),
        lambda m: lambda: m.all_to_all(parts),
        by_gloo(dist.all_to_all_single, length),
        by_mpi("Alltoall", length),
    )
    yield Work(
        f"`broadcast`, {size}",
        equals(ramp),
        lambda m: lambda: m.broadcast(x),
        gloo_broadcast,
        mpi_broadcast,
    )


def primitives(manager: DistributedRuntime, mpi: Any) -> Iterator[Work]:
    """The rows that MPI has too."""
    yield from small_work(manager, mpi)
    for size, nbytes in SIZES.items():
        yield from tensor_work(manager, mpi, size, nbytes)


def many_parameters() -> list[Tensor]:
    """288 tensors and 72 MiB: weights of 510 KiB, each with a bias of 2 KiB."""
    return [torch.zeros(shape) for _ in range(144) for shape in ((255, 512), (512,))]


def further_work(manager: DistributedRuntime) -> Iterator[Work]:
    """Other sizes, dtypes and nestings, and what a training script does."""
    n, me = manager.world_size, manager.rank
    for size, nbytes, dtype, row in (
        ("one element", 4, torch.float32, 0),
        ("64 KiB", 64 << 10, torch.float32, 1),
        ("64 MiB", 64 << 20, torch.float32, 1),
        ("1 MiB of bfloat16", 1 << 20, torch.bfloat16, 0),
        ("48 KiB of int64", 48 << 10, torch.int64, 2),
    ):
        yield list(tensor_work(manager, None, size, nbytes, dtype))[row]
    yield Work(
        "`should_stop`",
        gives(False),
        lambda m: m.should_stop,
        lambda: bool(gloo_all_reduce(torch.tensor(0))),
    )

    layers = {f"layer{index}": torch.full((8, 8), float(index + me)) for index in range(100)}

    def packed_by_hand() -> dict[str, Tensor]:
        flat = gloo_all_reduce(torch.cat([tensor.flatten() for tensor in layers.values()]))
        parts = flat.split([tensor.numel() for tensor in layers.values()])
        return {name: part.view_as(layers[name]) for name, part in zip(layers, parts, strict=True)}

    def sums_layers(call: Call) -> bool:
        totals = call()
        return all(totals[k].equal(n * (v - me) + n * (n - 1) / 2) for k, v in layers.items())

    name = "`all_reduce`, a dict of 100 tensors"
    yield Work(name, sums_layers, lambda m: lambda: m.all_reduce(layers), packed_by_hand)

    tensors = many_parameters()

    def fills_tensors(call: Call) -> bool:
        for index, tensor in enumerate(tensors):
            tensor.fill_(index + me)
        call()
        return all(bool((tensor == index).all()) for index, tensor in enumerate(tensors))

    yield Work(
        "`broadcast_parameters`, 288 tensors, 72 MiB",
        fills_tensors,
        lambda m: lambda: m.broadcast_parameters(tensors),
        lambda: [dist.broadcast(tensor, 0) for tensor in tensors],
    )
    yield Work(
        "`manager.rank`, 1,000 reads",
        gives([me] * 1000),
        lambda m: lambda: [m.rank for _ in range(1000)],
        lambda: [dist.get_rank() for _ in range(1000)],
    )
    yield training_work(manager)


def training_work(manager: DistributedRuntime) -> Work:
    windows, _ = train.split(bytes(range(256)) * 400)
    share = manager.shard(windows[:BATCH])

    def stepper(wrap: Callable[[Any], Any]) -> Callable[[], Tensor]:
        torch.manual_seed(0)
        ddp = wrap(ByteTransformer())
        optimizer = torch.optim.AdamW(ddp.parameters())

        def step() -> Tensor:
            optimizer.zero_grad()
            loss = mean_loss(ddp, share)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    def ours(runtime: Any) -> Call:
        step = stepper(runtime.wrap_ddp)
        return lambda: (runtime.all_reduce(step().item()), runtime.should_stop())

    def plain() -> tuple[float, bool]:
        return gloo_all_reduce(plain_step()).item(), bool(gloo_all_reduce(torch.tensor(0)))

    plain_step, losses = stepper(DistributedDataParallel), []

    def learns_alike(call: Call) -> bool:
        losses.append([call()[0] for _ in range(3)][-1])
        return abs(losses[-1] - losses[0]) < 1e-4

    return Work(
        "A step of the demo's model, with its loss and stop flag", learns_alike, ours, plain
    )
