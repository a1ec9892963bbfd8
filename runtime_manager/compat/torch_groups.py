"""torch.distributed's private API: process groups, their backends and their errors."""

from __future__ import annotations

import contextlib
import re
import struct
import warnings
import weakref
import zlib
from collections.abc import Callable, Container, Iterator
from datetime import timedelta
from itertools import chain
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from runtime_manager.compat.atomic import at_once

STORE_PONG = b"ping"
# TCPStore's VALIDATE and PING queries. Its own client ignores the timeout on a silent port.
STORE_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STORE_PONG
_ABSENT = r"Ranks [\d, ]+ failed to pass monitoredBarrier"  # With `wait_all_ranks`.
_LOST_CONNECTION = re.compile(
    "gloo/transport|pair closure|(closed|reset) by (remote )?peer|communicator was aborted|"
    + _ABSENT
)
_TIMEOUT = re.compile(f"Timed out waiting|wait timeout after|{_ABSENT}")  # gloo's and the store's.
_UNUSED_TAG = 0x7FFFFFFF
Future = torch._C.Future  # `Work.get_future` returns this base of `torch.futures.Future`.
GROUP_FACTORY = c10d, "_new_process_group_helper"  # Every group but a split one is made in it.

AllgatherOptions = c10d.AllgatherOptions  # torch.distributed exports all the others.
# Methods of a ProcessGroup whose one output or input is the ranks' parts end to end.
all_gather_flat, reduce_scatter_flat = (
    getattr(dist.ProcessGroup, new, None) or getattr(dist.ProcessGroup, old)
    for new, old in [
        ("all_gather_single", "_allgather_base"),
        ("reduce_scatter_single", "_reduce_scatter_base"),
    ]
)


def after_worker_handlers(install: Callable[[], None]) -> None:
    """If this process becomes a DataLoader worker, run `install` after torch sets its handlers."""
    from torch.utils.data._utils import signal_handling

    theirs = signal_handling._set_worker_signal_handlers

    def both() -> None:
        theirs()
        install()

    signal_handling._set_worker_signal_handlers = both


def default_store() -> dist.Store:
    return c10d._get_default_store()


def forget_failed_init() -> None:
    """A failed init advances torch's group counter, so a retry would use other keys than peers."""
    c10d._world.group_count = 0


def registered_groups(but: Container[object] = ()) -> list[dist.ProcessGroup]:
    """Without those written in Python, which have no backend to watch and may have no name.

    `but` holds weak references to groups that must not be kept alive even for a moment.
    """
    # `chain` begins its loop over the dict only inside `at_once`, where no thread can add a group.
    references = at_once(map(weakref.ref, chain(c10d._world.pg_map)))
    groups = (reference() for reference in references if reference not in but)
    return [group for group in groups if group is not None and group._device_types]


def unregister_all_groups() -> None:
    """`destroy_process_group()`, less the shutdown of each group, which may block."""
    c10d._world.pg_names.clear()  # It shuts down those that it finds here.
    dist.destroy_process_group()


@contextlib.contextmanager
def barriers_on(index: int) -> Iterator[None]:
    """Give `dist.barrier()` a default for `device_ids`, on every group.

    On a group that has not been used, `ProcessGroupNCCL::guessDeviceId` takes the global rank
    modulo the number of GPUs, whatever the current device is. That may be another rank's GPU.
    """
    theirs = vars(c10d)["BarrierOptions"]

    def options() -> Any:
        made = theirs()
        made.device_ids = [index]
        return made

    vars(c10d)["BarrierOptions"] = options
    # torch advises device_id, which is not the user's to pass, for the danger that this removes.
    warnings.filterwarnings("ignore", r"barrier\(\): using the device under current context")
    muted = warnings.filters[0]
    try:
        yield
    finally:
        vars(c10d)["BarrierOptions"] = theirs
        if muted in warnings.filters:
            cast(list[object], warnings.filters).remove(muted)


def nccl_version() -> tuple[int, ...] | None:
    """That of the loaded library, which may be newer than torch's own. None for AMD's RCCL."""
    get = getattr(getattr(dist, "ProcessGroupNCCL", None), "get_runtime_nccl_version", None)
    return tuple(get()) if get and not torch.version.hip else None


def common_name(group: dist.ProcessGroup, known: dict[str, str]) -> str:
    """A name that all members give the group, if each asks for its groups in their order.

    torch's is that, unless it is a hash: a split of NCCL hashes how many groups this rank is in.
    `known` keeps the names given for those, which must outlast the destruction of other groups.
    """
    if not (name := str(group.group_name)).isdigit() and name not in known:
        ranks = sorted(ranks_of(group))
        members = f"{zlib.crc32(str(ranks).encode()):x}."
        known[name] = f"{members}{1 + sum(other.startswith(members) for other in known.values())}"
    return known.get(name, name)


def name_of(group: Any) -> str | None:
    """None for a group that torch does not list. Its `group_name` may then raise."""
    return c10d._world.pg_names.get(group)


def ranks_of(group: dist.ProcessGroup) -> list[int]:
    """`get_process_group_ranks`, but empty in the moment before torch notes a new group's."""
    return list(c10d._world.pg_group_ranks.get(group, ()))


def source_of(work: dist.Work) -> int:
    """Whom a finished receive from any source was from, as a rank of its group."""
    return work._source_rank()


def backend_names(group: dist.ProcessGroup) -> set[str]:
    """What the backends call themselves. One asked for as "nccl" may be "nccl2"."""
    return {group._get_backend(kind).name() for kind in group._device_types}


def collectives_issued(group: dist.ProcessGroup) -> dict[str, int]:
    """By backend, since each of "cpu:gloo,cuda:nccl" counts for itself."""
    counts = {}
    for backend in map(group._get_backend, group._device_types):
        with contextlib.suppress(RuntimeError):  # A backend that does not count.
            counts[backend.name()] = backend._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def gloo_count(group: dist.ProcessGroup) -> int:
    """gloo's sequence number, which point-to-point calls move too. It is 0 without gloo."""
    gloo: Any = gloo_of(group)
    return 0 if gloo is None else int(gloo._get_sequence_number_for_group())


def groups_numbered() -> int:
    """How many groups have been given a number as their name, on the ranks outside them too."""
    return c10d._world.group_count


def has_own_timeout(group: dist.ProcessGroup) -> bool:
    """Whether the group was given a timeout other than torch's default."""
    defaults = None, c10d.default_pg_timeout, c10d.default_pg_nccl_timeout
    options = (getattr(group._get_backend(kind), "options", None) for kind in group._device_types)
    return any(getattr(each, "_timeout", None) not in defaults for each in options)


def collective_counter(group: dist.ProcessGroup, device: torch.device) -> Callable[[], int]:
    """Counts the collectives issued for `device`, and is always 0 if its backend does not."""
    backend: Any = group._get_backend(device)
    counts = backend.name() in collectives_issued(group)
    return cast(Callable[[], int], backend._get_sequence_number_for_group) if counts else int


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """For the groups of a device mesh, which takes no timeout."""
    for backend in map(group._get_backend, group._device_types):
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)
        elif hasattr(backend, "set_timeout"):  # nccl2 has only this name for it.
            with contextlib.suppress(RuntimeError):  # From a backend that has no timeout.
                backend.set_timeout(timeout)


def gloo_of(group: dist.ProcessGroup) -> dist.ProcessGroupGloo | None:
    for device in group._device_types:
        backend = group._get_backend(device)
        if isinstance(backend, dist.ProcessGroupGloo):
            return backend
    return None


def can_abort(group: dist.ProcessGroup) -> bool:
    """Whether the group has a backend other than gloo, whose `abort` does nothing."""
    backends = map(group._get_backend, group._device_types)
    return not all(isinstance(backend, dist.ProcessGroupGloo) for backend in backends)


def abort_gloo(gloo: Any) -> None:
    """Close a gloo group's connections, which frees any thread that is blocked in it.

    Nothing else does: gloo closes them when a receive times out, and ignores `abort`.
    """
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            try:
                landing = torch.empty(1, device="cpu")
                gloo.recv([landing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
            except RuntimeError as error:
                if is_timeout(error):
                    return


def is_communication_error(error: BaseException) -> bool:
    """Whether torch raised this because of a peer. gloo has no type for it."""
    return isinstance(error, dist.DistError) or (
        type(error) is RuntimeError and _LOST_CONNECTION.search(str(error)) is not None
    )


def is_timeout(error: BaseException) -> bool:
    return _TIMEOUT.search(str(error)) is not None
