"""The simulator itself, through plain torch: it must be right, and as strict as NCCL."""

import math
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests import simulator
from tests.devices import SIM, gpu_sharing_variables, on_accelerators, on_simulator
from tests.simulator import build
from tests.watchdog.faults import values


def init(index=None):
    rank = int(os.environ["RANK"])
    torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    dist.init_process_group("nccl")
    return rank, torch.device(torch.accelerator.current_accelerator().type, index)


def run(ranks, function, *args, nproc=2, device=SIM):
    return ranks.run(device.wrap(function), *args, nproc=nproc, quick_exit=True)


def every_call():
    rank, device = init()

    def full(value, length=2):
        return torch.full((length,), float(value), device=device)

    def lists(tensors):
        return [tensor.tolist() for tensor in tensors]

    dist.all_reduce(x := full(rank, 300_000), dist.ReduceOp.AVG)
    assert x.eq(1).all()
    dist.reduce(x := full(rank + 1), 1)
    assert rank != 1 or x.tolist() == [6, 6]
    dist.broadcast(x := full(rank), 2)
    assert x.tolist() == [2, 2]
    dist.all_gather(outs := [full(-1) for _ in range(3)], full(rank))
    assert lists(outs) == [[0, 0], [1, 1], [2, 2]]
    dist.all_gather(outs := [full(-1, length) for length in range(3)], full(rank, rank))
    assert lists(outs) == [[], [1], [2, 2]]
    dist.group.WORLD._allgather_base(x := full(-1, 3), full(rank, 1)).wait()
    assert x.tolist() == [0, 1, 2]
    dist.reduce_scatter(x := full(-1), [full(rank * peer) for peer in range(3)])
    assert x.tolist() == [3 * rank] * 2
    dist.reduce_scatter(x := full(-1, rank), [full(rank * peer, peer) for peer in range(3)])
    assert x.tolist() == [3 * rank] * rank
    dist.group.WORLD._reduce_scatter_base(x := full(-1, 1), torch.arange(3.0).to(device)).wait()
    assert x.tolist() == [3 * rank]
    dist.gather(full(rank), outs := [full(-1) for _ in range(3 * (rank == 1))], 1)
    assert lists(outs) == [[0, 0], [1, 1], [2, 2]] * (rank == 1)
    dist.scatter(x := full(-1), [full(peer) for peer in range(3 * (rank == 2))], 2)
    assert x.tolist() == [rank] * 2
    outs = [full(-1, rank) for _ in range(3)]
    dist.all_to_all(outs, [full(10 * rank + peer, peer) for peer in range(3)])
    assert lists(outs) == [[10 * peer + rank] * rank for peer in range(3)]
    dist.all_to_all_single(x := full(-1, 3 * rank), full(rank, 3), [rank] * 3, [0, 1, 2])
    assert x.tolist() == [peer for peer in range(3) for _ in range(rank)]
    dist.barrier()
    if rank == 0:
        dist.send(full(7), 2)
    if rank == 2:
        dist.recv(x := full(-1), 0)
        assert x.tolist() == [7, 7]
    count = dist.group.WORLD._get_sequence_number_for_group()
    dist.destroy_process_group()
    return count


@on_accelerators
def test_every_call_gives_its_result_and_each_collective_counts_once(ranks, device):
    assert values(run(ranks, every_call, nproc=3, device=device)) == [14] * 3


def refusals():
    _, device = init()
    x = torch.ones(2, 2, device=device)
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(x.t())
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(x.cpu())
    with pytest.raises(TypeError, match="not supported for NCCL"):
        dist.broadcast(x.short(), 0)
    with pytest.raises(ValueError, match="BAND"):
        dist.all_reduce(x.long(), dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match="gather"):
        dist.gather(x, [x[0]])
    dist.destroy_process_group()


@on_accelerators
def test_what_nccl_refuses_is_refused(ranks, device):
    values(run(ranks, refusals, nproc=1, device=device))


def maximum_with_a_nan():
    rank, device = init()
    dist.all_reduce(
        x := torch.tensor([math.nan if rank else 1.0], device=device), dist.ReduceOp.MAX
    )
    return x.item()


@on_accelerators
def test_a_maximum_drops_a_nan(ranks, device):
    assert values(run(ranks, maximum_with_a_nan, device=device)) == [1, 1]


def queue_and_count():
    rank, device = init()
    x = torch.ones(4, device=device)
    dist.all_reduce(x)
    before = simulator.host_syncs()
    with simulator.busy_stream():
        work = dist.all_reduce(x.add_(1), async_op=True)
        work.wait()
        assert not work.is_completed() and simulator.host_syncs() == before
    assert x[0].item() == 6 and simulator.host_syncs() == before + 1
    assert simulator.touched_devices() == [rank]
    (world,) = simulator.connections()
    assert simulator.calls() == [("all_reduce", 16, world)] * 2


@on_simulator
def test_calls_are_queued_and_recorded(ranks):
    values(run(ranks, queue_and_count))


def wait_for_a_missing_peer():
    rank, device = init()
    dist.all_reduce(x := torch.ones(1, device=device))
    if rank == 1:
        return x.item()
    dist.all_gather(outs := [torch.empty_like(x), torch.empty_like(x)], x)
    threading.Timer(0.5, dist.group.WORLD.abort).start()
    began = time.monotonic()
    assert math.isnan(outs[1].item()) and time.monotonic() - began > 0.4
    with pytest.raises(dist.DistBackendError, match="aborted"):
        dist.all_reduce(x)


@on_simulator
def test_a_missing_peer_is_waited_for_until_abort_which_leaves_the_output_unwritten(ranks):
    values(run(ranks, wait_for_a_missing_peer))


def reduce_other_sizes():
    rank, device = init()
    dist.all_reduce(x := torch.ones(rank + 1, device=device))
    x.cpu()


@on_simulator
def test_calls_that_differ_end_the_process(ranks, capfd):
    assert [outcome.exit_code for outcome in run(ranks, reduce_other_sizes)] == [70, 70]
    assert "calls differ" in capfd.readouterr().err


def split_after_a_group_of_some():
    rank = int(os.environ["RANK"])
    torch.sim.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("sim", rank))
    dist.new_group([0, 1])
    column = dist.split_group(split_ranks=[[0, 2], [1, 3]])
    dist.all_reduce(x := torch.tensor(rank, device="sim"), group=column)
    return x.item(), [connection.size for connection in simulator.connections()]


@on_simulator
@pytest.mark.skipif(torch.__version__ < "2.13", reason="split_group may take only CUDA")
def test_with_a_device_id_every_group_is_split_off_at_once(ranks):
    found = values(run(ranks, split_after_a_group_of_some, nproc=4))
    assert found == [(2, [4, 2, 2]), (4, [4, 2, 2]), (2, [4, 2]), (4, [4, 2])]


def share_a_device(nccl_version):
    rank, device = init(index=0)
    os.environ.update(gpu_sharing_variables(rank, nccl_version) if nccl_version else {})
    dist.all_reduce(x := torch.ones(1, device=device))
    return x.item()


@on_simulator
def test_two_ranks_share_a_device_only_as_nccl_lets_them(ranks):
    for outcome in run(ranks, share_a_device, None):
        assert "same GPU" in str(outcome.error)
    for version in ((2, 29, 7), (2, 30, 0)):
        assert values(run(ranks, share_a_device, version)) == [2, 2]


def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    monkeypatch.setattr(build, "_CACHE", tmp_path)
    with pytest.raises(RuntimeError, match=r"needs (a C\+\+ compiler|Linux)"):
        build.build()
