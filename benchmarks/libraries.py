"""The same pieces of a training script, written for us, for Accelerate and for Fabric.

Each does the job in its library's plain way, unless `option` names a further step.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration, InitProcessGroupKwargs
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import TorchElasticEnvironment
from lightning_fabric.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from runtime_manager import DistributedRuntime

BATCH = 24  # Over all ranks. Two and three divide it, as the others' loaders need.
STOP = 2  # The steps before a checkpoint.

DEBUG = "debug mode"
DETAIL = "`TORCH_DISTRIBUTED_DEBUG=DETAIL`"
OBJECTS = "`use_gather_object`"
PADDED = "padding by hand"
TRIMMED = "trimming by hand"
WEIGHED = "weighing by hand"
DROP_LAST = "`drop_last`"
BF16 = "the bfloat16 setting"
SPLIT = "splitting by hand"

Op = Literal["sum", "max"]
Part = Literal["whole", "start", "rest"]


def mean_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    loss: Tensor = (model(tokens) - tokens.sum(1, keepdim=True)).square().mean()
    return loss


class Stream(IterableDataset[Tensor]):
    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.rows)


class Library(ABC):
    name: str
    options: tuple[str, ...]

    def __init__(self, option: str, timeout: float, stack: ExitStack) -> None:
        self.option = option
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if option == DETAIL:
            # torch read its variable at import, before this rank was forked.
            dist.set_debug_level(dist.DebugLevel.DETAIL)
        self.start(timedelta(seconds=timeout), stack)

    @abstractmethod
    def start(self, timeout: timedelta, stack: ExitStack) -> None: ...

    @abstractmethod
    def barrier(self) -> None: ...

    @abstractmethod
    def reduce(self, x: Tensor, op: Op) -> Any: ...

    @abstractmethod
    def gather_uneven(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def wrap(self, model: nn.Module) -> Any: ...

    def wrap_both(self, model: nn.Module, optimizer: Optimizer) -> Any:
        return self.wrap(model), optimizer

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def evaluate(self, model: nn.Module, data: Any) -> Tensor:
        """Return the outputs of all ranks."""

    @abstractmethod
    def accumulate(self, model: nn.Module, batches: Sequence[Tensor]) -> None:
        """Leave in `model` the gradient of one step over the batches of all ranks."""

    @abstractmethod
    def train(
        self, model: nn.Module, optimizer: Optimizer, data: Any, folder: Path, part: Part
    ) -> None:
        """Go through a shuffled epoch. Its "start" ends in a checkpoint, which its "rest" loads."""

    def torch_loader(self, data: Any, shuffle: bool = False) -> DataLoader[Any]:
        if isinstance(data, Stream):
            rows = data.rows[self.rank :: self.size] if self.option == SPLIT else data.rows
            return DataLoader(Stream(rows), BATCH // self.size)
        return DataLoader(data, BATCH // self.size, shuffle, drop_last=self.option == DROP_LAST)

    def shares(self, batches: Sequence[Tensor]) -> list[float]:
        """Each batch's part in this rank's gradient, before DDP averages over the ranks."""
        if self.option != WEIGHED:
            return [1 / len(batches)] * len(batches)
        tokens = int(self.reduce(torch.tensor(sum(map(len, batches))), "sum"))
        return [len(batch) * self.size / tokens for batch in batches]


class Ours(Library):
    name = "runtime_manager"
    options = (BF16,)

    def start(self, timeout: timedelta, stack: ExitStack) -> None:
        config: dict[str, Any] = {"device": "cpu", "timeout": timeout, "heartbeat_timeout": timeout}
        config["mixed_precision"] = "bf16" if self.option == BF16 else None
        self.manager = stack.enter_context(DistributedRuntime(config))

    def barrier(self) -> None:
        self.manager.barrier()

    def reduce(self, x: Tensor, op: Op) -> Any:
        return self.manager.all_reduce(x, op)

    def gather_uneven(self, x: Tensor) -> Tensor:
        return self.manager.all_gather(x)

    def wrap(self, model: nn.Module) -> Any:
        return self.manager.wrap_ddp(self.manager.place_module(model))

    def evaluate(self, model: nn.Module, data: Any) -> Tensor:
        model, loader = self.wrap(model), self.manager.data_loader(data, BATCH)
        return torch.cat([self.manager.all_gather(model(x)) for x in loader])

    def accumulate(self, model: nn.Module, batches: Sequence[Tensor]) -> None:
        model = self.wrap(model)
        for batch, scale in self.manager.accumulate(model, batches, weight=len):
            (mean_loss(model, batch) * scale).backward()

    def train(
        self, model: nn.Module, optimizer: Optimizer, data: Any, folder: Path, part: Part
    ) -> None:
        loader = self.manager.data_loader(data, BATCH, micro_batch_size=4, shuffle=True)
        model = self.wrap(model)
        state = {"model": model, "optimizer": optimizer, "loader": loader}
        if part == "rest":
            self.manager.load_checkpoint(folder, state)
        for step, share in enumerate(loader, 1):
            for x, scale in self.manager.accumulate(model, share, weight="samples"):
                (mean_loss(model, x) * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            if part == "start" and step == STOP:
                self.manager.save_checkpoint(folder, state)
                break


class WithAccelerate(Library):
    name = "Accelerate"
    options = (DEBUG, DETAIL, OBJECTS, WEIGHED, DROP_LAST, BF16)

    def start(self, timeout: timedelta, stack: ExitStack) -> None:
        os.environ["ACCELERATE_DEBUG_MODE"] = str(self.option == DEBUG)
        self.accelerator = Accelerator(
            cpu=True,
            mixed_precision="bf16" if self.option == BF16 else "no",
            dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True),
            kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timeout)],
        )

    def barrier(self) -> None:
        self.accelerator.wait_for_everyone()

    def reduce(self, x: Tensor, op: Op) -> Any:
        return self.accelerator.reduce(x, op)

    def gather_uneven(self, x: Tensor) -> Tensor:
        if self.option == OBJECTS:
            return torch.stack(self.accelerator.gather_for_metrics(x, use_gather_object=True))
        return torch.as_tensor(self.accelerator.gather(x))

    def wrap(self, model: nn.Module) -> Any:
        return self.accelerator.prepare(model)

    def wrap_both(self, model: nn.Module, optimizer: Optimizer) -> Any:
        return self.accelerator.prepare(model, optimizer)

    def backward(self, loss: Tensor) -> None:
        self.accelerator.backward(loss)

    def evaluate(self, model: nn.Module, data: Any) -> Tensor:
        model, loader = self.accelerator.prepare(model, self.torch_loader(data))
        return torch.cat([self.accelerator.gather_for_metrics(model(x)) for x in loader])

    def accumulate(self, model: nn.Module, batches: Sequence[Tensor]) -> None:
        model = self.wrap(model)
        self.accelerator.gradient_accumulation_steps = len(batches)
        for batch, share in zip(batches, self.shares(batches), strict=True):
            with self.accelerator.accumulate(model):
                # `backward` divides by the number of batches itself.
                self.accelerator.backward(mean_loss(model, batch) * share * len(batches))

    def train(
        self, model: nn.Module, optimizer: Optimizer, data: Any, folder: Path, part: Part
    ) -> None:
        loader = self.torch_loader(data, shuffle=True)
        model, optimizer, loader = self.accelerator.prepare(model, optimizer, loader)
        if part == "rest":
            self.accelerator.load_state(str(folder))
            loader = self.accelerator.skip_first_batches(loader, STOP)
        for x in islice(loader, STOP if part == "start" else None):
            self.accelerator.backward(mean_loss(model, x))
            optimizer.step()
            optimizer.zero_grad()
        if part == "start":
            self.accelerator.save_state(str(folder))


class WithFabric(Library):
    name = "Fabric"
    options = (DETAIL, PADDED, TRIMMED, WEIGHED, DROP_LAST, SPLIT, BF16)

    def start(self, timeout: timedelta, stack: ExitStack) -> None:
        # Left to find its cluster, Fabric would start MPI wherever mpi4py is installed.
        strategy = DDPStrategy(cluster_environment=TorchElasticEnvironment(), timeout=timeout)
        self.fabric = Fabric(
            accelerator="cpu",
            devices=self.size,
            strategy=strategy,
            precision="bf16-mixed" if self.option == BF16 else None,
        )
        self.fabric.launch()

    def barrier(self) -> None:
        self.fabric.barrier()

    def reduce(self, x: Tensor, op: Op) -> Any:
        return self.fabric.all_reduce(x, reduce_op=op)

    def gather(self, x: Tensor) -> Tensor:
        return torch.as_tensor(self.fabric.all_gather(x))

    def gather_uneven(self, x: Tensor) -> Tensor:
        if self.option != PADDED:
            return self.gather(x).flatten()
        lengths = self.gather(torch.tensor(len(x)))
        rows = self.gather(nn.functional.pad(x, (0, int(lengths.max()) - len(x))))
        return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])

    def wrap(self, model: nn.Module) -> Any:
        return self.fabric.setup(model)

    def wrap_both(self, model: nn.Module, optimizer: Optimizer) -> Any:
        return self.fabric.setup(model, optimizer)

    def backward(self, loss: Tensor) -> None:
        self.fabric.backward(loss)

    def evaluate(self, model: nn.Module, data: Any) -> Tensor:
        model, loader = self.wrap(model), self.fabric.setup_dataloaders(self.torch_loader(data))
        # The sampler deals the samples out in turn, so this restores their order.
        outputs = torch.cat([self.gather(model(x)).transpose(0, 1).flatten(0, 1) for x in loader])
        return outputs[: len(data)] if self.option == TRIMMED else outputs

    def accumulate(self, model: nn.Module, batches: Sequence[Tensor]) -> None:
        wrapped = self.wrap(model)
        for batch, share in zip(batches, self.shares(batches), strict=True):
            with self.fabric.no_backward_sync(wrapped, enabled=batch is not batches[-1]):
                self.fabric.backward(mean_loss(wrapped, batch) * share)

    def train(
        self, model: nn.Module, optimizer: Optimizer, data: Any, folder: Path, part: Part
    ) -> None:
        model, optimizer = self.fabric.setup(model, optimizer)
        loader: Any = self.fabric.setup_dataloaders(self.torch_loader(data, shuffle=True))
        state: dict[str, Any] = {"model": model, "optimizer": optimizer}
        if part == "rest":
            self.fabric.load(folder / "state.ckpt", state)
            loader = islice(loader, STOP, None)  # Fabric's loader keeps no position.
        for x in islice(loader, STOP if part == "start" else None):
            self.fabric.backward(mean_loss(model, x))
            optimizer.step()
            optimizer.zero_grad()
        if part == "start":
            self.fabric.save(folder / "state.ckpt", state)
