"""How each shard of a stream began, to tell whether it gives the same samples when read again.

A position in a shard is only a count. If the shard has changed itself, or can be read only once,
that count would lead to other samples.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from runtime_manager.data.fingerprint import Fields, fields_of
from runtime_manager.state.fingerprints import digest

_REMEMBERED = 1024  # Shards for each open one, which is more than are ever read ahead.


class ShardId(NamedTuple):
    """All that a shard's samples may depend on."""

    seed: int
    epoch: int
    number: int


class FirstSample(NamedTuple):
    """Its `fields` are None if the shard is empty."""

    shard: ShardId
    fields: Fields | None

    @classmethod
    def of(cls, shard: ShardId, samples: list[Any]) -> FirstSample:
        if not samples:
            return cls(shard, None)
        fields = fields_of(samples[0]).items()  # The user's text must not get into a checkpoint.
        return cls(shard, {n: digest(x)[:8] if isinstance(x, str) else x for n, x in fields})


class FirstSamples(dict[ShardId, Fields | None]):
    """Those of the shards that any rank has opened lately. It is the same on all ranks."""

    def __init__(self, interleave: int) -> None:
        self._most = _REMEMBERED * interleave

    def remember(self, found: Iterable[tuple[Iterable[int], Fields | None]]) -> None:
        for numbers, fields in found:
            self.pop(shard := ShardId(*numbers), None)
            self[shard] = fields
            if len(self) > self._most:
                del self[next(iter(self))]

    def state(self, shards: Iterable[ShardId]) -> list[Any]:
        return [[list(each), self[each]] for each in shards if each in self]
