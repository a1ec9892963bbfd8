"""`DistributedLoader`: torch's DataLoader, with a position that all ranks share."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import operator
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple

from runtime_manager.comm import Communicator, Signature
from runtime_manager.data.batching import Batching, MicroBatches, Plan, Step
from runtime_manager.data.fingerprint import Fingerprint
from runtime_manager.data.loop import Site, caller, is_over
from runtime_manager.data.order import Position
from runtime_manager.data.reader import Fetch, Reader, nested_datasets
from runtime_manager.data.samplers import attributes
from runtime_manager.data.saved import read_position, require_same_dataset
from runtime_manager.data.sources import Source
from runtime_manager.errors import DistributedRuntimeError, error_of_rank
from runtime_manager.process import seeding
from runtime_manager.process.progress import progress
from runtime_manager.process.streams import streams

logger = logging.getLogger("runtime_manager")

_LEFT_EARLY = (
    "a new `for` began over a loader whose last pass was left early, as by `break`, `zip` or "
    "`next(iter(loader))`. It would drop the rest of that epoch, which a run that resumes from a "
    "checkpoint would train on. Call loader.peek() to look at a step, loader.steps(total) to go on "
    "from the position, or loader.end_epoch() to drop the rest."
)
_DROPPED = (
    "An earlier `for` over a loader in this checkpoint was left early, as by `next(iter(loader))`, "
    "and loader.epoch counts it as an epoch. A loop that resumes at loader.epoch would lose one. "
    "Call loader.peek() to look at a step, or loader.end_epoch() to drop the rest on purpose."
)
_SUPERSEDED = (
    "a pass went on over a loader that has since begun another pass, or loaded a state. A loader "
    "has one position: start a new `for`, or make another one."
)
_EMPTY_PASS = (
    "this pass over the loader is empty, since its state was saved in the last step of an epoch. A "
    "loop that counts the epochs itself may lose one here: begin it at loader.epoch."
)

# Loaded, and their epoch not read since. A loop over several reads that of only one.
_epoch_unread: weakref.WeakSet[DistributedLoader] = weakref.WeakSet()


@dataclass(eq=False)
class _Pass:
    """One loop's way through one epoch. It also owns the random streams of that loop's body."""

    is_for: bool  # Or else it is part of `steps`.
    is_complete: bool  # Whether the epoch's last step has been handed out.
    is_ended: bool = False  # By `end_epoch`.
    is_open: bool = True
    has_failed: bool = False  # In a fetch.
    made: Site | None = None
    asked: Site | None = None  # For the last step.

    def is_running(self) -> bool:
        return self.is_open and not is_over(self.made, self.asked)


class _Failure(NamedTuple):
    """Of a step's fetch. Raised inside a generator, it would end the pass."""

    errors: list[Exception]  # One, which is taken out, lest it and its traceback hold each other.


class DistributedLoader:
    """This rank's share of each step of a dataset. `DistributedRuntime.data_loader` makes one.

    Each `for` over it is the next epoch, and starting one is collective. An epoch's order depends
    on the seed, the epoch and the dataset's length, and never on the number of ranks, so a run can
    stop on some ranks and resume on others. Its length is the number of steps in a whole epoch.
    Over a stream it has no length, and each step is collective.

    Example:
        >>> loader = manager.data_loader(range(10), 4)
        >>> [manager.all_gather(batch).tolist() for batch in loader]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
        >>> loader.epoch
        1
    """

    _pass: _Pass | None
    _is_in_for: bool  # Whether the last step was handed out by one, and not by `steps`.
    _ended: _Pass | None  # The pass in which `end_epoch` has just begun this epoch.
    _owes_empty_pass: bool  # After a load of what was saved in such a pass.

    def __init__(
        self,
        comm: Communicator,
        dataset: Any,
        source: Source,
        batching: Batching,
        reader: Reader,
        position: Position,
        fingerprint: Fingerprint | None,
    ) -> None:
        self._comm, self._source, self._batching, self._reader = comm, source, batching, reader
        self._dataset, self._fingerprint, self._thread = dataset, fingerprint, get_ident()
        self._is_checkpointed = self._is_epoch_read = self._has_dropped = False
        self._move_to(position)

    @property
    def dataset(self) -> Any:
        """The dataset that was given to `data_loader`. Not collective.

        Example:
            >>> len(manager.data_loader(range(10), 4).dataset)
            10
        """
        return self._dataset

    @property
    def epoch(self) -> int:
        """The epoch in progress, from 0. Not collective.

        It goes up when a pass ends. After a `break` before the last step, it stays.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> [loader.epoch for _ in loader], loader.epoch
            ([0, 0, 0], 1)
        """
        self._finish_pass()
        self._is_epoch_read, epoch = True, self._present_epoch()
        for each in [each for each in _epoch_unread if each._present_epoch() == epoch]:
            _epoch_unread.discard(each)
        return epoch

    @property
    def step(self) -> int:
        """The number of steps handed out, over all epochs and any resume. Not collective.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> [loader.step for _epoch in range(2) for _ in loader]
            [1, 2, 3, 4, 5, 6]
        """
        return self._step

    def __len__(self) -> int:
        """The number of steps in a whole epoch, which is the same on all ranks."""
        return self._batching.count(len(self._source))

    def __iter__(self) -> Iterator[Any]:
        """Begin the next epoch or, after a load or `steps`, the rest of this one. Collective.

        Raises:
            DistributedRuntimeError: The loader has been passed to `save_checkpoint` or
                `load_checkpoint`, and the last `for` was left before the epoch's last step.
            MismatchError: The ranks are not all beginning the same epoch.
            ValueError: There is no `micro_batch_size`, and fewer samples are left than ranks.
        """
        if self._pass and self._pass.is_complete:
            self._next_epoch()
        elif self._is_in_for:
            if self._is_checkpointed:
                raise self._error(_LEFT_EARLY)
            self._has_dropped = True
            self._drop_rest()
        is_owed, self._owes_empty_pass = self._owes_empty_pass, False
        steps = iter(()) if is_owed else _Iterator(self._begin(None), self._pass)
        if self._pass and not is_owed:
            self._pass.made = caller()
        is_empty = is_owed or (self._pass and self._pass.is_complete)
        if is_empty and self in _epoch_unread:
            warnings.warn(_EMPTY_PASS, stacklevel=2)
        return steps

    def steps(self, total: int) -> Steps:
        """Go on from the position, across epochs, until `step` is `total`. Collective.

        The ranks meet when the loop begins, and at each new epoch in it.

        Args:
            total: The number of steps in the whole run, with those that have been taken.

        Returns:
            An iterator of steps. Its `len` is the number that are left, for a progress bar.

        Raises:
            ValueError: An epoch has no step.

        Example:
            >>> loader = manager.data_loader(range(8), 4)
            >>> [manager.all_gather(batch)[0].item() for batch in loader.steps(3)]
            [0, 4, 0]
            >>> len(loader.steps(5))
            2
        """
        total = operator.index(total)
        return Steps(lambda: _Iterator(self._across_epochs(total)), lambda: total - self._step)

    def peek(self) -> Any:
        """Look at the next step, and move nothing. Not collective, unless the dataset is a stream.

        Returns:
            This rank's share of the step that `steps` would give next.

        Raises:
            ValueError: An epoch has no step.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> manager.all_gather(loader.peek()).tolist(), loader.step
            ([0, 1, 2, 3], 0)
        """
        position = self._position()
        if position.samples and not self._plan(position).has_step():
            position = self._source.after(position, is_dropped=False)
            position = position._replace(length=len(self._reader.dataset))
        (plan := self._plan(position)).require_batches(needs_step=True)
        step = plan.peek()
        batches = self._reader.once().read_all(_fetches(place := _place(position), step))
        if not position.samples and (not self._pass or position.epoch != self._start.epoch):
            self._source.leave_early(position)  # The sampler may be changed before that epoch.
        return self._as_step(list(batches), place, step)

    def end_epoch(self) -> None:
        """Drop the rest of the epoch in progress, if one has begun. Not collective.

        Call it on all ranks. Inside a `for` over the loader, it ends that loop, while `steps` goes
        on with the next epoch.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> for _ in loader:
            ...     loader.end_epoch()
            >>> loader.epoch, loader.step
            (1, 1)
        """
        self._owes_empty_pass = False
        this = self._pass
        if not (self._samples or (this and this.has_failed)):
            return
        self._drop_rest()
        if this:
            this.is_ended, self._ended = True, this

    def state_dict(self) -> dict[str, Any]:
        """Return the position, which is the same on all ranks. Not collective.

        Returns:
            The epoch, the number of samples that it has handed out, the step, the seeds, and what
            tells the dataset and the sampler's order again. Samples that workers have only
            prefetched do not count.

        Example:
            >>> loader = manager.data_loader(range(10), 4)
            >>> [loader.state_dict()["samples"] for _ in loader]
            [4, 8, 10]
        """
        self._finish_pass()
        position, ended = self._position(), self._ended
        return {
            **{name: value for name, value in position._asdict().items() if name != "progress"},
            # As in an epoch's last step, the code after the loop is yet to run.
            "empty_pass": self._owes_empty_pass
            or bool(ended and ended.is_for and ended.is_running()),
            "dataset": self._fingerprint and str(self._fingerprint),
            **self._source.state(position),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` give the rest of the saved epoch. Not collective.

        Args:
            state: What `state_dict` returned, on any number of ranks and with any batch sizes. Its
                seeds and `shuffle` replace this loader's.

        Raises:
            ValueError: `state` is not a loader's, or is that of another dataset, or of a sampler
                that no longer gives the same order.

        Example:
            >>> first, second = (manager.data_loader(range(10), size) for size in (4, 3))
            >>> _ = next(iter(first))
            >>> second.load_state_dict(first.state_dict())
            >>> [manager.all_gather(batch).tolist() for batch in second]
            [[4, 5, 6], [7, 8, 9]]
        """
        self._plan_load(state)()

    # The position

    def _plan_load(self, state: Mapping[str, Any]) -> Callable[[], None]:
        position = read_position(state, self._start, self._batching)
        require_same_dataset(state, position, self._reader.dataset, self._fingerprint)
        position, load_source = self._source.plan_load(position, state)

        def load() -> None:
            load_source()
            self._move_to(position)
            self._owes_empty_pass = bool(state.get("empty_pass"))
            _epoch_unread.add(self)

        return load

    def _move_to(self, position: Position) -> None:
        self._start = position
        # These change at every step.
        self._samples, self._step, self._progress = (
            position.samples,
            position.step,
            position.progress,
        )
        self._pass = self._ended = None
        self._is_in_for = self._owes_empty_pass = False

    def _present_epoch(self) -> int:
        return self._start.epoch - self._owes_empty_pass

    def _position(self) -> Position:
        length = self._start.length if self._samples else len(self._reader.dataset)  # It may grow.
        moved = {"samples": self._samples, "step": self._step, "progress": self._progress}
        return self._start._replace(**moved, length=length)

    def _plan(self, position: Position) -> Plan:
        return self._source.plan(position, self._batching)

    def _next_epoch(self, is_dropped: bool = False) -> None:
        self._move_to(self._source.after(self._position(), is_dropped))

    def _finish_pass(self) -> None:
        """One that is complete, and that only a kept `zip` or progress bar holds open."""
        if (this := self._pass) and this.is_complete and not this.is_running():
            this.is_ended = True
            self._next_epoch()

    def _drop_rest(self) -> None:
        if self._plan(self._position()).has_step():
            self._source.leave_early(self._position())
        self._next_epoch(is_dropped=True)

    # Passes

    def _across_epochs(self, total: int) -> Generator[Any, None, None]:
        while True:
            yield from self._begin(max(0, total - self._step))
            if self._step >= total:
                return

    def _begin(self, limit: int | None) -> Generator[Any, None, None]:
        """A pass from the position, to the epoch's end or for `limit` steps."""
        position = self._position()
        plan = self._comm.run("iter(loader)", self._agree, position, bool(limit))
        self._move_to(position)
        is_complete = bool(position.samples) and not plan.has_step()
        self._pass = _Pass(limit is None, is_complete)
        steps = self._hand_out(self._pass, plan, position, limit)
        next(steps)  # Only a generator that has started hears that it is dropped.
        return steps

    def _agree(self, comm: Communicator, position: Position, needs_step: bool) -> Plan:
        (plan := self._plan(position)).require_batches(needs_step)
        text = (
            f"epoch {position.epoch} from sample {position.samples}, length={position.length}, "
            f"seed={position.seed}, shuffle={position.shuffle}, {self._batching}"
        )
        comm.exchange(Signature("iter(loader)", text + self._source.describe(position)))
        return plan

    def _hand_out(
        self, this: _Pass, plan: Plan, position: Position, limit: int | None
    ) -> Generator[Any, None, None]:
        place, reader = _place(position), self._reader
        # Workers are given their batches some steps ahead.
        planned = plan.steps(this.is_for)
        steps, ahead = itertools.tee(itertools.islice(planned, limit))
        seed = seeding.derive_seed(place, position.samples, self._batching.rank)
        batches = reader.read((each for step in ahead for each in _fetches(place, step)), seed)
        try:
            yield
            for step in steps if self._is_current(this) else ():
                if step.error is not None:
                    this.has_failed = True
                    yield _Failure([step.error])
                    if not self._is_current(this):
                        return
                    continue
                fetched: list[Any] = []
                while errors := self._fetch(this, batches, place, step, fetched):
                    this.has_failed = True
                    yield _Failure(errors)
                    if not self._is_current(this):
                        return
                    if len(fetched) == len(step.batches):  # Else it only timed out.
                        self._go_past(this, plan, step)  # Not sooner, lest a save skip it.
                        break
                else:
                    self._step += 1
                    progress.note_step(self._step)
                    self._go_past(this, plan, step)
                    yield self._as_step(fetched, place, step)
                    if not self._is_current(this):
                        return
            next(batches, None)  # DataLoader stops its workers when it finds its end.
            this.is_complete |= this.is_for
        finally:
            planned.close()  # torch's iterator is in a cycle, and would keep a stream's workers.
            streams.end(this)
            this.is_open = False
            if self._pass is this and this.is_complete:
                self._next_epoch()

    def _fetch(
        self, this: _Pass, batches: Iterator[Any], place: int, step: Step, fetched: list[Any]
    ) -> list[Exception]:
        """Fill `fetched` and begin the batch of the loop's body, or else return the error."""
        places, in_background = [(place, at) for at in step.batches], get_ident() != self._thread
        with streams.lock if self._reader.may_draw else contextlib.nullcontext():
            try:
                self._reader.fetch(batches, places, this, fetched, in_background)
            except Exception as error:
                streams.end(this)
                return [error]
            if self._batching.micro_size is None and not in_background:
                streams.begin_training(this, (place, *step.batches, "body"))
            else:
                streams.end(this)
        return []

    def _go_past(self, this: _Pass, plan: Plan, step: Step) -> None:
        self._samples, self._is_in_for, this.is_complete = step.stop, this.is_for, step.is_last
        self._progress = step.progress
        plan.go_past(step)

    def _is_current(self, this: _Pass) -> bool:
        if self._pass is not this and not this.is_ended:
            raise self._error(_SUPERSEDED)
        return not this.is_ended

    def _as_step(self, batches: list[Any], place: object, step: Step) -> Any:
        if self._batching.micro_size is None:
            return batches[0]
        sizes = {at: len(indices) for at, indices in step.batches.items()}
        return MicroBatches(batches, self._comm.ranks, (place, step.start), sizes)

    def _error(self, text: str) -> DistributedRuntimeError:
        return error_of_rank(self._comm.ranks[self._comm.rank], text)


class _Iterator(Iterator[Any]):
    """As with torch's, a step that raises is skipped if the caller asks for the next one."""

    def __init__(self, steps: Generator[Any, None, None], this: _Pass | None = None) -> None:
        self._steps, self._pass, self.close = steps, this, steps.close

    def __next__(self) -> Any:
        if self._pass:
            self._pass.asked = caller()
        if isinstance(step := next(self._steps), _Failure):
            raise step.errors.pop()
        return step


class Steps(Iterator[Any]):
    """What `DistributedLoader.steps` returns.

    Each `for` has a generator that only it holds, so that `break` ends the loop's body even if the
    caller, or a progress bar, keeps this object.
    """

    def __init__(self, begin: Callable[[], Iterator[Any]], left: Callable[[], int]) -> None:
        self._begin, self._left = begin, left
        self._for_next = begin()

    def __len__(self) -> int:
        return max(0, self._left())

    def __iter__(self) -> Iterator[Any]:
        return self._begin()

    def __next__(self) -> Any:
        return next(self._for_next)

    def close(self) -> None:
        self._for_next = self._begin()


def _place(position: Position) -> int:
    """An epoch's, for the random streams. A batch's adds the position at which it begins."""
    return position.run_seed << 128 | position.number << 96 | position.seed << 64 | position.epoch


def _fetches(place: object, step: Step) -> list[Fetch]:
    return [((place, at), indices) for at, indices in step.batches.items()]


def note_checkpoint(values: Iterable[object]) -> None:
    """The loaders among these must from now on do what a resumed run would."""
    for value in values:
        if isinstance(value, DistributedLoader):
            if value._has_dropped and value._is_epoch_read and not value._is_checkpointed:
                logger.warning(_DROPPED)
            value._is_checkpointed = True


def ids_of_parts(loader: DistributedLoader) -> set[int]:
    """Those of its datasets and samplers, and of what they hold."""
    owners = [*nested_datasets(loader.dataset), *loader._source.parts()]
    return {id(each) for owner in owners for each in (owner, *attributes(owner).values())}


def plan_load(
    loader: DistributedLoader, state: Mapping[str, Any], loaded_before: Iterable[object]
) -> Callable[[], None]:
    """Refuse the state now, unless what is loaded before may change the dataset or the sampler."""
    if ids_of_parts(loader).isdisjoint(map(id, loaded_before)):
        return loader._plan_load(state)
    return functools.partial(loader.load_state_dict, state)
