"""The collectives that are an exchange and nothing else: `barrier` and the flags."""

from __future__ import annotations

from torch import Tensor

from runtime_manager.comm.communicator import Communicator
from runtime_manager.comm.signature import Signature
from runtime_manager.comm.tensors import require_storage
from runtime_manager.config.durations import to_duration

_BARRIER = Signature("barrier()")


def barrier(comm: Communicator, key: object, timeout: object) -> None:
    seconds = None if timeout is None else to_duration(timeout).total_seconds()
    comm.exchange(_BARRIER, key, (), (), (), seconds, True)  # Keywords would add a tenth.


def any_equals(
    comm: Communicator, key: object, signature: Signature, flag: object, sought: bool
) -> bool:
    """Whether the truth of any rank's flag is `sought`."""
    if type(flag) is not bool and isinstance(flag, Tensor):
        require_storage(flag)
    return sought in comm.exchange(signature, key, (True,) if flag else (False,))[0]
