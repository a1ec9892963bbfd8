"""Where a rank's threads are, seen from the watchdog's."""

from __future__ import annotations

import os
import threading
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType

from runtime_manager.compat import blocking
from runtime_manager.compat.cpython import top_frames, waits_for_a_thread
from runtime_manager.watchdog import raw_calls

Position = tuple[int, int]  # Equal for as long as a thread stays inside one call.

_STACK_DEPTH = 30
_OWN_WAITING_CODE = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), package)
    for package in ("comm", "job", "lifecycle", "modules")
)
# The modules of threads that are always there, and never communicate with other ranks.
_HOUSEKEEPING = (
    "IPython.core.history",
    "ipykernel",
    "logging.handlers",
    "multiprocessing.queues",
    "runtime_manager",
    "tensorboard",
    "tensorboardX",
    "torch._inductor.compile_worker",
    "torch.utils.data",
    "tqdm._monitor",
    "wandb.sdk",
)


def position(frame: FrameType) -> Position:
    """In place of the frame, which would keep the user's tensors alive."""
    return id(frame), frame.f_lasti


def other_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one, whose frame would make a cycle."""
    frames = top_frames()
    del frames[threading.get_ident()]
    return frames


def in_torch(frame: FrameType) -> bool:
    """Whether this is code of torch's that may wait for peers."""
    return raw_calls.is_wrapper(frame) or blocking.may_wait(frame)


def is_passive(thread: int, frame: FrameType) -> bool:
    """Whether a thread will make no call, unless one that is blocked in a call acts first."""
    modules = [module for module in map(_module_of, _outwards(frame)) if module != "threading"]
    if modules[:1] == [f"{__package__}.thread"]:  # In `finish`.
        return True
    if thread != threading.main_thread().ident:
        return waits_for_a_thread(frame) or any(map(_keeps_house, modules[-1:]))
    # An event or a queue may be for a housekeeping thread to answer, or for a signal handler.
    for_a_task = frame.f_code.co_name != "wait" or modules[:1] == ["concurrent.futures._base"]
    return waits_for_a_thread(frame) and for_a_task and not any(map(_keeps_house, modules[:1]))


def _keeps_house(module: str) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in _HOUSEKEEPING)


def expendable(tops: Mapping[int, FrameType]) -> set[int | None]:
    """The daemon threads, unless the main thread waits for some thread."""
    main = tops.get(threading.main_thread().ident or 0)
    if main is not None and waits_for_a_thread(main):
        return set()
    return {thread.ident for thread in threading.enumerate() if thread.daemon}


def may_outlast_the_run() -> bool:
    """Whether another thread seems to have raw calls left to make, as an async save has."""
    daemons = {thread.ident for thread in threading.enumerate() if thread.daemon}
    return any(
        thread not in daemons or any(map(in_torch, _outwards(frame)))
        for thread, frame in other_threads().items()
        if not is_passive(thread, frame)
    )


def any_in_collective() -> bool:
    """A communicator may seem busy though no thread is in it: Ctrl-C can cut its exit short."""
    return any(
        frame.f_code.co_filename.startswith(_OWN_WAITING_CODE) or in_torch(frame)
        for frame in other_threads().values()
    )


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class Frames:
    """Follows the thread that makes it, or the main thread if that has ended."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def stack(self) -> str:
        frame = self._top()
        return "".join(traceback.format_stack(frame, _STACK_DEPTH)).rstrip() if frame else ""

    def in_torch(self) -> Position | None:
        """The thread's place, if it is in code of torch's that may wait for peers."""
        frame = self._top()
        return position(frame) if frame and in_torch(frame) else None

    def in_c10d(self) -> Position | None:
        """The same for torch.distributed's functions, which do nothing else for long."""
        frame = self._top()
        inside = frame and (blocking.in_c10d(frame) or raw_calls.is_wrapper(frame))
        return position(frame) if frame and inside else None

    def in_native_wait(self) -> Position | None:
        """The same for DDP and functional collectives, whose native code may also compute."""
        frame = self._top()
        inside = frame and (blocking.in_ddp(frame) or blocking.waits_for_collective(frame))
        return position(frame) if frame and inside else None

    def _top(self) -> FrameType | None:
        # The frames include this one, so a variable for them would make a cycle, and keep the
        # user's tensors alive until the next garbage collection.
        main = threading.main_thread().ident or 0
        return top_frames().get(self._thread) or top_frames().get(main)
