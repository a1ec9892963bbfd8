"""Which checkpoints `keep` deletes."""

from __future__ import annotations

import contextlib
from pathlib import Path

from runtime_manager.checkpoint import directory
from runtime_manager.checkpoint.directory import Listing, name_of
from runtime_manager.checkpoint.manifest import Manifest
from runtime_manager.errors import CheckpointError


def prune(listing: Listing, newest: int, keep: int) -> None:
    """Keep so many whole ones, up to `newest`. Damaged ones go only once they are older."""
    run = listing.run
    manifests = {number: each for number, each in listing.manifests() if number <= newest}
    whole = []
    for number in _most_wanted_first(manifests):
        with contextlib.suppress(CheckpointError):
            manifests[number].require_whole(run / name_of(number))
            whole.append(number)
    if not (kept := whole[:keep]) or newest not in kept:
        return
    sound = [number for number in whole if manifests[number].is_sound]
    spared = {*kept, *sound[:1], max(sound, default=newest)}
    linked = _linked(listing)
    for number in sorted(manifests.keys() - spared):
        checkpoint = run / name_of(number)
        is_surplus = number in whole or (len(kept) == keep and number < min(kept))
        if is_surplus and not (checkpoint.is_link() or checkpoint.name in linked):
            directory.delete(run, number)


def _most_wanted_first(manifests: dict[int, Manifest]) -> list[int]:
    """Newest first, but those that a rollback has abandoned come last."""
    followed, abandoned = [], []
    parent = None
    for number, each in manifests.items():
        if parent is not None and number > parent:
            abandoned.append(number)
        else:
            followed.append(number)
            parent = each.parent
    return followed + abandoned


def _linked(listing: Listing) -> set[str]:
    """The names in the directory that its links point to, or into."""
    root = Path(listing.run.resolved().path)
    links = (each for name in listing.names if (each := listing.run / name).is_link())
    targets = (Path(link.resolved().path) for link in links)
    return {each.relative_to(root).parts[0] for each in targets if root in each.parents}
