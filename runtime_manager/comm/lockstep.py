"""`Lockstep`: a sequence of collectives and local work that succeeds on all ranks or on none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor

from runtime_manager.comm.communicator import Communicator, LockstepError
from runtime_manager.comm.group import Group, communicator_of
from runtime_manager.comm.ops.broadcast import broadcast, broadcast_into
from runtime_manager.comm.signature import Origin, Signature, tabulate
from runtime_manager.errors import (
    DistributedRuntimeError,
    MismatchError,
    PlacementError,
    group_ranks,
    list_names,
    outliers,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SAME_CALL = "Every rank must make the same call, for the same module."
_SAME_TENSORS = "Every rank needs the same names, shapes, dtypes and ties; nothing was changed."


class Lockstep:
    """One public call, such as `place_module`, that is made of several collectives.

    The function that `run` is given does local work, and calls collectives of the group: those of
    this class, or any other. A rank whose work raises joins its peers' next collective to say so,
    and all raise from there. `run` ends with one more, so that the last work is covered too. Put a
    `barrier` before work that no rank may begin unless all can.

    Args:
        group: The ranks that make the call.
        method: The call's name in errors.
        name: What the user calls its subject, for errors.
        key: The user's label for the call.
        error: What all ranks raise if work fails. A `TypeError` or `ValueError` is a bad argument,
            as in any collective: it is raised as it is if all have one, and else is a mismatch.
    """

    def __init__(
        self,
        group: Group,
        method: str,
        name: object = None,
        key: object = None,
        error: type[DistributedRuntimeError] = PlacementError,
    ) -> None:
        self.group = group
        self.comm = communicator_of(group)
        self.title = method if name is None else f"{method}({name!r})"
        self._method = method
        self._signature = Signature(f"{method}()")
        self._key = key
        self._error = error

    def run(self, function: Callable[[], _T]) -> _T:
        """Return `function()` on all ranks, or raise on all."""

        def work() -> _T:
            try:
                return function()
            except Exception as error:
                if self.comm.is_in_step(error):
                    raise
                bad_argument = isinstance(error, TypeError | ValueError)
                raise LockstepError(MismatchError if bad_argument else self._error) from error

        result: _T = self.comm.run(self.title, Communicator.all_or_none, work)
        return result

    def all_gather(self, report: Any) -> list[Any]:
        """Return each rank's plain data."""
        exchange = Communicator.exchange, self._signature, self._key, (report,)
        return list(self.comm.run(self.title, *exchange)[0])

    def barrier(self) -> None:
        """Raise unless the work so far has succeeded on every rank."""
        self.all_gather(None)

    def broadcast(self, obj: Any, src: int) -> Any:
        origin = Origin(self.title, self._key)
        return self.comm.run(self.title, broadcast, origin, obj, src)

    def overwrite(self, tensors: Sequence[Tensor], src: int) -> None:
        self.comm.run(self.title, broadcast_into, Origin(self.title, self._key), tensors, src)

    def require_same(
        self,
        what: str,
        value: str,
        advice: str = _SAME_CALL,
        kind: type[DistributedRuntimeError] = MismatchError,
    ) -> None:
        """Raise on all ranks unless they all pass the same `value`."""
        sides = group_ranks(zip(self.comm.ranks, self.all_gather(value), strict=True))
        if len(sides) > 1:
            error = kind(
                f"ranks disagree on {what} in {self._method}\n{tabulate(sides)}\n{advice}",
                outliers(sides.values()),
            )
            raise self.comm.raised_by_all(error)

    def require_same_tensors(
        self,
        tensors: dict[str, str],
        src: int,
        kind: type[DistributedRuntimeError] = PlacementError,
        advice: str = _SAME_TENSORS,
    ) -> None:
        """Raise on all ranks, naming a tensor, unless all have the same names and descriptions."""
        if len(set(self.all_gather(Signature(repr(sorted(tensors.items()))).digest))) == 1:
            return
        by_rank = dict(zip(self.comm.ranks, everyone := self.all_gather(tensors), strict=True))
        names = sorted(
            {name for theirs in everyone for name, _ in theirs.items() ^ tensors.items()}
        )
        sides = group_ranks(
            (rank, theirs.get(names[0], "absent")) for rank, theirs in by_rank.items()
        )
        others = f"So do {list_names(names[1:])}. " if names[1:] else ""
        error = kind(
            f"{self.title}: {names[0]!r} differs between ranks\n{tabulate(sides)}\n"
            f"{others}{advice}",
            [rank for rank, theirs in by_rank.items() if theirs != everyone[src]],
        )
        raise self.comm.raised_by_all(error)


def lockstep(
    function: Callable[Concatenate[Lockstep, _P], _T],
) -> Callable[Concatenate[Group, _P], _T]:
    """Make `function` take a group, and run in a `Lockstep` of it that has the function's name.

    Its keywords `name` and `key`, if it has them, label the call.
    """

    @functools.wraps(function)
    def call_on(group: Group, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        call = Lockstep(group, function.__name__, kwargs.get("name"), kwargs.get("key"))
        return call.run(lambda: function(call, *args, **kwargs))

    return call_on
