"""One group's line of communication: whose turn it is, agreement, and what a failure becomes."""

from __future__ import annotations

import json
import marshal
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

import torch

from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends import LocalTransport, Transport
from runtime_manager.comm.backends.buffers import CPU, Scratch
from runtime_manager.comm.calls import (
    REFUSED,
    UNCHECKED,
    Account,
    Call,
    call_site,
    mismatch,
)
from runtime_manager.comm.values import Array, describe_leaf
from runtime_manager.errors import DistributedRuntimeError, MismatchError

_REFUSAL = Call("a collective with a bad argument")


class Channel:
    """`with channel:` takes the group's turn for one collective.

    Only communication belongs in that block. An exception from it, other than `MismatchError`,
    leaves this rank out of step with the others, and so fails the job through `on_failure`.
    """

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        device: torch.device,
        *,
        label: str = "",
        abort_token: AbortToken | None = None,
        checked: bool = True,
    ) -> None:
        self.ranks = ranks
        self.rank = rank
        self.size = len(ranks)
        self.device = device
        self.has_accelerator = device.type != "cpu"
        self.label = label
        self.transport: Transport = LocalTransport()
        self.accelerator: Transport | None = None
        self.accelerator_type: str | None = None
        self.inline_bytes = 0  # Tensors up to this size ride with the agreement.
        self.in_shared_memory = False
        self.scratch = Scratch()
        self.obstacle: Callable[[], Exception] | None = None
        self.on_failure: Callable[[BaseException], None] | None = None
        # Read by the watcher.
        self.calls = 0
        self.call: Call | None = None
        self.timeout: float | None = None
        self._abort_token = abort_token or AbortToken()
        self._checked = self._plain_heads = checked
        self._closing = False
        self._turn = threading.Lock()

    def __enter__(self) -> None:
        if self.obstacle is not None:
            raise self.obstacle()
        if self._abort_token.make_error is not None:
            self._abort_token.check()
        if not self._turn.acquire(False):
            rank = self.ranks[self.rank]
            raise DistributedRuntimeError(
                f"two threads of rank {rank} are in collectives{self.label} at once, which could "
                "mix their data. Call them from one thread, or give each thread its own new_group.",
                [rank],
            )
        self.calls += 1

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.call = self.timeout = None
        self._turn.release()
        if error is not None and self.on_failure and not isinstance(error, MismatchError):
            self.on_failure(error)

    def begin_closing(self) -> None:
        """From here calls match only those of ranks that are shutting down too.

        Else the barrier in the hook of a rank that left early would let the others pass theirs.
        """
        self._closing, self._plain_heads = True, False

    def lane(self, accelerated: bool) -> tuple[Transport, torch.device]:
        """The transport for tensors, and the device on which it needs them."""
        if not accelerated:
            return self.transport, CPU
        assert self.accelerator is not None
        return self.accelerator, self.device

    def describe(self, leaf: Any) -> Array:
        return describe_leaf(leaf, self.accelerator_type)

    def agree(self, call: Call, body: bytes = b"") -> list[bytes]:
        """Return every rank's `body`, each followed by the head, if all made the same call."""
        self.call = call
        head = call.head if self._plain_heads else self._other_head(call)
        messages = self.transport.exchange(body + head)
        for message in messages:
            if not message.endswith(head):
                raise self._mismatch(self._accounts(call.text, refused=False))
        return messages

    def meet(self, call: Call, body: bytes = b"") -> list[bytes]:
        """`agree` as a whole collective, in which most ranks say the same: a barrier or a flag.

        Written out, since the calls that `with` and `agree` make are a third of its time.
        """
        if self.obstacle or self._abort_token.make_error or not self._turn.acquire(False):
            with self:
                return self.agree(call, body)
        try:
            self.calls += 1
            self.call = call
            head = call.head if self._plain_heads else self._other_head(call)
            messages = self.transport.exchange(mine := body + head)
            if messages.count(mine) != self.size:
                for message in messages:
                    if not message.endswith(head):
                        raise self._mismatch(self._accounts(call.text, refused=False))
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        self.call = None
        self._turn.release()
        return messages

    def tell(self, call: Call, note: Any) -> list[Any]:
        """Agree, and return every rank's note: plain numbers, strings, bytes and containers."""
        if self.size == 1:
            return [note]
        return list(map(marshal.loads, self.agree(call, marshal.dumps(note))))

    def refuse(self, method: str, error: Exception, *, as_mismatch: bool = False) -> NoReturn:
        """Take part in a call whose arguments are bad, so that no rank is left waiting.

        If they are bad on every rank, each raises its own error, unless `as_mismatch`.
        """
        with self:
            self.call = _REFUSAL
            self.transport.exchange(REFUSED)
            text = f"{method} failed with {type(error).__name__}: {error}"
            accounts = self._accounts(text, refused=True)
        if not as_mismatch and all(refused for _, _, refused in accounts):
            raise error
        raise self._mismatch(accounts) from error

    def require_rank(self, name: str, rank: Any) -> int:
        if type(rank) is int and 0 <= rank < self.size:
            return rank
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} must be an int, not {rank!r}")
        if not 0 <= rank < self.size:
            raise ValueError(f"{name}={rank} is not a rank of this group: use 0 to {self.size - 1}")
        return int(rank)

    def _other_head(self, call: Call) -> bytes:
        return call.head[::-1] if self._checked else UNCHECKED

    def _accounts(self, text: str, refused: bool) -> list[Account]:
        text = "has left the run; its shutdown hook calls " * self._closing + text
        mine = json.dumps([text, call_site(), refused]).encode()
        return [json.loads(account) for account in self.transport.exchange(mine)]

    def _mismatch(self, accounts: list[Account]) -> MismatchError:
        return mismatch(f"collective {self.calls}{self.label}", self.ranks, accounts)
