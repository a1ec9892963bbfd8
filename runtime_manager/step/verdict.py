"""Deciding whether replicas that are not equal are at fault, and telling the user why."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

from runtime_manager.comm import Communicator, Signature
from runtime_manager.errors import MismatchError, group_ranks, list_names, name_ranks, outliers
from runtime_manager.step.sketch import Sketch, apart

_UNKNOWN = (
    "Their gradients were averaged, so look for what the ranks then do differently: a learning "
    "rate that differs, a step that only some skip, gradients that each scales or clips by a "
    "number of its own, noise that each draws in a loop over a loader (see seed_per_rank), or "
    "weights that one changes alone."
)


def require_close(
    comm: Communicator,
    signature: Signature,
    recent: Iterable[Sketch],
    own_updates: int,
    explain: Callable[[list[str]], str],
) -> None:
    """Raise unless the replicas have been equal but for rounding, as on unlike processors."""
    mine = [each.projections() for each in recent]
    sketches, updates = comm.exchange(signature, None, (mine, own_updates))
    latest = [theirs[-1] for theirs in sketches]
    differ = functools.partial(apart, updates=max(updates), finely=True)
    suspects = list({name: None for each in latest for name in differ(latest[0], each)})
    (causes,) = comm.exchange(signature, None, (explain(suspects),))
    differ = functools.partial(differ, finely=any(causes))
    for first in sketches[0]:
        if all(any(not differ(first, each) for each in theirs) for theirs in sketches):
            return
    names = list({name: None for each in latest for name in differ(latest[0], each)})
    # Ranks are on one side if they are close to the same rank.
    sides = group_ranks(
        (rank, next(index for index, other in enumerate(latest) if not differ(other, each)))
        for rank, each in zip(comm.ranks, latest, strict=True)
    )
    odd = outliers(sides.values())
    error = MismatchError(
        f"the ranks no longer train the same model: {name_ranks(odd)} of "
        f"{name_ranks(comm.ranks)} {'has' if len(odd) == 1 else 'have'} other values for "
        f"{list_names(names)}. {next(filter(None, causes), _UNKNOWN)} To make the replicas "
        "equal again, load a checkpoint or call broadcast_parameters. If they are meant to "
        "differ, take those steps under no_sync, or set check_collectives=False.",
        odd,
    )
    raise comm.raised_by_all(error)
