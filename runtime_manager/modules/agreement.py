"""Making a function on modules one collective call, and comparing what the ranks hold."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from torch import Tensor

from runtime_manager.comm import Communicator, Group, Signature, communicator_of, gradients
from runtime_manager.comm.communicator import ModuleError
from runtime_manager.comm.ops.broadcast import broadcast, broadcast_into
from runtime_manager.comm.signature import Origin, tabulate
from runtime_manager.errors import (
    DistributedRuntimeError,
    MismatchError,
    PlacementError,
    group_ranks,
    outliers,
)

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SAME_CALL = "Every rank must make the same call, for the same module."
_SAME_TENSORS = "Every rank needs the same names, shapes, dtypes and ties; nothing was changed."


class _Report(NamedTuple):
    value: Any


class ModuleCall:
    """One collective call on a module. Between its exchanges, it prepares."""

    def __init__(self, group: Group, method: str, name: object = None, key: object = None) -> None:
        self.group = group
        self.comm = communicator_of(group)
        self.title = method if name is None else f"{method}({name!r})"
        self._method = method
        self._signature = Signature(f"{method}()")
        self._key = key

    def run(self, function: Callable[[], _T]) -> _T:
        """Return `function()`, as an operation in which all ranks succeed or none."""

        def operation(comm: Communicator) -> _T:
            try:
                result = function()
            except Exception as error:
                if comm.call or comm.is_in_step(error):
                    raise
                raise ModuleError from error
            comm.confirm()
            return result

        return self.comm.run(self.title, operation)

    def all_gather(self, report: Any) -> list[Any]:
        """Return each rank's plain data."""
        reports = self.comm.exchange(self._signature, self._key, _Report(report))
        self.comm.prepare()
        return list(reports.value)

    def broadcast(self, obj: Any, src: int) -> Any:
        origin = Origin(self.title, self._key)
        return self.comm.run(self.title, broadcast, origin, obj, src, gradients.of_broadcast)

    def overwrite(self, tensors: Sequence[Tensor], src: int) -> None:
        self.comm.run(self.title, broadcast_into, Origin(self.title, self._key), tensors, src)

    def require_same(
        self,
        what: str,
        values: Iterable[str],
        advice: str = _SAME_CALL,
        kind: type[DistributedRuntimeError] = MismatchError,
    ) -> None:
        """Raise on all ranks unless `values`, one for each rank, are equal."""
        sides = group_ranks(zip(self.comm.ranks, values, strict=True))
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


def collective(
    function: Callable[Concatenate[ModuleCall, _P], _T],
) -> Callable[Concatenate[Group, _P], _T]:
    """Run `function` as an operation of a group's communicator, so that all ranks succeed or none.

    Its keywords `name` and `key`, if it has them, label the call.
    """

    @functools.wraps(function)
    def call_on(group: Group, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        call = ModuleCall(group, function.__name__, kwargs.get("name"), kwargs.get("key"))
        return call.run(lambda: function(call, *args, **kwargs))

    return call_on


def list_names(names: list[str], limit: int = 5) -> str:
    """Return "'a', 'b' and 3 more"."""
    listed = ", ".join(repr(name) for name in names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed
