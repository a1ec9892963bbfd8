"""The `Communicator`: the one copy of the protocol that every collective follows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from threading import RLock, get_ident
from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor

from runtime_manager.comm import autograd
from runtime_manager.comm.abort import AbortToken
from runtime_manager.comm.backends import Backend, DeviceBackend, InlineBackend, LocalBackend
from runtime_manager.comm.backends.inline import Payload, pack_payload
from runtime_manager.comm.backends.shm import SharedMemoryBackend
from runtime_manager.comm.buckets import Bucket, Wire
from runtime_manager.comm.repeats import Repeats
from runtime_manager.comm.signature import (
    DIGEST_BYTES,
    CallRecord,
    Origin,
    Signature,
    call_site,
    explain,
    tabulate,
    with_key,
)
from runtime_manager.comm.spans import run_in_span
from runtime_manager.comm.tensors import CPU, allocate, new
from runtime_manager.compat.torch_autograd import in_backward, may_be_intercepted
from runtime_manager.compat.torch_profiler import IS_ON, PROFILER
from runtime_manager.compat.torch_tensors import increment_version
from runtime_manager.errors import (
    DistributedRuntimeError,
    MismatchError,
    group_ranks,
    outliers,
)

_T = TypeVar("_T")
_Error = TypeVar("_Error", bound=BaseException)
_Sends = Sequence[tuple[int | None, Bucket]]

TWIN = "twin of "  # What the name of a `Communicator.twin` begins with.
EVERY_RANK: Any = object()  # In place of `dst`, for which None must be an error.

_FAILED = Signature("a collective with a bad argument")
_READY = Signature("the next step of its call")
_UNCONNECTED = Backend(0, 0)
_MAY_NOT_FIT = 256 << 20
_IN_STEP = "_runtime_manager_in_step"


def _unchecked(digest: bytes) -> bytes:
    return bytes(DIGEST_BYTES)


def _reversed(digest: bytes) -> bytes:
    return digest[::-1]


class PayloadError(Exception):
    """Its cause is in what this rank sends, so it is a mismatch even if every rank has one."""


class LockstepError(Exception):
    """Its cause is in the work of a `Lockstep`. Its argument is the type for all ranks to raise."""


class Communicator:
    """The ranks of one group, and the order of their calls.

    An operation is a function that `run` calls. It *prepares* on its own, then calls `exchange`,
    which compares signatures and shares metadata, and then moves data through `backend`. An
    `Exception` while it prepares reaches the peers in that exchange, and all raise. Any other
    error would leave the ranks out of step, and so fails the job.

    So an operation that goes on to call others directly pays no more exchanges than theirs, and
    fails the job if it raises between them. One that must outlive such errors is a `Lockstep`.

    Args:
        ranks: The members' ranks in the job.
        rank: This rank's index in `ranks`.
        device: This rank's device.
        connect: Makes the backend for the CPU, at the first exchange, which all members reach.
        accelerator: The backend for tensors of `device`'s type. Without one they go by the CPU.
        label: What follows "collective 7" in messages.
        checked: Whether to compare signatures.
        abort_token: Is set when the job has failed.
        fail_job: Tells the peers of an error, and may raise one that explains it.
        make_twin: Makes another communicator of the same ranks, for `twin`.

    Attributes:
        calls: How many exchanges this rank has entered.
        call: The signature that it waits in or transfers for; None while it prepares or is idle.
        timeout: The limit of that wait, if not the run's.
        thread: The identifier of the thread that made the latest exchange.
        callers: Those of all threads that have made one. The watchdog reads these five.
    """

    def __init__(
        self,
        ranks: tuple[int, ...],
        rank: int,
        device: torch.device,
        connect: Callable[[], Backend],
        accelerator: DeviceBackend | LocalBackend | None,
        *,
        label: str,
        checked: bool,
        abort_token: AbortToken,
        fail_job: Callable[[BaseException], None] | None,
        make_twin: Callable[[DeviceBackend | LocalBackend | None], Communicator],
    ) -> None:
        self.ranks = ranks
        self.rank = rank
        self.size = len(ranks)
        self.device = device
        self.label = label
        self.accelerator_type = None if accelerator is None else device.type
        self.is_checked = checked
        self.calls = 0
        self.call: Signature | None = None
        self.timeout: float | None = None
        self.thread = 0
        self.callers: set[int] = set()
        self._repeats: Repeats | None = None
        self._connect = connect
        self._host: Backend | None = None
        # Of `_host`, and kept here since looking them up would add a tenth to a barrier.
        self._exchange = _UNCONNECTED.exchange
        self._attaches = False
        self._inline: InlineBackend | None = None
        self._accelerator = accelerator
        self._issued: Sequence[int] = ()  # By each rank on the accelerator, where they differ.
        self._asynchronous = device.type != "cpu"
        self._alter_digest = None if checked else _unchecked
        self._closing = False
        self._abort_token = abort_token
        self._fail_job = fail_job
        self._make_twin: Callable[[Any], Communicator] | None = make_twin
        self._disabled_reason: Callable[[], Exception] | None = None
        self._lock = RLock()  # What an operation prepares may itself call collectives.
        self._restore = contextlib.ExitStack()

    # The protocol

    def run(self, name: str, operation: Callable[..., _T], *args: Any) -> _T:
        """Return `operation(self, *args)`, as one collective call called `name`."""
        try:
            # With `call` set, this is another thread, or a signal handler within that call.
            refused = self._disabled_reason or self._abort_token.make_error or self.call
            if refused or not self._lock.acquire(False):
                raise self._unavailable()
            try:
                if PROFILER[IS_ON]:
                    result = run_in_span(name, operation, self, *args)
                else:
                    result = operation(self, *args)
            except Exception as error:
                if self.call is None and not self.is_in_step(error):
                    self._raise_collectively(name, error)
                raise
            if self._asynchronous:  # What was read from the device after an abort is unwritten.
                self._abort_token.check()
            self.call = None
            self._lock.release()
            return result
        except BaseException as error:
            self._leave(error)
            raise

    def exchange(
        self,
        signature: Signature,
        key: object = None,
        metadata: tuple[Any, ...] = (),
        sends: _Sends = (),
        tensors: Sequence[Tensor] = (),
        timeout: float | None = None,
        synchronize: bool = False,
    ) -> Any:
        """Check that all ranks make this call, and all-gather their metadata.

        Args:
            signature: What this rank asks for.
            key: The user's label for the call.
            metadata: A tuple of plain numbers, strings, bytes and containers.
            sends: The buckets of `tensors` that it will go on to send, in order, each to one rank
                or to all. Where an exchange is slow and they are small, they travel with it.
            timeout: The limit of the wait, in place of the run's.
            synchronize: Whether to wait for this rank's device first.

        Returns:
            A tuple like `metadata`, of which each field is a tuple with every rank's value.
        """
        if key is not None:
            signature = with_key(signature, key)
        digest = signature.digest
        if self._alter_digest is not None:
            digest = self._alter_digest(digest)
        if self.thread != get_ident():
            self._note_thread()
        self.timeout = timeout
        self.call = signature
        self.calls += 1
        host = self._host or self._connect_host()
        if self.size == 1 and not synchronize:
            return new(type(metadata), zip(metadata))
        fields = metadata
        if self._attaches:
            fields += (self._attachment(host, sends, tensors, synchronize),)
        if (columns := self._exchange(digest, fields)) is None:
            self.raise_mismatch()
        if self._attaches:
            self._read_attachments(columns[-1])
            columns = columns[:-1]
        return columns and new(type(metadata), columns)

    def repeat(
        self, key: object, value: Any, operation: Callable[..., _T], options: tuple[Any, ...]
    ) -> _T:
        """For `run`: `operation(self, key, value, *options)`, by its record if all ranks have one.

        The operation may change a buffer after a transfer only through its backend.
        """
        if (repeats := self._repeats) is None or may_be_intercepted():
            return operation(self, key, value, *options)
        if prepared := repeats.prepare(operation, key, options, value):
            if self.thread != get_ident():
                self._note_thread()
            self.timeout = None
            self.call, transfer, arguments = prepared
            self.calls += 1
            if transfer(*arguments):
                if arguments[1] is value is not None:
                    increment_version((value,))  # It was written behind autograd's back.
                result: _T = arguments[1]
                return result
            self.calls -= 1
            self.call = None
        return repeats.run_and_record(self, operation, key, value, options)

    def all_or_none(self, work: Callable[[], _T]) -> _T:
        """Within an operation, return `work()`. If that raises on any rank, all raise and go on.

        It costs an exchange, so it is for work that may well fail.
        """
        self.call = None
        result = work()
        self.exchange(_READY)
        return result

    def raised_by_all(self, error: _Error) -> _Error:
        """Mark an error that every rank raises at this point, so that the job goes on."""
        vars(error)[_IN_STEP] = id(self), self.calls
        return error

    def is_in_step(self, error: BaseException) -> bool:
        """Whether `raised_by_all` has marked this error, since the latest exchange."""
        return bool(vars(error).get(_IN_STEP) == (id(self), self.calls))

    def raise_mismatch(self, value: str | None = None) -> NoReturn:
        """Show what each rank asked for, with `value` in place of what its signature says.

        Every rank must have found that they differ.
        """
        assert self.call is not None
        text = f"{self.call.call} {self.call.value if value is None else value}".rstrip()
        records = self._all_gather_records(CallRecord(text, call_site()))
        raise self.raised_by_all(explain(self._where(), records))

    def _note_thread(self) -> None:
        self.thread = get_ident()
        # On a device, autograd's own thread only works for the caller of backward.
        if not (self._asynchronous and in_backward()):
            self.callers.add(self.thread)

    def _unavailable(self) -> Exception:
        if self._disabled_reason is not None:
            error = self._disabled_reason()
        else:
            self._abort_token.check()
            rank = self.ranks[self.rank]
            error = DistributedRuntimeError(
                f"two threads of rank {rank} are in collectives{self.label} at once, which could "
                "mix their data. Call them from one thread, or give each thread its own new_group.",
                [rank],
            )
        vars(error)[_IN_STEP] = id(self), None  # The call was never entered.
        return error

    def _leave(self, error: BaseException) -> None:
        if vars(error).get(_IN_STEP) == (id(self), None):
            del vars(error)[_IN_STEP]  # To a call around this one, it is an error like any other.
            return
        try:
            if self._fail_job is not None and not self.is_in_step(error):
                self._fail_job(error)
        finally:
            self.call = None
            with contextlib.suppress(RuntimeError):  # It may have come before or after the lock.
                self._lock.release()

    def _raise_collectively(self, name: str, error: Exception) -> NoReturn:
        """Take part in the exchange that the peers wait in, and make them raise too."""
        self.timeout, self.call = None, _FAILED
        self.calls += 1
        self._abort_token.check()
        (self._host or self._connect_host()).exchange(_FAILED.digest, ())
        cause = error.__cause__ or error if type(error) in (PayloadError, LockstepError) else error
        kind = error.args[0].__name__ if isinstance(error, LockstepError) else ""
        text = f"{type(cause).__name__}: {cause}".removeprefix(f"{kind}: ")
        records = self._all_gather_records(CallRecord(name, call_site(), text, kind))
        all_bad = all(record.is_bad_argument for record in records.values())
        if all_bad and not isinstance(error, PayloadError):
            raise self.raised_by_all(cause) from cause.__cause__
        raise self.raised_by_all(explain(self._where(), records)) from cause

    def _attachment(
        self, host: Backend, sends: _Sends, tensors: Sequence[Tensor], synchronize: bool
    ) -> tuple[Payload, int]:
        """What goes with an operation's metadata, on gloo or with an accelerator.

        That is the data, if it is small, and the count of the accelerator's collectives so far.
        """
        self._inline, self._issued = None, ()
        limit = host.inline_bytes
        payload = pack_payload(sends, tensors, limit) if sends and limit else None
        if self._asynchronous:
            if synchronize:
                torch.accelerator.synchronize(self.device)
            self._abort_token.check()  # Else this rank might pass on what an aborted kernel left.
        issued = self._accelerator.sequence_number() if self._accelerator else 0
        return payload, issued

    def _read_attachments(self, attachments: Sequence[Any]) -> None:
        if None in attachments:  # From a rank on the CPU, among ranks with an accelerator.
            return
        payloads, issued = zip(*attachments, strict=True)
        if any(payloads) and False not in payloads:
            self._inline = InlineBackend([payload or [] for payload in payloads], self.rank)
        self._issued = issued if issued.count(issued[0]) != self.size else ()

    def _all_gather_records(self, record: CallRecord) -> dict[int, CallRecord]:
        if self._closing:
            record = record._replace(
                text=f"has left the run; its shutdown hook calls {record.text}"
            )
        columns = self._exchange(b"", record) or ()
        return dict(zip(self.ranks, map(CallRecord, *columns), strict=True))

    def _where(self) -> str:
        return f"collective {self.calls}{self.label}"

    def _connect_host(self) -> Backend:
        host = self._connect()
        self._exchange = host.exchange
        self._attaches = bool(host.inline_bytes) or self._asynchronous
        if isinstance(host, SharedMemoryBackend) and not self._attaches:
            self._repeats = Repeats(host)
        self._host = host
        return host

    # For operations

    def backend(self, accelerated: bool) -> Backend:
        """The backend for the transfers that follow an exchange. All ranks must ask alike."""
        if not accelerated:
            return self._inline or self._host  # type: ignore[return-value]
        if self._issued:
            counts = group_ranks(zip(self.ranks, map(str, self._issued), strict=True))
            error = MismatchError(
                f"ranks disagree on what comes before {self.call} ({self._where()}, {call_site()})."
                f" So many collectives have been issued on its process group:\n{tabulate(counts)}\n"
                "The accelerator pairs calls by order alone, so this one would meet one of DDP's, "
                "FSDP's or your own. Issue those in the same order on every rank, or give this "
                "call a new_group. With find_unused_parameters, DDP's order differs by rank.",
                outliers(counts.values()),
            )
            raise self.raised_by_all(error)
        return cast(Backend, self._accelerator)

    @functools.cached_property
    def twin(self) -> Communicator:
        """The same ranks with an order of their own, for calls inside a model's passes and steps.

        Those may run in one thread while the user calls this group's collectives in another.
        """
        return self._make_twin(self._accelerator) if self._make_twin else self

    @property
    def is_enabled(self) -> bool:
        """False while some members cannot come, as in `run_on_main`, and after the run."""
        return self._disabled_reason is None

    @property
    def has_failed(self) -> bool:
        """Whether the job has. Asking does not count as telling the user."""
        return self._abort_token.make_error is not None

    def require_running(self) -> None:
        """Raise if the job has failed, for a wait that is not one of this class's."""
        self._abort_token.check()

    @property
    def in_shared_memory(self) -> bool:
        return self._host is not None and self._host.in_shared_memory

    def wire(self, dtype: torch.dtype, device: torch.device) -> Wire:
        """How a tensor on `device` travels, as `dtype`."""
        return Wire(dtype, self.device if device.type == self.accelerator_type else CPU)

    def require_rank(self, name: str, rank: Any) -> int:
        if type(rank) is int and 0 <= rank < self.size:
            return rank
        if isinstance(rank, bool) or not hasattr(rank, "__index__"):
            raise TypeError(f"{name} must be an int, not {rank!r}")
        if not 0 <= rank < self.size:
            raise ValueError(f"{name}={rank} is not a rank of this group: use 0 to {self.size - 1}")
        return int(rank)

    def allocate(self, allocators: Sequence[Callable[[], Tensor]], nbytes: int) -> list[Tensor]:
        """Results whose size an exchange has told. `nbytes` bounds it, and is equal on all ranks.

        Where memory may well run out, that is an error on all ranks and the job goes on.
        """
        if nbytes < _MAY_NOT_FIT:
            return allocate(allocators)
        call, inline = self.call, self._inline
        results = self.all_or_none(lambda: allocate(allocators))
        self.call, self._inline = call, inline
        return results

    def link(
        self,
        name: str,
        key: object,
        known: tuple[Any, ...],
        inputs: list[Tensor],
        results: list[Tensor],
        index: int | None = None,
        save: bool = False,
    ) -> list[Tensor]:
        """Make the `results` of the present call record a graph, whose backward is one call.

        Args:
            name: The collective, under which its gradient rule is registered.
            key: The user's label for the call.
            known: What the rule needs to know of the call.
            index: Which of the call's tensors this is, if each has a backward of its own.
            save: Whether the rule needs the values of `inputs`.
        """
        on_cpu = self._asynchronous and all(result.is_cpu for result in results)
        if on_cpu and torch.autograd.is_multithreading_enabled():
            # Autograd runs CPU and device nodes in two threads, whose order differs by rank.
            self._restore.enter_context(torch.autograd.set_multithreading_enabled(False))
        which = "" if index is None else f", tensor {index}"
        key = key.key if isinstance(key, Origin) else key
        origin = Origin(f"backward of {name} [collective {self.calls}{which}]", key)
        backward = functools.partial(self.run, "backward", autograd.RULES[name], origin, *known)
        return autograd.link(inputs, results, backward, save=save)

    # For the owner

    def disable(self, reason: Callable[[], Exception] | None) -> None:
        """Make each call raise `reason()` at once; None undoes that."""
        self._disabled_reason = reason

    def begin_closing(self) -> None:
        """From here calls match only those of ranks that are shutting down too.

        Else the barrier in the hook of a rank that left early would let the others pass theirs.
        """
        self._closing, self._repeats = True, None
        self._alter_digest = self._alter_digest or _reversed

    def on_close(self, callback: Callable[[], object]) -> None:
        self._restore.callback(callback)

    def close(self) -> None:
        """Let go of every connection, although a `Group`, a plan or a graph may still hold this."""
        self._connect, self._exchange = LocalBackend, _UNCONNECTED.exchange
        self._host = self._inline = self._accelerator = self._fail_job = self._make_twin = None
        self._repeats = None
        self._restore.close()
