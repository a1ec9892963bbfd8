"""A rank's program: start, do a little work, and write what it found to DIRECTORY/<rank>.json."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from runtime_manager import DistributedRuntime


def listeners():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


def observe(manager, inherited=()):
    """Use the runtime's transports and torch's group, and return what this rank knows."""
    raw = torch.tensor([manager.rank])
    dist.all_reduce(raw, group=manager.process_group)
    assert manager.all_reduce(manager.rank) == raw.item() == sum(range(manager.world_size))
    return {
        "launcher": manager.launcher,
        "place": [manager.node_rank, manager.local_rank],
        "sizes": [manager.world_size, manager.num_nodes, manager.local_world_size],
        "neighbours": manager.local_group.all_gather(manager.rank),
        "listens": sorted({address.ip for address in listeners() if address not in inherited}),
        "description": manager.describe(),
    }


def main(directory, *other_jobs):
    inherited = listeners()  # Hydra leaves its own open in the ranks.
    with DistributedRuntime(start_timeout=120, timeout=120) as manager:
        found = observe(manager, inherited)
        found["jobs"] = manager.all_gather_object(str(directory))
        found["slurm_node"] = os.environ.get("SLURM_NODEID")
        directory.mkdir(exist_ok=True)
        (directory / f"{manager.rank}.json").write_text(json.dumps(found))
        while not all(other.exists() for other in other_jobs):  # So that the jobs overlap.
            time.sleep(0.05)
        manager.barrier()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
