"""Putting a wrapper around one of torch's methods. The docs list all such patches."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

from runtime_manager.compat.torch_autograd import eager_only


@contextlib.contextmanager
def patched(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """For a block, make calls of `owner.name` go to `wrapper(original, ...)`."""
    saved, method = vars(owner)[name], getattr(owner, name)

    def original(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    # Called from a function of any other name, pybind11 would take the patch for a subclass's
    # override, and call it again.
    original.__code__ = original.__code__.replace(co_name=name)

    @eager_only
    @wraps(method)
    def patch(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, patch)
    try:
        yield
    finally:
        if vars(owner)[name] is patch:
            setattr(owner, name, saved)
