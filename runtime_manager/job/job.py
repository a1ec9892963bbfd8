"""This rank's part in a job: meeting the others, connecting to them, failing and leaving."""

from __future__ import annotations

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
    find_endpoint,
    has_device_backend,
    is_nccl,
    locate,
    nccl,
)
from runtime_manager.comm import Communicator
from runtime_manager.compat import recorder, torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.environ import variables
from runtime_manager.errors import (
    CollectiveTimeoutError,
    DistributedRuntimeError,
    PeerError,
    StartupError,
)
from runtime_manager.job.communicators import Communicators
from runtime_manager.job.default_group import DefaultGroup, first_collective, torch_timeout
from runtime_manager.job.gloo import connect_abortably, gloo_settings
from runtime_manager.job.groups import Groups
from runtime_manager.job.transport import START, Transport
from runtime_manager.process import children, cores, devices, signals
from runtime_manager.process.variables import nccl_variables
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous.client import rendezvous
from runtime_manager.rendezvous.membership import Membership
from runtime_manager.rendezvous.network import LOOPBACK
from runtime_manager.rendezvous.store import is_on_one_host
from runtime_manager.rendezvous.tree import Tree
from runtime_manager.watchdog import failure
from runtime_manager.watchdog.thread import Watchdog


class _Gpu(NamedTuple):
    identity: str


class Job:
    """Constructing it meets the other ranks and starts the watchdog. `connect` does the rest.

    Args:
        stack: Takes all that must be undone when the run ends.
        ends_on_interrupt: Whether that many SIGINTs mean a KeyboardInterrupt.

    Attributes:
        topology: With all that the ranks have found out by meeting.
        met_at: The host and port at which they met.
        sharers: How many of them compete for this rank's cores.
    """

    def __init__(
        self,
        stack: ExitStack,
        config: RuntimeConfig,
        topology: Topology,
        default: DefaultGroup,
        ends_on_interrupt: Callable[[int], bool],
    ) -> None:
        self.topology = topology
        self.transport: Transport | None = None
        self._config = config
        self._default = default
        self._adopted = default.snapshot() is not None
        self._failed_here = False
        membership = self._meet()
        self._infos, self._store = membership.infos, membership.store
        self.met_at = membership.host, membership.port
        heartbeat = config.heartbeat_timeout.total_seconds() if config.watchdog else None
        self.watchdog = watchdog = Watchdog(
            topology.rank, membership, config.timeout.total_seconds(), heartbeat, ends_on_interrupt
        )
        # Last, when no thread looks at the groups.
        stack.callback(lambda: default.destroy(config, failed=watchdog.failure is not None))
        stack.callback(watchdog.close)
        stack.callback(delattr, self, "_store")  # A traceback may keep this object alive.
        if topology.world_size > 1:
            stack.enter_context(signals.waking(watchdog.wakeup_fd))
        if watchdog.observer.sees_threads:
            stack.enter_context(watchdog.observer.groups.patches.applied(watchdog.aborter.token))
        with self.failing_the_start():
            watchdog.liveness.serve()
            accelerators = devices.visible_accelerators()
            self.topology = locate(topology, os.environ, self._infos, accelerators)
        me = watchdog.me
        self.sharers = sum((i.host, i.cores) == (me.host, me.cores) for i in self._infos)

    def connect(self, stack: ExitStack) -> Groups:
        """Connect the runtime's own transport and torch's default group."""
        config, topology, infos = self._config, self.topology, self._infos
        one_address = len({info.address for info in infos}) == 1
        address = LOOPBACK if one_address else infos[topology.rank].address
        if config.env_defaults and not one_address:  # The user's own gloo groups must connect too.
            stack.enter_context(gloo_settings(address))
        if topology.world_size == 1:
            comms = Communicators(topology, config.check_collectives, self.watchdog)
            stack.callback(comms.close)
        else:
            timeout = torch_timeout(max(config.timeout, config.start_timeout))
            oversubscribed = self.sharers > len(cores.usable_cores())
            self.transport = transport = Transport(
                topology, self._store, timeout, address, self.watchdog.aborter, oversubscribed
            )
            comms = Communicators(
                topology, config.check_collectives, self.watchdog, self._fail_in_call, transport
            )
            stack.callback(comms.close)
            start = comms.add("start", tuple(range(topology.world_size)), "", None)
            seconds = config.start_timeout.total_seconds()
            start.run("start", transport.share_memory, config.shared_memory, seconds)
            start.run("start", self._connect_torch, address, seconds)
        groups = Groups(comms, config, self._default, address)
        stack.callback(groups.close)
        # Destroying a group waits for its unfinished work, which a failed job never finishes.
        stack.callback(self.watchdog.cut)
        stack.callback(self._note_lingering)
        if topology.world_size == 1 and topology.launcher != "none":
            groups.process_group()
        return groups

    @contextmanager
    def failing_the_start(self) -> Iterator[None]:
        """Tell the peers of an error in the block, and call one of theirs a failed start."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            self.watchdog.cut()
            if isinstance(error, PeerError | CollectiveTimeoutError):
                raise StartupError(f"the start failed: {error}", error.ranks) from error
            raise

    def explain(self, error: BaseException) -> DistributedRuntimeError | None:
        """The error to raise in place of `error`, if that is only torch's symptom of it."""
        if (found := self.watchdog.explain(error)) is None:
            return None
        self.watchdog.aborter.token.mark_delivered()
        return found.error()

    def fail(self, error: BaseException) -> None:
        """Tell the peers. From here on, every collective raises."""
        self._failed_here = True
        self.watchdog.report(failure.raised(self.watchdog.me, error))

    def failure(self) -> DistributedRuntimeError | None:
        return self.watchdog.failure.error() if self.watchdog.failure else None

    def unheard_failure(self) -> DistributedRuntimeError | None:
        """The job's failure, if no exception has told the user of it. It is no success."""
        found = self.watchdog.failure
        if found is None or self.watchdog.aborter.token.delivered:
            return None
        return None if self._failed_here and self.topology.rank in found.ranks else found.error()

    def await_device(self) -> None:
        """NCCL only queues its work, so a rank has not succeeded until its device is idle."""
        device = self.topology.device
        if device is not None and device.type != "cpu" and self.topology.world_size > 1:
            torch.accelerator.synchronize(device)

    def finish(self, handled: BaseException | None) -> DistributedRuntimeError | None:
        """Wait for the device, and for every rank to finish. Return a failure that came instead.

        The exception `handled` fails the job only if a peer turns out to wait for this rank.
        """
        self.await_device()
        self.watchdog.finish(None if handled is None else failure.raised(self.watchdog.me, handled))
        return self.unheard_failure()

    def unwatched(self) -> str:
        """Which of torch's waits the watchdog cannot see in full, for `describe`."""
        if (world := dist.group.WORLD) is None or self.topology.world_size == 1:
            return ""
        if not self._config.watchdog:
            return "other ranks, and torch's sends, receives and new groups (watchdog=False)"
        if dist.get_debug_level() == dist.DebugLevel.DETAIL:
            return "torch's collectives (TORCH_DISTRIBUTED_DEBUG=DETAIL)"
        recorded = set() if recorder.is_switched_off() else {"gloo", "nccl"}
        if torch_groups.collectives_issued(world).get("nccl") and not recorder.counters()[1]:
            recorded.discard("nccl")
        names = " and ".join(sorted(torch_groups.backend_names(world) - recorded))
        return names and f"whether a collective on {names} has finished (no flight recorder)"

    def _meet(self) -> Membership:
        config, topology = self._config, self.topology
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
        recorder.start()
        timeout = config.start_timeout.total_seconds()
        if self._adopted:
            store, one_host = torch_groups.default_store(), topology.one_host
            if topology.rank == 0 and not (one_host or topology.several_hosts):
                one_host = is_on_one_host(store)
            return rendezvous(me, store, timeout, one_host=one_host)
        return rendezvous(me, find_endpoint(config, os.environ, topology), timeout)

    def _connect_torch(self, comm: Communicator, address: str, timeout: float) -> None:
        config, topology = self._config, self.topology
        assert topology.device is not None
        on_nccl = is_nccl(backend_for(topology.backend, topology.device_type))
        gpu = _Gpu(devices.gpu_identity(topology.device) if on_nccl else "")
        nccl.check_own_gpus(comm.exchange(START, None, gpu, timeout=timeout).identity)
        if not self._adopted:
            with variables(nccl_variables(topology, os.environ) if config.env_defaults else {}):
                with gloo_settings(address):
                    prefixed = dist.PrefixStore("torch", self._store)
                    self._default.make(topology, prefixed, config.timeout, self._connect_default)
                self.watchdog.aborter.own_all_groups()
                if has_device_backend(topology):
                    self._connect_default(partial(first_collective, topology.device))
        assert dist.group.WORLD is not None
        chosen = config.timeout != RuntimeConfig.model_fields["timeout"].default
        override = chosen or not self._adopted
        self.watchdog.observer.time_group(dist.group.WORLD, override=override)
        comm.exchange(START, timeout=timeout)  # No rank goes on while another is connecting.

    def _connect_default(self, step: Callable[[], None]) -> None:
        assert self.topology.device is not None
        on_device = partial(devices.call_on, self.topology.device, step)
        undo = (lambda: None) if dist.is_initialized() else dist.destroy_process_group
        connect_abortably(on_device, self.watchdog.aborter, undo)

    def _fail_in_call(self, error: BaseException) -> None:
        """Fail the job for an error in one of our calls, and raise a better one if there is one."""
        if (ours := self.explain(error)) is not None:
            raise ours from error
        if torch_groups.is_communication_error(error):
            rank = self.topology.rank
            text = f"rank {rank} lost its connection to a rank that is not known: {error}"
            self.watchdog.report(failure.Failure(text, []))
            self.watchdog.aborter.token.mark_delivered()
            raise PeerError(text) from error
        self.fail(error)

    def _note_lingering(self) -> None:
        children.note_lingering([*self.watchdog.aborter.gloos, *torch_groups.registered_groups()])
