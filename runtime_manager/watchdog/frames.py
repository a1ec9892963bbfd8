"""Where a rank's threads are, seen from the watchdog's."""

from __future__ import annotations

import os
import threading
import traceback
from types import FrameType

import torch
from torch.distributed import distributed_c10d

from runtime_manager.compat.cpython import top_frames

Position = tuple[int, int]  # Equal for as long as a thread stays inside one call.

_STACK_DEPTH = 30
_TORCH_WAITING_CODE = tuple(
    os.path.join(os.path.dirname(torch.__file__), package)
    for package in ("distributed", "autograd", "cuda", "accelerator", "nn/parallel")
)
_OWN_WAITING_CODE = tuple(
    os.path.join(os.path.dirname(os.path.dirname(__file__)), package)
    for package in ("comm", "lifecycle", "modules")
)
_PARTNER_ARGUMENT = {"recv": "src", "send": "dst"}


class Frames:
    """Follows the thread that makes it, or the main thread if that has ended."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def stack(self) -> str:
        frame = self._top()
        return "".join(traceback.format_stack(frame, _STACK_DEPTH)).rstrip() if frame else ""

    def in_torch(self) -> Position | None:
        """The thread's place, if it is in code of torch's that may wait for peers."""
        return self._position(_TORCH_WAITING_CODE)

    def in_c10d(self) -> Position | None:
        """The same for torch.distributed's functions, which do nothing else for long."""
        return self._position((distributed_c10d.__file__,))

    def any_in_collective(self) -> bool:
        """A communicator may seem busy though no thread is in it: Ctrl-C can cut its exit short."""
        return any(
            frame.f_code.co_filename.startswith(_OWN_WAITING_CODE + _TORCH_WAITING_CODE)
            for thread, frame in top_frames().items()
            if thread != threading.get_ident()
        )

    def transfer(self) -> tuple[FrameType, int] | None:
        """The `dist.send` or `dist.recv` call that the thread is in, and the rank that it names."""
        frame = self._top()
        if frame is None or frame.f_code.co_filename != distributed_c10d.__file__:
            return None
        argument = _PARTNER_ARGUMENT.get(frame.f_code.co_name)
        partner = argument and frame.f_locals.get(argument)
        return (frame, partner) if isinstance(partner, int) else None

    def _position(self, code: tuple[str, ...]) -> Position | None:
        frame = self._top()
        if frame is None or not frame.f_code.co_filename.startswith(code):
            return None
        return id(frame), frame.f_lasti

    def _top(self) -> FrameType | None:
        # The frames include this one, so a variable for them would make a cycle, and keep the
        # user's tensors alive until the next garbage collection.
        main = threading.main_thread().ident or 0
        return top_frames().get(self._thread) or top_frames().get(main)
