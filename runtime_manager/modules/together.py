"""Local steps that succeed on every rank or fail on every rank."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from runtime_manager.comm import Group, compare
from runtime_manager.errors import (
    CollectiveTimeoutError,
    MismatchError,
    PeerError,
    PlacementError,
    name_ranks,
)


@dataclass
class Reports:
    """What this rank tells the others after a step (JSON data), and then what each one told."""

    mine: Any = None
    by_rank: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Call:
    """One call of `method` on the ranks of `group`, for the module that the user calls `name`."""

    group: Group
    method: str
    name: str | None = None

    @property
    def title(self) -> str:
        return self.method if self.name is None else f"{self.method}({self.name!r})"

    @contextlib.contextmanager
    def step(self) -> Iterator[Reports]:
        """Run a block that does not communicate, then share its outcome in one exchange."""
        reports = Reports()
        error = failure = None
        try:
            yield reports
        except (MismatchError, PeerError, CollectiveTimeoutError):
            raise  # The block did communicate, and the others have had the same error.
        except Exception as caught:
            error, reports.mine = caught, None
            prefix = "" if isinstance(error, PlacementError) else f"{type(error).__name__}: "
            failure = [isinstance(error, (TypeError, ValueError)), f"{prefix}{error}"]

        mine = json.dumps([failure, reports.mine])
        differing = compare(self.group, self.method, mine)
        if differing is None:
            outcomes = [json.loads(mine)] * self.group.world_size
        else:
            outcomes = [json.loads(outcome) for outcome in differing]
        failures = {rank: failed for rank, (failed, _) in enumerate(outcomes) if failed}
        if not failures:
            reports.by_rank = [report for _, report in outcomes]
            return
        bad_argument = all(is_argument for is_argument, _ in failures.values())
        if error is not None and bad_argument and differing is None:
            raise error
        table, _ = self._tabulate((rank, text) for rank, (_, text) in failures.items())
        kind = MismatchError if bad_argument else PlacementError
        at_fault = [self.group.ranks[rank] for rank in failures]
        raise kind(f"{self.title} failed\n{table}", at_fault) from error

    def require_same(self, what: str, values: Iterable[Any]) -> None:
        """Raise on all ranks unless `values`, one for each rank, are equal."""
        table, sides = self._tabulate((rank, str(value)) for rank, value in enumerate(values))
        if len(sides) > 1:
            raise MismatchError(
                f"ranks disagree on {what} in {self.method}\n{table}\n"
                "Every rank must make the same call, for the same module.",
                [rank for side in sorted(sides, key=len, reverse=True)[1:] for rank in side],
            )

    def require_same_tensors(
        self,
        tensors: dict[str, str],
        src: int,
        kind: type[MismatchError | PlacementError] = PlacementError,
    ) -> None:
        """Raise on all ranks, naming a tensor, unless all have the same names and descriptions."""
        summaries = compare(self.group, self.method, json.dumps(tensors, sort_keys=True))
        if summaries is None:
            return
        parsed = {summary: json.loads(summary) for summary in set(summaries)}
        names = sorted(
            name
            for name in set().union(*parsed.values())
            if len({described.get(name) for described in parsed.values()}) > 1
        )
        table, _ = self._tabulate(
            (rank, parsed[summary].get(names[0], "absent"))
            for rank, summary in enumerate(summaries)
        )
        others = f"So do {list_names(names[1:])}. " if names[1:] else ""
        raise kind(
            f"{self.title}: {names[0]!r} differs between ranks\n{table}\n{others}"
            "Every rank needs the same names, shapes, dtypes and ties; nothing was changed.",
            [self.group.ranks[r] for r, text in enumerate(summaries) if text != summaries[src]],
        )

    def _tabulate(self, texts: Iterable[tuple[int, str]]) -> tuple[str, list[list[int]]]:
        """Return a line for each distinct text, and the ranks of the world behind each line."""
        sides: dict[str, list[int]] = {}
        ranks = self.group.ranks
        for rank, text in texts:
            sides.setdefault(text, []).append(ranks[rank])
        table = "\n".join(f"  {name_ranks(side)}: {text}" for text, side in sides.items())
        return table, list(sides.values())


def list_names(names: list[str], limit: int = 5) -> str:
    """Return "'a', 'b' and 3 more"."""
    listed = ", ".join(repr(name) for name in names[:limit])
    return f"{listed} and {len(names) - limit} more" if len(names) > limit else listed
