"""Making the communicators of a run, and telling them all of a change in its state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from functools import partial

import torch.distributed as dist

from runtime_manager.cluster import Topology, backend_for, has_device_backend
from runtime_manager.comm import Communicator
from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends import DeviceBackend, LocalBackend
from runtime_manager.comm.communicator import TWIN
from runtime_manager.errors import MismatchError, NotStartedError, name_ranks
from runtime_manager.job.transport import Transport
from runtime_manager.watchdog.observe.observer import Observer
from runtime_manager.watchdog.thread import Watchdog


class Communicators:
    """With one rank, only `topology` and `checked` are needed.

    Attributes:
        own_groups: The names of torch's groups that a failure aborts.
        absent: The ranks that are not running the present block, inside `without`.
        refusal: Makes the error for any use of the run, once this process has no part in it.
    """

    def __init__(
        self,
        topology: Topology,
        checked: bool,
        watchdog: Watchdog | None = None,
        fail_job: Callable[[BaseException], None] | None = None,
        transport: Transport | None = None,
    ) -> None:
        assert topology.device is not None
        self.topology = topology
        self.observer = watchdog.observer if watchdog else Observer(0, sees_threads=False)
        self.own_groups = watchdog.aborter.own_groups if watchdog else set()
        self.abort_token = watchdog.aborter.token if watchdog else AbortToken()
        self.absent: Collection[int] | None = None
        self.refusal: Callable[[], Exception] | None = None
        self._device = topology.device
        self._checked = checked
        self._fail_job = fail_job
        self._transport = transport
        self._all: dict[str, Communicator] = {}
        self._closing = False

    def add(
        self, name: str, ranks: tuple[int, ...], label: str, group: dist.ProcessGroup | None
    ) -> Communicator:
        """`name` is one that all members give. Without `group`, tensors travel by the CPU."""
        return self._add(name, ranks, label, self._accelerator(len(ranks), group))

    def _add(
        self,
        name: str,
        ranks: tuple[int, ...],
        label: str,
        accelerator: DeviceBackend | LocalBackend | None,
    ) -> Communicator:
        while name in self._all:  # A destroyed group's name may come again.
            name += "'"
        transport = self._transport if len(ranks) > 1 else None
        comm = self._all[name] = Communicator(
            ranks,
            ranks.index(self.topology.rank),
            self._device,
            partial(transport.connect, name, ranks) if transport else LocalBackend,
            accelerator,
            label=label,
            checked=self._checked,
            abort_token=self.abort_token,
            fail_job=self._fail_job,
            make_twin=partial(self._add, TWIN + name, ranks, f" of the models{label}"),
        )
        if self._closing:
            comm.begin_closing()
        comm.disable(self._disabled_reason(comm))
        self.observer.watch(name, comm)
        return comm

    @contextlib.contextmanager
    def without(self, absent: Collection[int]) -> Iterator[None]:
        """For a block that the ranks `absent` are not running."""
        self.absent = absent
        self._update()
        try:
            yield
        finally:
            self.absent = None
            self._update()

    def begin_closing(self) -> None:
        self._closing = True
        for comm in self._all.values():
            comm.begin_closing()

    def refuse_all(self, refusal: Callable[[], Exception]) -> None:
        self.refusal = refusal
        self._update()

    def close(self) -> None:
        """Let go of every connection, although the user may still hold a `Group`."""
        self.refuse_all(
            lambda: NotStartedError(
                "this group or result belongs to a run that has been shut down. "
                "Use it inside the `with` block, or make it again after start()."
            )
        )
        for comm in self._all.values():
            comm.close()
        if self._transport is not None:
            self._transport.close()

    def _accelerator(
        self, size: int, group: dist.ProcessGroup | None
    ) -> DeviceBackend | LocalBackend | None:
        if size == 1:
            return LocalBackend() if has_device_backend(self.topology) else None
        if group is None or self._device.type == "cpu":
            return None
        # gloo would copy through the CPU anyway, and lacks some operations on a GPU.
        carrier = backend_for(str(dist.get_backend_config(group)), self._device.type)
        return None if carrier in (None, "gloo") else DeviceBackend(group, self._device)

    def _update(self) -> None:
        for comm in self._all.values():
            comm.disable(self._disabled_reason(comm))

    def _disabled_reason(self, comm: Communicator) -> Callable[[], Exception] | None:
        needed = set(comm.ranks).intersection(self.absent or ())
        if self.refusal is not None or not needed:
            return self.refusal
        rank = self.topology.rank
        return lambda: MismatchError(
            f"rank {rank} called a collective inside main_first or run_on_main, or at a "
            f"breakpoint. It needs {name_ranks(needed)}, which cannot be there now. Move it out of "
            "the block.",
            [rank],
        )
