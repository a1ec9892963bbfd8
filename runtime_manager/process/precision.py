"""float32 precision and determinism: set torch's flags, put them back, and measure the result.

torch has two APIs for precision. The new one is a tree of settings in which "none" means "as my
parent"; the old one has flags of its own, whose getters raise while the tree disagrees with them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, cast

import torch

from runtime_manager.compat.torch_precision import (
    get_fp32_precision,
    keep_compiler_determinism,
    old_precision_api,
    set_fp32_precision,
)
from runtime_manager.environ import variables
from runtime_manager.errors import ConfigError, ReducedPrecisionWarning

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ROOT = ("generic", "all")
_PARENTS = (("cuda", "all"), ("mkldnn", "all"))
_LEAVES = tuple((backend, op) for backend, _ in _PARENTS for op in ("matmul", "conv", "rnn"))

_PROBE_SIZE = 512
_PROBE_TOLERANCE = 1e-5


@dataclass(frozen=True)
class _Flags:
    """The two old flags, and the values that settings hold themselves, "none" included."""

    matmul: str
    cudnn_tf32: bool
    settings: dict[tuple[str, str], str]

    def apply(self) -> None:
        # The old setters write to the tree too, so they go first.
        with old_precision_api():
            torch.set_float32_matmul_precision(self.matmul)
            torch.backends.cudnn.allow_tf32 = self.cudnn_tf32
        for setting, value in self.settings.items():
            set_fp32_precision(*setting, value)


# A pin covers the parents, since `cudnn.allow_tf32 = False` later makes two leaves follow them.
# TF32 leaves the parents alone for the same reason: that line must still turn it off.
_PINNED = _Flags("highest", False, dict.fromkeys((_ROOT, *_PARENTS, *_LEAVES), "ieee"))
_MODES = {"fp32": _PINNED, "tf32": _Flags("high", True, dict.fromkeys(_LEAVES, "tf32"))}


def _save_flags() -> _Flags:
    """Read the flags. Getters show only effective values, so each is read with its parents off."""
    settings = {}
    for setting in (_ROOT, *_PARENTS):
        settings[setting] = get_fp32_precision(*setting)
        set_fp32_precision(*setting, "none")
    for backend, op in _LEAVES:
        settings[backend, op] = get_fp32_precision(backend, op)

    # A fresh torch has cuDNN follow a parent that is set and otherwise use TF32. No setter leads
    # back to that state, so keep whichever half of it is in force.
    if settings[_ROOT] != "none" or settings["cuda", "all"] != "none":
        set_fp32_precision("cuda", "all", "ieee")
        for op in ("conv", "rnn"):
            if get_fp32_precision("cuda", op) != settings["cuda", op]:
                settings["cuda", op] = "none"

    # On this tree the matmul getter always answers, and cuDNN's does if its flag is off.
    for leaf in _LEAVES:
        set_fp32_precision(*leaf, "ieee")
    with old_precision_api():
        matmul = torch.get_float32_matmul_precision()
        try:
            cudnn_tf32 = torch.backends.cudnn.allow_tf32
        except RuntimeError:
            cudnn_tf32 = True
    flags = _Flags(matmul, cudnn_tf32, settings)
    flags.apply()
    return flags


_lock = threading.RLock()
_open_scopes: dict[object, _Flags] = {}  # oldest first, each with what it will restore


@contextlib.contextmanager
def precision_scope(precision: Literal["fp32", "tf32"]) -> Iterator[None]:
    """Pin full precision, or allow TF32, and restore every flag afterwards."""
    if precision not in _MODES:
        raise ConfigError(f'precision must be "fp32" or "tf32", not {precision!r}.')
    scope = object()
    with _lock:
        _open_scopes[scope] = _save_flags()
        _MODES[precision].apply()
    try:
        yield
    finally:
        with _lock:
            scopes = list(_open_scopes)
            later = scopes[scopes.index(scope) + 1 :]
            saved = _open_scopes.pop(scope)
            if later:  # Threads and generators end out of order: the next scope restores for us.
                _open_scopes[later[0]] = saved
            else:
                saved.apply()


def pin_fp32() -> None:
    """Force full float32 precision for the rest of the process, and in its children."""
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    with _lock:
        _PINNED.apply()
        _open_scopes.update(dict.fromkeys(_open_scopes, _PINNED))


class Pin:
    """Forces full float32 precision in a `with` block, which may nest, or a decorated function."""

    def __init__(self) -> None:
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    def __enter__(self) -> None:
        scope = precision_scope("fp32")
        scope.__enter__()
        self._entered.append(scope)

    def __exit__(self, *exc_info: object) -> None:
        self._entered.pop().__exit__(None, None, None)

    def __call__(self, fn: _Function) -> _Function:
        def function(*args: Any, **kwargs: Any) -> Any:
            with Pin():
                return fn(*args, **kwargs)

        # The bodies of these two run after the call has returned.
        def generator(*args: Any, **kwargs: Any) -> Any:
            inner = fn(*args, **kwargs)
            resume, argument = inner.send, None
            while True:  # Not `yield from`, which would leave the pin on for the caller.
                try:
                    with Pin():
                        value = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = inner.send, (yield value)
                except BaseException as error:
                    resume, argument = inner.throw, error

        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with Pin():
                return await fn(*args, **kwargs)

        wrapper: Callable[..., Any] = function
        if inspect.isgeneratorfunction(fn):
            wrapper = generator
        elif inspect.iscoroutinefunction(fn):
            wrapper = coroutine
        return cast(_Function, functools.wraps(fn)(wrapper))


@contextlib.contextmanager
def deterministic_scope() -> Iterator[None]:
    """Use torch's deterministic algorithms, and restore the flags and the environment after."""
    with contextlib.ExitStack() as undo:
        if not os.environ.get("CUBLAS_WORKSPACE_CONFIG"):
            undo.enter_context(variables({"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}))
        undo.enter_context(keep_compiler_determinism())
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
        # Benchmarking may pick another algorithm, with other rounding, in each run.
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        torch.backends.cudnn.benchmark = False
        yield


def is_reduced_precision(device: torch.device) -> bool:
    """Measure whether float32 products on `device` lose bits, whatever the flags claim."""
    generator = torch.Generator("cpu").manual_seed(0)
    left, right = torch.randn(
        2, _PROBE_SIZE, _PROBE_SIZE, generator=generator, dtype=torch.float32, device="cpu"
    )
    exact = left.double() @ right.double()  # on the CPU: not every accelerator has float64
    with torch.autocast(device.type, enabled=False):
        product = left.to(device) @ right.to(device)
    error = (product.cpu().double() - exact).norm() / exact.norm()
    return bool(error > _PROBE_TOLERANCE)


_probed: dict[torch.device, bool] = {}


def warn_if_reduced_precision(device: torch.device) -> bool:
    """Probe `device` once, warn at most once a process, and return what the probe found."""
    with _lock:
        if device in _probed:
            return _probed[device]
        warned = any(_probed.values())
        try:
            reduced = is_reduced_precision(device)
        except Exception:  # advice must not end a run
            reduced = False
        _probed[device] = reduced
    if reduced and not warned:
        warnings.warn(
            f"float32 matrix products on {device} run in reduced precision (TF32 or bfloat16), "
            'with about 3 correct digits instead of 7. For full precision, pass precision="fp32" '
            "to DistributedRuntime, or call pin_fp32() before CUDA starts.",
            ReducedPrecisionWarning,
            stacklevel=3,  # the caller of the runtime's method
        )
    return reduced
