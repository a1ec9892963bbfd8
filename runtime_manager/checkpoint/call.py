"""A collective call in phases, each of which succeeds on all ranks or raises on all."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from runtime_manager.comm import Signature
from runtime_manager.comm.signature import tabulate
from runtime_manager.errors import CheckpointError, DistributedRuntimeError, group_ranks
from runtime_manager.modules.agreement import ModuleCall

_T = TypeVar("_T")

_IDLE = Signature("the wait for every rank's device")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class CheckpointCall(ModuleCall):
    def run(self, function: Callable[[], _T]) -> _T:
        # Tensors made in inference mode could never be trained, and DTensors fail in it.
        with torch.inference_mode(False), torch.no_grad():
            return super().run(function)

    def on_all(self, function: Callable[..., _T], *args: Any) -> _T:
        """Return `function(*args)`. If that fails on any rank, all raise `CheckpointError`."""
        try:
            result = function(*args)
        except Exception as error:
            if self.comm.call or self.comm.is_in_step(error):
                raise
            self._agree(error)
            raise
        self._agree(None)
        return result

    def on_main(self, function: Callable[..., _T], *args: Any) -> _T | None:
        """`on_all`, where only the main rank has work to do."""
        return self.on_all(lambda: function(*args) if self.group.is_main else None)

    def await_devices(self) -> None:
        """Raise unless every rank is alive, and its device has finished what was queued.

        A collective that an abort has cut short raises nothing and leaves its output unwritten,
        so only after this can what was copied from a device be trusted.
        """
        self.comm.exchange(_IDLE, synchronize=True)
        self.comm.prepare()

    def _agree(self, error: Exception | None) -> None:
        causes = self.all_gather(None if error is None else _explain(error))
        failed = {rank: text for rank, text in zip(self.comm.ranks, causes, strict=True) if text}
        if failed:
            message = f"{self.title} failed\n{tabulate(group_ranks(failed.items()))}"
            raise self.comm.raised_by_all(CheckpointError(message, failed)) from error


@contextlib.contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Say what was being done in front of any error of the block that does not say so itself."""
    try:
        yield
    except DistributedRuntimeError:
        raise
    except Exception as error:
        raise CheckpointError(f"{what}: {_explain(error).rstrip('.')}. {advice}".strip()) from error


def _explain(error: BaseException) -> str:
    if isinstance(error, CheckpointError):
        return str(error)
    cause: BaseException | None = error
    while cause is not None:  # torch.save hides a failed write behind an error of its own.
        if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
            return (
                f"the disk is full, or a limit on space is reached ({cause.strerror}). Free some "
                "space or choose another path. A save needs room beside the checkpoints that `keep`"
                " would then delete"
            )
        cause = cause.__context__
    return f"{type(error).__name__}: {error}"
