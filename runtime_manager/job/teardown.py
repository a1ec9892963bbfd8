"""Destroying torch's groups within a deadline.

NCCL's shutdown can block for good: it waits for the other members, for every CUDA graph that holds
one of its collectives, and for torch's watchdog thread, which sleeps for a minute after an error.
"""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch.distributed as dist

from runtime_manager.compat import torch_ddp, torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import CollectiveTimeoutError
from runtime_manager.modules import stale
from runtime_manager.process.background import BackgroundCall

_AFTER_FAILURE = 2.0  # The groups have been aborted, and the job's error is waiting to be raised.
_SHORTEST, _LONGEST = 5.0, 60.0


def destroy(groups: Sequence[dist.ProcessGroup], config: RuntimeConfig, *, failed: bool) -> None:
    """Destroy `groups`, given oldest first. With the default group, give all that there are.

    The newest goes first, an order on which all members agree. torch's own order is by name, and
    the names of groups that were split differ between ranks.

    Raises:
        CollectiveTimeoutError: Time ran out, and the job has not `failed` with an error of its own.
    """
    if not groups:
        return
    stale.disconnect(groups)
    _guard_unseen_models(groups)
    rank, with_default = dist.get_rank(), dist.group.WORLD in groups
    on_accelerator = any(map(torch_groups.can_abort, groups))
    if with_default:
        # Now, so that the next start is free of these, however late their shutdown returns.
        torch_groups.unregister_all_groups()

    def destroy_all() -> None:
        for group in reversed(groups):
            if with_default:
                group.shutdown()
            else:
                dist.destroy_process_group(group)

    seconds = _AFTER_FAILURE if failed else _limit(config)
    if not on_accelerator:
        destroy_all()
    elif (call := BackgroundCall(destroy_all)).ends_within(seconds):
        call.result()
    elif not failed:  # The thread is left behind, and keeps its groups alive.
        raise CollectiveTimeoutError(
            f"rank {rank} could not destroy its process groups within {seconds:g} s. NCCL waits "
            "for every CUDA graph that holds one of its collectives, and for the other ranks: "
            "delete such graphs before shutdown, and read the other ranks' logs.",
            [rank],
        )


def _guard_unseen_models(groups: Sequence[dist.ProcessGroup]) -> None:
    """Do as `wrap_ddp` does for the DDP modules that it did not make: copies, and the user's."""
    for referrer in gc.get_referrers(*groups):
        if type(referrer) is dict:
            torch_ddp.free_group_after_reducer(referrer)


def _limit(config: RuntimeConfig) -> float:
    seconds = max(config.timeout.total_seconds(), _SHORTEST)
    # Only the watchdog makes a rank wait for its peers to finish before it comes here.
    return min(seconds, _LONGEST) if config.watchdog else seconds
