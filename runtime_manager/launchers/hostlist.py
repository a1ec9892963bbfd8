"""Slurm's node lists, such as `gpu[01-04,07],login`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from runtime_manager.errors import ConfigError

_RANGE = r"[0-9]{1,18}(?:-[0-9]{1,18})?"
_ENTRY = rf"(?:[\w.:-]|\[{_RANGE}(?:,{_RANGE})*\])+"


@dataclass(frozen=True)
class HostList:
    """Checked when made and expanded only as it is iterated, so an absurd list costs nothing."""

    text: str
    variable: str = "The node list"

    def __post_init__(self) -> None:
        for entry in self._entries():
            if not re.fullmatch(_ENTRY, entry):
                self._refuse(f"{entry!r} is not a host name with ranges like [1-3,7]")
            for group in re.findall(r"\[(.*?)\]", entry):
                if any(not numbers for numbers, _ in _ranges(group)):
                    self._refuse(f"a range in [{group}] runs backwards")

    def __iter__(self) -> Iterator[str]:
        for entry in self._entries():
            parts = re.split(r"\[(.*?)\]", entry)
            groups = range(1, len(parts), 2)
            # scontrol's order: the last group varies fastest, then the first, the second, ...
            yield from _expand(parts, [*reversed(groups[:-1]), *groups[-1:]])

    def _entries(self) -> list[str]:
        return re.findall(r"(?:\[[^\[\]]*\]|[^\s,])+", self.text)

    def _refuse(self, reason: str) -> None:
        raise ConfigError(
            f"{self.variable}={self.text!r} is malformed: {reason}. "
            "Correct it, or set MASTER_ADDR to the host of rank 0."
        )


def _ranges(group: str) -> Iterator[tuple[range, int]]:
    """Yield each range of "1,05-07" with the width that it is padded to."""
    for item in group.split(","):
        first, _, last = item.partition("-")
        yield range(int(first), int(last or first) + 1), len(first)


def _expand(parts: list[str], slowest_first: list[int]) -> Iterator[str]:
    # Not itertools.product, which would build every range whole.
    if not slowest_first:
        yield "".join(parts)
        return
    at, *rest = slowest_first
    for numbers, width in _ranges(parts[at]):
        for number in numbers:
            yield from _expand([*parts[:at], f"{number:0{width}}", *parts[at + 1 :]], rest)
