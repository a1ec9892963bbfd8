"""What a job remembers of a directory, to tell when another job has saved there."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, MutableMapping

from torch import nn

from runtime_manager.checkpoint.directory import CHECKPOINT, Listing, name_of
from runtime_manager.checkpoint.entries import Entry
from runtime_manager.checkpoint.storage import Location
from runtime_manager.errors import CheckpointError
from runtime_manager.state.wrappers import unwrap


class History:
    """One directory as this job last saw it. Only the main rank uses it.

    Attributes:
        parent: The checkpoint that the job last saved or loaded there.
    """

    def __init__(self) -> None:
        self.parent: int | None = None
        self._numbers: set[int] | None = None  # All that were committed at its latest visit.
        self._ids: dict[int, str] = {}  # Of those among them whose manifests it has read.
        self._own: set[str] = set()
        self._loaded: MutableMapping[nn.Module, dict[str, int | None]] = weakref.WeakKeyDictionary()

    def plan_load(
        self, listing: Listing, loaded: Location | None
    ) -> Callable[[Iterable[Entry] | None], None]:
        """Look now, since another job may save during the load.

        Call the result after it, with the entries if it loaded only weights and numbers.
        That may be only a look, and is a rollback once such a module is saved under its name.
        """
        seen = _seen(listing)
        match = loaded and CHECKPOINT.fullmatch(loaded.resolved().name)

        def note(looked_at: Iterable[Entry] | None) -> None:
            self._numbers, self._ids = seen
            number = int(match[1]) if match else None
            if looked_at is None:
                self.parent = number
                self._loaded.clear()
            else:
                self._loaded.update({each: {name: number} for name, each in _modules(looked_at)})

        return note

    def note_state(self, entries: Iterable[Entry]) -> None:
        """At a save."""
        for name, module in _modules(entries):
            self.parent = self._loaded.pop(module, {}).get(name, self.parent)

    def note_claim(self, id: str) -> None:
        self._own.add(id)

    def note_save(self, listing: Listing, number: int, id: str) -> None:
        self._numbers = {number, *(each for each in listing.numbers if each < number)}
        self._ids[number], self.parent = id, number

    def require_not_overtaken(self, listing: Listing) -> None:
        if self._numbers is None:
            self._numbers, self._ids = _seen(listing)
            return
        number, newest = next(listing.manifests(), (0, None))
        if newest is None or newest.id in self._own:
            return
        if number not in self._numbers or self._ids.get(number, newest.id) != newest.id:
            raise CheckpointError(
                f"another job has saved {listing.run / name_of(number)} since this one last saved "
                "or loaded there, as when a job has been requeued and still runs. Nothing was "
                "saved or deleted. End one of the jobs or give each its own path, or load that "
                "checkpoint to go on from it."
            )


def _modules(entries: Iterable[Entry]) -> list[tuple[str, nn.Module]]:
    return [(x.name, unwrap(x.value)) for x in entries if isinstance(x.value, nn.Module)]


def _seen(listing: Listing) -> tuple[set[int], dict[int, str]]:
    number, newest = next(listing.manifests(), (0, None))
    numbers = {each for each in listing.numbers if each <= number}
    return numbers, {number: newest.id} if newest else {}
