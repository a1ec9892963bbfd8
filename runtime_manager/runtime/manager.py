"""The singleton, and the tools that a training script calls on it."""

from __future__ import annotations

import builtins
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from runtime_manager import precision, seeding
from runtime_manager.comm import Group, find_flag
from runtime_manager.compat.torch_api import eager_only
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError
from runtime_manager.lifecycle import children, main_rank
from runtime_manager.modules import batches, ddp, fsdp, placement
from runtime_manager.runtime import logs, settings
from runtime_manager.runtime.life_cycle import LifeCycle

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Module = TypeVar("_Module", bound=nn.Module)
_GroupLike = Group | dist.ProcessGroup | str | None
_DeviceLike = torch.device | str | int | None


class DistributedRuntime(LifeCycle):
    """This process's one runtime: make it once, query it anywhere, wrap a run in `with`.

    With no arguments it changes nothing. With a `RuntimeConfig`, a mapping or keyword fields it
    replaces the config, or, while running, checks them against the running one.
    """

    _instance: ClassVar[DistributedRuntime | None] = None
    _creation: ClassVar[threading.Lock] = threading.Lock()

    def __new__(
        cls, config: RuntimeConfig | Mapping[str, Any] | None = None, /, **fields: Any
    ) -> DistributedRuntime:
        if DistributedRuntime._instance is None:
            with DistributedRuntime._creation:
                if DistributedRuntime._instance is None:
                    instance = super().__new__(cls)
                    LifeCycle.__init__(instance)
                    instance._log_filter = logs.RankFilter(instance)
                    DistributedRuntime._instance = instance
        return DistributedRuntime._instance

    def __init__(
        self, config: RuntimeConfig | Mapping[str, Any] | None = None, /, **fields: Any
    ) -> None:
        self._log_filter: logs.RankFilter
        if config is None and not fields:
            return
        asked = settings.merge(config, fields)
        with self._lock:
            if self._topology is None:
                self._asked = asked
            else:
                settings.require_agreement(asked, self.config, self._topology)

    @classmethod
    def reset(cls) -> None:
        """Shut down, and forget the config and the hooks. The object stays the same."""
        runtime = DistributedRuntime()
        try:
            runtime.shutdown()
        finally:
            runtime._asked = RuntimeConfig.model_construct()
            runtime._init_hooks.clear()
            runtime._shutdown_hooks.clear()
            runtime._error, runtime._stop.requested = None, False

    def __reduce__(self) -> tuple[Any, ...]:
        return DistributedRuntime, ()

    def __repr__(self) -> str:
        try:
            who = f"rank={self.rank}, world_size={self.world_size}, backend={self.backend!r}"
        except ConfigError:
            who = "unresolved"
        return f"DistributedRuntime({who}, running={self.is_running})"

    # Groups

    @property
    def process_group(self) -> dist.ProcessGroup:
        """torch's default process group. With one rank, it is made when first asked for."""
        if self._session is None and dist.group.WORLD is not None:
            self._require_rank_process()
            return dist.group.WORLD
        return self._groups().process_group()

    @property
    def local_group(self) -> Group:
        """The ranks of this host."""
        return self._groups().local

    def new_group(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """Make a group of `ranks`. All ranks call it; those outside the group get None."""
        return self._groups().new_group(ranks, name)

    def group(self, which: str | dist.ProcessGroup) -> Group | None:
        """The group of that name, mesh dimension or ProcessGroup; None outside a named group."""
        return self._groups().find(which)

    def device_mesh(self, **sizes: int) -> DeviceMesh:
        """A mesh over all ranks, as in `device_mesh(dp=-1, tp=2)`. All ranks call it."""
        return self._groups().device_mesh(sizes)

    def _member_of(self, group: _GroupLike) -> Group:
        groups = self._groups()
        found = groups.world if group is None else groups.find(group)
        if found is None:
            raise ConfigError(
                f"rank {self.rank} is not in group {group!r}: only members call this", [self.rank]
            )
        return found

    # Modules and data

    def place_module(
        self,
        module: _Module,
        *,
        dtype: torch.dtype | None = None,
        device: _DeviceLike = None,
        src: int = 0,
        init: Callable[[_Module], object] | None = None,
        name: str | None = None,
        group: _GroupLike = None,
    ) -> _Module:
        """Move and cast `module`. If any rank has a meta tensor, fill every rank's from `src`.

        Ties and parameter identity are kept. `init(module)` fills a `src` that is itself on meta.
        """
        return placement.place_module(
            module,
            group=self._member_of(group),
            default_device=self.device,
            dtype=dtype,
            device=device,
            src=src,
            init=init,
            name=name,
        )

    def broadcast_parameters(
        self,
        target: nn.Module | Tensor | Iterable[Tensor],
        *,
        src: int = 0,
        group: _GroupLike = None,
    ) -> None:
        """Overwrite a module's parameters and buffers, a tensor, or several, with `src`'s."""
        placement.broadcast_parameters(target, group=self._member_of(group), src=src)

    def wrap_ddp(
        self, module: nn.Module, *, group: _GroupLike = None, **kwargs: Any
    ) -> DistributedDataParallel:
        """torch's DistributedDataParallel, with one rank too. `kwargs` go to it."""
        if group is None:
            group = kwargs.pop("process_group", None)
        return ddp.wrap_ddp(module, self._member_of(group), **kwargs)

    def wrap_fsdp(
        self,
        module: _Module,
        *,
        blocks: type[nn.Module] | Iterable[type[nn.Module]] = (),
        mesh: DeviceMesh | None = None,
        src: int = 0,
        init: Callable[[_Module], object] | None = None,
        **kwargs: Any,
    ) -> _Module:
        """Apply `fully_shard` to each of the `blocks`, then to `module`, with `src`'s weights.

        Make the optimizer afterwards.
        """
        groups = self._groups()
        if mesh is None:
            mesh = groups.device_mesh({"fsdp": -1}, named=False)
        return fsdp.wrap_fsdp(
            module,
            group=groups.of_mesh(mesh),
            mesh=mesh,
            device=self.device,
            blocks=blocks,
            src=src,
            init=init,
            **kwargs,
        )

    def unwrap(self, module: nn.Module) -> nn.Module:
        """The module inside any DDP and `torch.compile` wrappers."""
        return ddp.unwrap(module)

    def to_device(self, batch: _T) -> _T:
        """Move the tensors in any nesting, dataclasses included, to `device`."""
        moved: _T = batches.to_device(batch, self.device)
        return moved

    def seed_everything(self, seed: int, *, per_rank: bool = False) -> None:
        """Seed Python, NumPy and torch. With `per_rank`, no two ranks share a stream."""
        seeding.seed_everything(seed, self.rank if per_rank else 0)

    # The main rank

    def print(self, *args: object, **kwargs: Any) -> None:
        """`print`, on the main rank only. Flushes, since a launcher's pipe would hold it back."""
        if self.is_main:
            builtins.print(*args, **{"flush": True, **kwargs})

    def main_only(self, fn: Callable[_P, _T]) -> Callable[_P, _T | None]:
        """Decorate `fn` to run on the main rank, and to return None elsewhere."""

        @functools.wraps(fn)
        def on_main(*args: _P.args, **kwargs: _P.kwargs) -> _T | None:
            return fn(*args, **kwargs) if self.is_main else None

        return on_main

    @contextlib.contextmanager
    def main_first(self, local: bool = False) -> Iterator[None]:
        """Run the block on the main rank (of each host, if `local`), and then on the others."""
        with main_rank.main_first(self._groups(), local):
            yield

    def run_on_main(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `fn` on the main rank, however long it takes, and give every rank its result."""
        return main_rank.run_on_main(self._groups(), lambda: fn(*args, **kwargs))

    @contextlib.contextmanager
    def quiet_workers(self) -> Iterator[None]:
        """Raise logging to WARNING on every rank but the main one."""
        with contextlib.nullcontext() if self.is_main else logs.warnings_only():
            yield

    @property
    def log_filter(self) -> logging.Filter:
        """Add it to a handler, and use `%(rank)s` in the format."""
        return self._log_filter

    # Precision

    def pin_fp32(self) -> None:
        """Force full float32 precision for good. Call it before CUDA starts."""
        precision.pin_fp32()

    def pinned_fp32(self) -> precision.Pin:
        """Force full float32 precision for a block or, as a decorator, a function."""
        return precision.pinned_fp32()

    def is_reduced_precision(self, device: _DeviceLike = None) -> bool:
        """Measure whether float32 products on `device` lose precision, as with TF32."""
        return precision.is_reduced_precision(self._device_or_own(device))

    def warn_if_reduced_precision(self, device: _DeviceLike = None) -> bool:
        """Probe once a device, and warn at most once a process. A failed probe raises nothing."""
        try:
            probed = self._device_or_own(device)
        except RuntimeError:  # There is no such device, or none yet.
            return False
        return precision.warn_if_reduced_precision(probed)

    def _device_or_own(self, device: _DeviceLike) -> torch.device:
        return self.device if device is None else torch.device(device)

    # Preemption

    def request_stop(self) -> None:
        """Make the next `should_stop` true on all ranks. Safe in any thread or signal handler."""
        self._stop.requested = True

    @eager_only
    def should_stop(self, *, key: object = None) -> bool:
        """Collective: whether any rank has had one of `stop_signals`, or called `request_stop`."""
        channel = self._channel or self._open_channel()
        return find_flag(channel, "should_stop", key, self._stop.requested)

    def worker_init_fn(self, worker_id: int) -> None:
        """For a DataLoader: shield its workers from `stop_signals`.

        Workers that start during a run are shielded already, so only earlier ones need this.
        """
        if legacy := children.inherited():
            legacy.shield()
        else:
            children.shield_before_run(self.config.stop_signals)
