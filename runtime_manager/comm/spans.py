"""Our calls as spans of torch's profiler, whose names have their keys and sizes."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.profiler import record_function

from runtime_manager import nested
from runtime_manager.comm.signature import Origin
from runtime_manager.compat.torch_profiler import IS_ON, PROFILER
from runtime_manager.compat.torch_tensors import local_tensor

_T = TypeVar("_T")

_LONGEST_KEY = 200
_BREAKS_JSON = re.compile(r'[^ -~]|["\\]')  # torch writes names into a trace as they are.


def span(name: str, contents: Any, key: object = None) -> contextlib.AbstractContextManager[Any]:
    """Its size is that of the tensors and arrays in `contents`."""
    if not PROFILER[IS_ON]:
        return contextlib.nullcontext()
    with contextlib.suppress(Exception):  # A bad argument is for the call itself to refuse.
        if key is not None:
            name += f" key={nested.label_of(key)[:_LONGEST_KEY]}"
        if size := sum(map(_bytes_of, nested.parts([contents]))):
            name += f" {size} bytes"
    return record_function(_BREAKS_JSON.sub("?", f"runtime_manager::{name}"))


def run_in_span(name: str, operation: Callable[..., _T], *args: Any) -> _T:
    """By convention, an operation's first arguments have its key, under that name."""
    code = operation.__code__ if inspect.isfunction(operation) else None
    given = dict(zip(code.co_varnames[: code.co_argcount] if code else (), args, strict=False))
    if isinstance(key := given.pop("key", None), Origin):
        name, key = key.text, key.key
    if code and code.co_name == "exchange":  # One step of a longer call, with a span of its own.
        name, given = f"exchange in {name}", {}
    with span(name, [*given.values()], key):
        return operation(*args)


def _bytes_of(part: object) -> int:
    if isinstance(part, Tensor):
        return local_tensor(part).numel() * part.itemsize
    return part.nbytes if isinstance(part, np.ndarray) else 0
