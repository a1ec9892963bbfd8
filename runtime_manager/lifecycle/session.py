"""One run, from `start` to `shutdown`."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from runtime_manager.cluster import (
    Topology,
    backend_for,
    check_against_group,
    collective_device,
    find_endpoint,
    has_device_backend,
    locate,
    nccl,
)
from runtime_manager.comm import Communicator
from runtime_manager.compat import recorder, torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import (
    CollectiveTimeoutError,
    ConfigError,
    DistributedRuntimeError,
    PeerError,
    StartupError,
)
from runtime_manager.job import connecting
from runtime_manager.job.communicators import Communicators
from runtime_manager.job.connections import START, Connections, gloo_settings
from runtime_manager.job.default_group import (
    DefaultGroup,
    first_collective,
    torch_timeout,
    usable_backend,
)
from runtime_manager.job.groups import Groups
from runtime_manager.process import children, cores, devices, seeding, signals
from runtime_manager.process.settings import process_settings
from runtime_manager.rendezvous import Membership, RankInfo, rendezvous
from runtime_manager.rendezvous.client import leaving_nothing
from runtime_manager.rendezvous.network import LOOPBACK
from runtime_manager.rendezvous.store import is_on_one_host
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import Waits, Watchdog, failure

logger = logging.getLogger("runtime_manager")

_UNWATCHED = (
    "TORCH_DISTRIBUTED_DEBUG=DETAIL makes torch's collectives wait where the watchdog cannot see "
    "them. If a rank does not come, they end only at the timeout, and ignore Ctrl-C until then."
)


class _Gpu(NamedTuple):
    identity: str


class Session:
    """The running state. Constructing it starts the run; if that fails, nothing is left behind.

    What lasts for the process (signals, variables, precision, device) is on one stack, and what
    belongs to this set of members (watchdog, groups, shared memory) on another, which ends first.
    """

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
        self._adopted = default.snapshot() is not None
        self._has_spoken = False  # Of its own failure or its end, to the peers.
        self._check_before_rendezvous()
        with leaving_nothing():
            self._start()  # In a frame of its own: only one that has ended can let go of the store.

    def _start(self) -> None:
        config, topology = self.config, self.topology
        with ExitStack() as process, ExitStack() as members:
            membership = self._rendezvous()
            self._waits = Waits(config.timeout.total_seconds(), membership.store)
            self._watchdog = self._watch(members, membership)
            with self._failing_the_start():
                infos, accelerators = membership.infos, devices.visible_accelerators()
                self.topology = topology = locate(topology, os.environ, infos, accelerators)
                me = infos[topology.rank]
                sharers = sum((i.host, i.cores) == (me.host, me.cores) for i in infos)
                settings = process_settings(
                    config, topology, (membership.host, membership.port), sharers
                )
                process.enter_context(settings)
                self.groups, self.connections = self._connect(members, membership, sharers)
            members.callback(self._cut_if_failed)
            assert topology.device is not None
            self.collective_device = collective_device(topology.backend, topology.device)
            exporting = children.export_to_children(topology, config.stop_signals)
            self._lifeline = process.enter_context(exporting)
            process.enter_context(self._stop.listening(config.stop_signals))
            if config.seed is not None:
                seeding.seed_everything(config.seed, topology.rank * config.seed_per_rank)
            self._waits.sampler.restart()
            self._process, self._members = process.pop_all(), members.pop_all()

    def explain(self, error: BaseException) -> DistributedRuntimeError | None:
        """The error to raise in place of `error`, if that is only torch's symptom of it."""
        if (found := self._watchdog.explain(error)) is None:
            return None
        self._watchdog.abort_token.mark_delivered()
        return found.error()

    def fail(self, error: BaseException) -> None:
        """Tell the peers. From here on, every collective raises."""
        self._has_spoken = True
        self._watchdog.report(failure.raised(self._watchdog.me, error))

    def failure(self) -> DistributedRuntimeError | None:
        return self._watchdog.failure.error() if self._watchdog.failure else None

    def unheard_failure(self) -> DistributedRuntimeError | None:
        """The job's failure, if no call has raised it yet. It must not pass for success."""
        found = self._watchdog.failure
        if found is None or self._watchdog.abort_token.delivered:
            return None
        # A rank that was late or frozen may since have read what an aborted kernel left unwritten.
        innocent = self._has_spoken or self.topology.device_type == "cpu"
        return None if self.topology.rank in found.ranks and innocent else found.error()

    def await_device(self) -> None:
        """NCCL only queues its work, so a rank has not succeeded until its device is idle."""
        device = self.topology.device
        if device is not None and device.type != "cpu" and self.topology.world_size > 1:
            torch.accelerator.synchronize(device)

    def finish(self) -> DistributedRuntimeError | None:
        """Wait for the device, and for every rank to finish. Return a failure that came instead."""
        self.await_device()
        self._has_spoken = True
        self._watchdog.finish()
        return self.unheard_failure()

    def close(self) -> None:
        children.note_lingering([*self._waits.gloos, *torch_groups.registered_groups()])
        with self._process:
            self._members.close()

    def detach_after_fork(self) -> None:
        """In a forked child: let go of the run, and touch nothing that the parent uses."""
        self.groups.communicators.refuse_all(partial(children.refusal, self.topology.rank))
        signals.stop_waking(self._watchdog.wakeup_fd)
        self._stop.restore_handlers()
        self._watchdog.drop_sockets()
        self._lifeline.close()
        if inherited := children.inherited():
            inherited.shield_if_worker()

    def _check_before_rendezvous(self) -> None:
        if snapshot := self._default.snapshot():
            check_against_group(self.config, self.topology, snapshot)
        _ = self.topology.device  # Raises if there is none to use.
        if not self._adopted:
            usable_backend(self.topology)
        if self.config.stop_signals and not signals.in_main_thread():
            raise ConfigError(
                "Python lets only the main thread handle signals: start the runtime there, "
                "or drop stop_signals and call request_stop()."
            )

    def _rendezvous(self) -> Membership:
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
            cores.cores_digest(),
            LOOPBACK,
            device_index=devices.visible_accelerators().current,
        )
        if topology.world_size == 1:
            return Membership([me], Tree(1, 0), {}, dist.HashStore())
        self._default.destroy(config)  # A one-rank group, made before this config was given.
        recorder.start_recorder()
        timeout = config.start_timeout.total_seconds()
        if self._adopted:
            store, one_host = torch_groups.default_store(), topology.one_host
            if topology.rank == 0 and not (one_host or topology.several_hosts):
                one_host = is_on_one_host(store)
            return rendezvous(me, store, timeout, one_host=one_host)
        return rendezvous(me, find_endpoint(config, os.environ, topology), timeout)

    def _watch(self, stack: ExitStack, membership: Membership) -> Watchdog:
        config = self.config
        watchdog = Watchdog(
            self.topology.rank,
            membership,
            self._waits,
            config.heartbeat_timeout.total_seconds() if config.watchdog else None,
            self._stop.ends_on_interrupt,
        )
        # Last, when no thread looks at the groups.
        stack.callback(lambda: self._default.destroy(config, failed=watchdog.failure is not None))
        stack.callback(watchdog.close)
        if self.topology.world_size > 1:
            stack.enter_context(signals.waking(watchdog.wakeup_fd))
            stack.enter_context(self._waits.watching(watchdog.abort_token))
            if self.topology.rank == 0 and dist.get_debug_level() == dist.DebugLevel.DETAIL:
                logger.warning(_UNWATCHED)
        return watchdog

    @contextmanager
    def _failing_the_start(self) -> Iterator[None]:
        """Tell the peers of an error in the block, and call one of theirs a failed start."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            self._cut_if_failed()
            if isinstance(error, PeerError | CollectiveTimeoutError):
                raise StartupError(f"the start failed: {error}", error.ranks) from error
            raise

    def _connect(
        self, stack: ExitStack, membership: Membership, sharers: int
    ) -> tuple[Groups, Connections | None]:
        config, topology, infos = self.config, self.topology, membership.infos
        one_address = len({info.address for info in infos}) == 1
        address = LOOPBACK if one_address else infos[topology.rank].address
        if config.env_defaults and not one_address:  # The user's own gloo groups must connect too.
            stack.enter_context(gloo_settings(address))
        connections = fail_job = None
        if topology.world_size > 1:
            timeout = torch_timeout(max(config.timeout, config.start_timeout))
            oversubscribed = sharers > len(cores.usable_cores())
            fail_job = self._fail_job
            connections = Connections(
                topology, membership.store, timeout, address, self._watchdog, oversubscribed
            )
        comms = Communicators(
            topology, config.check_collectives, self._watchdog, fail_job, connections
        )
        stack.callback(comms.close)
        if connections is not None:
            start = comms.add("start", tuple(range(topology.world_size)), "", None)
            seconds = config.start_timeout.total_seconds()
            start.run("start", connections.share_memory, config.shared_memory, seconds)
            start.run("start", self._connect_torch, membership.store, address, seconds)
        groups = Groups(comms, config, self._default, address)
        stack.callback(groups.close)
        if connections is None and topology.launcher != "none":
            groups.process_group()
        return groups, connections

    def _connect_torch(
        self, comm: Communicator, store: dist.Store, address: str, timeout: float
    ) -> None:
        topology = self.topology
        assert topology.device is not None
        on_nccl = backend_for(topology.backend, topology.device_type) == "nccl"
        gpu = _Gpu(devices.gpu_identity(topology.device) if on_nccl else "")
        nccl.check_own_gpus(comm.exchange(START, None, gpu, timeout=timeout).identity)
        if not self._adopted:
            with gloo_settings(address):
                prefixed = dist.PrefixStore("torch", store)
                self._default.make(topology, prefixed, self.config.timeout, self._connect_default)
            self._waits.own_all_groups()
            if has_device_backend(topology):
                self._connect_default(partial(first_collective, topology.device))
        assert dist.group.WORLD is not None
        chosen = self.config.timeout != RuntimeConfig.model_fields["timeout"].default
        self._waits.time_group(dist.group.WORLD, despite_its_own=chosen or not self._adopted)
        comm.exchange(START, timeout=timeout)  # No rank goes on while another is connecting.

    def _connect_default(self, step: Callable[[], None]) -> None:
        assert self.topology.device is not None
        on_device = partial(devices.call_on, self.topology.device, step)
        undo = (lambda: None) if dist.is_initialized() else dist.destroy_process_group
        connecting.connect(on_device, self._watchdog, undo)

    def _fail_job(self, error: BaseException) -> None:
        if (ours := self.explain(error)) is not None:
            raise ours from error
        if torch_groups.is_communication_error(error):
            rank = self.topology.rank
            text = f"rank {rank} lost its connection to a rank that is not known: {error}"
            self._watchdog.report(failure.Failure(text, []))
            self._watchdog.abort_token.mark_delivered()
            raise PeerError(text) from error
        self.fail(error)

    def _cut_if_failed(self) -> None:
        """Destroying a group waits for its unfinished work, which a failed job never finishes."""
        if self._watchdog.failure is not None and self.topology.world_size > 1:
            self._watchdog.cut()
