"""The one encoding of what ranks say to each other, and the messages of the rendezvous.

Anyone can write to a listener or to the store, so a line counts as a message only if it is within
the limits below, and each field has the type that its class declares.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from runtime_manager.cluster import RankInfo

# In bytes. The longest is `Members`, with about 300 for each rank: this is 512 for each of 2**18.
LONGEST_MESSAGE = 128 << 20
LONGEST_HELLO = 64 << 10  # For the first message on a link, whose sender may be anyone.
DEEPEST_MESSAGE = 32  # Of nested lists and objects. Ours have under ten.

_KIND = "@"  # The key that names a message's class. No field can have that name.
_classes: dict[str, type] = {"RankInfo": RankInfo}
_field_types = functools.cache(get_type_hints)
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_NOT_STRUCTURE = bytes(set(range(256)) - {*_STEPS, ord('"')})


class Message:
    """Base of all messages. A field holds JSON's types, a `RankInfo`, or other messages."""

    def __init_subclass__(cls) -> None:
        _classes[cls.__name__] = cls


def encode(message: Message) -> str:
    """One line of JSON. Not pickle, since anyone can connect to a listener."""
    return json.dumps(message, default=lambda part: {_KIND: type(part).__name__, **vars(part)})


def decode(line: str | bytes | bytearray) -> Message | None:
    """The inverse of `encode`; None if the line is not one of ours."""
    data = line.encode() if isinstance(line, str) else line
    if len(data) > LONGEST_MESSAGE or _depth(data) > DEEPEST_MESSAGE:
        return None
    try:
        message = json.loads(data.decode(), object_hook=_build)
    except (ValueError, KeyError, TypeError):
        return None
    return message if isinstance(message, Message) else None


def _depth(data: bytes | bytearray) -> int:
    """How deeply JSON nests. The parser recurses, and can overflow the stack before it raises."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return max(accumulate(map(_STEPS.__getitem__, outside_strings), initial=0))


def _build(fields: dict[str, Any]) -> object:
    if _KIND not in fields:
        return fields
    kind = _classes[fields.pop(_KIND)]
    types = _field_types(kind)
    if not all(_has_type(value, types[name]) for name, value in fields.items()):
        raise TypeError("a field has the wrong type")
    return kind(**fields)


def _has_type(value: object, kind: Any) -> bool:
    """Whether a value from JSON fits an annotation. One that JSON cannot express takes anything."""
    if type(value) is kind:
        return True
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(_has_type(value, part) for part in parts)
    if origin in (list, Sequence):
        return isinstance(value, list) and all(_has_type(item, parts[0]) for item in value)
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(_has_type(v, parts[1]) for v in value.values())
    if kind in (str, int, float, bool, type(None), Message, *_classes.values()):
        return isinstance(value, float | int if kind is float else kind)
    return True


@dataclass(frozen=True)
class Invitation(Message):
    """Where the server listens. The leader, which runs it, posts this in the store."""

    hosts: list[str]
    port: int
    token: str
    leader: RankInfo


@dataclass(frozen=True)
class Formed(Message):
    """The job's processes, by rank. The leader posts this in the store for those that come late."""

    processes: list[str]


@dataclass(frozen=True)
class Hello(Message):
    """The first message on a link, which proves that its sender knows the token.

    The server speaks first, and sends only half of the token: a caller can recognise it by that,
    and a stranger cannot learn the rest.
    """

    token: str
    info: RankInfo | None = None  # The caller's. The server sends none.


@dataclass(frozen=True)
class Overdue(Message):
    """A rank's deadline has passed while it awaited `Members` or, if `linking`, `Linked`."""

    waited: float
    linking: bool


@dataclass(frozen=True)
class Members(Message):
    """Every rank has come."""

    infos: list[RankInfo]
    token: str = (
        ""  # For calling a parent in the tree. It is never in the store for others to read.
    )


@dataclass(frozen=True)
class Refusal(Message):
    """Why the job cannot form: the arguments of a `StartupError`."""

    text: str
    ranks: Sequence[int]


class Retry(Message):
    """This rendezvous is over, and the caller must look for the next."""


class Linked(Message):
    """A rank tells the server that it has reached its parent, or the server that all ranks have."""
