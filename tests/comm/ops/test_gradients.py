"""The gradient of a collective is that of the sum of all ranks' losses in one process."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st

from runtime_manager import MismatchError
from tests.comm.ops.cases import OPS, assert_same, make, seeded, seeds, shapes

pytestmark = pytest.mark.slow

ALONG = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


def reduce_here(xs, op):
    return ALONG[op](torch.stack(xs), 0)


def only_on(root, rank, result):
    return result if rank == root else result.flatten()[:0]


# For each method: the distributed call, and what rank r of n would get in one process.
METHODS = {
    "all_reduce": (
        lambda m, x, op, root: m.all_reduce(x, op),
        lambda xs, op, root, r, n: reduce_here(xs, op),
    ),
    "weighted": (
        lambda m, x, op, root: m.all_reduce(x, "mean", weight=(m.rank + 1) % 3),
        lambda xs, op, root, r, n: (
            sum((i + 1) % 3 * x for i, x in enumerate(xs)) / min(2 * n - 1, 3)
        ),
    ),
    "reduce": (
        lambda m, x, op, root: m.reduce(x, op, dst=root),
        lambda xs, op, root, r, n: only_on(root, r, reduce_here(xs, op)),
    ),
    "reduce_scatter": (
        lambda m, x, op, root: m.reduce_scatter(x.flatten(), op),
        lambda xs, op, root, r, n: reduce_here(xs, op).flatten().tensor_split(n)[r],
    ),
    "broadcast": (
        lambda m, x, op, root: m.broadcast({"x": x, "n": 1}, src=root)["x"],
        lambda xs, op, root, r, n: xs[root],
    ),
    "all_gather": (
        lambda m, x, op, root: m.all_gather(x[m.rank :] if x.ndim else x),
        lambda xs, op, root, r, n: torch.cat(
            [torch.atleast_1d(x)[i * bool(x.ndim) :] for i, x in enumerate(xs)]
        ),
    ),
    "gather": (
        lambda m, x, op, root: m.gather(x, dst=root, dim=-1),
        lambda xs, op, root, r, n: only_on(root, r, torch.cat(torch.atleast_1d(xs), -1)),
    ),
    "scatter": (
        lambda m, x, op, root: m.scatter(x.flatten().tensor_split(m.world_size), src=root),
        lambda xs, op, root, r, n: xs[root].flatten().tensor_split(n)[r],
    ),
    "all_to_all": (
        lambda m, x, op, root: torch.cat(m.all_to_all(x.flatten().tensor_split(m.world_size))),
        lambda xs, op, root, r, n: torch.cat([x.flatten().tensor_split(n)[r] for x in xs]),
    ),
}


def loss(seed, rank, result):
    """Not linear, so that the second derivative says something."""
    weights = make(seed + 1, rank, result.dtype, tuple(result.shape), device=result.device)
    return (weights * result * result).real.sum()


def gradients(total, xs, seed, ranks):
    first = torch.autograd.grad(total, xs, create_graph=True, materialize_grads=True)
    again = sum(loss(seed + 7, rank, grad) for rank, grad in zip(ranks, first, strict=True))
    again = again + 0 * xs[0].sum().real  # In the graph even if every tensor is empty.
    return first, torch.autograd.grad(again, xs, materialize_grads=True)


@seeded
@given(
    seed=seeds,
    method=st.sampled_from(sorted(METHODS)),
    op=st.sampled_from(OPS),
    dtype=st.sampled_from([torch.float64, torch.complex128]),
    shape=shapes,
)
def test_first_and_second_derivatives(manager, seed, method, op, dtype, shape):
    assume(not (dtype.is_complex and op in ("max", "min")))
    me, n, root = manager.rank, manager.world_size, seed % manager.world_size
    xs = [make(seed, r, dtype, shape, device=manager.device).requires_grad_() for r in range(n)]
    distributed, here = METHODS[method]
    total = sum(loss(seed, r, here(xs, op, root, r, n)) for r in range(n))
    first, second = gradients(total, xs, seed, range(n))

    x = xs[me].detach().requires_grad_()
    mine = gradients(loss(seed, me, distributed(manager, x, op, root)), [x], seed, [me])
    torch.testing.assert_close(mine[0][0], first[me])
    torch.testing.assert_close(mine[1][0], second[me])


def test_second_derivative_when_only_dst_is_not_linear(manager):
    x = torch.tensor(2.0, device=manager.device, requires_grad=True)
    total = manager.reduce(x)
    (slope,) = torch.autograd.grad(
        total**3 if manager.is_main else total.sum(), x, create_graph=True
    )
    slope.backward()
    n = manager.world_size
    assert (slope, x.grad) == (3 * (2 * n) ** 2, n * 6 * (2 * n))


def test_known_gradients_of_two_ranks(manager):
    pair = manager.new_group(range(min(2, manager.world_size)))
    if pair is None or pair.world_size == 1:
        assert manager.rank == 2 or manager.world_size == 1
        return
    for call, expected in [
        (pair.reduce, [[1] * 4, [1] * 4]),
        (pair.broadcast, [[11] * 4, [0] * 4]),
        (pair.all_gather, [[11] * 4, [11] * 4]),
        (pair.all_reduce, [[11] * 4, [11] * 4]),
        (pair.reduce_scatter, [[1, 1, 10, 10], [1, 1, 10, 10]]),
        (lambda x: pair.all_reduce(x, "max"), [[0, 11, 5.5, 5.5], [11, 0, 5.5, 5.5]]),
    ]:
        x = torch.tensor([[1.0, 5, 3, 0], [2.0, 4, 3, 0]][pair.rank], requires_grad=True)
        (call(x).sum() * [1, 10][pair.rank]).backward()
        assert x.grad.tolist() == expected[pair.rank]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_one_recording_rank_makes_all_record(manager, mode):
    n = manager.world_size
    for method, (distributed, here) in METHODS.items():
        xs = [make(3, r, torch.float64, (6,), device=manager.device) for r in range(n)]
        xs[0].requires_grad_()
        total = sum(here(xs, "product", 0, r, n).sum() for r in range(n))
        (expected,) = torch.autograd.grad(total, xs[0])
        with torch.enable_grad() if manager.is_main else mode():
            x = xs[0] if manager.is_main else xs[manager.rank].clone()
            if method == "all_to_all":
                results = manager.all_to_all(x.tensor_split(n))
            else:
                results = [distributed(manager, x, "product", 0)]
        sum(result.sum() for result in results).backward()
        if manager.is_main:
            torch.testing.assert_close(x.grad, expected)


def test_no_graph_without_a_recording_input(manager):
    x = torch.ones(6, device=manager.device, requires_grad=True)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert manager.reduce(x, dst=0) is None or manager.is_main
            for name in METHODS.keys() - {"reduce", "gather"}:
                assert not METHODS[name][0](manager, x, "max", 0).requires_grad
    assert not manager.broadcast(("text", x))[1].requires_grad
    assert not manager.all_gather_object(x)[0].requires_grad


def test_leaves_of_one_call_have_separate_graphs(manager):
    a, b = (torch.ones(2, device=manager.device, requires_grad=True) for _ in range(2))
    result = manager.all_reduce({"a": a * 2, "b": b * 3, "count": 1})
    result["a"].mul_(2).sum().backward()
    assert b.grad is None
    result["b"].sum().backward()
    assert (a.grad[0], b.grad[0]) == (4 * manager.world_size, 3 * manager.world_size)


def test_skipping_a_backward_is_a_mismatch(manager):
    a, b = (torch.ones(2, device=manager.device, requires_grad=True) for _ in range(2))
    first, second = manager.all_reduce(a), manager.all_reduce(b)
    if manager.is_distributed:
        with pytest.raises(MismatchError, match="backpropagate"):
            (second if manager.rank == 1 else first).sum().backward()
    assert a.grad is None
    assert b.grad is None
    assert manager.all_reduce(1) == manager.world_size


def test_contrastive_loss_under_ddp(manager):
    def contrast(model, batch, gather):
        left, right = gather(model(batch[:, 0])), gather(model(batch[:, 1]))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))

    torch.manual_seed(0)
    data = torch.randn(7, 2, 5, dtype=torch.float64).to(manager.device)
    model = torch.nn.Linear(5, 3).to(manager.device, torch.float64)
    (expected,) = torch.autograd.grad(contrast(model, data, lambda x: x), model.weight)
    ddp = manager.wrap_ddp(model)
    contrast(ddp, manager.shard(data), manager.all_gather).backward()
    torch.testing.assert_close(model.weight.grad, expected)


def test_inside_compile(manager):
    @torch.compile(backend="aot_eager")
    def step(x):
        manager.barrier()
        total = manager.all_reduce(x.sin(), "mean") + manager.all_reduce(1)
        return manager.all_gather(total).cos().sum()

    n = manager.world_size
    for seed in range(3):
        xs = [make(seed, r, torch.float32, (4,)).requires_grad_() for r in range(n)]
        expected = (torch.stack(xs).sin().mean(0) + n).cos().sum() * n
        x = xs[manager.rank].detach().to(manager.device).requires_grad_()
        actual = step(x)
        torch.testing.assert_close(actual.cpu(), expected)
        actual.backward()
        torch.testing.assert_close(
            x.grad.cpu(), torch.autograd.grad(n * expected, xs)[manager.rank]
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_autocast_and_default_device_change_nothing(manager, dtype):
    x = make(1, manager.rank, dtype, (6,), device=manager.device)
    calls = [call for name, (call, _) in METHODS.items() if name != "all_to_all"]
    expected = [call(manager, x, "product", 0) for call in calls]
    with torch.autocast(manager.device.type, torch.bfloat16), torch.device("meta"):
        actual = [call(manager, x, "product", 0) for call in calls]
    assert_same(actual, expected, manager.device)
