"""One use of each collective, with its answer, for `tests/invariant.py`.

A scenario takes the runtime and a step number, and returns a call and what that must return. The
values depend on the step, so ranks that are out of step get a wrong one.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import nn

from runtime_manager import MismatchError

SCENARIOS = {}
LARGE = 300_000  # Travels alone, and not with the exchange.


@dataclass
class Record:
    name: str
    data: torch.Tensor


def plain(value):
    """As something that `==` can compare."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy().tobytes(), value.shape
    if isinstance(value, np.ndarray):
        return value.tobytes(), value.shape
    if isinstance(value, dict | Record):
        return {key: plain(item) for key, item in getattr(value, "__dict__", value).items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


class Data:
    """Every rank's tensor for one step."""

    def __init__(self, manager, step, length=4):
        self.ranks = range(manager.world_size)
        base = torch.arange(length, dtype=torch.float32) % 7 + 8 * step
        self.all = [base + 6 * rank for rank in self.ranks]
        self.sum = sum(self.all)
        self.mine = self.all[manager.rank].to(manager.device, copy=True)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def small_and_large(function):
    for name, length in [("small", 4), ("large", LARGE)]:
        SCENARIOS[f"{function.__name__}, {name}"] = partial(_with_data, function, length)
    return function


def _with_data(function, length, manager, step):
    return function(manager, Data(manager, step, length))


@scenario
def barrier(m, step):
    return partial(m.barrier, timeout=20, key=step), None


@scenario
def flags(m, step):
    return partial(m.sync_any, m.rank == 1 and step % 2), step % 2 == 1


@small_and_large
def all_reduce(m, x):
    return partial(m.all_reduce, x.mine), x.sum


@scenario
def all_reduce_nested(m, step):
    x, n = Data(m, step), m.world_size
    value = {"a": [x.mine.half(), x.mine], "b": (step, np.full(2, step)), "c": x.mine.long()}
    answer = {"a": [x.sum.half(), x.sum], "b": (n * step, np.full(2, n * step)), "c": x.sum.long()}
    return partial(m.all_reduce, value), answer


@small_and_large
def all_reduce_in_place(m, x):
    return partial(m.all_reduce, x.mine, "max", inplace=True), x.all[-1]


@scenario
def all_reduce_in_place_widened(m, step):
    x = Data(m, step)
    return partial(m.all_reduce, [x.mine.int()], inplace=True), [x.sum.int()]


@small_and_large
def all_reduce_weighted(m, x):
    call = partial(m.all_reduce, (x.mine, m.rank), "mean", weight=int(m.rank < 2))
    return call, (x.all[0] + 3, 0.5)


@small_and_large
def reduce(m, x):
    return partial(m.reduce, x.mine, dst=1), x.sum if m.rank == 1 else None


@small_and_large
def reduce_scatter(m, x):
    return partial(m.reduce_scatter, x.mine), x.sum.tensor_split(m.world_size)[m.rank]


@small_and_large
def all_gather(m, x):
    answer = torch.cat([x.all[rank][rank:] for rank in x.ranks])
    return partial(m.all_gather, x.mine[m.rank :]), answer


@scenario
def all_gather_nested(m, step):
    x = Data(m, step)
    value = {"x": x.mine[None, m.rank :], "ids": [str(step)], "none": None, "rank": m.rank}
    rows = nn.utils.rnn.pad_sequence([x.all[rank][rank:] for rank in x.ranks], batch_first=True)
    answer = {"x": rows, "ids": [str(step)] * m.world_size, "none": None, "rank": [*x.ranks]}
    return partial(m.all_gather, value, pad_value=0), answer


@small_and_large
def gather(m, x):
    return partial(m.gather, x.mine), torch.cat(x.all) if m.rank == 0 else None


@small_and_large
def broadcast(m, x):
    return partial(m.broadcast, {"x": x.mine}), {"x": x.all[0]}


@small_and_large
def broadcast_object(m, x):
    return partial(m.broadcast, Record("a", x.mine)), Record("a", x.all[0])


@small_and_large
def scatter(m, x):
    return partial(m.scatter, [x.mine + rank for rank in x.ranks]), x.all[0] + m.rank


@small_and_large
def all_to_all(m, x):
    answer = [theirs[m.rank :] for theirs in x.all]
    return partial(m.all_to_all, [x.mine[rank:] for rank in x.ranks]), answer


@small_and_large
def all_gather_object(m, x):
    answer = [Record(str(rank), x.all[rank]) for rank in x.ranks]
    return partial(m.all_gather_object, Record(str(m.rank), x.mine)), answer


@small_and_large
def gather_object(m, x):
    def item(tensor):
        return tensor.cpu().numpy(), tensor.cpu().numpy().tobytes()

    answer = [item(theirs) for theirs in x.all] if m.rank == 0 else None
    return partial(m.gather_object, item(x.mine)), answer


@scenario
def recording(m, step):
    x = Data(m, step)
    return partial(m.all_reduce, x.mine.requires_grad_()), x.sum


def _backward(forward, gradient, m, step):
    x = Data(m, step, m.world_size)
    result = forward(m, x.mine.requires_grad_())
    seed = torch.full_like(result, step + 1.0)
    answer = torch.full((m.world_size,), (step + 1.0) * gradient(m))
    return lambda: torch.autograd.grad(result, x.mine, seed)[0], answer


for _name, _forward, _gradient in [
    ("sum", lambda m, x: m.all_reduce(x), lambda m: m.world_size),
    (
        "max",
        lambda m, x: m.all_reduce(x, "max"),
        lambda m: (m.rank + 1 == m.world_size) * (m.rank + 1),
    ),
    ("reduce", lambda m, x: m.reduce(x), lambda m: 1),
    ("reduce_scatter", lambda m, x: m.reduce_scatter(x), lambda m: 1),
    ("all_gather", lambda m, x: m.all_gather(x), lambda m: m.world_size),
    ("gather", lambda m, x: m.gather(x), lambda m: 1),
    ("broadcast", lambda m, x: m.broadcast(x), lambda m: m.world_size * (m.rank == 0)),
    ("scatter", lambda m, x: m.scatter(x), lambda m: m.rank == 0),
    ("all_to_all", lambda m, x: torch.cat(m.all_to_all(x.split(1))), lambda m: 1),
]:
    SCENARIOS[f"backward of {_name}"] = partial(_backward, _forward, _gradient)


@scenario
def mismatch(m, step):
    return partial(m.all_reduce, torch.ones(m.rank + 1)), MismatchError


@scenario
def bad_argument(m, step):
    return partial(m.all_reduce, 1, "sum" if m.rank else "add"), MismatchError


def _linear(m, step, device):
    module = nn.Linear(2, 2, bias=False, device=device)
    nn.init.constant_(module.weight, step + m.rank)
    return module, torch.full((2, 2), float(step))


@scenario
def place_module(m, step):
    module, answer = _linear(m, step, "meta" if m.rank else "cpu")
    return lambda: m.place_module(module).weight, answer


@scenario
def broadcast_parameters(m, step):
    module, answer = _linear(m, step, m.device)
    return lambda: m.broadcast_parameters(module) or module.weight, answer


class _Counted(nn.Linear):
    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count


@scenario
def wrap_ddp_with_extra_state(m, step):
    module = _Counted(2, 2, device=m.device).train(m.is_main)
    module.count = step + m.rank
    return lambda: [m.wrap_ddp(module).module.count, module.training], [step, True]


@scenario
def wrap_ddp(m, step):
    module, answer = _linear(m, step, m.device)
    return lambda: m.wrap_ddp(module).module.weight, answer


@scenario
def wrap_fsdp(m, step):
    module, answer = _linear(m, step, "meta" if m.rank else "cpu")
    rows = answer[m.rank : m.rank + 1]
    return lambda: m.wrap_fsdp(module).weight.to_local(), rows


@scenario
def new_group(m, step):
    return lambda: m.new_group(range(m.world_size)).ranks, list(range(m.world_size))


@scenario
def first_call_of_a_group(m, step):
    x, group = Data(m, step, LARGE), m.new_group(range(m.world_size))
    return partial(group.all_reduce, x.mine), x.sum
