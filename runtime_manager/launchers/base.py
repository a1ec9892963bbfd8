"""What every reader takes and returns: an `Environment` in, a `Launch` out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from runtime_manager.environ import clean
from runtime_manager.errors import ConfigError

_UNSET = ("", "-1", "None")  # What scripts export for an option that was not given.


@dataclass(frozen=True)
class Number:
    """A launcher's number, parsed only on `get`, so that an outranked one may be malformed."""

    origin: str
    get: Callable[[], int]

    def peek(self) -> int | None:
        """The value, or `None` if it is malformed."""
        try:
            return self.get()
        except ConfigError:
            return None


@dataclass(frozen=True)
class Hosts:
    """Where the rank that serves the store may be, likeliest first. Read only on `get`."""

    origin: str
    get: Callable[[], Iterable[str]]


@dataclass(frozen=True)
class Launch:
    """What one launcher tells this process. `None` means that it does not tell."""

    name: str
    rank: Number | None = None
    world_size: Number | None = None
    local_rank: Number | None = None
    local_world_size: Number | None = None
    node_rank: Number | None = None
    num_nodes: Number | None = None
    node_label: str | None = None
    """Tells nodes apart that share a host name. With one, `node_rank` does not group ranks."""
    plain: bool = False
    """It speaks through RANK and WORLD_SIZE, which whoever starts a process may have rewritten."""
    doubt: str | None = None
    """Why the world size is missing or cannot be believed."""
    job: str = ""
    """The same on all ranks, and different for another launch, as far as variables can tell."""
    markers: tuple[str, ...] = ()
    """Where `job` is not enough: variables that the ranks have and their launcher lacks."""
    hosts: Hosts | None = None
    on_first_host: bool | None = None
    """Whether this is the first task of the first of `hosts`, for launchers that tell."""
    agent_store: bool = False
    """The launcher itself serves a store on MASTER_PORT."""
    hints: tuple[str, ...] = ()


class Environment:
    """Variables as people set them: spaces and quotes do not count, and some values mean unset."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.asked: set[str] = set()  # Every name that was looked up.

    def __contains__(self, name: str) -> bool:
        return self.text(name) is not None

    def text(self, *names: str) -> str | None:
        """The value of the first of `names` that is set."""
        self.asked.update(names)
        texts = (clean(self._environ.get(name, "")) for name in names)
        return next((text for text in texts if text not in _UNSET), None)

    def index(self, *names: str) -> Number | None:
        """The first of `names` that is set, as a number that counts from 0."""
        return self._number(names, minimum=0)

    def count(self, *names: str) -> Number | None:
        """The first of `names` that is set, as a number of at least 1."""
        return self._number(names, minimum=1)

    def _number(self, names: Iterable[str], minimum: int) -> Number | None:
        name = next((name for name in names if name in self), None)
        if name is None:
            return None
        text = self.text(name) or ""

        def get() -> int:
            if not re.fullmatch(r"\+?[0-9]{1,18}", text) or int(text) < minimum:
                raise ConfigError(
                    f"{name}={text!r} is not a whole number of at least {minimum}. "
                    f"Correct {name} or unset it."
                )
            return int(text)

        return Number(f"{name}={text}", get)


def token(*parts: str | None) -> str:
    """Join the parts of a job token that are known."""
    return "/".join(part for part in parts if part)
