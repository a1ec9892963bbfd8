"""What `Backend` derives from `all_to_all`, with threads as ranks."""

import queue
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from runtime_manager.comm.backends import Backend, base

EXPECTED = {"sum": torch.sum, "product": torch.prod, "max": torch.amax, "min": torch.amin}
SIZE = 3


class Queues(Backend):
    def __init__(self, rank, queues):
        super().__init__(rank, SIZE)
        self.queues = queues

    def all_to_all(self, sends, recvs):
        for peer, send in zip(range(SIZE), sends, strict=True):
            self.queues[self.rank][peer].put([] if send is None else send.flatten().tolist())
        for peer, recv in zip(range(SIZE), recvs, strict=True):
            values = self.queues[peer][self.rank].get(timeout=10)
            assert len(values) == (0 if recv is None else recv.numel())
            if values:
                recv.copy_(torch.tensor(values).view(recv.shape))


def on_ranks(call):
    queues = [[queue.SimpleQueue() for _ in range(SIZE)] for _ in range(SIZE)]
    with ThreadPoolExecutor(SIZE) as pool:
        list(pool.map(lambda rank: call(Queues(rank, queues), rank), range(SIZE)))


def test_moving_data():
    parts = [torch.tensor([[1, 2]]), None, torch.tensor(3)]

    def call(backend, rank):
        everywhere, at_root, share = (torch.zeros(n, dtype=torch.int64) for n in (3, 3, 2))
        backend.all_gather(parts[rank], everywhere, [16, 0, 8])
        backend.gather(parts[rank], at_root if rank == 1 else None, [16, 0, 8], dst=1)
        shares = list(torch.arange(6).view(3, 2)) if rank == 2 else [None] * SIZE
        backend.scatter(shares, share, src=2)
        copies = [torch.full((2,), rank), torch.tensor(10 * rank)]
        backend.broadcast(copies if rank == 1 else None, copies, src=1)
        assert everywhere.tolist() == [1, 2, 3]
        assert rank != 1 or at_root.tolist() == [1, 2, 3]
        assert share.tolist() == [2 * rank, 2 * rank + 1]
        assert [copy.tolist() for copy in copies] == [[1, 1], 10]

    on_ranks(call)


@pytest.mark.parametrize("op", EXPECTED)
@pytest.mark.parametrize("count", [0, 2, 20])
def test_reductions_in_several_steps(monkeypatch, op, count):
    monkeypatch.setattr(base, "BUCKET_BYTES", 3 * SIZE * 8)
    data = torch.randint(-9, 9, (SIZE, count), generator=torch.Generator().manual_seed(0))
    expected, lengths = EXPECTED[op](data, 0), [count // 4, 0, count - count // 4]

    def call(backend, rank):
        mine, at_root = data[rank].clone(), torch.full_like(expected, 99)
        part = torch.full((lengths[rank],), 99)
        backend.reduce(mine, at_root if rank == 2 else None, op, dst=2)
        backend.reduce_scatter(mine, part if len(part) else None, [8 * n for n in lengths], op)
        backend.all_reduce(mine, mine, op)
        assert rank != 2 or torch.equal(at_root, expected)
        assert torch.equal(part, expected.split(lengths)[rank])
        assert torch.equal(mine, expected)

    on_ranks(call)
