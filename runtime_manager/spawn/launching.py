"""`launch`: ranks that each run inside the runtime, and fail as one."""

from __future__ import annotations

import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from runtime_manager.errors import ConfigError
from runtime_manager.spawn import rank as this_rank
from runtime_manager.spawn.client import RUNTIME_MODULES, RankServer
from runtime_manager.spawn.outcome import Outcome, failure_error, first_cause, timeout_error

if TYPE_CHECKING:
    from runtime_manager.config import RuntimeConfig

T = TypeVar("T")

# After a failure: the time to leave the user's function, and then to run hooks and exit.
_NOTICE_SECONDS = 3.0
_HOOK_SECONDS = 30.0


def launch(
    fn: Callable[..., T],
    *args: Any,
    nproc: int,
    config: RuntimeConfig | Mapping[str, Any] | None = None,
    timeout: float | timedelta | str | None = None,
) -> list[T]:
    """Run a function on local ranks, each inside a running runtime. Call it from one process.

    The function, its arguments and its results are pickled, so closures and functions from a
    notebook work, and a script needs no `__main__` guard. No process outlives the call, or a caller
    that is killed. After a failure the other ranks get a few seconds to end, or half a minute if
    they are in shutdown hooks.

    Args:
        fn: Called as `fn(manager, *args)` on each rank.
        *args: For `fn`.
        nproc: The number of ranks.
        config: The ranks' config, or a mapping of its fields. Its `stop_signals` are passed on.
        timeout: The longest time for the whole job, by default none.

    Returns:
        The ranks' results, in rank order.

    Raises:
        PeerError: A rank failed. It carries the first cause, with its traceback.
        CollectiveTimeoutError: The ranks ran for longer than `timeout`.

    Example:
        >>> if manager.is_main:
        ...     assert launch(lambda manager: manager.all_reduce(1), nproc=2) == [2, 2]
    """
    if not callable(fn):
        raise TypeError(f"launch needs a function to call as fn(manager, *args), not {fn!r}")
    if this_rank.current and this_rank.current.loading:
        raise RuntimeError(
            "launch was called while a rank imported the module of its function, which would never "
            'end. Move the call into a function, or under `if __name__ == "__main__":`.'
        )
    nproc = checked_count("nproc", nproc)
    with RankServer(RUNTIME_MODULES) as server:
        outcomes = run_in_runtime(server, fn, args, nproc, config, timeout)
    if cause := first_cause(outcomes):
        raise failure_error(cause, outcomes)
    return [outcome.value for outcome in outcomes]


def checked_count(name: str, count: Any) -> int:
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 1:
        raise ConfigError(f"{name} must be a whole number of ranks, at least 1, not {count!r}")
    return operator.index(count)


def _checked(
    config: RuntimeConfig | Mapping[str, Any] | None, timeout: object, nproc: int
) -> tuple[RuntimeConfig, list[int], float | None]:
    """Return the config, the numbers of its stop signals, and the timeout in seconds."""
    # Late, so that this process imports torch while the server does.
    from runtime_manager.config import merge
    from runtime_manager.config.variables import effective_config

    config = merge(config, {})
    rank = 0 if nproc == 1 else None
    allowed = {"rank": rank, "local_rank": rank, "world_size": nproc, "local_world_size": nproc}
    for name, fitting in allowed.items():
        if (value := getattr(config, name)) not in (None, fitting):
            raise ConfigError(
                f"the config has {name}={value}, but it is for all of {nproc} local ranks. "
                f"Leave {name} unset: each rank is given its own identity."
            )
    seconds = None
    if timeout is not None:
        seconds = merge(None, {"timeout": timeout}).timeout.total_seconds()
    names = effective_config(config, os.environ).stop_signals
    return config, [signal.Signals[name] for name in names], seconds


def run_in_runtime(
    server: RankServer,
    fn: Callable[..., object],
    args: Sequence[object],
    nproc: int,
    config: RuntimeConfig | Mapping[str, Any] | None,
    timeout: object,
    *,
    quick_exit: bool = False,
) -> list[Outcome]:
    """Run `fn(manager, *args)` on each rank, until all are done or one fails.

    Raises:
        CollectiveTimeoutError: The time was up before that.
    """
    config, stop_signals, seconds = _checked(config, timeout, nproc)
    with (
        _caught(stop_signals) as caught,
        server.start(
            _run_rank,
            *(fn, args, config, stop_signals),
            nproc=nproc,
            quick_exit=quick_exit,
            held_signals=stop_signals,
        ) as job,
    ):

        def over() -> bool:
            while caught:
                job.signal(caught.pop(0))
            return any(rank.failed for rank in job.ranks) or not any(
                rank.alive for rank in job.ranks
            )

        try:
            in_time = job.wait_until(over, seconds)
        except KeyboardInterrupt:
            job.signal(signal.SIGINT)  # Ctrl-C does not reach the ranks' process group.
            job.wait(_NOTICE_SECONDS)
            raise
        if not in_time:
            job.collect_stacks()
        elif not job.wait(_NOTICE_SECONDS):
            leaving = [rank.rank for rank in job.ranks if rank.left_function]
            job.wait(min(_HOOK_SECONDS, seconds or _HOOK_SECONDS), leaving)
        outcomes = job.finish()
    if seconds and any(rank.unfinished for rank in outcomes) and not first_cause(outcomes):
        raise timeout_error(seconds, outcomes)
    return outcomes


@contextmanager
def _caught(numbers: Sequence[int]) -> Iterator[list[int]]:
    """Collect these signals in a list, in place of what they would do."""
    caught: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        numbers = ()
    before = {n: signal.signal(n, lambda number, _: caught.append(number)) for n in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _run_rank(
    fn: Callable[..., object], args: Sequence[object], config: RuntimeConfig, signals: list[int]
) -> object:
    from runtime_manager.runtime import DistributedRuntime

    me = this_rank.current
    assert me is not None
    # For a stop signal that comes before the runtime has its handlers, or after.
    early: list[int] = []
    for number in signals:
        signal.signal(number, lambda number, _: early.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    result = None
    with DistributedRuntime(config) as manager:
        if early:
            manager.request_stop()
        try:
            result = fn(manager, *args)
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                me.report_error(error)  # Now, since a hook may be slow or crash.
                raise
        me.report_return()
    return result
