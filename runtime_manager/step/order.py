"""Checking that all ranks make the same collectives of FSDP, which torch pairs by order alone.

Where a collective blocks, as on the CPU, the ranks compare before each. An accelerator only queues
its collectives, and the host should stay ahead, so there they compare at the end of each forward
and backward. But collectives of different sizes could hang or crash the device before then. So a
rank goes on unchecked only while the sizes are those that all ranks expect from earlier passes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from runtime_manager.comm import Communicator, Signature
from runtime_manager.comm.signature import tabulate
from runtime_manager.errors import MismatchError, group_ranks, outliers

_NAME = "FSDP"
_PERIOD = 6
_MOST_CONTEXTS = 100_000  # About 10 MB.


class Steps:
    """The optimizer steps on one model. A rank's shards fit the others' only if these are equal.

    Attributes:
        published: A hash of the steps up to some backward, which the ranks compare.
        is_broken: Whether a mismatch has cut one of the model's passes short.
    """

    def __init__(self) -> None:
        self.is_broken = False
        self.clear()

    def __str__(self) -> str:
        return f"{self._count} steps, the last with lr={list(self._rates)}"

    def clear(self) -> None:
        self._count = self._backwards = self._history = self.published = 0
        self._rates: tuple[float, ...] = ()

    def add(self, rates: tuple[float, ...]) -> None:
        self._count, self._rates = self._count + 1, rates
        self._history = hash((self._history, *filter(math.isfinite, rates)))

    def note_backward(self) -> None:
        # Not at once, so that `check_replicas` after the first steps can tell more, as under DDP.
        self._backwards += 1
        if self._backwards % _PERIOD == 0:
            self.publish()

    def publish(self) -> None:
        self.published = self._history

    def note_mismatch(self) -> None:
        self.is_broken = True


class Collective(NamedTuple):
    text: str
    size: int  # Equal for two collectives only if the backend can pair them.
    steps: Steps


class Order:
    """The collectives of all FSDP models over one group.

    Attributes:
        model_numbers: For the models, in the order in which they are wrapped.
    """

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.model_numbers = itertools.count(1)
        self._unchecked: list[Collective] = []
        self._predictor = None if comm.accelerator_type is None else _Predictor()

    def before(self, collective: Collective, fatal: bool, can_share: bool) -> bool:
        """With `fatal`, a mismatch fails the job, since ranks outside the group would wait.

        Returns whether the ranks have met, and all `can_share` memory for this collective.
        """
        self._unchecked.append(collective)
        if self._predictor is not None and self._predictor.expects(collective.size):
            return False
        fatal = fatal or len(self._unchecked) > 1
        return self.comm.run(_NAME, self._compare, "", fatal, can_share)

    def end_pass(self) -> None:
        if self._predictor is not None and self._predictor.end_pass():
            self.comm.run(_NAME, self._compare, "; then it has finished", True, False)

    def _compare(self, comm: Communicator, ending: str, fatal: bool, can_share: bool) -> bool:
        collectives, self._unchecked = self._unchecked, []
        steps = list(dict.fromkeys(each.steps for each in collectives))
        try:
            signature = _signature("; ".join(each.text for each in collectives) + ending)
            return require_same_steps(comm, signature, steps, can_share)
        except MismatchError as error:
            for each in steps:
                each.note_mismatch()
            if fatal:  # Unlike the first, this error is not marked as one that all ranks raise.
                raise MismatchError(str(error), error.ranks) from None
            raise


@functools.lru_cache(maxsize=1024)
def _signature(text: str) -> Signature:
    return Signature(_NAME, text)


def require_same_steps(
    comm: Communicator, signature: Signature, models: Iterable[Steps], can_share: bool = False
) -> bool:
    """An exchange, which compares the models' optimizer steps. Returns whether all can share."""
    steps = list(models)
    history = sum(each.published for each in steps)
    histories, sharing = comm.exchange(signature, None, (history, can_share))
    if histories.count(histories[0]) == comm.size:
        return all(sharing)
    (texts,) = comm.exchange(signature, None, ("; ".join(map(str, steps)),))
    sides = group_ranks(zip(comm.ranks, histories, strict=True)).values()
    error = MismatchError(
        "the ranks have taken different optimizer steps on their shards of an FSDP model, which no "
        f"longer fit together\n{tabulate(group_ranks(zip(comm.ranks, texts, strict=True)))}\n"
        "All ranks must take each step, with the same learning rate. To skip one, as on a bad "
        "loss, decide with sync_any, and all_reduce any metric that a scheduler reads.",
        outliers(sides),
    )
    raise comm.raised_by_all(error)


class _Predictor:
    """Expects what came next when the pass so far, and the one or two before it, were last seen.

    Ranks whose passes have had the same sizes expect the same.
    """

    def __init__(self) -> None:
        self._next: dict[Hashable, int] = {}
        self._so_far = self._last = self._last_two = 0

    def expects(self, size: int) -> bool:
        """Whether `size` is the one expected. It is then learnt."""
        contexts = (self._so_far, self._last_two), (self._so_far, self._last), self._so_far
        expected = next((self._next[each] for each in contexts if each in self._next), None)
        self._next[contexts[0]] = self._next[contexts[1]] = size
        self._next.setdefault(contexts[2], size)
        self._so_far = hash((self._so_far, size))
        return size == expected

    def end_pass(self) -> bool:
        """Return whether the pass had any collective."""
        if not self._so_far:
            return False
        self._last_two, self._last, self._so_far = hash((self._last, self._so_far)), self._so_far, 0
        if len(self._next) > _MOST_CONTEXTS:
            self._next.clear()
        return True
