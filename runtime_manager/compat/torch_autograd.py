"""torch's private API for autograd, the compiler and the other tracers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import _get_dispatch_mode_pre_dispatch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_F = TypeVar("_F", bound=Callable[..., Any])
_are_transforms_active = torch._C._are_functorch_transforms_active
_is_tracing = getattr(torch._C, "_is_tracing", bool)  # TorchScript is being removed.


def eager_only(function: _F) -> _F:
    """`torch.compiler.disable`, without its wrapper's cost or its second-long import."""
    skip_when_compiling(function)._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def skip_when_compiling(function: _F) -> _F:
    """Never compile `function` on its own. Within a caller's graph, it is still traced."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class EagerHook:
    """A hook that compiled code leaves out, with no graph break, and that a copy does not keep."""

    def __init__(self, callback: Callable[..., Any]) -> None:
        self._callback = callback

    @skip_when_compiling
    def __call__(self, *args: Any) -> Any:
        return None if torch.compiler.is_compiling() else self._callback(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied model must load with torch alone, so it gets a method that does nothing.
        return getattr, (contextlib.nullcontext(), "__exit__")


def is_capturing() -> bool:
    """Whether a CUDA graph records this thread's work, so that no event may be queried."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the present backward pass has run all its nodes."""
    torch.autograd.Variable._execution_engine.queue_callback(EagerHook(callback))


def may_be_intercepted() -> bool:
    """A quick test that is true wherever `is_transformed` or `active_tracer` could be."""
    return (
        _python_dispatch._is_in_torch_dispatch_mode
        or forward_ad._current_level >= 0
        or _are_transforms_active()
        or _is_tracing()
    )


def active_tracer() -> str | None:
    """The name of what records or fakes this thread's tensor operations, if anything does."""
    if _is_tracing():
        return "torch.jit.trace"
    keys = torch._C._TorchDispatchModeKey
    if torch._C._get_dispatch_mode(keys.PROXY) or _get_dispatch_mode_pre_dispatch(keys.PROXY):
        return "make_fx or torch.export"
    return "FakeTensorMode" if torch._C._get_dispatch_mode(keys.FAKE) else None


def is_transformed(tensor: Tensor) -> bool:
    """Whether the tensor has a forward-mode tangent, or is inside a transform of `torch.func`."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
