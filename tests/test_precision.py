import asyncio
import os
import subprocess
import sys
import textwrap
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime_manager.errors import ConfigError, ReducedPrecisionWarning
from runtime_manager.process import precision
from runtime_manager.process.precision import (
    Pin,
    deterministic_scope,
    is_reduced_precision,
    pin_fp32,
    precision_scope,
    warn_if_reduced_precision,
)

CPU = torch.device("cpu")
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
LEAVES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]
OLD_GETTERS = [
    torch.get_float32_matmul_precision,
    lambda: torch.backends.cuda.matmul.allow_tf32,
    lambda: torch.backends.cudnn.allow_tf32,
]
PINNED = ["ieee"] * 9 + ["highest", False, False]

actions = st.sampled_from(
    [("matmul", value) for value in ("highest", "high", "medium")]
    + [(flag, value) for flag in ("cublas", "cudnn") for value in (False, True)]
    + [
        (setting, value)
        for setting in PARENTS + LEAVES
        for value in ("none", "ieee", "tf32", "bf16")
        if (setting[0], value) != ("cuda", "bf16")
    ]
)
histories = st.lists(actions, max_size=8)
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def play(history):
    for what, value in history:
        if what == "matmul":
            torch.set_float32_matmul_precision(value)
        elif what == "cublas":
            torch.backends.cuda.matmul.allow_tf32 = value
        elif what == "cudnn":
            torch.backends.cudnn.allow_tf32 = value
        else:
            torch._C._set_fp32_precision_setter(*what, value)


def reset():
    play([("matmul", "highest"), *((s, "none") for s in PARENTS + LEAVES), ("cudnn", True)])


def observe():
    seen = [torch._C._get_fp32_precision_getter(*setting) for setting in PARENTS + LEAVES]
    for getter in OLD_GETTERS:
        try:
            seen.append(getter())
        except RuntimeError:
            seen.append("raises")
    return seen


def observe_future(history):
    """What is seen now, after each later step, and as each parent moves: hidden state shows."""
    seen = [observe()]
    for action in history + [(parent, v) for parent in PARENTS for v in ("tf32", "ieee", "none")]:
        play([action])
        seen.append(observe())
    return seen


@pytest.fixture(autouse=True)
def clean(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.pop("NVIDIA_TF32_OVERRIDE", None)
    monkeypatch.setattr(precision, "_probed", {})
    reset()
    yield
    reset()


@seeded
@given(before=histories, inside=histories, after=histories, mode=st.sampled_from(["fp32", "tf32"]))
def test_a_scope_leaves_no_trace(before, inside, after, mode):
    reset()
    play(before)
    expected = observe_future(after)

    reset()
    play(before)
    with precision_scope(mode):
        if mode == "fp32":
            assert observe() == PINNED
        else:
            assert observe()[-3:] == ["high", True, True]
        play(inside)
        changed = observe()
        with Pin():
            assert observe() == PINNED
        assert observe() == changed
    assert observe_future(after) == expected


@seeded
@given(history=histories)
def test_pin_makes_both_apis_readable(history):
    reset()
    play(history)
    pin_fp32()
    assert observe() == PINNED


def test_compile_works_under_a_pin_that_follows_the_new_api():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    before = observe()
    with Pin():
        square = torch.compile(lambda x: x @ x, backend="eager", fullgraph=True)
        assert square(torch.ones(2, 2)).sum() == 8
        assert observe() == PINNED
    assert observe() == before


def test_a_fresh_process_is_restored():
    script = """
        import torch
        from runtime_manager.process.precision import Pin
        backends = torch.backends

        def read():
            return backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision

        backends.fp32_precision = "ieee"
        backends.cuda.matmul.fp32_precision = "tf32"
        before = read()
        with Pin():
            assert read() == ("ieee", "ieee")
        assert read() == before and backends.cuda.matmul.fp32_precision == "tf32"
        backends.fp32_precision = "tf32"
        assert read() == ("tf32", "tf32")
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True)


def test_pin_outlasts_the_scopes_around_it():
    with precision_scope("tf32"), Pin():
        pin_fp32()
        with precision_scope("tf32"):
            assert torch.backends.cudnn.allow_tf32
    assert observe() == PINNED


def test_only_pin_sets_the_variable_and_only_where_unset():
    with Pin():
        assert "NVIDIA_TF32_OVERRIDE" not in os.environ
    pin_fp32()
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "1"
    pin_fp32()
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "1"


def test_scopes_may_end_out_of_order():
    before = observe()
    run, pin = precision_scope("tf32"), Pin()
    run.__enter__()
    with pin:
        run.__exit__(None, None, None)
        assert observe() == PINNED
    assert observe() == before


def test_pinned_is_reentrant_and_restores_after_an_error():
    before, pin = observe(), Pin()
    with pytest.raises(KeyError), pin:
        with pin:
            pass
        assert observe() == PINNED
        raise KeyError
    assert observe() == before


def test_pinned_decorates_functions_generators_and_coroutines():
    @Pin()
    def function(depth):
        return function(depth - 1) if depth else observe()

    @Pin()
    def generator():
        yield observe()

    @Pin()
    async def coroutine():
        return observe()

    before = observe()
    assert [function(2), *generator(), asyncio.run(coroutine())] == [PINNED] * 3
    suspended = generator()
    assert (next(suspended), observe()) == (PINNED, before)
    suspended.close()
    assert function.__name__ == "function"
    assert observe() == before


def test_a_pin_leaves_autocast_alone():
    with torch.autocast("cpu"), Pin():
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.bfloat16


def test_an_unknown_precision_changes_nothing():
    before = observe()
    with pytest.raises(ConfigError, match="fp16"), precision_scope("fp16"):
        pass
    assert observe() == before


@pytest.mark.parametrize("workspace", [None, "", ":16:8"])
@pytest.mark.parametrize("enabled", [False, True])
def test_deterministic_scope_restores(workspace, enabled, monkeypatch):
    os.environ.pop("CUBLAS_WORKSPACE_CONFIG", None)
    if workspace is not None:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = workspace
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    try:
        with deterministic_scope():
            assert torch.get_deterministic_debug_mode() == 2
            assert not torch.backends.cudnn.benchmark
            assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == (workspace or ":4096:8")
        assert torch.are_deterministic_algorithms_enabled() == enabled
        assert torch.is_deterministic_algorithms_warn_only_enabled()
        assert torch.backends.cudnn.benchmark
        assert os.environ.get("CUBLAS_WORKSPACE_CONFIG") == workspace
    finally:
        torch.use_deterministic_algorithms(False)


class SimulatedTF32(torch.overrides.TorchFunctionMode):
    """Keeps 10 bits of each float32 factor, as tensor cores do."""

    products = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if "matmul" in func.__name__ and args[0].dtype == torch.float32:
            self.products += 1
            args = [factor.half().float() for factor in args]
        return func(*args, **(kwargs or {}))


def test_the_probe_measures_and_is_not_fooled():
    state = torch.get_rng_state()
    assert not is_reduced_precision(CPU)
    with torch.autocast("cpu"), torch.device("meta"):
        assert not is_reduced_precision(CPU)
    with SimulatedTF32():
        assert is_reduced_precision(CPU)
    assert torch.equal(torch.get_rng_state(), state)


def test_one_probe_a_device_and_one_warning_at_the_callers_line():
    def runtime_method(device):
        return warn_if_reduced_precision(device)

    with SimulatedTF32() as mode, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        line = sys._getframe().f_lineno + 1
        assert runtime_method(CPU)
        assert runtime_method(CPU)
        assert runtime_method(torch.device("cpu", 0))
    assert mode.products == 2
    assert [(w.category, w.filename, w.lineno) for w in caught] == [
        (ReducedPrecisionWarning, __file__, line)
    ]


def test_a_failed_probe_does_not_raise():
    assert not warn_if_reduced_precision(torch.device("meta"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_probe_sees_tf32_and_then_the_pin():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    with precision_scope("tf32"):
        assert is_reduced_precision(torch.device("cuda"))
        with Pin():
            assert not is_reduced_precision(torch.device("cuda"))


@pytest.mark.parametrize("device", ["cuda:99", "xpu:99", "xla", "gpu", "meta", 99])
def test_a_missing_device_is_an_error_of_ours(runtime, device):
    with pytest.raises(ConfigError, match=f"device.*{device}"):
        runtime.is_reduced_precision(device)
    assert not runtime.warn_if_reduced_precision(device)  # Advice must not end a run.
