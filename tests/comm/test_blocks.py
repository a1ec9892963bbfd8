"""Data that travels in several buckets or blocks, against one process."""

import random

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from runtime_manager.comm import buckets
from runtime_manager.comm.backends import base
from tests.comm.jobs import on_each_backend

pytestmark = pytest.mark.slow

DTYPES = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int16, torch.complex64)


def tensor(rng, shape, dtype, device):
    """Small whole numbers, so that sums are exact, in a random layout."""
    generator = torch.Generator().manual_seed(rng.randrange(2**30))
    layout = rng.choice(("dense", "dense", "transposed", "strided"))
    data = torch.randint(8, shape, generator=generator).to(dtype).to(device)
    if layout == "transposed":
        return data.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([data, data], -1)[..., 0] if layout == "strided" else data


def padded_cat(parts, dim, value):
    shape = [max(lengths) for lengths in zip(*(part.shape for part in parts), strict=True)]
    wholes = []
    for part in parts:
        shape[dim] = part.shape[dim]
        wholes.append(torch.full(shape, value, dtype=part.dtype))
        wholes[-1][tuple(map(slice, part.shape))] = part
    return torch.cat(wholes, dim)


def same(got, expected):
    assert_close(got, expected, rtol=0, atol=0, check_device=False)


def check_every_collective(m, rng, lengths, leaves):
    ranks, root, ndim = range(m.world_size), rng.randrange(m.world_size), len(lengths)
    dim = rng.randrange(ndim)
    kinds = [(rng.choice(DTYPES), rng.choice(("cpu", m.device))) for _ in range(leaves)]
    shapes = [[rng.choice(choices) for choices in lengths] for _ in kinds]

    def draw(varying):
        """This rank's list of tensors, and each tensor's column of all ranks' on the CPU."""
        columns = [
            [
                tensor(
                    rng,
                    [rng.choice(lengths[d]) if d in varying else shape[d] for d in range(ndim)],
                    *kind,
                )
                for _ in ranks
            ]
            for shape, kind in zip(shapes, kinds, strict=True)
        ]
        return [c[m.rank] for c in columns], [[t.cpu().clone() for t in c] for c in columns]

    def at_root(value):
        return value if m.rank == root else None

    mine, columns = draw(())
    sums = [torch.stack(column).sum(0) for column in columns]
    same(m.all_reduce(mine), sums)
    same(m.reduce(mine, dst=root), at_root(sums))
    same(m.reduce_scatter(mine[0], dim=dim), sums[0].tensor_split(len(ranks), dim)[m.rank])
    chosen = [c[root] if c[0].dtype not in DTYPES[3:5] else c[root].double() for c in columns]
    same(m.all_reduce(mine, "mean", weight=int(m.rank == root)), chosen)
    m.all_reduce(mine, inplace=True)
    same(mine, [total.to(dtype) for total, (dtype, _) in zip(sums, kinds, strict=True)])

    mine, columns = draw(())
    m.broadcast_parameters(mine, src=root)
    same(mine, [column[root] for column in columns])

    mine, columns = draw([dim])
    same(m.all_gather(mine, dim=dim), whole := [torch.cat(column, dim) for column in columns])
    same(m.gather(mine, dim=dim, dst=root), at_root(whole))

    mine, columns = draw(range(ndim))
    whole = [padded_cat(column, dim, -1) for column in columns]
    same(m.all_gather(mine, dim=dim, pad_value=-1), whole)
    same(m.gather(mine, dim=dim, dst=root, pad_value=-1), at_root(whole))
    rows = [[column[rank] for column in columns] for rank in ranks]
    same(m.broadcast(mine, src=root), rows[root])
    same(m.all_gather_object(mine), rows)
    same(m.gather_object(mine, dst=root), at_root(rows))
    same(
        m.scatter([[t[rank:] for t in mine] for rank in ranks], src=root),
        [t[m.rank :] for t in rows[root]],
    )
    same(m.all_to_all([mine[0][rank:] for rank in ranks]), [t[m.rank :] for t in columns[0]])


@on_each_backend(3)
def test_with_tiny_buckets(manager, backend):
    # Each rank is a process of this test's own.
    buckets.BUCKET_BYTES = buckets.DEVICE_BUCKET_BYTES = base.BUCKET_BYTES = 192
    buckets.ALONE_BYTES = 48
    if backend == "gloo":  # Else all of it would travel with the exchange.
        manager.barrier()
        manager._comm._host.inline_bytes = 47
    for seed in range(25):
        rng = random.Random(seed)
        lengths = [(0, 1, 2, 2, 5, 9)] * rng.randint(1, 3)
        check_every_collective(manager, rng, lengths, leaves=rng.randint(1, 4))


@on_each_backend(3, accelerators=False)
def test_with_two_rows_that_fill_more_than_a_bucket(manager, backend):
    rng = random.Random(4)
    length = buckets.BUCKET_BYTES // 16 + 1
    check_every_collective(manager, rng, [(2,), (length, length + 7)], leaves=1)


@on_each_backend(3, accelerators=False)
def test_a_large_sum_whichever_ranks_hold_it_densely(manager, backend):
    ramp = torch.arange(buckets.BUCKET_BYTES // 2.0).view(2, -1) % 50
    for strided in ((), (1,), (0, 1, 2)):
        for inplace in (False, True):
            x = ramp + manager.rank
            value = [x.T.contiguous().T if manager.rank in strided else x, x.half(), x[0, :3] + 0]
            mean = ramp + 1
            got = manager.all_reduce(value, "mean", inplace=inplace)
            assert_close(got, [mean, mean.half(), mean[0, :3]], rtol=0, atol=0)


@on_each_backend(2, accelerators=False)
def test_large_arrays_and_bytes_in_objects(manager, backend):
    array = np.arange(buckets.BUCKET_BYTES // 8 + 3)
    got = manager.broadcast(("a", array, array.tobytes(), array[::-1]) if manager.is_main else None)
    assert got[2] == array.tobytes() and got[1].flags.writeable
    assert np.array_equal(got[1], array) and np.array_equal(got[3], array[::-1])
