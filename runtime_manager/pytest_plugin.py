"""The pytest plugin: `@pytest.mark.distributed(world_size=2)` runs a test on each of two ranks.

Fixtures run in pytest's process, and their values are pickled to the ranks. Each rank imports the
test's module anew. Every pytest run loads this file, so it imports nothing heavy at the top.
"""

from __future__ import annotations

import ast
import functools
import inspect
import marshal
import os
import pickle
import sys
import warnings
import zlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from runtime_manager.errors import CollectiveTimeoutError, PeerError

if TYPE_CHECKING:
    from runtime_manager.spawn.client import RankServer
    from runtime_manager.spawn.outcome import Outcome

_USAGE = "distributed(world_size=2, timeout=120, config=None)"
_SIZE_ARGUMENT = "_distributed_world_size"
_SERVER: pytest.StashKey[RankServer] = pytest.StashKey()
_FAILURE: pytest.StashKey[str] = pytest.StashKey()
_NO_MANAGER = (
    "`manager` exists only in the body of a test marked @pytest.mark.distributed(world_size=...). "
    "Fixtures and unmarked tests run in pytest's own process."
)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_USAGE}: run the test on each rank, with a `manager` argument. "
        "`world_size` may be a list; `timeout` is in seconds.",
    )


class _NoManager:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_MANAGER)


@pytest.fixture(scope="session")
def manager() -> Any:
    """In a test marked `distributed`, the running `DistributedRuntime` of each rank."""
    return _NoManager()


def _options(world_size: Any = 2, *, timeout: Any = 120, config: Any = None) -> dict[str, Any]:
    return {"world_size": world_size, "timeout": timeout, "config": config}


def _read(marker: pytest.Mark) -> dict[str, Any]:
    try:
        return _options(*marker.args, **marker.kwargs)
    except TypeError:
        given = [*map(repr, marker.args), *(f"{k}={v!r}" for k, v in marker.kwargs.items())]
    pytest.fail(f"the marker is {_USAGE}, not distributed({', '.join(given)})", pytrace=False)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    marker = metafunc.definition.get_closest_marker("distributed")
    if marker is None:
        return
    sizes = marker.args[0] if marker.args else marker.kwargs.get("world_size")
    if isinstance(sizes, list | tuple | range) and sizes:
        metafunc.fixturenames.append(_SIZE_ARGUMENT)
        metafunc.parametrize(_SIZE_ARGUMENT, sizes, ids=[f"world_size={size}" for size in sizes])


def pytest_runtest_setup(item: pytest.Item) -> None:
    # These never reach `pytest_pyfunc_call`, and would pass in one process.
    if item.get_closest_marker("distributed") and isinstance(item, pytest.Function):
        unittest = sys.modules.get("unittest")
        if unittest and item.cls and issubclass(item.cls, unittest.TestCase):
            pytest.fail("`distributed` cannot run a unittest.TestCase; use a plain class", False)
        if inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
            pytest.fail("`distributed` cannot run an async test; call asyncio.run in it", False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    __tracebackhide__ = True
    item = pyfuncitem
    marker = item.get_closest_marker("distributed")
    if marker is None:
        if isinstance(item.funcargs.get("manager"), _NoManager):
            pytest.fail(_NO_MANAGER, pytrace=False)
        return None

    from runtime_manager.spawn import launching

    options = _read(marker)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    size = launching.checked_count(
        "world_size", parameters.get(_SIZE_ARGUMENT, options["world_size"])
    )
    server, test = _server(item.config), _Test(item)
    try:
        outcomes = launching.run_in_runtime(
            server, test.run, (), size, options["config"], options["timeout"], quick_exit=True
        )
    except CollectiveTimeoutError as error:
        item.stash[_FAILURE] = f"{type(error).__name__}: {error}"
        raise
    _conclude(item, outcomes)
    return True


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.when == "call" and _FAILURE in item.stash:
        if report.failed:
            report.longrepr = item.stash[_FAILURE]
        del item.stash[_FAILURE]


def _server(config: pytest.Config) -> RankServer:
    from runtime_manager.spawn.client import RUNTIME_MODULES, TRAINING_MODULES, RankServer

    server = config.stash.get(_SERVER, None)
    if server is None or not server.alive:
        preload = [*RUNTIME_MODULES, *TRAINING_MODULES, __name__]
        optional = "hypothesis.strategies", "runtime_manager.checkpoint", "runtime_manager.data"
        preload += [name for name in optional if name in sys.modules]
        server = config.stash[_SERVER] = RankServer(preload)
        config.add_cleanup(server.close)
    return server


def _conclude(item: pytest.Function, outcomes: list[Outcome]) -> None:
    from runtime_manager.spawn.outcome import failure_error, first_cause

    __tracebackhide__ = True
    if cause := first_cause(outcomes):
        if isinstance(cause.error, _Excused):
            # A rank that skips excuses those who waited for it, but not one that failed by itself.
            rest = [o for o in outcomes if not isinstance(o.error, _Excused | PeerError)]
            outcome_name, reason = cause.error.args
            cause = first_cause(rest) or getattr(pytest, outcome_name)(reason)
        text = item.stash[_FAILURE] = str(failure_error(cause, outcomes))
        # The rank's own exception, for `xfail(raises=...)`.
        raise cause.error if isinstance(cause.error, Exception) else PeerError(text)


def _pack(what: str, value: object) -> bytes:
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        reason = f"{what} cannot be pickled, so it cannot reach the ranks ({error})."
    pytest.fail(f"{reason} Make it inside the test.", pytrace=False)


@functools.cache
def _rewrite(file: str) -> bytes:
    """Compile a file with pytest's explaining assertions, for which it has no public call."""
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


# The rest runs in the ranks.


class _Excused(Exception):
    """A skip or an xfail, in a form that can be pickled."""


class _StopExamples(BaseException):
    """Carries a failure past hypothesis."""


@dataclass
class _RewritingFinder:
    """Imports the modules that pytest rewrote from the same files, and rewritten."""

    files: dict[str, str]
    compiled: dict[str, bytes]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if (file := self.files.get(name)) is None:
            return None
        code: CodeType = marshal.loads(self.compiled.get(file) or _rewrite(file))

        class Loader(SourceFileLoader):
            def get_code(self, fullname: str | None = None) -> CodeType:
                return code

        return spec_from_file_location(name, file, loader=Loader(name, file))


class _Test:
    """One test. Values stay pickled until the finder is in place, since they import its module."""

    def __init__(self, item: pytest.Function) -> None:
        """Runs in pytest's process."""
        from runtime_manager.spawn.serialization import loaded_specs

        __tracebackhide__ = True
        self.module = item.module.__name__
        self.name = item.originalname
        self.seed = zlib.crc32(item.nodeid.encode())
        self.instance = _pack(f"the instance of {item.cls}", item.instance)
        names = [name for name in inspect.signature(item.obj).parameters if name in item.funcargs]
        self.arguments = {
            n: _pack(f"argument `{n}`", item.funcargs[n]) for n in names if n != "manager"
        }
        self.wants_manager = "manager" in names
        self.warning_filters = _pack("a warning filter", warnings.filters)
        rewritten = {
            name: spec.origin
            for name, spec in loaded_specs().items()
            if type(spec.loader).__name__ == "AssertionRewritingHook"
            and spec.origin
            and (name == self.module or "site-packages" not in spec.origin)
        }
        own_file = rewritten.get(self.module)
        self.finder = _RewritingFinder(
            rewritten, {own_file: _rewrite(own_file)} if own_file else {}
        )
        self.hypothesis_profile: dict[str, Any] | None = None
        if "hypothesis" in sys.modules and hasattr(item.obj, "hypothesis"):
            default = sys.modules["hypothesis"].settings()
            carried = ("max_examples", "phases", "suppress_health_check")
            self.hypothesis_profile = {name: getattr(default, name) for name in carried}

    def run(self, manager: object) -> None:
        sys.meta_path.insert(0, self.finder)
        if self.hypothesis_profile is not None:
            _load_profile(self.hypothesis_profile)
        module = import_module(self.module)
        instance = pickle.loads(self.instance)
        test = getattr(module if instance is None else instance, self.name)
        arguments = {name: pickle.loads(value) for name, value in self.arguments.items()}
        if self.wants_manager:
            arguments["manager"] = manager
        if self.hypothesis_profile is not None:
            _keep_examples_in_step(getattr(test, "__func__", test), self.seed)
        filters = pickle.loads(self.warning_filters)
        failure: BaseException
        try:
            with warnings.catch_warnings():
                warnings.filters = filters
                test(**arguments)
            return
        except _StopExamples as stop:
            failure = stop.args[0]
        except BaseException as error:
            failure = error
        raise _portable(failure)


def _portable(error: BaseException) -> BaseException:
    """Turn pytest's outcomes, and an exit that would count as success, into plain exceptions."""
    unittest = sys.modules.get("unittest")
    if isinstance(error, pytest.xfail.Exception):
        return _Excused("xfail", error.msg or "")
    if isinstance(error, pytest.skip.Exception) or (
        unittest and isinstance(error, unittest.SkipTest)
    ):
        return _Excused("skip", str(error))
    if isinstance(error, pytest.fail.Exception | SystemExit):
        plain = AssertionError(f"{type(error).__name__}: {error}")
        return plain.with_traceback(error.__traceback__)
    return error


def _load_profile(profile: dict[str, Any]) -> None:
    """Switch off all by which hypothesis could decide differently on different ranks."""
    from hypothesis import HealthCheck, settings

    profile["suppress_health_check"] = [*profile["suppress_health_check"], HealthCheck.too_slow]
    settings.register_profile("distributed", deadline=None, database=None, **profile)
    settings.load_profile("distributed")


def _keep_examples_in_step(test: Any, seed: int) -> None:
    """Give all ranks the same examples, and stop at the first failure: one cannot shrink alone."""
    import hypothesis

    inner: Callable[..., object] = test.hypothesis.inner_test

    @functools.wraps(inner)
    def example(*args: object, **kwargs: object) -> object:
        try:
            return inner(*args, **kwargs)
        except hypothesis.errors.HypothesisException:
            raise
        except (Exception, pytest.fail.Exception) as error:
            shown = ", ".join(f"{k}={v!r}" for k, v in kwargs.items() if k != "manager")
            print(f"Falsifying example on rank {os.environ.get('RANK')}: {shown}")
            raise _StopExamples(error) from None

    test.hypothesis.inner_test = example
    hypothesis.seed(seed)(test)
