"""The transitions between the runtime's states, and the user's hooks that run in them."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from runtime_manager.cluster import check_against_running
from runtime_manager.compat import cpython, torch_groups
from runtime_manager.config import RuntimeConfig
from runtime_manager.errors import CheckpointError, DistributedRuntimeError
from runtime_manager.job.default_group import DefaultGroup
from runtime_manager.lifecycle.session import Session
from runtime_manager.lifecycle.states import Forked, Idle
from runtime_manager.process import children
from runtime_manager.process.exits import ProcessHooks, on_uncaught
from runtime_manager.process.signals import StopRequest
from runtime_manager.rendezvous import store

if TYPE_CHECKING:
    from runtime_manager.checkpoint import Checkpointer

logger = logging.getLogger("runtime_manager")

Hook = Callable[[Any], object]
State = Idle | Session | Forked


@dataclass(eq=False)
class _Block:
    """An open `with` block."""

    thread: int
    started_the_run: bool


def _is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None and not isinstance(error, GeneratorExit)


def _may_be_harmless(error: BaseException | None) -> bool:
    """Whether the program may have caught this for good, in its normal course."""
    if not isinstance(error, Exception) or torch_groups.is_communication_error(error):
        return False
    return not cpython.will_be_raised_again(error)


class Lifecycle:
    """Takes the runtime from idle to running and back, and to forked in a child.

    Args:
        manager: What the user's hooks are called with.
        on_state: Called with each new state, the first included.

    Attributes:
        error: The exception that is ending, or has ended, the latest run.
    """

    def __init__(self, manager: object, on_state: Callable[[State], None]) -> None:
        self.error: BaseException | None = None
        self.stop = StopRequest()
        self.default_group = DefaultGroup()
        self._manager = manager
        self._on_state = on_state
        self._process_hooks = ProcessHooks(self._after_fork, self._at_exit)
        self._idle = Idle(self.default_group, self._process_hooks)
        self._lock = threading.RLock()
        self._init_hooks: list[Hook] = []
        self._shutdown_hooks: list[Hook] = []
        self._blocks: list[_Block] = []
        self._handled_at_start: BaseException | None = None
        self._excepthook = ExitStack()
        self._stopping = False
        self._checkpointer: Checkpointer | None = None
        self._enter(self._idle)

    @property
    def checkpointer(self) -> Checkpointer:
        """The one that lasts until the next shutdown. Its import takes a second."""
        from runtime_manager.checkpoint import Checkpointer

        self._checkpointer = self._checkpointer or Checkpointer()
        return self._checkpointer

    def configure(self, asked: RuntimeConfig) -> None:
        """Replace the config if idle, and else check `asked` against the one in force."""
        with self._lock:
            if self._state is self._idle:
                self._idle.configure(asked)
            else:
                check_against_running(asked, self._state.config, self._state.topology)

    def reset(self) -> None:
        try:
            self.shutdown()
        finally:
            self._idle.configure(RuntimeConfig.model_construct())
            self._init_hooks, self._shutdown_hooks, self.error = [], [], None
            self.stop.clear()

    def add_hook(self, hook: Hook, *, at_init: bool) -> None:
        if not callable(hook):
            raise TypeError(f"a hook is a function that takes the manager, not {hook!r}")
        (self._init_hooks if at_init else self._shutdown_hooks).append(hook)
        if at_init and isinstance(self._state, Session):
            hook(self._manager)

    def remove_hook(self, hook: Hook) -> None:
        for hooks in (self._init_hooks, self._shutdown_hooks):
            hooks[:] = [other for other in hooks if other != hook]

    def enter_block(self) -> None:
        self._blocks.append(_Block(threading.get_ident(), self.start()))

    def exit_block(self, error: BaseException | None) -> None:
        """Shut down if this block started the run. Blocks nest only within a thread."""
        blocks = self._blocks.copy()
        own = [block for block in blocks if block.thread == threading.get_ident()]
        if blocks:
            block = (own or blocks)[-1]  # An ExitStack may be closed by another thread.
            self._blocks.remove(block)
        if blocks and block.started_the_run:
            self._shut_down(error)
        elif (
            error and isinstance(self._state, Session) and (ours := self._state.job.explain(error))
        ):
            raise ours from error

    def start(self) -> bool:
        """Return whether this call started the run."""
        self.require_rank_process()
        with self._lock:
            if self._state is not self._idle:
                return False
            self._process_hooks.install()
            session = Session(self._idle.config, self._idle.topology, self.default_group, self.stop)
            self.error, self._handled_at_start = None, sys.exc_info()[1]
            self._idle.forget_groups()
            self._enter(session)
            try:
                # For a run without `with`: the peers hear of an uncaught exception at once.
                self._excepthook.enter_context(on_uncaught(self._note_failure))
                for hook in list(self._init_hooks):
                    hook(self._manager)
            except BaseException as error:
                cause = self._note_failure(error)
                self._release(session)
                if cause is not error:
                    raise cause from error
                raise
            return True

    def shutdown(self) -> None:
        """Shut down, counting an exception in flight as the run's error, if it is newer."""
        error = None if sys.exc_info()[1] is self._handled_at_start else sys.exc_info()[1]
        try:
            self._shut_down(error, _may_be_harmless(error))
        except DistributedRuntimeError:
            if not threading.main_thread().is_alive():  # In an exit handler, no one can catch it.
                cpython.fail_at_exit()
            raise

    def require_rank_process(self) -> None:
        if self._is_child():
            raise children.refusal(self._state.topology.rank)

    def _is_child(self) -> bool:
        return isinstance(self._state, Forked) or get_worker_info() is not None

    def _enter(self, state: State) -> None:
        self._state = state
        self._on_state(state)

    def _shut_down(self, error: BaseException | None, may_be_harmless: bool = False) -> None:
        if self._is_child():
            return
        with self._lock:
            session = self._state
            if not isinstance(session, Session):
                self._idle.forget_groups()
                self.default_group.destroy(RuntimeConfig.model_construct())
                checkpointer, self._checkpointer = self._checkpointer, None
                if checkpointer is not None:
                    checkpointer.finish()
                return
            if self._stopping:
                return
            self._stopping = True
            try:
                raised = self._wind_down(
                    session, error if _is_failure(error) else None, may_be_harmless
                )
            except BaseException as interruption:
                self._note_failure(interruption)
                raise
            finally:
                self._release(session)
        if raised is not None and raised is not error:
            raise raised

    def _wind_down(
        self, session: Session, error: BaseException | None, may_be_harmless: bool
    ) -> BaseException | None:
        """Run the hooks and wait for the peers. Return the first failure that is still to raise."""
        job = session.job
        raised: BaseException | None = None
        handled = error if may_be_harmless and self.error is None else None
        if error is not handled and error is not None:
            raised = self._note_failure(error)
        elif self.error is None:
            try:
                job.await_device()
            except Exception as failure:
                raised = self._note_failure(failure)
            else:
                raised = job.unheard_failure()
                self.error = raised or handled or job.failure()
        raised = self._finish_saving(raised, until_whole=bool(self._shutdown_hooks))
        session.groups.communicators.begin_closing()
        for hook in self._shutdown_hooks[::-1]:
            try:
                hook(self._manager)
            except BaseException as failure:
                if raised is None:
                    raised = self._note_failure(handled or failure)
                if failure not in (raised, raised.__cause__):
                    rank = session.topology.rank
                    logger.exception("[rank %d] the shutdown hook %r failed", rank, hook)
        raised = self._finish_saving(raised)
        if raised is None and self.error is handled:
            raised = job.finish(handled)
            self.error = raised or handled
        if self._checkpointer and (ours := self._checkpointer.explain(raised)) is not raised:
            raised = self.error = ours
        return raised

    def _finish_saving(
        self, raised: BaseException | None, until_whole: bool = False
    ) -> BaseException | None:
        """Wait for a save in the background. Its error has been logged, so an earlier one wins."""
        try:
            if self._checkpointer is not None:
                self._checkpointer.finish(until_whole=until_whole)
        except CheckpointError as failure:
            return raised or self._note_failure(failure)
        return raised

    def _note_failure(self, error: BaseException) -> BaseException:
        """Tell the peers. Return `error` or, if that is only torch's symptom, what explains it."""
        if not isinstance(session := self._state, Session):
            return error
        if (ours := session.job.explain(error)) is not None:
            ours.__cause__ = error
        session.job.fail(error)
        self.error = ours or error
        return self.error

    def _release(self, session: Session) -> None:
        self._enter(self._idle)
        self._handled_at_start, self._stopping, self._checkpointer = None, False, None
        try:
            with self._excepthook:
                session.close()
        except BaseException as error:
            self.error = self.error or error
            raise
        finally:
            self.stop.clear()

    def _at_exit(self, error: BaseException | None) -> None:
        try:
            self._shut_down(self.error or error)
        except DistributedRuntimeError as failure:
            logger.error("%s: %s", type(failure).__name__, failure)
            cpython.fail_at_exit()

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        if self._checkpointer is not None:
            self._checkpointer.forget_in_child()
        children.abandon(state := self._state, store.server())
        store.stop_serving()
        if isinstance(state, Session):
            self._enter(Forked(state.config, state.topology))
            state.detach_after_fork()
