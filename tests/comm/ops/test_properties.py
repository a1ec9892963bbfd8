"""Each collective against the same computation in one process."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from tests.comm.ops.cases import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    MOVABLE,
    OPS,
    UNSIGNED,
    assert_apart,
    assert_same,
    build,
    combine,
    layouts,
    make,
    nestings,
    reduced,
    seeded,
    seeds,
    shapes,
)

pytestmark = pytest.mark.slow

ops = st.sampled_from(OPS)
reducible = st.sampled_from(FLOATS + COMPLEX + INTEGERS + UNSIGNED)
movable = st.sampled_from(MOVABLE)
# A layout for each rank: the ranks need not agree on it.
mixed = st.lists(layouts, min_size=3, max_size=3)


def inputs(manager, seed, dtype, shape_of, layout):
    ranks = range(manager.world_size)
    return [make(seed, r, dtype, shape_of(r), layout[r], manager.device) for r in ranks]


@seeded
@given(seed=seeds, op=ops, dtype=reducible, shape=shapes, layout=mixed)
def test_reductions(manager, seed, op, dtype, shape, layout):
    assume(not (dtype.is_complex and op in ("max", "min")))
    tensors = inputs(manager, seed, dtype, lambda rank: shape, layout)
    mine, expected, dst = tensors[manager.rank], reduced(tensors, op), seed % manager.world_size
    before = mine.clone()

    result = manager.all_reduce(mine, op)
    assert_same(result, expected, manager.device)
    assert_apart(result, mine)
    assert_same(manager.reduce(mine, op, dst=dst), expected if manager.rank == dst else None)
    if shape:
        dim = seed % len(shape) - len(shape)
        part = manager.reduce_scatter(mine, op, dim=dim)
        assert_same(part, expected.tensor_split(manager.world_size, dim)[manager.rank])
        assert_apart(part, mine)
    assert_same(mine, before)


@seeded
@given(seed=seeds, op=ops, dtype=reducible, shape=shapes, layout=mixed)
def test_inplace(manager, seed, op, dtype, shape, layout):
    assume(not (dtype.is_complex and op in ("max", "min")) and "expanded" not in layout)
    assume(dtype in FLOATS + COMPLEX or (op != "mean" and (dtype, op) != (torch.bool, "sum")))
    tensors = inputs(manager, seed, dtype, lambda rank: shape, layout)
    mine, expected = tensors[manager.rank], reduced(tensors, op).to(dtype)
    assert manager.all_reduce(mine, op, inplace=True) is mine
    assert_same(mine, expected)


@seeded
@given(seed=seeds, dtype=reducible, shape=shapes, weights=st.lists(st.integers(0, 3), min_size=3))
def test_weighted_mean(manager, seed, dtype, shape, weights):
    weights = weights[: manager.world_size]
    assume(any(weights))
    tensors = inputs(manager, seed, dtype, lambda rank: shape, ["dense"] * 3)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    expected = sum(w * t.to(wide) for w, t in zip(weights, tensors, strict=True)) / sum(weights)
    mine, weight = tensors[manager.rank], weights[manager.rank]
    if weight == 0 and dtype in FLOATS:
        mine = torch.full_like(mine, math.nan)
    result, number = manager.all_reduce((mine, 2 if weight else math.nan), "mean", weight=weight)
    assert number == 2
    assert result.dtype == (dtype if dtype in FLOATS + COMPLEX else torch.float64)
    torch.testing.assert_close(result, expected.to(result.dtype))


@seeded
@given(seed=seeds, dtype=movable, shape=shapes, layout=mixed)
def test_gathers(manager, seed, dtype, shape, layout):
    dim, dst = seed % max(len(shape), 1), seed % manager.world_size

    def shape_of(rank):
        return tuple(n * ((seed + rank) % 3) if i == dim else n for i, n in enumerate(shape))

    tensors = inputs(manager, seed, dtype, shape_of, layout)
    expected = torch.cat(tensors, dim) if shape else torch.stack(tensors)
    mine = tensors[manager.rank]
    result = manager.all_gather(mine, dim=dim)
    assert_same(result, expected, manager.device)
    assert_apart(result, mine)
    assert_same(manager.gather(mine, dst=dst, dim=dim), expected if manager.rank == dst else None)
    assert_same(manager.all_gather_object(mine), tensors, manager.device)
    assert_same(manager.gather_object(mine, dst=dst), tensors if manager.rank == dst else None)


@seeded
@given(seed=seeds, dtype=movable, sizes=st.lists(shapes, min_size=3, max_size=3), layout=mixed)
def test_broadcast_scatter_and_all_to_all(manager, seed, dtype, sizes, layout):
    me, size = manager.rank, manager.world_size
    table = [
        inputs(manager, seed + sender, dtype, lambda r, s=sender: sizes[(r + s) % 3], layout)
        for sender in range(size)
    ]
    src = seed % size
    for result, expected in [
        (manager.broadcast(table[me][0], src=src), table[src][0]),
        (manager.scatter(table[me] if me == src else None, src=src), table[src][me]),
        *zip(manager.all_to_all(table[me]), [row[me] for row in table], strict=True),
    ]:
        assert_same(result, expected, manager.device)
        assert_apart(result, expected)


@seeded
@given(seed=seeds, op=ops, nesting=nestings)
def test_nested_values(manager, seed, op, nesting):
    values = [build(nesting, seed, rank, manager.device) for rank in range(manager.world_size)]
    me = manager.rank

    def reduce(leaves):
        if isinstance(leaves[0], torch.Tensor):
            return reduced(leaves, op)
        if op == "mean":
            return sum(leaves) / len(leaves)
        return {"sum": sum, "max": max, "min": min, "product": math.prod}[op](leaves)

    def gather(leaves):
        if isinstance(leaves[0], torch.Tensor):
            return torch.cat([torch.atleast_1d(leaf) for leaf in leaves])
        return list(leaves)

    assert_same(manager.all_reduce(values[me], op), combine(values, me, reduce))
    assert_same(manager.all_gather(values[me]), combine(values, me, gather))
    assert_same(manager.gather(values[me]), combine(values, me, gather) if me == 0 else None)
    assert_same(manager.broadcast(values[me]), values[0])


@seeded
@given(seed=seeds, op=ops, dtype=st.sampled_from(FLOATS), shape=shapes)
def test_all_ranks_get_the_same_bits(manager, seed, op, dtype, shape):
    generator = torch.Generator().manual_seed(seed + manager.rank)
    mine = torch.randn(shape, generator=generator).to(manager.device, dtype)
    bits = manager.all_reduce(mine, op).cpu().reshape(-1).view(torch.uint8).numpy().tobytes()
    assert set(manager.all_gather_object(bits)) == {bits}
