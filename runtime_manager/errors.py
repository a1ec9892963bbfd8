"""The exception types, and the wording that their messages share."""

from __future__ import annotations

import errno
import operator
import os
from collections.abc import Hashable, Iterable
from typing import SupportsIndex, TypeVar

_Said = TypeVar("_Said", bound=Hashable)


class DistributedRuntimeError(RuntimeError):
    """The base of every error of this library. It can be pickled.

    Args:
        message: The rank, the cause and the fix.
        ranks: The ranks at fault.

    Attributes:
        ranks: Those ranks as a sorted tuple, which is empty where they are not known.

    Example:
        >>> try:
        ...     manager.check_finite(float("nan") if manager.is_main else 0.0)
        ... except DistributedRuntimeError as error:
        ...     error.ranks
        (0,)
    """

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks: tuple[int, ...] = tuple(sorted(set(ranks)))

    def __reduce__(self) -> tuple[object, ...]:
        # TimeoutError's own version would drop `ranks` from a subclass of both.
        return type(self), self.args[:1], self.__dict__


class ConfigError(DistributedRuntimeError, ValueError):
    """The environment or the arguments are bad, or contradict each other. Nothing has changed.

    Example:
        >>> try:
        ...     manager.group("pipeline")
        ... except ConfigError as error:
        ...     "no group" in str(error)
        True
    """


class NotStartedError(DistributedRuntimeError):
    """The call needs a running runtime.

    Example:
        >>> group = manager.local_group
        >>> manager.shutdown()
        >>> try:
        ...     group.barrier()
        ... except NotStartedError:
        ...     print("The group ended with its run.")
        The group ended with its run.
    """


class StartupError(DistributedRuntimeError):
    """The ranks could not form a job. `start` may be tried again.

    Example:
        >>> try:
        ...     manager = DistributedRuntime().start()
        ... except StartupError as error:
        ...     sys.exit(f"These ranks are at fault: {error.ranks}")
    """


class MismatchError(DistributedRuntimeError):
    """The ranks made different calls, or hold different replicas. All raise it, and can go on.

    Example:
        >>> try:
        ...     manager.barrier(key=manager.rank)
        ... except MismatchError as error:
        ...     assert error.ranks == (1,)
    """


class PlacementError(DistributedRuntimeError):
    """A module cannot be given the same weights on every rank. All raise it, and can go on.

    Example:
        >>> try:
        ...     manager.place_module(torch.nn.Linear(2, 1, device="meta"))
        ... except PlacementError:
        ...     print("No rank has weights.")
        No rank has weights.
    """


class CheckpointError(DistributedRuntimeError):
    """A checkpoint cannot be saved or loaded. All ranks raise it, and can go on.

    Example:
        >>> try:
        ...     manager.load_checkpoint("nowhere", {})
        ... except CheckpointError as error:
        ...     "no checkpoint" in str(error)
        True
    """


class NonFiniteError(DistributedRuntimeError, FloatingPointError):
    """`check_finite` found a NaN or an infinity. All ranks raise it, and can go on.

    Example:
        >>> try:
        ...     manager.check_finite(float("inf"))
        ... except NonFiniteError:
        ...     print("All ranks skip this step.")
        All ranks skip this step.
    """


class PeerError(DistributedRuntimeError):
    """Another rank raised, left, died or froze. The run has failed, and every collective raises.

    Only after an error in `main_first`, `run_on_main` or `breakpoint` can the ranks go on.

    Example:
        >>> try:
        ...     manager.run_on_main(open, "missing.txt")
        ... except (FileNotFoundError, PeerError) as error:
        ...     isinstance(error, PeerError) != manager.is_main
        True
    """


class CollectiveTimeoutError(DistributedRuntimeError, TimeoutError):
    """A living rank did not reach a collective in time, or ranks wait for each other.

    The run has failed, and every collective raises.

    Example:
        >>> try:
        ...     manager.barrier(timeout="1m")
        ... except CollectiveTimeoutError as error:
        ...     sys.exit(f"These ranks are late: {error.ranks}")
    """


class ReducedPrecisionWarning(UserWarning):
    """float32 products are being computed with fewer bits than float32 has, as with TF32.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", ReducedPrecisionWarning)
    """


def error_of_rank(rank: int, text: str) -> DistributedRuntimeError:
    """For a fault that one rank can tell alone. Its peers learn of it as that rank fails."""
    return DistributedRuntimeError(f"on rank {rank}, {text}", [rank])


def lacks_descriptors(problem: BaseException | str) -> bool:
    """Whether a process has too many open files. By the text, as torch's errors have no number."""
    return os.strerror(errno.EMFILE) in str(problem)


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


def list_names(names: list[str], limit: int = 5) -> str:
    """Return "'a', 'b' and 3 more"."""
    listed = ", ".join(repr(name) for name in names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed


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
