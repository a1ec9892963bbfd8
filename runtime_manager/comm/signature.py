"""A call's signature, which all ranks must share, and the error when they do not."""

from __future__ import annotations

import functools
import hashlib
import inspect
import os
from typing import NamedTuple

import torch

from runtime_manager import errors
from runtime_manager.comm.caches import cached
from runtime_manager.errors import (
    DistributedRuntimeError,
    MismatchError,
    group_ranks,
    name_ranks,
    outliers,
)
from runtime_manager.nested import label_of
from runtime_manager.process.streams import streams

DIGEST_BYTES = 16

_HASHER = hashlib.blake2b(digest_size=DIGEST_BYTES)
_WIDTH = 160
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (errors.__file__, torch.__file__))


class Signature:
    """What a rank asks for. Only its digest travels while the ranks agree."""

    __slots__ = ("call", "digest", "value")

    def __init__(self, call: str, value: str = "", digest_of: bytes | None = None) -> None:
        self.call = call
        self.value = value
        hasher = _HASHER.copy()  # It is quicker than a new one.
        hasher.update(call.encode("utf-8", "backslashreplace"))
        hasher.update(digest_of or value.encode("utf-8", "backslashreplace"))
        self.digest = hasher.digest()

    def __str__(self) -> str:
        return _excerpt(f"{self.call} {self.value}".rstrip(), 0)


class Origin(NamedTuple):
    """In place of a key: what made a call that the user did not make, such as a backward."""

    text: str
    key: object = None


@functools.partial(cached, typed=True)
def with_key(signature: Signature, key: object) -> Signature:
    """Keys stay out of plans, so that a new one at each step costs no new plan."""
    call = signature.call
    if isinstance(key, Origin):
        call, key = f"{key.text}: {call}", key.key
    if key is not None:
        call += f" key={label_of(key)}"
    return Signature(call, signature.value, signature.digest)


class CallRecord(NamedTuple):
    """What one rank did in a call that went wrong."""

    text: str
    site: str
    error: str = ""  # What it raised, if it did.
    kind: str = ""  # If that was in a `Lockstep`, the name of the error for all ranks to raise.

    @property
    def is_bad_argument(self) -> bool:
        return bool(self.error) and self.kind in ("", MismatchError.__name__)


def call_site() -> str:
    """The line of the user's that led here."""
    frame = inspect.currentframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and os.path.basename(path) != "contextlib.py":
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def explain(where: str, records: dict[int, CallRecord]) -> DistributedRuntimeError:
    """The error that every rank raises, given each rank's record."""
    failed = {rank: record for rank, record in records.items() if record.error}
    if in_lockstep := [record for record in failed.values() if record.kind]:
        causes = group_ranks((rank, record.error) for rank, record in failed.items())
        worst = min(in_lockstep, key=lambda record: record.is_bad_argument)
        kind: type[DistributedRuntimeError] = getattr(errors, worst.kind)
        return kind(f"{worst.text} failed\n{tabulate(causes)}", failed)

    sides = group_ranks((rank, (record.text, record.error)) for rank, record in records.items())
    columns = enumerate(zip(*(text for text, error in sides if not error), strict=False))
    difference = next((index for index, letters in columns if len(set(letters)) > 1), 0)
    width = max(len(name_ranks(ranks)) for ranks in sides.values())
    lines = [f"ranks disagree in {where}"]
    for (text, error), ranks in sides.items():
        shown = f"{text} failed with {error}" if error else _excerpt(text, difference)
        lines.append(f"  {name_ranks(ranks):{width}}  {shown}   {records[ranks[0]].site}")
    if failed:
        return MismatchError(
            "\n".join([*lines, f"Fix that error on {name_ranks(failed)}."]), failed
        )
    odd = outliers(sides.values())
    advice = (
        "Every rank must call the same collectives in the same order, on matching values. "
        f"Look for what differs on {name_ranks(odd)}.{streams.advice()}"
    )
    if any(text.startswith("backward") for text, _ in sides):
        advice += (
            " Every rank must backpropagate through a collective's result; "
            "detach the input if no gradient should pass."
        )
    if any(text.startswith("FSDP") for text, _ in sides):
        advice += (
            " Under FSDP, all ranks must run the same forwards and the same blocks, and get"
            " gradients for the same parameters. So choose a branch alike on all ranks, or run"
            " every branch and weigh the unwanted ones by 0. For a random choice, as in LayerDrop,"
            " set seed_per_rank=False."
        )
    return MismatchError("\n".join([*lines, advice]), odd)


def tabulate(groups: dict[str, list[int]]) -> str:
    return "\n".join(f"  {name_ranks(ranks)}: {text}" for text, ranks in groups.items())


def _excerpt(text: str, difference: int) -> str:
    """Shorten a long signature to its start and the place where the ranks differ."""
    if len(text) > _WIDTH and difference > _WIDTH // 2:
        text = f"{text[: _WIDTH // 4]} ... {text[difference - _WIDTH // 4 :]}"
    return text if len(text) <= _WIDTH else f"{text[:_WIDTH]} ..."
