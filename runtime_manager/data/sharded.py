"""A source that reads a stream. Its steps hold the samples themselves, in place of indices."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Generator, Mapping
from typing import Any

from runtime_manager.comm import Communicator, Signature
from runtime_manager.data.batching import Batching, Plan, Step, cut
from runtime_manager.data.feed import Feed, Turn
from runtime_manager.data.lane_workers import Share
from runtime_manager.data.lanes import Progress, Reading
from runtime_manager.data.order import Position
from runtime_manager.data.shards import Stream
from runtime_manager.data.sources import Source
from runtime_manager.state.fingerprints import digest

# A rank reads about so many samples, of so many steps at most, before it meets the others.
_SAMPLES_AHEAD, _STEPS_AHEAD = 512, 16
_NONE = object()
_HAS_CHANGED = Signature("next(loader)", "at the start of a loop")


class Sharded(Source):
    """`options` are those of the DataLoader that are about its workers."""

    def __init__(
        self,
        comm: Communicator,
        stream: Stream,
        batching: Batching,
        options: Mapping[str, Any],
    ) -> None:
        self._comm, self._stream = comm, stream
        self._cut, size = cut(batching, batching.global_size), batching.global_size
        slots = range(self._cut[0][0], self._cut[-1][1]) if self._cut else range(0)
        at_once = min(max(_SAMPLES_AHEAD * comm.size // size, 1), _STEPS_AHEAD)
        self._share = Share(size, slots, at_once, stream.is_checked)
        # The user's is for one batch, and a worker sends those of several steps together.
        timeout = options.get("timeout", 0) * at_once * max(len(self._cut), 1)
        self._options = {**options, "timeout": timeout}
        self._feed: Feed | None = None
        self._loops, self._settings = 0, stream.settings()  # As the last loop has left them.

    def __len__(self) -> int:
        raise TypeError("a loader over a stream has no length. Use loader.steps(total).")

    def __str__(self) -> str:
        stream = self._stream
        sizes = f"interleave={stream.interleave}, shuffle_buffer={stream.shuffle_buffer}"
        return f"{stream.identity}, {sizes}"

    def begin(self, position: Position) -> Position:
        stream = self._stream
        start = Progress.at_start(position.epoch, stream.interleave, stream.shuffle_buffer)
        return position._replace(progress=start)

    def plan(self, position: Position, batching: Batching) -> Plan:
        return _Plan(self, position)

    def after(self, position: Position, is_dropped: bool) -> Position:
        """In `steps`, some lanes are well into an epoch by the time that the last begins it."""
        progress: Progress = position.progress
        epoch = max(progress.epoch, position.epoch + 1)
        if is_dropped or progress.epoch < epoch:
            progress = progress.anew(epoch)
        has_begun = any(each != (epoch, 0, 0) for each in progress.cursors)
        return position._replace(
            epoch=epoch, samples=position.samples * has_begun, progress=progress
        )

    def describe(self, position: Position) -> str:
        return f", shards that are read up to {digest(position.progress)[:8]}"

    def state(self, position: Position) -> dict[str, Any]:
        stream = self._stream
        begun = [] if self._has_changed() else self._reading(position, None).begun_shards()
        state = {"identity": stream.identity, "first_samples": stream.first_samples.state(begun)}
        return {"shards": state | position.progress._asdict()}

    def plan_load(
        self, position: Position, state: Mapping[str, Any]
    ) -> tuple[Position, Callable[[], None]]:
        saved = state["shards"]
        if saved["identity"] != self._stream.identity:
            raise ValueError(
                f"this state is that of {saved['identity']}, and the loader has "
                f"{self._stream.identity}, so its position means nothing here. Use the same shards "
                "in the same order, or leave the loader out of what you load."
            )
        cursors = tuple(map(tuple, saved["cursors"]))  # They may have been through JSON.
        progress = Progress(cursors, *(saved[name] for name in Progress._fields[1:]))
        known = saved.get("first_samples", ())
        return position._replace(progress=progress), lambda: self._expect(known)

    def _expect(self, first_samples: Any) -> None:
        self._feed, self._settings = None, self._stream.settings()
        self._stream.first_samples.clear()
        self._stream.first_samples.remember(first_samples)

    def _has_changed(self) -> bool:
        return not self._loops and self._settings != self._stream.settings()

    # Collective

    def looping(self) -> contextlib.ExitStack:
        """What has been read ahead is dropped if the user has changed the dataset since."""
        exchange = Communicator.exchange, _HAS_CHANGED, None, (self._has_changed(),)
        if any(self._comm.run("next(loader)", *exchange)[0]):
            self._feed = None
            self._stream.first_samples.clear()
        self._loops += 1
        # Python 3.10's `contextmanager` would leave a dropped loader, and its workers, in a cycle.
        (stack := contextlib.ExitStack()).callback(self._end_loop)
        return stack

    def _end_loop(self) -> None:
        self._loops, self._settings = self._loops - 1, self._stream.settings()

    def steps(self, position: Position, is_for: bool) -> Generator[Step, None, None]:
        epoch = position.epoch
        while position.progress.epoch <= epoch:
            turn = self._feed_for(position, epoch if is_for else None).take()
            if turn.error:  # The next attempt opens the shards again.
                self._feed = None
                yield Step(position.samples, position.samples, False, {}, error=turn.error)
                continue
            if is_for and turn.after.epoch > epoch:  # The next epoch is whole.
                self._feed, after = None, turn.after.anew(epoch + 1)
            else:
                after = turn.after
            step = self._as_step(position, turn, after)
            position = position._replace(samples=step.stop, progress=after)
            if turn.total:
                yield step

    def peek(self, position: Position) -> Step:
        """A full step of a `for` is that of `steps` too, and spares opening the shards again."""
        feed, turn = self._feed, None
        if feed is not None and feed.goes_on(self._reading(position, position.epoch)):
            turn = feed.peek()
        if turn is None or turn.total < self._share.size:
            turn = self._feed_for(position, None).peek()
        if turn.error:
            raise turn.error
        step = self._as_step(position, turn, turn.after)
        return step._replace(batches=copy.deepcopy(step.batches))  # The user may change them.

    def _reading(self, position: Position, last_epoch: int | None) -> Reading:
        return Reading(self._stream, position.seed, position.shuffle, position.progress, last_epoch)

    def _feed_for(self, position: Position, last_epoch: int | None) -> Feed:
        reading = self._reading(position, last_epoch)
        if self._feed is None or not self._feed.goes_on(reading):
            self._feed = Feed(self._comm, reading, self._share, self._options)
        return self._feed

    def _as_step(self, position: Position, turn: Turn, after: Progress) -> Step:
        low, size = self._share.slots.start, self._share.size
        filled: list[Any] = [_NONE] * len(self._share.slots)
        for slot, samples in turn.samples.items():
            filled[slot - low : slot - low + len(samples)] = samples
        batches = {
            turn.after.turn * size + start: batch
            for start, stop in self._cut
            if (batch := [each for each in filled[start - low : stop - low] if each is not _NONE])
        }
        is_last = turn.after.epoch > position.epoch
        return Step(position.samples, position.samples + turn.total, is_last, batches, after)


class _Plan:
    def __init__(self, source: Sharded, position: Position) -> None:
        self._source, self._position = source, position

    def has_step(self) -> bool:
        return bool(self._position.progress.epoch <= self._position.epoch)

    def require_batches(self, needs_step: bool) -> None:
        """Only reading can tell."""

    def steps(self, is_for: bool) -> Generator[Step, None, None]:
        with self._source.looping():
            yield from self._source.steps(self._position, is_for)

    def peek(self) -> Step:
        with self._source.looping():
            return self._source.peek(self._position)

    def go_past(self, step: Step) -> None:
        pass
