"""Inputs that every rank can make for all ranks, and the one-process answers to them."""

import collections

import numpy as np
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

Pair = collections.namedtuple("Pair", "left right")

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32]
MOVABLE = [*FLOATS, *COMPLEX, *INTEGERS, *UNSIGNED, torch.float8_e4m3fn]
LAYOUTS = ["dense", "transposed", "strided", "expanded", "conjugated", "offset"]
OPS = ["sum", "mean", "max", "min", "product"]

# Shrinking would take the ranks down different paths.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
seeds = st.integers(0, 2**20)
layouts = st.sampled_from(LAYOUTS)
small_shapes = st.lists(st.integers(0, 4), max_size=3).map(tuple)
# On both sides of what rides with the agreement, and of a slot of shared memory.
shapes = st.one_of(small_shapes, st.sampled_from([(300,), (3, 7001), (140_001,)]))


def make(seed, rank, dtype, shape, layout="dense", device="cpu"):
    """Small whole numbers, so that every order of summation gives the same answer."""
    generator = torch.Generator().manual_seed(seed * 64 + rank)
    low = 0 if dtype in (torch.bool, torch.uint8, *UNSIGNED) else -3

    def draw(*size):
        values = torch.randint(low, 2 if dtype is torch.bool else 4, size, generator=generator)
        if dtype.is_complex:
            values = values + 1j * torch.randint(-3, 4, size, generator=generator)
        return values.to(dtype).to(device)

    if not shape:
        return draw(3)[1] if layout == "offset" else draw()
    if layout == "transposed":
        return draw(*shape[::-1]).permute(*reversed(range(len(shape))))
    if layout == "strided":
        return draw(*shape, 2)[..., 1]
    if layout == "expanded":
        return draw(1, *shape[1:]).expand(shape)
    if layout == "offset":
        return draw(shape[0] + 1, *shape[1:])[1:]
    return draw(*shape).conj() if layout == "conjugated" else draw(*shape)


def reduced(tensors, op):
    stack = torch.stack([tensor.cpu() for tensor in tensors])
    dtype, inexact = stack.dtype, stack.is_floating_point() or stack.is_complex()
    if dtype in UNSIGNED:
        stack = stack.long()
    if op in ("max", "min"):
        return (stack.amax(0) if op == "max" else stack.amin(0)).to(dtype)
    if op == "mean":
        return stack.mean(0) if inexact else stack.double().mean(0)
    return stack.sum(0) if op == "sum" else stack.prod(0)


def assert_same(actual, expected, device=None):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert device is None or actual.device == device
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        wide = torch.complex128 if expected.is_complex() else torch.float64
        tolerance = torch.finfo(expected.dtype).eps if expected.dtype in FLOATS + COMPLEX else 0
        torch.testing.assert_close(
            actual.cpu().to(wide), expected.cpu().to(wide), rtol=tolerance, atol=0, equal_nan=True
        )
    elif isinstance(expected, np.ndarray):
        assert actual.dtype == expected.dtype
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key], device)
    elif isinstance(expected, list | tuple):
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs, device)
    else:
        assert actual == expected


def assert_apart(result, source):
    if result.numel() and source.numel():
        assert result.untyped_storage().data_ptr() != source.untyped_storage().data_ptr()


# A nesting is a tree whose leaves are recipes: ("int" | "float" | "numpy" | "tensor", ...).
recipes = st.one_of(
    st.just(("int",)),
    st.just(("float",)),
    st.tuples(st.just("numpy"), st.sampled_from([torch.float32, torch.int16]), small_shapes),
    st.tuples(st.just("tensor"), st.sampled_from(FLOATS + INTEGERS), shapes, layouts),
).map(lambda recipe: {"recipe": recipe})
nestings = st.recursive(
    recipes,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(tuple),
        st.builds(Pair, inner, inner),
        st.dictionaries(st.sampled_from(["a", "b", 1, (2, "c")]), inner, max_size=3),
    ),
    max_leaves=6,
)


def build(nesting, seed, rank, device="cpu"):
    """One rank's value. Odd ranks insert the keys of a dict in the opposite order."""
    if isinstance(nesting, dict) and "recipe" in nesting:
        kind, *details = nesting["recipe"]
        if kind == "int":
            return (seed + rank) % 5 - 2
        if kind == "float":
            return ((seed + rank) % 7) / 4
        tensor = make(seed, rank, *details, device=device if kind == "tensor" else "cpu")
        return tensor.numpy() if kind == "numpy" else tensor
    if isinstance(nesting, dict):
        items = [(k, build(v, seed + i, rank, device)) for i, (k, v) in enumerate(nesting.items())]
        return dict(items[::-1] if rank % 2 else items)
    items = [build(inner, seed + index, rank, device) for index, inner in enumerate(nesting)]
    return Pair(*items) if isinstance(nesting, Pair) else tuple(items)


def combine(values, own, function):
    """Apply `function` to the ranks' leaves, keeping the containers of rank `own`."""
    mine = values[own]
    if isinstance(mine, dict):
        return {key: combine([value[key] for value in values], own, function) for key in mine}
    if isinstance(mine, tuple):
        items = [combine(column, own, function) for column in zip(*values, strict=True)]
        return Pair(*items) if isinstance(mine, Pair) else tuple(items)
    if isinstance(mine, np.ndarray):
        return function([torch.from_numpy(value) for value in values]).numpy()
    return function(values)
