"""The caches of plans and keys stay within their bound, whatever is sent."""

import gc
import tracemalloc

import pytest
import torch

from runtime_manager.comm import caches

BOUND = 1 << 20

CALLS = {
    "many keys": lambda m, n: m.broadcast({f"{n}.{i}": i for i in range(2000)}),
    "long keys": lambda m, n: m.all_reduce({str(n) * 100_000: 1}),
    "long labels": lambda m, n: m.barrier(key=str(n) * 100_000),
    "many numbers": lambda m, n: m.all_reduce([1] * (10_000 + n)),
    "many tensors": lambda m, n: m.all_gather([torch.ones(n + 1)] * 100),
    "many objects": lambda m, n: m.all_gather_object([torch.ones(n + 1) for _ in range(100)]),
}


@pytest.mark.parametrize("call", CALLS)
def test_new_values_do_not_pile_up(runtime, monkeypatch, call):
    monkeypatch.setattr(caches, "_MOST_BYTES", BOUND)
    tracemalloc.start()
    try:
        held = []
        for step in range(30):
            CALLS[call](runtime, step)
            gc.collect(0)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert max(held) < 2 * BOUND + held[0]
