"""Starting and stopping, hooks, and what happens at a fork and at exit."""

from __future__ import annotations

import atexit
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType
from typing import Any, TypeVar

from torch.utils.data import get_worker_info
from typing_extensions import Self

from runtime_manager.comm import Channel, Collectives
from runtime_manager.errors import DistributedRuntimeError, NotStartedError
from runtime_manager.lifecycle import Groups, Session, StopRequest, children
from runtime_manager.runtime.identity import Identity

logger = logging.getLogger("runtime_manager")

_Hook = TypeVar("_Hook", bound=Callable[[Any], object])

_BEFORE_OTHERS = 100  # Hooks may still need multiprocessing's pools and queues.

# os.environ's own dict compares in a microsecond; through the mapping it takes a hundred.
_ENVIRONMENT: dict[Any, Any] = getattr(os.environ, "_data", os.environ)  # type: ignore[arg-type]


@dataclass(eq=False)
class _Block:
    """An open `with` block."""

    thread: int
    started_the_run: bool


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


class LifeCycle(Identity, Collectives):
    def __init__(self) -> None:
        super().__init__()
        self._channel: Channel | None = None
        self._lock = threading.RLock()
        self._stop = StopRequest()
        self._init_hooks: list[Callable[[Any], object]] = []
        self._shutdown_hooks: list[Callable[[Any], object]] = []
        self._error: BaseException | None = None
        self._handled_at_start: BaseException | None = None
        self._blocks: list[_Block] = []
        self._stopping = False
        self._forked = False
        self._watches_process = False
        self._has_finalizer = False
        self._failed_exit: Callable[[], SystemExit | None] = lambda: None
        self._excepthook: ExitStack = ExitStack()
        # The groups of one rank that has not started, and the state that they were made for.
        self._alone: tuple[Groups, dict[Any, Any], object] | None = None

    @property
    def error(self) -> BaseException | None:
        """The exception that is ending, or has ended, the latest run."""
        return self._error

    def start(self) -> Self:
        """Join the other ranks and run the init hooks. Does nothing if already running."""
        self._start()
        return self

    def shutdown(self) -> None:
        """Run the shutdown hooks and undo `start`. Does nothing if not running.

        Called from a `finally` or `except` block, it counts that exception as the run's failure.
        """
        handled = sys.exc_info()[1]
        self._shut_down(None if handled is self._handled_at_start else handled)

    def __enter__(self) -> Self:
        self._blocks.append(_Block(threading.get_ident(), self._start()))
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._leave_block():
            self._shut_down(error)
        elif error and self._session and (ours := self._session.explain(error)):
            raise ours from error

    def _leave_block(self) -> bool:
        """Return whether that block started the run. Blocks nest only within a thread."""
        blocks = self._blocks.copy()
        own = [block for block in blocks if block.thread == threading.get_ident()]
        if not blocks:
            return False
        block = (own or blocks)[-1]  # An ExitStack may be closed by another thread.
        self._blocks.remove(block)
        return block.started_the_run

    def on_init(self, fn: _Hook) -> _Hook:
        """Call `fn(manager)` at each start, once collectives work; now too, if running."""
        self._register(self._init_hooks, fn)
        if self._session is not None:
            fn(self)
        return fn

    def on_shutdown(self, fn: _Hook) -> _Hook:
        """Call `fn(manager)` at each shutdown, latest first. `manager.error` tells of a failure."""
        self._register(self._shutdown_hooks, fn)
        return fn

    def remove_hook(self, fn: Callable[[Any], object]) -> None:
        for hooks in (self._init_hooks, self._shutdown_hooks):
            hooks[:] = [hook for hook in hooks if hook != fn]

    @staticmethod
    def _register(hooks: list[Callable[[Any], object]], fn: Callable[[Any], object]) -> None:
        if not callable(fn):
            raise TypeError(f"a hook is a function that takes the manager, not {fn!r}")
        hooks.append(fn)

    def _position(self) -> tuple[int, int]:
        return self.rank, self.world_size

    def _open_channel(self) -> Channel:
        return self._groups().channel

    def _groups(self) -> Groups:
        if self._session is not None:
            return self._session.groups
        self._require_rank_process()
        if self._alone is not None:
            groups, environment, asked = self._alone
            unchanged = asked is self._asked and environment == _ENVIRONMENT
            if unchanged and self._default.has_no_peers():
                return groups
        topology = self._resolve()
        if topology.world_size > 1:
            raise NotStartedError(
                f"rank {topology.rank} of {topology.world_size} has not joined the others. "
                "Call manager.start() first, or work inside `with DistributedRuntime():`."
            )
        groups = Groups(topology, self.config, self._default)
        if self._alone is not None and self._alone[0].topology == topology:
            groups = self._alone[0]
        self._watch_process()
        self._alone = groups, dict(_ENVIRONMENT), self._asked
        return groups

    def _require_rank_process(self) -> None:
        if self._forked or get_worker_info() is not None:
            raise self._child_error()

    def _child_error(self) -> DistributedRuntimeError:
        kind = "a forked child" if get_worker_info() is None else "a DataLoader worker"
        return NotStartedError(
            f"this process is {kind} of rank {self.rank}, and cannot start or join collectives. "
            "Make the call in the rank's own process.",
            [self.rank],
        )

    def _start(self) -> bool:
        """Return whether this call started the run."""
        self._require_rank_process()
        with self._lock:
            if self._session is not None:
                return False
            topology = self._resolve()
            self._watch_process()
            session = Session(self.config, topology, self._default, self._stop)
            self._error, self._handled_at_start, self._alone = None, sys.exc_info()[1], None
            self._topology, self._channel = session.topology, session.groups.channel
            self._session = session
            try:
                self._hook_exceptions()
                for hint in session.topology.hints if self.is_main else ():
                    logger.warning("%s", hint)
                for hook in list(self._init_hooks):
                    hook(self)
            except BaseException as error:
                ours = self._note_failure(session, error)
                self._release(session)
                if ours is not None:
                    raise ours from error
                raise
            return True

    def _shut_down(self, error: BaseException | None) -> None:
        if self._forked or get_worker_info() is not None:
            return
        with self._lock:
            session = self._session
            if session is None:
                self._alone = None
                self._default.destroy(self._asked)
                return
            if self._stopping:
                return
            self._stopping = True
            try:
                raised = self._wind_down(session, error if _is_failure(error) else None)
            except BaseException as interruption:
                self._note_failure(session, interruption)
                raise
            finally:
                self._release(session)
        if raised is not None:
            raise raised

    def _wind_down(self, session: Session, error: BaseException | None) -> BaseException | None:
        """Return what the caller must raise: never something in place of the user's own error."""
        raised: BaseException | None = None
        if error is not None:
            raised = self._note_failure(session, error)
        elif self._error is None:
            try:
                session.await_device()
            except Exception as failure:
                raised = self._note_failure(session, failure) or failure
            else:
                raised = session.unheard_failure()
                self._error = raised or session.failure()
        session.groups.begin_closing()
        for hook in self._shutdown_hooks[::-1]:
            try:
                hook(self)
            except BaseException as failure:
                if error is None and raised is None:
                    raised = self._note_failure(session, failure) or failure
                else:
                    logger.exception("[rank %d] the shutdown hook %r failed", self.rank, hook)
        if self._error is None:
            session.await_device()  # For what the hooks queued.
            session.watchdog.finish()
            raised = self._error = session.unheard_failure()
        return raised

    def _note_failure(self, session: Session, error: BaseException) -> BaseException | None:
        """Tell the peers. If `error` is only torch's symptom, return the error that explains it."""
        ours = session.explain(error)
        if ours is not None:
            ours.__cause__ = error
        session.fail(error)
        self._error = ours or error
        return ours

    def _release(self, session: Session) -> None:
        self._session = self._topology = self._channel = self._handled_at_start = None
        self._stopping = False
        try:
            with self._excepthook:
                session.close()
        except BaseException as error:
            self._error = self._error or error
            raise
        finally:
            self._stop.requested = False

    def _hook_exceptions(self) -> None:
        """For a run without `with`: the peers hear of an uncaught exception at once."""
        previous = sys.excepthook

        def hook(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            # A typo at the interactive prompt ends nothing.
            if self._session is not None and not hasattr(sys, "ps1"):
                error = self._note_failure(self._session, error) or error
            previous(type(error), error, error.__traceback__)

        def restore() -> None:
            if sys.excepthook is hook:
                sys.excepthook = previous

        sys.excepthook = hook
        self._excepthook.callback(restore)

    def _watch_process(self) -> None:
        if not self._watches_process:
            self._watches_process = True
            if hasattr(os, "register_at_fork"):  # Windows does not fork.
                os.register_at_fork(after_in_child=self._after_fork)
        if multiprocessing.parent_process() is not None and not self._has_finalizer:
            # Such a process skips sys.excepthook, and atexit too if it was forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=_BEFORE_OTHERS)
            self._failed_exit = children.watch_own_exit()
            self._has_finalizer = True
        atexit.unregister(self._at_exit)  # Registered anew, to run before libraries loaded since.
        atexit.register(self._at_exit)

    def _at_exit(self) -> None:
        try:
            self._shut_down(self._error or sys.exc_info()[1] or self._failed_exit())
        except DistributedRuntimeError as error:
            logger.error("%s: %s", type(error).__name__, error)

    def _after_fork(self) -> None:
        self._lock, self._has_finalizer = threading.RLock(), False
        children.abandon(self._session)
        if self._session is not None:
            self._forked = True
            self._asked = self._session.config
            self._session.groups.refuse_all(self._child_error)
            self._session.disown()
            self._session = self._channel = None
