"""The exception types, and the wording that their messages share."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable
from typing import SupportsIndex, TypeVar

_Said = TypeVar("_Said", bound=Hashable)


class DistributedRuntimeError(RuntimeError):
    """Base of every error of this library. `ranks` holds the ranks at fault, where known."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(set(ranks)))

    def __reduce__(self) -> tuple[object, ...]:
        # TimeoutError's own version would drop `ranks` from a subclass of both.
        return type(self), self.args[:1], self.__dict__


class ConfigError(DistributedRuntimeError, ValueError):
    """The environment or the arguments are bad, or contradict each other."""


class NotStartedError(DistributedRuntimeError):
    """The call needs a running runtime."""


class StartupError(DistributedRuntimeError):
    """The ranks could not form a job."""


class MismatchError(DistributedRuntimeError):
    """The ranks did not make the same call. The runtime stays usable."""


class PlacementError(DistributedRuntimeError):
    """A module cannot be given the same weights on every rank."""


class CheckpointError(DistributedRuntimeError):
    """A checkpoint cannot be saved or loaded. All ranks raise it, and the runtime stays usable."""


class NonFiniteError(DistributedRuntimeError, FloatingPointError):
    """`check_finite` found a NaN or an infinity. All ranks raise it, and can go on."""


class PeerError(DistributedRuntimeError):
    """Another rank raised, left, died or froze."""


class CollectiveTimeoutError(DistributedRuntimeError, TimeoutError):
    """A rank is alive, but did not reach a collective in time."""


class ReducedPrecisionWarning(UserWarning):
    """float32 products are being computed with fewer bits than float32 has."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    runs: list[list[int]] = []
    for rank in ordered:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"


def group_ranks(said: Iterable[tuple[int, _Said]]) -> dict[_Said, list[int]]:
    """Map each distinct value of (rank, value) pairs to its ranks, in order of first appearance."""
    groups: dict[_Said, list[int]] = {}
    for rank, value in said:
        groups.setdefault(value, []).append(rank)
    return groups


def outliers(groups: Iterable[list[int]]) -> list[int]:
    """The ranks outside the largest of `groups`. In a tie, the first group counts as right."""
    return [rank for group in sorted(groups, key=len, reverse=True)[1:] for rank in group]


def require_count(name: str, value: object) -> int:
    """Return an argument that must be a whole number of at least 1."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if (count := operator.index(value)) < 1:
        raise ValueError(f"{name} must be at least 1, not {count}")
    return count
