"""`DistributedRuntime`: the one object of a process, and all that a training script calls on it."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import Self, Unpack

from runtime_manager import data, diagnostics, gradients
from runtime_manager.cluster import collective_device, require_device
from runtime_manager.comm import (
    Collectives,
    Communicator,
    Group,
    Lockstep,
    Signature,
    communicator_of,
)
from runtime_manager.comm.ops.flags import any_equals
from runtime_manager.compat.torch_autograd import eager_only
from runtime_manager.config import ConfigFields, RuntimeConfig, merge
from runtime_manager.data import batches
from runtime_manager.errors import ConfigError, NotStartedError
from runtime_manager.job import main_rank
from runtime_manager.lifecycle.description import describe
from runtime_manager.lifecycle.session import Session
from runtime_manager.lifecycle.transitions import Hook, Lifecycle, State
from runtime_manager.modules import ddp, empty, fsdp, mixed_precision, placement
from runtime_manager.modules.source import Filling
from runtime_manager.process import children, logs, precision
from runtime_manager.process.streams import streams
from runtime_manager.state import wrappers

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Module = TypeVar("_Module", bound=nn.Module)
_GroupLike = Group | dist.ProcessGroup | str | None
_DeviceLike = torch.device | str | int | None
_Hook = TypeVar("_Hook", bound=Hook)

_SHOULD_STOP = Signature("should_stop()")


class DistributedRuntime(Collectives):
    """This process's one runtime: make it once, query it anywhere, wrap a run in `with`.

    Before `start`, values such as `rank` are read from the present environment and process group.
    During a run they are constant. A forked child keeps its parent's.

    Args:
        config: A `RuntimeConfig` or a mapping of its fields. It replaces the config or, while
            running, is checked against the one in force. With no arguments, nothing changes.
        **fields: Fields of `RuntimeConfig`, which outrank those of `config`.

    Raises:
        ConfigError: The runtime is running with other settings.

    Example:
        >>> with DistributedRuntime(timeout="2m") as manager:
        ...     manager.all_reduce(1) == manager.world_size
        True
    """

    _instance: ClassVar[DistributedRuntime | None] = None
    _creation: ClassVar[threading.Lock] = threading.Lock()
    _life: Lifecycle
    _log_filter: logs.RankFilter

    def __new__(
        cls,
        config: RuntimeConfig | Mapping[str, Any] | None = None,
        /,
        **fields: Unpack[ConfigFields],
    ) -> DistributedRuntime:
        if DistributedRuntime._instance is None:
            with DistributedRuntime._creation:
                if DistributedRuntime._instance is None:
                    instance = super().__new__(cls)
                    instance._life = Lifecycle(instance, instance._set_state)
                    instance._log_filter = logs.RankFilter(instance)
                    DistributedRuntime._instance = instance
        return DistributedRuntime._instance

    def __init__(
        self,
        config: RuntimeConfig | Mapping[str, Any] | None = None,
        /,
        **fields: Unpack[ConfigFields],
    ) -> None:
        if config is not None or fields:
            self._life.configure(merge(config, fields))

    def _set_state(self, state: State) -> None:
        self._state = state
        # So that a collective of a running job reads one attribute.
        self._comm = state.groups.comm if isinstance(state, Session) else None

    def _idle_comm(self) -> Communicator:
        return self._state.groups.comm

    def _position(self) -> tuple[int, int]:
        return self.rank, self.world_size

    def __reduce__(self) -> tuple[Any, ...]:
        return DistributedRuntime, ()

    def __repr__(self) -> str:
        try:
            who = f"rank={self.rank}, world_size={self.world_size}, backend={self.backend!r}"
        except ConfigError:
            who = "unresolved"
        return f"DistributedRuntime({who}, running={self.is_running})"

    # Life cycle

    def start(self) -> Self:
        """Join the other ranks and run the init hooks. Collective.

        It does nothing if the runtime is running. A `with` block calls it, and `shutdown` too.

        Returns:
            The runtime itself.

        Raises:
            ConfigError: The arguments or the variables are bad, or contradict each other.
            StartupError: The ranks could not form a job.

        Example:
            >>> DistributedRuntime().start().is_running
            True
        """
        self._life.start()
        return self

    def shutdown(self) -> None:
        """Run the shutdown hooks and undo `start`. Collective, unless the run has failed.

        It does nothing if the runtime is not running. Called from a `finally` or `except` block, it
        makes that exception the run's `error`. If an `except` does not raise it again, the run
        fails only if another rank waits for this one.

        Raises:
            PeerError: Another rank failed, and no earlier call has raised that error.

        Example:
            >>> manager.shutdown()
            >>> manager.is_running
            False
        """
        self._life.shutdown()

    def __enter__(self) -> Self:
        self._life.enter_block()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._life.exit_block(error)

    @classmethod
    def reset(cls) -> None:
        """Shut down, and forget the config and the hooks. Collective, as `shutdown` is.

        The object stays the same. This is for tests, each of which needs a runtime as new.

        Raises:
            PeerError: Another rank failed, and no earlier call has raised that error.

        Example:
            >>> DistributedRuntime.reset()
            >>> DistributedRuntime() is manager
            True
        """
        DistributedRuntime()._life.reset()

    @property
    def error(self) -> BaseException | None:
        """The exception that is ending, or has ended, the latest run; else None. Not collective.

        Example:
            >>> manager.error is None
            True
        """
        return self._life.error

    def on_init(self, fn: _Hook) -> _Hook:
        """Register a function to call at each start, once collectives work. Not collective.

        If the runtime is running, it is called now too. Hooks run in the order of registering.

        Args:
            fn: Called as `fn(manager)`.

        Returns:
            `fn`, so that this serves as a decorator.

        Example:
            >>> @manager.on_init
            ... def greet(manager):
            ...     print("running:", manager.is_running)
            running: True
        """
        self._life.add_hook(fn, at_init=True)
        return fn

    def on_shutdown(self, fn: _Hook) -> _Hook:
        """Register a function to call at each shutdown, the latest first. Not collective.

        After a failure, `manager.error` holds it and collectives raise `PeerError`.

        Args:
            fn: Called as `fn(manager)`.

        Returns:
            `fn`, so that this serves as a decorator.

        Example:
            >>> @manager.on_shutdown
            ... def report(manager):
            ...     print("failed" if manager.error else "finished")
            >>> manager.shutdown()
            finished
        """
        self._life.add_hook(fn, at_init=False)
        return fn

    def remove_hook(self, fn: Hook) -> None:
        """Undo every `on_init` and `on_shutdown` of a function. Not collective.

        Args:
            fn: The hook. One that is not registered is ignored.

        Example:
            >>> manager.remove_hook(manager.on_shutdown(print))
            >>> manager.shutdown()
        """
        self._life.remove_hook(fn)

    # Identity

    @property
    def config(self) -> RuntimeConfig:
        """The settings that you gave, by argument or variable. Not collective.

        Values that the runtime worked out, such as the rank, are not stored here.

        Example:
            >>> manager.config.timeout.total_seconds()
            120.0
        """
        return self._state.config

    @property
    def rank(self) -> int:
        """This process's number in the job, from 0. Not collective.

        Example:
            >>> 0 <= manager.rank < manager.world_size
            True
        """
        return self._state.topology.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job. Not collective.

        Example:
            >>> manager.all_reduce(1) == manager.world_size
            True
        """
        return self._state.topology.world_size

    @property
    def local_rank(self) -> int:
        """This rank's number on its host, from 0. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> 0 <= manager.local_rank < manager.local_world_size
            True
        """
        return self._known("local_rank", self._state.topology.local_rank)

    @property
    def local_world_size(self) -> int:
        """The number of ranks on this host. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> manager.local_group.all_reduce(1) == manager.local_world_size
            True
        """
        return self._known("local_world_size", self._state.topology.local_world_size)

    @property
    def node_rank(self) -> int:
        """This host's number in the job, from 0. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> 0 <= manager.node_rank < manager.num_nodes
            True
        """
        return self._known("node_rank", self._state.topology.node_rank)

    @property
    def num_nodes(self) -> int:
        """The number of hosts in the job. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> manager.all_reduce(int(manager.is_local_main)) == manager.num_nodes
            True
        """
        return self._known("num_nodes", self._state.topology.num_nodes)

    @property
    def backend(self) -> str:
        """torch's backend, by default "nccl" on CUDA and "gloo" on a CPU. Not collective.

        Example:
            >>> manager.backend in ("gloo", "nccl")
            True
        """
        return self._state.topology.backend

    @property
    def device(self) -> torch.device:
        """The device on which this rank computes. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> torch.ones(2, device=manager.device).device == manager.device
            True
        """
        return self._known("device", self._state.topology.device)

    @property
    def collective_device(self) -> torch.device:
        """Where a tensor must be for raw torch.distributed calls on `backend`. Not collective.

        The runtime's own collectives take tensors on any device.

        Example:
            >>> count = torch.ones(1, device=manager.collective_device)
            >>> torch.distributed.all_reduce(count, group=manager.process_group)
        """
        if isinstance(self._state, Session):
            return self._state.collective_device
        return collective_device(self.backend, self.device)

    @property
    def launcher(self) -> str:
        """What started this process, such as "torchrun" or "slurm"; else "none". Not collective.

        Example:
            >>> under_slurm = manager.launcher == "slurm"
        """
        return self._state.topology.launcher

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0. Not collective.

        Example:
            >>> manager.all_reduce(int(manager.is_main))
            1
        """
        return self._state.topology.rank == 0

    @property
    def is_local_main(self) -> bool:
        """Whether this is the first rank of its host. Not collective.

        Raises:
            NotStartedError: The launcher does not give it, and the runtime is not running.

        Example:
            >>> manager.local_group.all_reduce(int(manager.is_local_main))
            1
        """
        topology = self._state.topology
        if topology.nodes is None or topology.node_rank is None:
            return self.local_rank == 0
        return topology.nodes[topology.node_rank][0] == topology.rank

    @property
    def is_distributed(self) -> bool:
        """Whether the job has more than one rank. Not collective.

        Example:
            >>> manager.is_distributed == (manager.world_size > 1)
            True
        """
        return self._state.topology.world_size > 1

    @property
    def is_running(self) -> bool:
        """Whether this process has started the runtime, and not yet shut it down. Not collective.

        Example:
            >>> with DistributedRuntime() as manager:
            ...     manager.is_running
            True
        """
        return isinstance(self._state, Session)

    @property
    def owns_process_group(self) -> bool:
        """Whether the runtime made the default process group, and will destroy it. Not collective.

        Example:
            >>> group = manager.process_group
            >>> manager.owns_process_group
            True
        """
        return self._life.default_group.is_ours

    @property
    def sources(self) -> dict[str, str]:
        """The argument or variable that each part of the identity came from. Not collective.

        Example:
            >>> sorted(manager.sources)
            ['backend', 'device', 'local_rank', 'rank', 'world_size']
        """
        return dict(self._state.topology.sources)

    def describe(self) -> str:
        """Describe the identity, with the variable behind each value. Not collective.

        Returns:
            Several lines of text, for a log or a bug report.

        Example:
            >>> manager.print(manager.describe(), file=sys.stderr)
        """
        return describe(self, self._state)

    def _known(self, name: str, value: _T | None) -> _T:
        if value is None:
            raise NotStartedError(
                f"{name} is not known yet on rank {self.rank}: the launcher does not give it, so "
                "it is found at start. Read it after start(), or inside the `with` block."
            )
        return value

    # Groups

    @property
    def process_group(self) -> dist.ProcessGroup:
        """torch's default process group, for raw torch.distributed calls. Not collective.

        With one rank, it is made when first asked for.

        Raises:
            NotStartedError: There are several ranks, and they have no group yet.

        Example:
            >>> manager.process_group.size() == manager.world_size
            True
        """
        if not self.is_running and dist.group.WORLD is not None:
            self._life.require_rank_process()
            return dist.group.WORLD
        return self._state.groups.process_group()

    @property
    def local_group(self) -> Group:
        """The group of the ranks of this host. Not collective.

        Raises:
            NotStartedError: There are several ranks, and the runtime is not running.

        Example:
            >>> manager.rank in manager.local_group.all_gather(manager.rank)
            True
        """
        return self._state.groups.local

    def new_group(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """Make a group of some ranks. Collective, over the ranks outside it too.

        Args:
            ranks: The members, by their ranks in the job. The group orders them, and warns if
                that changes their order.
            name: A name by which `group` finds it later, and errors call it.

        Returns:
            The group, or None on a rank outside it.

        Raises:
            MismatchError: The ranks pass different arguments.
            ValueError: A rank is repeated or not in the job, or the name is taken.

        Example:
            >>> first = manager.new_group([0], name="first")
            >>> (first is not None) == manager.is_main
            True
        """
        groups = self._state.groups
        return groups.comm.run("new_group", groups.new_group, ranks, name)

    def group(self, which: str | dist.ProcessGroup) -> Group | None:
        """Find a group that exists already. Not collective.

        Args:
            which: A name given to `new_group`, a dimension of `device_mesh`, or a `ProcessGroup`.

        Returns:
            The group, or None on a rank outside a named one.

        Raises:
            ConfigError: No group has that name.

        Example:
            >>> mesh = manager.device_mesh(dp=-1, tp=1)
            >>> manager.group("tp").all_reduce(1)
            1
        """
        return self._state.groups.find(which)

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """Arrange all ranks in a mesh, whose dimensions `group` then finds by name. Collective.

        Args:
            **sizes: The size of each dimension, the outermost first. One may be -1, for the rest.

        Returns:
            torch's `DeviceMesh`.

        Raises:
            ConfigError: The sizes do not multiply to the number of ranks.
            MismatchError: The ranks pass different sizes.

        Example:
            >>> manager.device_mesh(dp=-1, tp=1).shape == (manager.world_size, 1)
            True
        """
        groups = self._state.groups
        return groups.comm.run("device_mesh", groups.device_mesh, sizes, True)

    def _member_of(self, group: _GroupLike) -> Group:
        groups = self._state.groups
        found = groups.world if group is None else groups.find(group)
        if found is None:
            raise ConfigError(
                f"rank {self.rank} is not in group {group!r}: only members call this", [self.rank]
            )
        return found

    # Modules

    def empty_parameters(self) -> contextlib.AbstractContextManager[None]:
        """Build modules whose parameters are on meta, and so take no memory. Not collective.

        Buffers are made for real, since files do not hold them all, and ties are kept. Fill the
        module with `weights=` of `wrap_fsdp` or `place_module`.

        Returns:
            A context manager.

        Example:
            >>> with manager.empty_parameters():
            ...     norm = torch.nn.BatchNorm1d(2)
            >>> norm.weight.is_meta, norm.running_var.is_meta
            (True, False)
        """
        return empty.empty_parameters()

    def _filling(self, src: int, init: Any, weights: str | os.PathLike[str] | None) -> Filling:
        if weights is None:
            return Filling(src, init, None)
        from runtime_manager.pretrained import StoredWeights

        patience = self.config.timeout.total_seconds() / 2
        return Filling(src, init, functools.partial(StoredWeights, weights, patience))

    def place_module(
        self,
        module: _Module,
        *,
        dtype: torch.dtype | None = None,
        cast_buffers: bool | None = None,
        device: _DeviceLike = None,
        src: int = 0,
        init: Callable[[_Module], object] | None = None,
        weights: str | os.PathLike[str] | None = None,
        name: str | None = None,
        group: _GroupLike = None,
    ) -> _Module:
        """Move and cast a module, and fill it from `weights` or `src`. Collective.

        It is filled from `src` if any rank's is on meta, so only one needs to load it. Filling
        copies training modes, `requires_grad` and extra state too. Ties, attributes and parameter
        identity are kept, so an earlier optimizer still works. Tensors in plain attributes are
        filled too, but modules in plain lists are not.

        Args:
            module: The module, which is changed in place.
            dtype: The type to cast floating-point tensors to. Complex ones stay complex.
            cast_buffers: Whether `dtype` applies to buffers. By default it does to those in the
                state dict, and not to others, such as rotary frequencies.
            device: Where to put it, by default this rank's device.
            src: The rank, within the group, whose weights the others get.
            init: Called as `init(module)` on rank `src` to make the weights, if the module is on
                meta there too. It runs on the CPU while the others wait under `timeout`, and must
                fill every tensor that `weights` lacks. The others stay on meta meanwhile.
            weights: A safetensors file, a directory of them as Hugging Face writes it, or a
                checkpoint that holds one module. Each rank reads its own part, and what is not
                stored is `src`'s.
            name: What errors call the module.
            group: The ranks that take part, by default all.

        Returns:
            The same module.

        Raises:
            PlacementError: The ranks cannot be given the same weights, or `weights` is missing,
                damaged or of another model.

        Example:
            >>> with torch.device("cpu" if manager.is_main else "meta"):
            ...     model = torch.nn.Linear(2, 1)
            >>> manager.place_module(model).weight.device == manager.device
            True
        """
        return placement.place_module(
            self._member_of(group),
            module,
            dtype=dtype,
            cast_buffers=cast_buffers,
            device=device,
            filling=self._filling(src, init, weights),
            name=name,
        )

    def broadcast_parameters(
        self,
        target: nn.Module | Tensor | Iterable[Tensor],
        *,
        src: int = 0,
        group: _GroupLike = None,
        key: object = None,
    ) -> None:
        """Overwrite a module's parameters and buffers, or any tensors, with `src`'s. Collective.

        A module also gets `src`'s training modes and extra state.

        Args:
            target: What to overwrite. All ranks of the group pass the same names and shapes.
            src: The rank, within the group, whose values the others get.
            group: The ranks that take part, by default all.
            key: A label that must agree across ranks, and appears in errors.

        Raises:
            MismatchError: The ranks' tensors differ in name, shape, dtype or ties.
            PlacementError: Some of a module's state cannot be copied.

        Example:
            >>> values = torch.full((2,), manager.rank)
            >>> manager.broadcast_parameters(values)
            >>> values
            tensor([0, 0])
        """
        placement.broadcast_parameters(self._member_of(group), target, src=src, key=key)

    def wrap_ddp(
        self, module: nn.Module, *, group: _GroupLike = None, **kwargs: Any
    ) -> DistributedDataParallel:
        """Wrap a module in torch's `DistributedDataParallel`, with one rank too. Collective.

        All ranks get the first one's weights, training modes and extra state.

        Args:
            module: A module that is on its device already, as after `place_module`.
            group: The ranks that average their gradients, by default all.
            **kwargs: For `DistributedDataParallel`.

        Returns:
            The wrapper. Call it, and not the module, or the gradients are never averaged.

        Raises:
            PlacementError: The ranks' modules differ, or hold a tensor that DDP cannot send.

        Example:
            >>> model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
            >>> model(torch.ones(2, device=manager.device)).sum().backward()
        """
        if group is None:
            group = kwargs.pop("process_group", None)
        if group is None and getattr(kwargs.get("device_mesh"), "ndim", None) == 1:
            group = kwargs["device_mesh"].get_group()
        wrapped = ddp.wrap_ddp(self._member_of(group), module, self._is_mixed, kwargs)
        self._state.groups.communicators.observer.watch_model(wrapped, [wrapped.process_group])
        return wrapped

    def wrap_fsdp(
        self,
        module: _Module,
        *,
        blocks: fsdp.Blocks = (),
        mesh: DeviceMesh | None = None,
        src: int = 0,
        init: Callable[[_Module], object] | None = None,
        weights: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> _Module:
        """Apply torch's `fully_shard` to each of `blocks`, and then to the module. Collective.

        All ranks get their shards of `src`'s weights, with its training modes and extra state, so
        the others may build the module on meta. Make the optimizer afterwards. If the module has a
        `generate`, that becomes a collective in which each rank has its own prompts.

        Args:
            module: The module, which is changed in place.
            blocks: The classes of the submodules to shard one by one, or their names.
            mesh: The ranks to shard over, by default all. After tensor parallelism, the
                data-parallel ones.
            src: The rank, within `mesh`, whose weights the others get.
            init: Called as `init(module)` on rank `src` to make the weights, if the module is on
                meta there too. It runs on the CPU while the others wait under `timeout`, and must
                fill every tensor that `weights` lacks. The others stay on meta meanwhile.
            weights: A safetensors file, a directory of them as Hugging Face writes it, or a
                checkpoint that holds one module. Each rank reads its own part, and what is not
                stored is `src`'s.
            **kwargs: For `fully_shard`.

        Returns:
            The same module.

        Raises:
            PlacementError: The ranks' modules differ or hold what FSDP cannot shard, or `weights`
                is missing, damaged or of another model.
            ValueError: No submodule matches `blocks`.

        Example:
            >>> layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
            >>> model = manager.wrap_fsdp(layers, blocks=[torch.nn.Linear])
            >>> optimizer = torch.optim.AdamW(model.parameters())
        """
        groups = self._state.groups
        call = Lockstep(groups.world if mesh is None else groups.of_mesh(mesh), "wrap_fsdp")
        of_all = functools.partial(
            groups.comm.run, "wrap_fsdp", groups.device_mesh, {"fsdp": -1}, False
        )
        arguments = blocks, self._filling(src, init, weights), self._is_mixed, kwargs
        mesh = fsdp.wrap_fsdp(call, groups, module, mesh, of_all, *arguments)
        groups.communicators.observer.watch_model(module, mesh.get_all_groups())
        return module

    def unwrap(self, module: nn.Module) -> nn.Module:
        """Remove the DDP and `torch.compile` wrappers around a module. Not collective.

        The wrappers of its submodules stay. For a state dict without any, use `full_state_dict`.

        Args:
            module: A module, wrapped or not.

        Returns:
            The module inside.

        Example:
            >>> model = manager.place_module(torch.nn.Linear(2, 1))
            >>> manager.unwrap(manager.wrap_ddp(model)) is model
            True
        """
        return wrappers.unwrap(module)

    # Data

    def data_loader(
        self,
        dataset: Any,
        global_batch_size: int | None = None,
        *,
        micro_batch_size: int | None = None,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        batches_per_step: int | None = None,
        check_dataset: bool = True,
        group: _GroupLike = None,
        **kwargs: Any,
    ) -> data.DistributedLoader:
        """Make a loader that gives each rank its share of each global batch. Collective.

        Every sample comes once in an epoch, all ranks take the same number of steps, and the order
        does not depend on the number of ranks. Ranks may get different numbers of samples, so
        weight each rank's loss by its number.

        Args:
            dataset: The whole dataset, on every rank. It has a length and an index, or else is a
                stream: `Shards` or an `IterableDataset`. A stream needs `micro_batch_size`.
            global_batch_size: The samples in a step, over all ranks together.
            micro_batch_size: With it, a step is cut into batches of at most this size, and each
                rank gets a list of them for `accumulate`, which may be empty. Without it a step is
                one batch and never empty, so a last batch with fewer samples than ranks joins the
                one before it.
            shuffle: Whether each epoch has a new random order.
            seed: The seed of that order and of a sampler's draws. It enters what batches draw too.
                By default it is the one that all ranks last gave `seed_everything`, or else the
                config's, or else 0.
            drop_last: Whether to leave out a last batch that is not full.
            sampler: In place of `shuffle`, what one process would use, over the whole dataset.
            batch_sampler: The same, for one that gives micro-batches of any size.
            batches_per_step: How many of those make a step, over all ranks together. It takes the
                place of `global_batch_size` and `micro_batch_size`.
            check_dataset: Whether to read a few samples, and compare them with the other ranks' and
                at a resume with the saved run's.
            group: The ranks that share the data, by default all. Under model parallelism, pass the
                data-parallel ones.
            **kwargs: For torch's `DataLoader`, such as `collate_fn` and `num_workers`.

        Returns:
            The loader. Each `for` over it is the next epoch.

        Raises:
            MismatchError: The ranks differ in length, seed or sizes, or in their samples.
            TypeError: The dataset is neither kind, or `kwargs` has `batch_size` or `generator`.
            ValueError: A rank would get an empty batch, the sampler is a `DistributedSampler` of
                several replicas, a stream has a sampler or `drop_last`, or `kwargs` has
                `in_order=False`.

        Example:
            >>> loader = manager.data_loader(range(10), 4, shuffle=True)
            >>> sorted(torch.cat([manager.all_gather(batch) for batch in loader]).tolist())
            [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
        """
        return data.data_loader(
            self._member_of(group),
            dataset,
            global_batch_size,
            micro_batch_size=micro_batch_size,
            shuffle=shuffle,
            seed=seed,
            configured_seed=self.config.seed,
            drop_last=drop_last,
            sampler=sampler,
            batch_sampler=batch_sampler,
            batches_per_step=batches_per_step,
            check_dataset=check_dataset,
            options=kwargs,
        )

    def to_device(self, batch: _T, *, non_blocking: bool = False) -> _T:
        """Move the tensors in any nesting, dataclasses included, to `device`. Not collective.

        Args:
            batch: It is not changed, and its containers come back as the same types.
            non_blocking: Whether to return before copies to an accelerator have finished. Do not
                write to pinned memory of the batch's until they have.

        Returns:
            A batch like the given one.

        Raises:
            TypeError: The batch holds itself, or is nested too deeply.

        Example:
            >>> batch = manager.to_device({"x": torch.ones(2), "name": "a"})
            >>> batch["x"].device == manager.device
            True
        """
        moved: _T = batches.to_device(batch, self.device, non_blocking)
        return moved

    def seed_everything(
        self, seed: int, *, per_rank: bool = False, group: _GroupLike = None
    ) -> None:
        """Seed Python, NumPy and torch, on every device. Not collective.

        It seeds the streams outside any batch, and ends a batch that is open. The order and the
        draws of loaders that are made afterwards follow it.

        Args:
            seed: A number from 0 to 2**32 - 1.
            per_rank: Whether each rank gets a stream of its own. Rank 0 draws the same numbers
                either way.
            group: With `per_rank`, the stream follows the rank within this group. Pass the
                data-parallel ranks, so that tensor-parallel peers share one.

        Raises:
            ConfigError: The seed is not such a number.

        Example:
            >>> manager.seed_everything(7, per_rank=True)
            >>> len(set(manager.all_gather(torch.rand(1).item()))) == manager.world_size
            True
        """
        rank = self.rank if group is None else self._member_of(group).rank
        streams.seed_everything(seed, rank if per_rank else 0)

    # Gradients

    @eager_only
    def accumulate(
        self,
        model: nn.Module,
        batches: Iterable[_T],
        *,
        weight: Callable[[_T], float | Tensor] | Literal["samples"],
        group: _GroupLike = None,
    ) -> Iterator[tuple[_T, float]]:
        """Go through this rank's micro-batches for one optimizer step. Collective.

        Backpropagate `scale` times each batch's mean loss, and the gradients are those of the
        weighted mean over all ranks' batches in one process. Ranks may bring different numbers of
        batches, or none. A rank with fewer than the others repeats a batch, with a scale of 0, and
        changes no buffer by it. DDP communicates only in the last iteration, and FSDP keeps its
        gradients sharded. Each iteration draws its own random numbers.

        Args:
            model: The model, as `wrap_ddp` or `wrap_fsdp` returned it, compiled or not.
            batches: This rank's micro-batches, such as a step of a loader with `micro_batch_size`.
            weight: Returns what a batch's loss averages over, such as its samples or its tokens, as
                a number or a 0-d tensor. Batches of weight 0 are left out. For a loader's step,
                "samples" counts its samples.
            group: The ranks that share the step, by default those over which the model averages
                its gradients.

        Returns:
            An iterator of `(batch, scale)`, which is equally long on all ranks. `scale` is the
            batch's weight, times the group's size, over the total weight.

        Raises:
            ValueError: The model averages over no ranks, the loader cut the step over other ranks,
                a weight is negative or not finite, `weight=len` does not count a loader's
                samples, or `weight="samples"` has no loader's step.

        Example:
            >>> model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
            >>> for step in manager.data_loader(torch.ones(5, 2), 5, micro_batch_size=2):
            ...     for batch, scale in manager.accumulate(model, step, weight="samples"):
            ...         (model(manager.to_device(batch)).mean() * scale).backward()
            >>> round(manager.unwrap(model).bias.grad.item(), 5)
            1.0
        """
        chosen = None if group is None else self._member_of(group)
        return gradients.accumulate(self._state.groups, chosen, model, batches, weight)

    def no_sync(
        self, model: nn.Module, enabled: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Hold back the communication of gradients for a block. Not collective.

        It serves DDP and FSDP, compiled or not. Put forward and backward inside. The first backward
        after the block communicates all that has accumulated. Until then, FSDP holds whole
        gradients on every rank. All ranks must make the same choice.

        Args:
            model: The wrapped model. For a plain module the block does nothing.
            enabled: With `False` the block does nothing, which suits the last micro-batch.

        Returns:
            A context manager.

        Example:
            >>> model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
            >>> for last in (False, True):
            ...     with manager.no_sync(model, enabled=not last):
            ...         model(torch.ones(2, device=manager.device)).sum().backward()
            >>> manager.unwrap(model).bias.grad.item()
            2.0
        """
        return gradients.no_sync(model, enabled)

    @eager_only
    def clip_grad_norm_(
        self, target: nn.Module | Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0
    ) -> Tensor:
        """Scale gradients in place, so that their norm over the whole model is at most `max_norm`.

        Collective over the ranks that parameters are sharded over, and over those that each have
        parameters which the wrapper ignores. It does not span the stages of a pipeline.

        Args:
            target: A module or parameters, which may be plain, sharded or on several meshes.
            max_norm: The largest norm.
            norm_type: The norm's order, above 0. It may be `inf`.

        Returns:
            The norm before clipping, as a plain 0-d tensor of at least single precision.

        Example:
            >>> weight = torch.nn.Parameter(torch.zeros(2))
            >>> weight.grad = torch.tensor([3.0, 4.0])
            >>> manager.clip_grad_norm_(weight, 1.0), weight.grad
            (tensor(5.), tensor([0.6000, 0.8000]))
        """
        return gradients.clip_grad_norm_(self._state.groups, target, max_norm, norm_type)

    # Checkpoints

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int | None = None,
        blocking: bool = True,
    ) -> Path | str:
        """Write a new numbered checkpoint inside the directory `path`. Collective.

        The checkpoint is whole or is passed over, whichever rank is killed at whatever moment. Each
        rank writes its own shards, and state that is not sharded is saved as rank 0 holds it. If
        that differs between ranks, a warning is logged. Every rank's random state is saved too.

        Args:
            path: A directory that all ranks see, or a URL such as `s3://bucket/run`. It is made if
                need be.
            state: Modules, optimizers, anything with `state_dict` and `load_state_dict`, and plain
                picklable values, by name.
            per_rank: A second such dict, for what differs by rank, such as a stream's position.
            keep: How many of the newest checkpoints to keep, by default all. The others are
                deleted once the new one is whole, but for the newest whose parameters are finite
                and equal on all ranks, and any that a link in `path` points to.
            blocking: If false, it returns once the state has been copied, and the checkpoint is
                written in the background. The next save or load, `wait_for_checkpoint` and the
                shutdown wait for that, and raise its error.

        Returns:
            The new checkpoint's directory, which is a string if `path` is a URL.

        Raises:
            CheckpointError: The storage is full or fails, the ranks do not share `path`, another
                job has saved there since this one, or a value cannot be saved. Older checkpoints
                stay whole.
            MismatchError: The ranks' `state` has different keys.

        Example:
            >>> model = torch.nn.Linear(2, 1)
            >>> manager.broadcast_parameters(model)
            >>> manager.save_checkpoint("run", {"model": model, "step": 7}, keep=2).name
            'checkpoint_00000001'
        """
        groups = self._state.groups
        return self._life.checkpointer.save(groups, path, state, per_rank, keep, blocking)

    def wait_for_checkpoint(self) -> Path | str | None:
        """Wait until the checkpoint that is being saved in the background is whole. Collective.

        It becomes whole without this call too. Make it before you copy or link the checkpoint.

        Returns:
            That checkpoint's directory, or None if no save was under way.

        Raises:
            CheckpointError: The save failed. Older checkpoints stay whole.

        Example:
            >>> path = manager.save_checkpoint("run", {"step": 7}, blocking=False)
            >>> manager.wait_for_checkpoint() == path, manager.wait_for_checkpoint()
            (True, None)
        """
        groups = self._state.groups
        return self._life.checkpointer.wait(groups)

    def load_checkpoint(
        self,
        path: str | os.PathLike[str],
        state: MutableMapping[str, Any],
        *,
        per_rank: MutableMapping[str, Any] | None = None,
        missing_ok: bool = False,
        random_state: bool | None = None,
        strict: bool = True,
        weights_only: bool = True,
    ) -> Path | str | None:
        """Load a checkpoint that any number of ranks has saved, with any wrappers. Collective.

        All that it reads is verified against a checksum.

        Args:
            path: A directory of checkpoints, for its newest, or one checkpoint. It may be a URL.
            state: What to load, which may be only some of what was saved. Objects, generators and
                tensors that fit are filled in place, and other values are replaced in this dict.
            per_rank: The same, for what was saved in `per_rank`. It needs the same number of ranks.
            missing_ok: Whether to return None if there is nothing that looks like a checkpoint.
            random_state: Whether to restore each rank's random state. By default it does, unless
                `state` has only modules and tensors. On another number of ranks, a stream that the
                ranks did not share is seeded from its present state and the checkpoint.
            strict: If false, a module gets the tensors whose names and shapes fit, and a warning
                lists the rest.
            weights_only: If false, any pickled value is loaded, which may run any code. By default
                the load builds only standard values, and objects of the classes that `state` holds.

        Returns:
            The checkpoint's directory, which is a string if `path` is a URL; or None.

        Raises:
            CheckpointError: There is no checkpoint, the newest is damaged or has a newer format, a
                key or shape does not fit, or a value is refused. Unless the message says
                otherwise, nothing was changed.
            MismatchError: The ranks' `state` has different keys.

        Example:
            >>> saved = manager.save_checkpoint("run", {"step": 7})
            >>> state = {"step": 0}
            >>> manager.load_checkpoint("run", state) == saved, state
            (True, {'step': 7})
        """
        from runtime_manager.checkpoint import LoadOptions

        restores = None if random_state is None else bool(random_state)
        options = LoadOptions(bool(missing_ok), restores, bool(strict), bool(weights_only))
        groups = self._state.groups
        return self._life.checkpointer.load(groups, path, state, per_rank, options)

    def full_state_dict(self, model: nn.Module) -> dict[str, Any] | None:
        """Give the main rank a copy of a model's whole state, on the CPU. Collective.

        Args:
            model: A plain, DDP, FSDP, tensor-parallel or compiled model.

        Returns:
            On the main rank, a state dict that is ready for `torch.save` or
            `save_pretrained(state_dict=...)`. Its keys have no prefix such as `module.`, and tied
            weights stay tied. Elsewhere None.

        Raises:
            MismatchError: The ranks' models have different keys or shapes, or different
                weights, as after a fault in training or where the wrapper ignores some.
            DistributedRuntimeError: A rank has left a step half done.

        Example:
            >>> weights = manager.full_state_dict(manager.wrap_fsdp(torch.nn.Linear(2, 4)))
            >>> if manager.is_main:
            ...     torch.save(weights, "weights.pt")
        """
        from runtime_manager import checkpoint

        return checkpoint.full_state_dict(self._state.groups.world, model)

    def export_safetensors(
        self,
        path: str | os.PathLike[str],
        model: nn.Module,
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
    ) -> Path:
        """Write a model's weights as `from_pretrained` reads them, a file at a time. Collective.

        A model of transformers gets its configs too, and of a PEFT model only the adapter is
        written. An earlier export there is replaced once the new one is whole, and other files
        stay. It needs the extra `safetensors`.

        Args:
            path: A directory on the main rank's disk.
            model: A plain, DDP, FSDP, tensor-parallel or compiled model.
            dtype: The type to cast floating-point tensors to.
            max_shard_size: The most bytes in one file, unless a single tensor has more. The main
                rank holds so much at a time. With several files there is also an index.

        Returns:
            The directory.

        Raises:
            CheckpointError: It cannot be written, or the state has more than plain tensors.
            MismatchError: As for `full_state_dict`.

        Example:
            >>> model = manager.wrap_fsdp(torch.nn.Linear(2, 4))
            >>> folder = manager.export_safetensors("exported", model)
            >>> copy = manager.place_module(torch.nn.Linear(2, 4), weights=folder)
        """
        from runtime_manager import pretrained

        world = self._state.groups.world
        return pretrained.export_safetensors(world, path, model, dtype, max_shard_size)

    # Mistakes that raise nothing

    @eager_only
    def check_replicas(
        self, *targets: object, buffers: bool = False, group: _GroupLike = None
    ) -> None:
        """Check that ranks hold the same modules, optimizers and values, bit for bit. Collective.

        Only hashes are exchanged. A sharded tensor is compared among the ranks that hold the same
        shard. A module's training modes count, and so do an optimizer's settings, such as `lr`.

        Args:
            *targets: Modules, optimizers, other objects with a `state_dict`, and values.
            buffers: Whether to compare modules' buffers. BatchNorm's differ in a healthy run.
            group: The ranks to compare, by default all.

        Raises:
            MismatchError: Something differs. It names the first differences, and its `ranks` are
                those that differ from the majority or, in a tie, from the lowest rank.

        Example:
            >>> model = manager.wrap_ddp(manager.place_module(torch.nn.Linear(2, 1)))
            >>> manager.check_replicas(model, torch.optim.SGD(model.parameters(), lr=0.1))
        """
        diagnostics.check_replicas(self._member_of(group), targets, buffers)

    @eager_only
    def check_finite(self, *targets: object, group: _GroupLike = None) -> None:
        """Check that no rank has a NaN or an infinity. Collective.

        Check the loss before backward, to find the rank on which a NaN begins. After that,
        averaging has spread it to all.

        Args:
            *targets: Values, modules and optimizers (their state). Parameters count with their
                gradients. A module's buffers may be infinite, as masks are, but for running
                statistics.
            group: The ranks that take part, by default all.

        Raises:
            NonFiniteError: A rank has one. It names the tensor or number, and those ranks.

        Example:
            >>> try:
            ...     manager.check_finite({"loss": torch.tensor(0.0) / manager.rank})
            ... except FloatingPointError as error:
            ...     error.ranks
            (0,)
        """
        diagnostics.check_finite(self._member_of(group), targets)

    @eager_only
    def straggler_report(self, *, group: _GroupLike = None) -> diagnostics.StragglerReport:
        """Tell how long each rank has waited for others, and for whom. Collective.

        It covers the time since its last call for this group, or since start, and needs no change
        to the loop. Waits in DDP's, FSDP's and torch's own collectives count too.

        Args:
            group: The ranks to compare, by default all.

        Returns:
            The same report on all ranks. Print it for a table.

        Example:
            >>> if slow_ranks := manager.straggler_report().slow_ranks:
            ...     manager.print("waiting for", slow_ranks, file=sys.stderr)
        """
        sampler = self._state.groups.communicators.observer.sampler
        return diagnostics.straggler_report(self._member_of(group), sampler)

    @eager_only
    def breakpoint(self, rank: int = 0, *, group: _GroupLike = None) -> None:
        """Open Python's debugger on one rank, in the caller's frame. Collective.

        The others wait, with no timeout, until you continue or step. The rank needs a terminal,
        which `python`, torchrun and `launch` pass on.

        Args:
            rank: The rank, within the group, to debug.
            group: The ranks that call this, by default all.

        Raises:
            ConfigError: That rank has no terminal. All ranks raise it, and can go on.
            PeerError: The debugger was quit. Its own rank raises `BdbQuit`.

        Example:
            >>> if manager.sync_any(torch.tensor(1.0).isnan()):
            ...     manager.breakpoint(rank=0)
        """
        from runtime_manager.diagnostics.debugger import break_at  # Importing pdb takes 20 ms.

        caller = cast(FrameType, cast(FrameType, inspect.currentframe()).f_back)
        without = self._state.groups.communicators.without
        break_at(communicator_of(self._member_of(group)), rank, caller, without)

    # The main rank

    def print(self, *args: object, **kwargs: Any) -> None:
        """Print on the main rank only. Not collective.

        It flushes, since a launcher's pipe would hold the text back.

        Args:
            *args: For `print`. All ranks evaluate them, so they may hold a collective.
            **kwargs: For `print`.

        Example:
            >>> manager.print("loss", manager.all_reduce(0.5, "mean"), file=sys.stderr)
        """
        if self.is_main:
            builtins.print(*args, **{"flush": True, **kwargs})

    def main_only(self, fn: Callable[_P, _T]) -> Callable[_P, _T | None]:
        """Decorate a function to run on the main rank only. Not collective.

        The others do not wait for it. For that, use `run_on_main`.

        Args:
            fn: A function that makes no collective call.

        Returns:
            A function that calls `fn` on the main rank, and returns None elsewhere.

        Example:
            >>> manager.main_only(len)("abc") == (3 if manager.is_main else None)
            True
        """

        @functools.wraps(fn)
        def on_main(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            return fn(*args, **kwargs) if self.is_main else None

        return on_main

    @contextlib.contextmanager
    def main_first(self, local: bool = False) -> Iterator[None]:
        """Run a block on the main rank, and then on the others. Collective.

        The others wait for as long as the main rank lives, so this suits a long download. Inside
        the block, a nested use just runs.

        Args:
            local: Whether the first rank of each host goes first, as for a disk on each.

        Returns:
            A context manager.

        Raises:
            MismatchError: The block makes a collective call that needs a rank which is not in it.
            PeerError: The main rank raised in the block.

        Example:
            >>> with manager.main_first():
            ...     if not (cache := Path("data.txt")).exists():
            ...         _ = cache.write_text("downloaded once")
            >>> cache.read_text()
            'downloaded once'
        """
        with main_rank.main_first(self._state.groups, local):
            yield

    def run_on_main(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run a function on the main rank, and give every rank its result. Collective.

        The others wait for as long as the main rank lives.

        Args:
            fn: A function that makes no collective call, and whose result can be pickled.
            *args: For `fn`.
            **kwargs: For `fn`.

        Returns:
            The result on the main rank, and a copy of it elsewhere.

        Raises:
            PeerError: `fn` raised. The main rank gets that exception itself.

        Example:
            >>> manager.run_on_main(lambda: manager.rank)
            0
        """
        return main_rank.run_on_main(self._state.groups, lambda: fn(*args, **kwargs))

    @contextlib.contextmanager
    def quiet_workers(self) -> Iterator[None]:
        """Drop log records below WARNING for a block, on all ranks but the main. Not collective.

        Returns:
            A context manager.

        Example:
            >>> with manager.quiet_workers():
            ...     logging.getLogger("data").info("Only the main rank logs this.")
        """
        with contextlib.nullcontext() if self.is_main else logs.warnings_only():
            yield

    @property
    def log_filter(self) -> logging.Filter:
        """A filter for a logging handler, whose format can then use `%(rank)s`. Not collective.

        Example:
            >>> handler = logging.StreamHandler()
            >>> handler.addFilter(manager.log_filter)
            >>> handler.setFormatter(logging.Formatter("[%(rank)s] %(message)s"))
        """
        return self._log_filter

    # Precision

    @property
    def _is_mixed(self) -> bool:
        return self.config.mixed_precision is not None

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Compute in the config's `mixed_precision`, outside a wrapped model. Not collective.

        Returns:
            `torch.autocast` for this rank's device. Without that setting, a context manager that
            does nothing.

        Example:
            >>> with manager.autocast():
            ...     torch.ones(2, 2).mm(torch.ones(2, 2)).dtype
            torch.float32
        """
        return mixed_precision.autocast(self.device, self._is_mixed)

    def pin_fp32(self) -> None:
        """Force full float32 precision in products and convolutions, for good. Not collective.

        Call it before CUDA starts, since it also sets `NVIDIA_TF32_OVERRIDE=0` where that is unset.
        It does not affect autocast.

        Example:
            >>> manager.pin_fp32()
            >>> manager.is_reduced_precision()
            False
        """
        precision.pin_fp32()

    def pinned_fp32(self) -> precision.Pin:
        """Force full float32 precision for a block or a decorated function. Not collective.

        Returns:
            A context manager that is a decorator too. It restores the settings afterwards. cuDNN's
            convolutions and RNNs then have their earlier precision, but may stop following later
            changes of `torch.backends.fp32_precision`, since torch cannot restore that link.

        Example:
            >>> with manager.pinned_fp32():
            ...     manager.is_reduced_precision()
            False
        """
        return precision.Pin()

    def is_reduced_precision(self, device: _DeviceLike = None) -> bool:
        """Measure whether float32 products lose precision, as they do with TF32. Not collective.

        Args:
            device: Where to measure, by default on this rank's device.

        Returns:
            Whether a 512×512 product is further than 1e-5 from the one in float64.

        Raises:
            ConfigError: This process has no such device.

        Example:
            >>> manager.is_reduced_precision("cpu")
            False
        """
        return precision.is_reduced_precision(self._device_or_own(device))

    def warn_if_reduced_precision(self, device: _DeviceLike = None) -> bool:
        """Give a `ReducedPrecisionWarning` if float32 products lose precision. Not collective.

        It measures once for each device, warns at most once in a process, and raises nothing if it
        cannot measure. So a library may call it freely.

        Args:
            device: Where to measure, by default on this rank's device.

        Returns:
            Whether precision was found to be reduced.

        Example:
            >>> manager.warn_if_reduced_precision("cpu")
            False
        """
        try:
            probed = self._device_or_own(device)
        except RuntimeError:  # There is no such device, or none yet.
            return False
        return precision.warn_if_reduced_precision(probed)

    def _device_or_own(self, device: _DeviceLike) -> torch.device:
        return self.device if device is None else require_device(device)

    # Preemption

    def request_stop(self) -> None:
        """Make `should_stop` true on all ranks, from its next call on. Not collective.

        It is safe in any thread or signal handler.

        Example:
            >>> if manager.is_main:
            ...     manager.request_stop()
            >>> manager.should_stop()
            True
        """
        self._life.stop.request()

    @eager_only
    def should_stop(self, *, key: object = None) -> bool:
        """Tell whether any rank has had one of `stop_signals`, or a `request_stop`. Collective.

        Call it once a step, so that all ranks save and stop at the same one.

        Args:
            key: A label that must agree across ranks, and appears in errors.

        Returns:
            The same answer on all ranks. Once true, it stays true until shutdown.

        Example:
            >>> manager.should_stop()
            False
        """
        comm = self._comm or self._idle_comm()
        return comm.run(
            "should_stop", any_equals, key, _SHOULD_STOP, self._life.stop.requested, True
        )

    def worker_init_fn(self, worker_id: int) -> None:
        """Keep `stop_signals` from ending a DataLoader's worker. Not collective.

        Workers that start during a run are protected already, so only earlier ones need this.

        Args:
            worker_id: What `DataLoader` passes.

        Example:
            >>> from torch.utils.data import DataLoader
            >>> loader = DataLoader(range(8), num_workers=1, worker_init_fn=manager.worker_init_fn)
        """
        if inherited := children.inherited():
            inherited.shield()
        else:
            children.shield_before_run(self.config.stop_signals)


# A file from `torch.save` of a model that holds the runtime may name this module for its class.
sys.modules[f"{__name__}.manager"] = sys.modules[__name__]
