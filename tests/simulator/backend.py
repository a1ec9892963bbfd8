"""torch's backend for NCCL: when its communicators connect, and how they end.

Names in the docstrings are methods of c10d/ProcessGroupNCCL.cpp. native/backend.h calls the `on_`
methods. One that has to block returns a function that does so, which is run out of sight.
"""

import threading
import uuid

import torch
import torch.distributed as dist

from tests.simulator import recorder
from tests.simulator.build import load
from tests.simulator.collectives import Collectives
from tests.simulator.communicator import Communicator

_backends = []  # torch holds only the compiled half of each.


class ProcessGroupNCCL(load().Backend):
    class Options(torch._C._distributed_c10d.Backend.Options):
        split_from = None

        def __init__(self, is_high_priority_stream=False):
            super().__init__("nccl", dist.default_pg_timeout)

        def __deepcopy__(self, memo):
            return type(self)()

    def __init__(self, store, rank, size, options):
        super().__init__(rank, size)
        self._store, self._options = store, options
        self._collectives = Collectives(rank, size)
        self._id = len(_backends)
        self._communicators = {}  # By the device's index, or by a pair of ranks.
        self._mutex = threading.Lock()
        self._eager = False
        self._unique_ids = self._transfers = 0
        _backends.append(self)

    @property
    def options(self):
        return self._options

    def on_options(self):
        return self._options

    def _set_default_timeout(self, timeout):
        self._options._timeout = timeout

    def capture_in_graph(self):
        """Act as if a live CUDA graph held a collective, so that shutdown and abort block."""
        for communicator in self._communicators.values():
            communicator.capture_in_graph()

    # Calls

    def on_collective(self, name, *arguments):
        """collective. The call is counted before it connects, and recorded only after."""
        plan = getattr(self._collectives, name)(*arguments)
        self.count_collective()
        index = plan.device.index
        return self._launch(plan, index, lambda: self._connect(index), is_p2p=False)

    def on_barrier(self, device_ids):
        index = device_ids[0] if device_ids else self._guess_device()
        return self.on_collective("barrier", torch.device("sim", index))

    def on_transfer(self, name, tensors, peer):
        """pointToPoint. Unless the group connected eagerly, each pair has a communicator."""
        self._transfers += 1
        index = tensors[0].device.index
        pair = tuple(sorted((self.rank(), peer)))
        key, seat = (index, peer) if self._eager else (pair, pair.index(peer))
        plan = self._collectives.transfer(name, tensors, peer, seat)
        return self._launch(plan, key, lambda: self._connect(index, pair), is_p2p=True)

    def _launch(self, plan, key, connect, *, is_p2p):
        def launch():
            communicator = self._communicators[key]
            communicator.check()
            size = sum(tensor.nbytes for tensor in plan.inputs)
            finish = recorder.record_call(
                recorder.Call(plan.name, size, communicator.connection),
                plan.title,
                self._id,
                self._get_sequence_number_for_group(),
                self._transfers,
                is_p2p,
            )
            communicator.launch(plan.kernels, finish, collective=not is_p2p)

        def connect_and_launch():
            connect()
            launch()

        return launch() if key in self._communicators else connect_and_launch

    def _guess_device(self):
        """guessDeviceId. The global rank is that of the process's first group (globalRank)."""
        if (bound := self.bound_device()) is not None:
            return bound.index
        used = [each.connection.device for each in self._communicators.values()]
        return min(used, default=_backends[0].rank() % load().device_count())

    # Connecting

    def on_connect(self, device):
        """eagerConnectSingleDevice."""
        self._eager = True
        return lambda: self._connect(device.index)

    def _connect(self, index, pair=None):
        """initNCCLComm. A communicator is listed once it has connected, so no abort ends that."""
        if self.bound_device() not in (None, torch.device("sim", index)):
            raise dist.DistBackendError(
                "Attempt to perform collective on tensor not on device passed to init_process_group"
            )
        torch.empty(0, device=torch.device("sim", index))  # NCCL makes a context there.
        rank, size = (pair.index(self.rank()), 2) if pair else (self.rank(), self.size())
        parent = self._options.split_from
        if pair:
            unique_id = self._share_unique_id(str(pair), rank)
        elif parent is not None and index in parent._communicators:
            unique_id = parent._communicators[index].split(self._options.split_color)
        else:
            self._unique_ids += 1
            unique_id = self._share_unique_id(str(self._unique_ids), rank)
        communicator = Communicator(unique_id, rank, size, index, self._options.group_name)
        with self._mutex:
            self._communicators[pair or index] = communicator

    def _share_unique_id(self, key, rank):
        """broadcastUniqueNCCLID."""
        if rank == 0:
            self._store.set(key, unique_id := uuid.uuid4().hex)
            return unique_id
        try:
            return self._store.get(key).decode()
        except RuntimeError as error:
            raise dist.DistBackendError(
                f"[{self.rank()}] is setting up NCCL communicator, but store->get('{key}') got "
                f"error: {error}"
            ) from None

    def on_nocolor_split(self, device):
        """performNocolorSplit, which a rank calls for a group that it is not in."""

        def split():
            self._communicators[device.index].split(color=None)

        return split

    def on_split(self, store, ranks, name):
        """split."""
        device = torch.device("sim", self._guess_device())
        if self.rank() not in ranks:
            return self.on_nocolor_split(device)
        members = self._options.global_ranks_in_group
        if not members and self._id > 0:
            # groupRanks takes only the process's first group for the world, so this indexes an
            # empty vector (pytorch pull request 192109).
            raise SystemError("SIGSEGV in ProcessGroupNCCL::split")
        options = self.Options()
        options.split_from, options.split_color, options.group_name = self, ranks[0], name
        options.global_ranks_in_group = [members[rank] for rank in ranks] if members else ranks
        child = ProcessGroupNCCL(store, ranks.index(self.rank()), len(ranks), options)
        connect = child.on_connect(device)
        return lambda: connect() or child

    # Ending

    def on_abort(self):
        """abortComms. It takes the mutex that shutdown holds, so it cannot end a stuck one."""
        return lambda: self._end(Communicator.abort)

    def on_shutdown(self):
        """shutdown."""

        def shutdown():
            self._end(Communicator.destroy)
            self._store = None  # The real one is freed with its group, and this one never is.

        return shutdown

    def _end(self, how):
        with self._mutex:
            for communicator in self._communicators.values():
                how(communicator)
