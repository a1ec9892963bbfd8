"""The one encoding of what ranks say to each other, and the messages of the rendezvous."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from runtime_manager.cluster import RankInfo

_KIND = "@"  # The key that names a message's class. No field can have that name.
_classes: dict[str, type] = {"RankInfo": RankInfo}


class Message:
    """Base of all messages. A field holds JSON's types, a `RankInfo`, or other messages."""

    def __init_subclass__(cls) -> None:
        _classes[cls.__name__] = cls


def encode(message: Message) -> str:
    """One line of JSON. Not pickle, since anyone can connect to a listener."""
    return json.dumps(message, default=lambda part: {_KIND: type(part).__name__, **vars(part)})


def decode(line: str | bytes) -> Message | None:
    """The inverse of `encode`; None if the line is not one of ours."""

    def build(fields: dict[str, Any]) -> object:
        return _classes[fields.pop(_KIND)](**fields) if _KIND in fields else fields

    try:
        message = json.loads(line, object_hook=build)
    except (ValueError, KeyError, TypeError):
        return None
    return message if isinstance(message, Message) else None


@dataclass(frozen=True)
class Invitation(Message):
    """Where the server listens. The leader, which runs it, posts this in the store."""

    hosts: list[str]
    port: int
    token: str
    leader: RankInfo


@dataclass(frozen=True)
class Hello(Message):
    """The first words on a link. The server gives half of the token; the rest proves a caller."""

    token: str
    info: RankInfo | None = None  # Of the caller. The server tells a stranger nothing.


@dataclass(frozen=True)
class Overdue(Message):
    """A rank's deadline has passed while it awaited `Members` or, if `linking`, `Linked`."""

    waited: float
    linking: bool


@dataclass(frozen=True)
class Members(Message):
    """Every rank has come."""

    infos: list[RankInfo]


@dataclass(frozen=True)
class Refusal(Message):
    """Why the job cannot form: the arguments of a `StartupError`."""

    text: str
    ranks: Sequence[int]


class Retry(Message):
    """This rendezvous is over, and the caller must look for the next."""


class Linked(Message):
    """To the server: this rank has reached its parent. From it: every rank has."""
