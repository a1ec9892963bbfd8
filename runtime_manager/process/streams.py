"""The owner of the global random generators.

Outside a batch they give the *shared* streams, which a seed makes equal on all ranks. A batch puts
those aside, and seeds the generators from its *place*, which is plain data that no other batch has.
Batches nest, and one that ends takes those inside it along.
"""

from __future__ import annotations

import contextlib
import random
import threading
import time
from collections.abc import Iterator

import numpy as np
import torch

from runtime_manager.compat.torch_autograd import eager_only, is_capturing
from runtime_manager.process import generators, seeding
from runtime_manager.process.generators import CPU, States

_IN_BATCH = (
    " This is inside a batch of a loader or of accumulate, where each rank draws other random "
    "numbers. If they must be alike, draw them outside, close an iterator that you have kept, or "
    "set seed_per_rank=False."
)


class RandomStreams:
    """There is one, as there is one set of generators.

    Attributes:
        lock: Held through a fetch, so that no other thread changes the batch in its middle.
        seeds_training: Whether a loop's body and an iteration of `accumulate` are batches.
        seed: The one that `seed_everything` was last given.
        trained: How many of those bodies and iterations there have been, with gradients on.
        has_looked_for_same_draws: Whether this run has, since it warns only once.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.device, self.seeds_training = CPU, True
        self.seed: int | None = None
        self._first_seed: int | None = None
        self._counts = {"loaders": 0, "accumulations": 0}  # Those numbered since the last seeding.
        self._before: tuple[int, dict[str, int]] | None = None  # Its `initial_seed` and counts.
        self.trained, self.has_looked_for_same_draws = 0, False
        self._open: dict[object, States] = {}  # By owner, the states that its batch has put aside.

    @contextlib.contextmanager
    def of_run(self, device: torch.device, seed_per_rank: bool | None) -> Iterator[None]:
        self._forget()
        self.device, self.seeds_training = device, seed_per_rank is None
        self.has_looked_for_same_draws = False
        try:
            yield
        finally:
            self._forget()
            self.device, self.seeds_training = CPU, True

    def seed_everything(self, seed: int, rank: int = 0) -> None:
        """Seed the shared streams, and torch's on every device, with `rank`'s stream of `seed`."""
        own = seeding.seed_for_rank(seed := seeding.require_seed(seed), rank)
        self.end_all()
        before, first = (self.initial_seed(), self._present_counts()), self._first_seed
        self._forget()
        self.seed, self._first_seed = seed, seed if first is None else first
        self._before = before if before[0] != own else None
        random.seed(own)
        np.random.seed(own)
        torch.manual_seed(own)

    def state(self) -> States:
        """The shared streams, and what the places of later batches follow from."""
        seeds = self._first_seed, self.seed
        return {**self.shared(), "seeds": seeds, "counts": dict(self._present_counts())}

    def load(self, state: States) -> None:
        """A run that began with another seed keeps its own, as when it loads pretrained weights."""
        self.end_all()
        generators.restore(state, self.device)
        first, last = state.get("seeds", (self._first_seed, self.seed))
        self.seed = last if first == self._first_seed else self.seed
        self._before, self._counts = None, self._counts | state.get("counts", {})

    def note_look_for_same_draws(self) -> None:
        self.has_looked_for_same_draws = True

    def _forget(self) -> None:
        self.end_all()
        self.seed = self._first_seed = self._before = None
        self._counts = dict.fromkeys(self._counts, 0)

    def _present_counts(self) -> dict[str, int]:
        if self._before and self._before[0] == self.initial_seed():  # As after `fork_rng`.
            self._counts, self._before = self._before[1], None
        return self._counts

    def count(self, kind: str) -> int:
        return self._present_counts()[kind]

    def next_number(self, kind: str) -> int:
        self._present_counts()[kind] += 1
        return self._counts[kind]

    def shared(self) -> States:
        with self.lock:
            outermost = next(iter(self._open.values()), None)
            return dict(generators.as_plain(outermost or generators.capture(self.device)))

    def initial_seed(self) -> int:
        """`torch.initial_seed()` of the shared streams."""
        with self.lock:
            if not self._open:
                return torch.initial_seed()
            state = generators.as_tensor(next(iter(self._open.values()))["cpu"])
        return torch.Generator("cpu").set_state(state).initial_seed()

    # Batches

    @property
    def is_in_batch(self) -> bool:
        return bool(self._open)

    def advice(self) -> str:
        """For an error about ranks that differ."""
        return _IN_BATCH if self._open and self.seeds_training else ""

    @eager_only
    def begin(self, owner: object, place: object) -> None:
        """If `owner` has a batch open, this one takes its place, which costs far less."""
        if self.device.type != "cpu" and is_capturing():  # A graph may record no new seed.
            return
        with self.lock:
            if owner not in self._open:
                self._open[owner] = generators.capture(self.device, will_seed=True)
            while next(reversed(self._open)) is not owner:
                self._open.popitem()
            generators.seed(place, self.device)

    def begin_training(self, owner: object, place: object) -> None:
        if self.seeds_training:
            self.trained += torch.is_grad_enabled()
            self.begin(owner, place)
        else:
            self.end(owner)

    @eager_only
    def end(self, owner: object) -> None:
        with self.lock:
            if (states := self._open.get(owner)) is not None:
                while self._open.popitem()[0] is not owner:
                    pass
                generators.restore(states, self.device)

    def give_way(self, owner: object) -> None:
        """End the batch, and let a thread that waits for the lock have it first."""
        self.end(owner)
        self.lock.release()
        try:
            time.sleep(1e-4)
        finally:
            self.lock.acquire()

    def end_all(self) -> None:
        self.end(next(iter(self._open), None))

    @contextlib.contextmanager
    def batch(self, place: object) -> Iterator[None]:
        with self.lock:
            try:
                self.begin(owner := object(), place)
                yield
            finally:
                self.end(owner)


streams = RandomStreams()
