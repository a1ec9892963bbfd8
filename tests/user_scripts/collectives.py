"""What a type checker makes of the collectives. It is checked, and never run."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import assert_type

from runtime_manager import DistributedRuntime

manager = DistributedRuntime()
x = torch.ones(2)

assert_type(manager.all_reduce(x), Tensor)
assert_type(manager.all_reduce(torch.nn.Parameter(x)), Tensor)
assert_type(manager.all_reduce(1), int)
assert_type(manager.all_reduce(1, "mean"), float)
assert_type(manager.all_reduce({"loss": x}, "mean", weight=2), dict[str, Tensor])
assert_type(manager.reduce(x), Tensor | None)
assert_type(manager.reduce_scatter(x), Tensor)
assert_type(manager.broadcast("run" if manager.is_main else None), str)
assert_type(manager.broadcast(), Any)
assert_type(manager.all_gather(x), Tensor)
assert_type(manager.all_gather(manager.rank), list[int])
assert_type(manager.all_gather({"logits": x}), dict[str, Tensor])
assert_type(manager.all_gather({"loss": 0.5}), Any)
assert_type(manager.gather(x), Tensor | None)
assert_type(manager.scatter(["a"] if manager.is_main else None), str)
assert_type(manager.all_gather_object({1}), list[set[int]])
assert_type(manager.shard(x), Tensor)
assert_type(manager.local_group.all_reduce(x), Tensor)

# Strict mypy reports an `ignore` that is not needed, so each of these must be an error.
manager.all_reduce(x, "average")  # type: ignore[call-overload]
DistributedRuntime(timout=60)  # type: ignore[call-arg]
DistributedRuntime(precision="fp16")  # type: ignore[arg-type]
