"""The one encoding of what ranks say to each other, and the messages of the rendezvous.

Anyone can write to a listener or to the store, so a line counts as a message only if each field has
the type that its class declares. pydantic's validators would check that too, but building them
would slow a start by a tenth.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from pydantic_core import from_json

from runtime_manager.rank_info import RankInfo

# In bytes. The longest is `Members`, with about 300 for each rank: this is 512 for each of 2**18.
LONGEST_MESSAGE = 128 << 20
LONGEST_HELLO = 64 << 10  # For the first message on a link, whose sender may be anyone.

_KIND = "@"  # The key that names a message's class. No field can have that name.
_classes: dict[str, type] = {"RankInfo": RankInfo}
_field_types = functools.cache(get_type_hints)


class Message:
    """Base of all messages. A field holds JSON's types, a `RankInfo`, or other messages."""

    def __init_subclass__(cls) -> None:
        _classes[cls.__name__] = cls


def encode(message: Message) -> str:
    """One line of JSON. Not pickle, since anyone can connect to a listener."""
    text = json.dumps(message, default=_fields, ensure_ascii=False)
    # The bytes of a file name that are not UTF-8 would make it invalid JSON.
    return text.encode(errors="replace").decode()


def _fields(part: object) -> dict[str, object]:
    return {_KIND: type(part).__name__, **vars(part)}


def decode(line: str | bytes | bytearray) -> Message | None:
    """The inverse of `encode`; None if the line is not one of ours."""
    try:
        # This parser limits the depth. Python's own can overflow the stack before it raises.
        message: Message = _build(from_json(line), Message)
    except (ValueError, KeyError, TypeError):
        return None
    return message


def _build(value: Any, kind: Any) -> Any:
    """Make a value from JSON into the type `kind`, or raise."""
    if type(value) is kind or (kind in (int, float) and isinstance(value, int)):
        return value
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:  # Always `X | None`.
        return None if value is None else _build(value, parts[0])
    if origin in (list, Sequence) and isinstance(value, list):
        return [_build(item, parts[0]) for item in value]
    if origin is dict and isinstance(value, dict):
        return {key: _build(item, parts[1]) for key, item in value.items()}
    if isinstance(value, dict) and issubclass(named := _classes[value.pop(_KIND)], kind):
        types = _field_types(named)
        return named(**{name: _build(item, types[name]) for name, item in value.items()})
    raise TypeError("a field has the wrong type")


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
    token: str = ""  # For calling a parent in the tree. Strangers cannot read it in the store.


@dataclass(frozen=True)
class Refusal(Message):
    """Why the job cannot form: the arguments of a `StartupError`."""

    text: str
    ranks: Sequence[int]


class Retry(Message):
    """This rendezvous is over, and the caller must look for the next."""


class Linked(Message):
    """A rank tells the server that it has reached its parent, or the server that all ranks have."""
