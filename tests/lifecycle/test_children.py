"""A rank's child processes know who it is, and can neither join nor disturb its run."""

import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from runtime_manager import DistributedRuntime, NotStartedError, PeerError
from tests.lifecycle.probe import Probe
from tests.watchdog.faults import concurrently, values

pytestmark = pytest.mark.slow

NO_LAUNCHER = dict.fromkeys(
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "_RUNTIME_MANAGER_LAUNCH")
)


def forks_inside_the_block(folder):
    manager = DistributedRuntime()
    manager.on_shutdown(lambda _: (folder / str(os.getpid())).touch())
    with manager:
        rank, group = manager.rank, manager.new_group([0, 1])
        if (child := os.fork()) == 0:
            for call in (manager.start, manager.barrier, group.barrier):
                with pytest.raises(NotStartedError, match="forked child"):
                    call()
            sys.exit(7 if (manager.rank, manager.world_size) == (rank, 2) else 1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        dist.barrier()
        return status, manager.all_reduce(1), group.all_reduce(1)


def test_a_forked_child_may_exit_through_the_with_block(ranks, tmp_path):
    outcomes = ranks.run(forks_inside_the_block, tmp_path, nproc=2)
    assert values(outcomes) == [(7, 2, 2)] * 2
    assert {int(path.name) for path in tmp_path.iterdir()} == {o.pid for o in outcomes}


KEPT = []


def forks_outside_a_run():
    manager = DistributedRuntime()
    if manager.is_distributed:
        # Rank 0 goes on serving the store, and the model and the traceback hold groups.
        with pytest.raises((KeyError, PeerError)), DistributedRuntime(shared_memory=False):
            KEPT.append(manager.wrap_ddp(torch.nn.Linear(1, 1)))
            manager.barrier() if manager.is_main else {}[0]
    else:
        manager.wrap_ddp(torch.nn.Linear(1, 1))  # Makes a group.
    if (child := os.fork()) == 0:
        KEPT.clear()
        sys.exit(7)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with manager:
        return status, manager.all_reduce(1)


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_child_forked_outside_a_run_exits_cleanly(ranks, nproc):
    outcomes = ranks.run(forks_outside_a_run, nproc=nproc, env=NO_LAUNCHER if nproc == 1 else None)
    assert values(outcomes) == [(7, nproc)] * nproc


def asks_a_worker(context):
    # The identity is in no variable, so a worker can only have it from its parent.
    identity = {
        "rank": int(os.environ.pop("RANK")),
        "world_size": int(os.environ.pop("WORLD_SIZE")),
    }
    for name in NO_LAUNCHER:
        os.environ.pop(name, None)
    with DistributedRuntime(identity, env_defaults=False) as manager:
        answer = None
        if manager.rank == 1:
            options = {"num_workers": 1, "multiprocessing_context": context}
            (answer,) = DataLoader(Probe(manager), batch_size=None, **options)
        manager.barrier()
        return answer


def test_a_loader_worker_has_its_ranks_identity_and_cannot_join(ranks):
    def run(context):
        return ranks.run(asks_a_worker, context, nproc=2, timeout=120, quick_exit=True)

    for job in concurrently(run, ("fork", "spawn")).values():
        assert values(job.result()) == [None, [1, 2, True, 2]]


def ranks_of_multiprocessing(fails, folder):
    """As under torch.multiprocessing.spawn, which turns an exception into an exit status."""

    def main():
        manager = DistributedRuntime().start()
        manager.on_shutdown(lambda m: (folder / str(m.rank)).write_text(str(m.error)))
        try:
            _ = 1 / (manager.rank if fails else 1)
            manager.barrier()
        except Exception as error:
            (folder / f"error{manager.rank}").write_text(str(error))
            sys.exit(1)

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("fails", [False, True])
def test_a_rank_that_multiprocessing_started_shuts_down_at_exit(ranks, tmp_path, fails):
    outcomes = ranks.run(ranks_of_multiprocessing, fails, tmp_path, nproc=2, quick_exit=True)
    assert values(outcomes) == [int(fails)] * 2
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["1" if fails else "None"] * 2
    if fails:
        cause = "ZeroDivisionError" if sys.version_info < (3, 12, 4) else "exited with status 1"
        assert cause in (tmp_path / "error1").read_text()
