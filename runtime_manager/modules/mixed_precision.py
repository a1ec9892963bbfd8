"""Computing in bfloat16 under DDP and FSDP, while all that lasts keeps its dtype.

Both run their forward under autocast. FSDP also gathers in bfloat16, since autocast alone would
keep its own copy of every weight until backward, and so the whole model on each rank.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList

from runtime_manager import nested
from runtime_manager.compat.torch_modules import replace_method, set_parameters
from runtime_manager.errors import list_names

_LOW = torch.bfloat16
# Autocast would only round their biases again.
_PRODUCTS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.MultiheadAttention, nn.RNNBase
_NEED_FLOAT32 = nn.LayerNorm, nn.RMSNorm, nn.Bilinear, ParametrizationList
_SMALL = 1 << 14  # Elements, as of a learned token. A float32 copy of more would cost memory.


def autocast(device: torch.device, is_on: bool) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, _LOW) if is_on else contextlib.nullcontext()


def warn_of_rounded_steps(module: nn.Module) -> None:
    rounded = [name for name, p in module.named_parameters() if p.requires_grad and p.dtype == _LOW]
    if rounded:
        warnings.warn(
            f"{list_names(rounded)} train in bfloat16, which rounds small updates away. Build the "
            "model in float32, as with dtype=torch.float32: mixed_precision does the casting.",
            stacklevel=2,
        )


class AutocastDDP(DistributedDataParallel):
    """Files from `torch.save(ddp)` name this class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, _LOW):
            return _in_float32(super().forward(*args, **kwargs))  # type: ignore[no-untyped-call]


def fsdp_policy(module: nn.Module) -> Any:
    """None for a model that has float64, which autocast leaves alone too."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    dtypes = {each.dtype for each in module.parameters()}
    if torch.float64 in dtypes:
        return None
    reduced = torch.float32 if torch.float32 in dtypes else None
    return MixedPrecisionPolicy(_LOW, reduced, cast_forward_inputs=False)


def apply_to_fsdp(module: nn.Module, device: torch.device) -> None:
    """Give a module that gathers in bfloat16 the activations that autocast alone would."""
    for layer in module.modules():
        wide = {n: x for n, x in layer.named_parameters(recurse=False) if x.dtype == torch.float32}
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            if wide:
                layer.register_forward_hook(lambda _, __, output: _in_float32(output))
        elif not isinstance(layer, _PRODUCTS):
            is_wide = isinstance(layer, _NEED_FLOAT32)
            names = [n for n, x in wide.items() if is_wide or x.ndim == 1 or x.numel() <= _SMALL]
            if names:
                replace_method(layer, "forward", functools.partial(_widened, layer, names))
    replace_method(module, "forward", functools.partial(_under_autocast, device.type))


def _widened(
    layer: nn.Module, names: list[str], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Normalisations refuse weights in bfloat16 beside inputs or statistics in float32."""
    before = {name: getattr(layer, name) for name in names}
    set_parameters(layer, {name: each.float() for name, each in before.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        set_parameters(layer, before)


def _under_autocast(device: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device, _LOW):
        return _in_float32(forward(*args, **kwargs))


def _in_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype == _LOW else value
    if (found := nested.children(value)) is None:
        return value
    kind, keys, items = found
    cast = [_in_float32(each) for each in items]
    return value if all(map(operator.is_, cast, items)) else nested.rebuild(value, kind, keys, cast)
