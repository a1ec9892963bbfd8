"""One run, from `start` to `shutdown`."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from functools import partial

import torch.distributed as dist

from runtime_manager.cluster import Topology, check_against_group, collective_device
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import ConfigError, DistributedRuntimeError, lacks_descriptors
from runtime_manager.job.default_group import DefaultGroup, usable_backend
from runtime_manager.job.job import Job
from runtime_manager.process import children, signals
from runtime_manager.process.progress import progress
from runtime_manager.process.settings import process_settings
from runtime_manager.process.streams import streams
from runtime_manager.rendezvous.client import leaving_nothing
from runtime_manager.rendezvous.membership import descriptors_error

logger = logging.getLogger("runtime_manager")

_UNWATCHED = (
    "TORCH_DISTRIBUTED_DEBUG=DETAIL makes torch's collectives wait where the watchdog cannot see "
    "them. If a rank does not come, they end only at the timeout, and ignore Ctrl-C until then."
)


class Session:
    """The running state. Constructing it starts the run; if that fails, nothing is left behind.

    What belongs to the process (signals, variables, precision, device) is on one stack, and what
    belongs to the job (watchdog, groups, shared memory) on another, which ends first.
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
        self._stop = stop
        self._check_before_meeting(default)
        try:
            with leaving_nothing():
                self._start(default)  # Only a frame that has ended can let go of the store.
        except DistributedRuntimeError:
            raise
        except Exception as error:
            if lacks_descriptors(error):  # Any step of the start may be the one that runs out.
                raise descriptors_error(topology.rank) from error
            raise

    def close(self) -> None:
        with self._of_process:
            self._of_job.close()

    def detach_after_fork(self) -> None:
        """In a forked child: let go of the run, and touch nothing that the parent uses."""
        self.groups.communicators.refuse_all(partial(children.refusal, self.topology.rank))
        signals.stop_waking(self.job.watchdog.wakeup_fd)
        self._stop.restore_handlers()
        self.job.watchdog.drop_sockets()
        self._lifeline.close()
        if inherited := children.inherited():
            inherited.shield_if_worker()

    def _check_before_meeting(self, default: DefaultGroup) -> None:
        if snapshot := default.snapshot():
            check_against_group(self.config, self.topology, snapshot)
        _ = self.topology.device  # Raises if there is none to use.
        if not snapshot:
            usable_backend(self.topology)
        if self.config.stop_signals and not signals.in_main_thread():
            raise ConfigError(
                "Python lets only the main thread handle signals: start the runtime there, "
                "or drop stop_signals and call request_stop()."
            )

    def _start(self, default: DefaultGroup) -> None:
        config = self.config
        progress.clear()
        with ExitStack() as of_process, ExitStack() as of_job:
            self.job = job = Job(
                of_job, config, self.topology, default, self._stop.ends_on_interrupt
            )
            self.topology = topology = job.topology
            with job.failing_the_start():
                of_process.enter_context(
                    process_settings(config, topology, job.met_at, job.sharers)
                )
                self.groups = job.connect(of_job)
            assert topology.device is not None
            self.collective_device = collective_device(topology.backend, topology.device)
            exporting = children.export_to_children(topology, config.stop_signals)
            self._lifeline = of_process.enter_context(exporting)
            of_process.enter_context(self._stop.listening(config.stop_signals))
            of_process.enter_context(streams.of_run(topology.device, config.seed_per_rank))
            if config.seed is not None:
                streams.seed_everything(config.seed, topology.rank if config.seed_per_rank else 0)
            job.watchdog.observer.sampler.restart()
            self._of_process, self._of_job = of_process.pop_all(), of_job.pop_all()
        is_debugged = topology.world_size > 1 and dist.get_debug_level() == dist.DebugLevel.DETAIL
        for hint in (*topology.hints, *[_UNWATCHED] * is_debugged) if topology.rank == 0 else ():
            logger.warning("%s", hint)
