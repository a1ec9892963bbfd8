"""What saving, loading and exporting share as collective calls."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Iterable, Iterator

import torch

from runtime_manager.checkpoint.entries import Entry
from runtime_manager.comm import Lockstep, Signature
from runtime_manager.errors import CheckpointError, DistributedRuntimeError

_IDLE = Signature("the wait for every rank's device")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def require_same_keys(call: Lockstep, entries: Iterable[Entry], options: str) -> None:
    names = sorted(entry.name for entry in entries if not entry.per_rank)
    advice = "Every rank must pass the same keys. What only some ranks have belongs in per_rank."
    call.require_same("the arguments", f"state with the keys {names}, {options}", advice)


def await_devices(call: Lockstep) -> None:
    """Raise unless every rank is alive, and its device has finished what was queued.

    A collective that an abort has cut short raises nothing and leaves its output unwritten, so
    only after this can what was copied from a device be trusted.
    """
    call.comm.run(call.title, lambda comm: comm.exchange(_IDLE, synchronize=True))


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """Tensors made in inference mode could never be trained, and DTensors fail in it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def explained(what: str = "", advice: str = "", always: bool = False) -> Iterator[None]:
    """Make another library's error in the block a `CheckpointError` that says what was tried.

    With `always`, one that is a `CheckpointError` already gets those words too.
    """
    try:
        yield
    except Exception as error:
        is_ours = isinstance(error, DistributedRuntimeError)
        if is_ours and not (always and isinstance(error, CheckpointError)):
            raise
        cause = str(error) if is_ours else _explain(error)
        message = f"{what}: {cause.rstrip('.')}. {advice}".strip() if what else cause
        raise CheckpointError(message) from error


def _explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        return (
            f"the disk is full, or a limit on space is reached ({error.strerror}). Free some space "
            "or choose another path. A save needs room beside the checkpoints that `keep` would "
            "then delete"
        )
    return f"{type(error).__name__}: {error}"
