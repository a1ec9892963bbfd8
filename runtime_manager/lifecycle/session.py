"""One run, from `start` to `shutdown`. All that it acquires is on one ExitStack."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributed as dist

from runtime_manager import precision, seeding
from runtime_manager.cluster import (
    Member,
    Topology,
    backend_for,
    check_against_group,
    collective_device,
    locate,
    meeting_point,
    nccl,
)
from runtime_manager.comm import signature
from runtime_manager.compat import torch_api
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import (
    CollectiveTimeoutError,
    ConfigError,
    DistributedRuntimeError,
    PeerError,
    StartupError,
)
from runtime_manager.lifecycle import children, connecting, environment, signals
from runtime_manager.lifecycle.default_group import (
    DefaultGroup,
    first_collective,
    torch_timeout,
    usable_backend,
)
from runtime_manager.lifecycle.groups import Groups
from runtime_manager.lifecycle.wiring import Wiring
from runtime_manager.rendezvous import Membership, RankInfo, rendezvous
from runtime_manager.rendezvous.client import leaving_nothing
from runtime_manager.rendezvous.network import LOOPBACK
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import Waits, Watchdog, failure


class Session:
    """Constructing it starts the run; if that fails, nothing is left behind."""

    def __init__(
        self,
        config: RuntimeConfig,
        topology: Topology,
        default: DefaultGroup,
        stop: signals.StopRequest,
    ) -> None:
        self.config = config
        self.topology = topology
        self._default = default
        self._stop = stop
        snapshot = default.snapshot()
        self._adopted = snapshot is not None
        if snapshot is not None:
            check_against_group(config, topology, snapshot)
        self._check_before_meeting()
        with leaving_nothing(), ExitStack() as stack:
            self._open(stack)
            self._stack = stack.pop_all()

    def explain(self, error: BaseException) -> DistributedRuntimeError | None:
        """The error to raise in place of `error`, if that is only torch's symptom of it."""
        if (found := self.watchdog.explain(error)) is None:
            return None
        self.watchdog.abort_token.mark_delivered()
        return found.error()

    def fail(self, error: BaseException) -> None:
        """Tell the peers. From here on, every collective raises."""
        self.watchdog.report(failure.raised(self.watchdog.me, error))

    def failure(self) -> DistributedRuntimeError | None:
        return self.watchdog.failure.error() if self.watchdog.failure else None

    def unheard_failure(self) -> DistributedRuntimeError | None:
        """Another rank's failure that no call has raised yet. It must not pass for success."""
        found = self.watchdog.failure
        if (
            found is None
            or self.watchdog.abort_token.delivered
            or self.topology.rank in found.ranks
        ):
            return None
        return found.error()

    def await_device(self) -> None:
        """NCCL only queues its work, so a rank has not succeeded until its device is idle."""
        device = self.topology.device
        if device is not None and device.type != "cpu" and self.topology.world_size > 1:
            torch.accelerator.synchronize(device)

    def close(self) -> None:
        children.note_lingering([*self._waits.gloos, *torch_api.registered_groups()])
        self._stack.close()

    def disown(self) -> None:
        """In a forked child: let go of the run, and touch nothing that the parent uses."""
        signals.stop_waking(self.watchdog.wakeup_fd)
        self._stop.restore_handlers()
        self.watchdog.drop_sockets()
        self._lifeline.close()
        if legacy := children.inherited():
            legacy.shield_if_worker()

    def _check_before_meeting(self) -> None:
        _ = self.topology.device  # Raises if there is none to use.
        if not self._adopted:
            usable_backend(self.topology)
        if self.config.stop_signals and not signals.in_main_thread():
            raise ConfigError(
                "Python lets only the main thread handle signals: start the runtime there, "
                "or drop stop_signals and call request_stop()."
            )

    def _open(self, stack: ExitStack) -> None:
        config = self.config
        if self.topology.world_size > 1:
            self._default.destroy(config)  # A one-rank group, made before this config was given.
            torch_api.start_recorder()
        membership = self._assemble()
        self._watch(stack, membership)
        try:
            self._set_up(stack, membership)
        except BaseException as error:
            self.fail(error)
            self._cut_if_failed()
            if isinstance(error, PeerError | CollectiveTimeoutError):
                raise StartupError(f"the start failed: {error}", error.ranks) from error
            raise
        self._lifeline = stack.enter_context(children.bequeath(self.topology, config.stop_signals))
        stack.enter_context(self._stop.listening(config.stop_signals))
        stack.callback(self._cut_if_failed)
        if config.seed is not None:
            seeding.seed_everything(config.seed, self.topology.rank * config.seed_per_rank)

    def _assemble(self) -> Membership:
        config, topology = self.config, self.topology
        terms = {
            "process group": "made by the user" if self._adopted else "made by the runtime",
            "backend": topology.backend,
            "watchdog setting": str(config.watchdog),
            "check_collectives setting": str(config.check_collectives),
        }
        me = RankInfo(
            topology.rank,
            topology.world_size,
            socket.gethostname(),
            os.getpid(),
            terms,
            topology.node,
            topology.local_rank,
            topology.local_world_size,
            environment.cores_digest(),
            LOOPBACK,
            device_index=environment.visible_accelerators().current,
        )
        if topology.world_size == 1:
            return Membership([me], Tree(1, 0), {}, dist.HashStore())
        timeout = config.start_timeout.total_seconds()
        if self._adopted:
            return rendezvous(me, torch_api.default_store(), timeout, one_host=topology.one_host)
        return rendezvous(me, meeting_point(config, os.environ, topology), timeout)

    def _watch(self, stack: ExitStack, membership: Membership) -> None:
        config = self.config
        self._waits = Waits(config.timeout.total_seconds(), membership.store)
        self.watchdog = Watchdog(
            self.topology.rank,
            membership,
            self._waits,
            config.heartbeat_timeout.total_seconds() if config.watchdog else None,
            self._stop.ends_on_interrupt,
        )
        stack.callback(self._destroy_groups)  # Last, when no thread looks at the groups.
        stack.callback(self.watchdog.close)
        if self.topology.world_size > 1:
            stack.enter_context(signals.waking(self.watchdog.wakeup_fd))

    def _set_up(self, stack: ExitStack, membership: Membership) -> None:
        config, infos = self.config, membership.infos
        members = [
            Member(e.host, e.node, e.local_rank, e.local_world_size, e.device_index) for e in infos
        ]
        accelerators = environment.visible_accelerators()
        topology = self.topology = locate(self.topology, config, os.environ, members, accelerators)
        assert topology.device is not None
        self.collective_device = collective_device(topology.backend, topology.device)
        me = infos[topology.rank]
        sharers = sum((info.host, info.cores) == (me.host, me.cores) for info in infos)
        if config.env_defaults:
            changes = environment.default_variables(topology, os.environ)
            stack.enter_context(environment.variables(changes))
            if sharers > 1:
                stack.enter_context(environment.share_cores(sharers))
        if config.precision is not None:
            stack.enter_context(precision.precision_scope(config.precision))
        if config.deterministic:
            stack.enter_context(precision.deterministic_scope())
        environment.bind_device(topology.device, topology.rank)
        if self._on_accelerator():
            stack.enter_context(torch_api.barriers_on(topology.device.index))

        one_address = len({info.address for info in infos}) == 1
        self.groups = Groups(
            topology,
            config,
            self._default,
            self._waits,
            self.watchdog.abort_token,
            self._on_channel_failure if topology.world_size > 1 else None,
            LOOPBACK if one_address else me.address,
        )
        stack.callback(self.groups.close)
        if config.env_defaults and not one_address:  # The user's own gloo groups must connect too.
            stack.enter_context(self.groups.gloo_settings())
        if topology.world_size > 1:
            self._connect(membership, crowded=sharers > len(environment.usable_cores()))
        elif topology.launcher != "none":
            self.groups.process_group()

    def _connect(self, membership: Membership, crowded: bool) -> None:
        config, topology, groups = self.config, self.topology, self.groups
        assert topology.nodes is not None and topology.device is not None
        wiring = groups.wiring = Wiring(
            topology.rank,
            topology.nodes,
            membership.store,
            torch_timeout(max(config.timeout, config.start_timeout)),
            groups.gloo_settings,
            self._waits,
            self.watchdog.abort_token,
            crowded,
        )
        channel = groups.channel
        with channel:
            channel.call = signature("start")
            channel.timeout = config.start_timeout.total_seconds()
            wiring.connect_world(channel, config.shared_memory)
            if backend_for(topology.backend, topology.device_type) == "nccl":
                gpu = environment.gpu_identity(topology.device)
                nccl.check_own_gpus(channel.tell(signature("start"), gpu))
            if not self._adopted:
                with groups.gloo_settings():
                    prefixed = dist.PrefixStore("torch", membership.store)
                    self._default.make(topology, prefixed, config.timeout, self._connect_default)
                self._waits.own_all_groups()
                if self._on_accelerator():
                    self._connect_default(partial(first_collective, topology.device))
            self._waits.time_group(groups.process_group())
            channel.agree(signature("start"))  # No rank goes on while another is connecting.
        groups.add_local_group()

    def _on_accelerator(self) -> bool:
        """Whether the device has a backend of its own, such as NCCL."""
        kind = self.topology.device_type
        return kind != "cpu" and backend_for(self.topology.backend, kind) not in (None, "gloo")

    def _connect_default(self, step: Callable[[], None]) -> None:
        assert self.topology.device is not None
        on_device = partial(environment.call_on, self.topology.device, step)
        undo = (lambda: None) if dist.is_initialized() else dist.destroy_process_group
        connecting.connect(on_device, self._waits, self.watchdog.abort_token, undo)

    def _destroy_groups(self) -> None:
        self._default.destroy(self.config, failed=self.watchdog.failure is not None)

    def _on_channel_failure(self, error: BaseException) -> None:
        if (ours := self.explain(error)) is not None:
            raise ours from error
        if torch_api.is_communication_error(error):
            rank = self.topology.rank
            text = f"rank {rank} lost its connection to a rank that is not known: {error}"
            self.watchdog.report(failure.Failure(text, []))
            self.watchdog.abort_token.mark_delivered()
            raise PeerError(text) from error
        self.fail(error)

    def _cut_if_failed(self) -> None:
        """Destroying a group waits for its unfinished work, which a failed job never finishes."""
        if self.watchdog.failure is not None and self.topology.world_size > 1:
            self.watchdog.cut()
