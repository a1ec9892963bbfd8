"""Whole runs of a model that draws random numbers, with stops and resumes on other ranks.

Their answer is the same script in one process, with no wrapper, worker or stop.
"""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import BatchSampler, RandomSampler, WeightedRandomSampler

from runtime_manager import DistributedRuntime, Shards
from tests.programs.actions import rarely
from tests.programs.training import Job
from tests.training import whole

EPOCHS, CAP = 2, 2


class Samples:
    def __init__(self, length):
        self.values = torch.randn(length, 3, dtype=torch.float64)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] * random.uniform(0.5, 1) + np.random.randn() + torch.rand(
            3
        ), index


class Meter:
    total = 0.0


class Endless:
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        while True:
            yield from np.random.permutation(self.length).tolist()


@dataclass(frozen=True)
class Stream:
    """In place of an order. `sizes` are those of its shards, before any filter or packing."""

    sizes: tuple[int, ...] = (5,)
    interleave: int | None = None
    shuffles: bool = False
    filters: bool = False
    packs: bool = False

    def shards(self):
        numbered = list(enumerate(self.sizes))
        return Shards(numbered, self.read, interleave=self.interleave, shuffle_buffer=3)

    def read(self, shard):
        number, size = shard
        kept = (at for at in range(size) if not (self.filters and at % 3 == 1))
        values = (at + number * random.random() + np.random.randn() + torch.rand(3) for at in kept)
        while pack := list(itertools.islice(values, 1 + self.packs)):
            yield sum(pack).double() / 10, number


def _in_batches(sampler):
    return {"batch_sampler": BatchSampler(sampler, 2, False), "batches_per_step": 5}


ORDERS = {
    "plain": lambda n: {},
    "shuffled": lambda n: {"shuffle": True},
    "weighted": lambda n: {"sampler": WeightedRandomSampler(range(1, n + 1), n)},
    "own generator": lambda n: {"sampler": RandomSampler(range(n), generator=torch.Generator())},
    "batches": lambda n: _in_batches(RandomSampler(range(n), generator=torch.Generator())),
    "endless": lambda n: {"sampler": Endless(n)},
}


# Each loop yields a step's shares, and None after an epoch. `count` is of the epoch's steps so far.


def by_epochs(loader, other, count):
    for _ in range(loader.epoch, EPOCHS):
        yield from ([share] for share in loader)
        yield None


def with_zip(loader, other, count):
    for _ in range(loader.epoch, EPOCHS):
        yield from zip(loader, other, strict=False)
        yield None


def by_steps(loader, other, count):
    yield from ([share] for share in loader.steps(5))


def with_next(loader, other, count):
    steps = loader.steps(5)
    while len(steps):
        yield [next(steps)]
    next(steps, None)  # After a resume in an epoch's last step, only this ends that epoch.


def with_islice(loader, other, count):
    for _ in range(loader.epoch, EPOCHS):
        yield from ([share] for share in itertools.islice(loader, CAP - count()))
        loader.end_epoch()
        yield None


def with_break(loader, other, count):
    for _ in range(loader.epoch, EPOCHS):
        for share in loader:
            if is_last := count() + 1 == CAP:
                loader.end_epoch()
            yield [share]
            if is_last:
                break
        yield None


LOOPS = {f.__name__: f for f in (by_epochs, with_zip, by_steps, with_next, with_islice, with_break)}


@dataclass(frozen=True)
class Leg:
    """One start of the script. It saves and stops in the step `stop`.

    Attributes:
        runs_on: Whether it takes a further step while it saves, which the next leg takes again.
        in_parts: Whether it loads each entry with a call of its own.
    """

    job: Job
    wrapper: str = "ddp"
    workers: int = 0
    stop: int | None = None
    blocking: bool = True
    runs_on: bool = False
    in_parts: bool = False


@dataclass(frozen=True)
class Run:
    actions: tuple[Leg, ...]
    length: int = 10
    order: str | Stream = "plain"
    loop: str = "by_epochs"
    peeks: bool = False
    evaluates: bool = False
    as_state_dict: bool = False
    keeps_more: bool = False

    def answer(self):
        DistributedRuntime.reset()
        return Script(self, Leg(Job(ranks=1), "none"), None, DistributedRuntime(device="cpu"))

    def parts(self, folder):
        return [_Part(self, leg, folder, leg.job) for leg in self.actions]


@dataclass(frozen=True)
class _Part:
    run: Run
    leg: Leg
    folder: str
    job: Job

    def on(self, manager):
        return Script(self.run, self.leg, self.folder, manager)


class Script:
    faults = ()

    def __init__(self, run, leg, folder, manager):
        self._run, self._leg, self._folder, self._manager = run, leg, folder, manager
        self.seen, self.alike = {}, {}

    def tolerance(self, name):
        return 1e-7

    def _loader(self, order, **options):
        if isinstance(order, Stream):
            options |= {"micro_batch_size": 2, "shuffle": order.shuffles}
            return self._manager.data_loader(order.shards(), 10, **options)
        options |= ORDERS[order](self._run.length)
        if "batch_sampler" not in options:
            options |= {"global_batch_size": 10, "micro_batch_size": 2}
        return self._manager.data_loader(Samples(self._run.length), **options)

    def _model(self):
        # A stream's micro-batch may have one sample, which BatchNorm refuses.
        norm = nn.LayerNorm if isinstance(self._run.order, Stream) else nn.BatchNorm1d
        layers = nn.Linear(3, 4), norm(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1)
        module = nn.Sequential(*layers).double()
        if self._leg.wrapper == "fsdp":
            return self._manager.wrap_fsdp(module)
        if self._leg.wrapper == "ddp":
            return self._manager.wrap_ddp(self._manager.place_module(module))
        return module

    def run(self):
        run, manager = self._run, self._manager
        manager.seed_everything(run.length)
        loader = self._loader(run.order, num_workers=self._leg.workers)
        other, model = self._loader("shuffled"), self._model()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        state = {"model": model, "optimizer": optimizer, "loaders": [loader, other], "count": 0}
        module = manager.unwrap(model)
        if run.as_state_dict:
            state["model"] = module.state_dict()
        if run.keeps_more:
            average = {name: each.detach().clone() for name, each in module.named_parameters()}
            generator, best = (
                torch.Generator().manual_seed(1),
                None if run.as_state_dict else module.state_dict(),
            )
            state |= {"average": average, "rng": [generator], "meter": Meter(), "best": best}
        for keys in ([key] for key in state) if self._leg.in_parts else [list(state)]:
            # Alone, `best` would be a state dict of the model, and fill it.
            part = {key: state[key] for key in [*keys, *["model"] * ("best" in keys)]}
            if self._folder:
                manager.load_checkpoint(self._folder, part, missing_ok=True)
            state.update(part)
        has_saved = False
        if run.peeks and self._folder and (manager.is_main or isinstance(run.order, Stream)):
            loader.peek()
        for shares in LOOPS[run.loop](loader, other, lambda: state["count"]):
            # From the shared streams, which must be alike on all ranks and after a resume.
            rate = 0.02 * (random.random() + np.random.randn() ** 2 / 4 + torch.rand(()).item())
            optimizer.param_groups[0]["lr"] = rate
            state["count"] = 0 if shares is None else state["count"] + 1
            for share in shares or ():
                for (x, _), scale in manager.accumulate(model, share, weight="samples"):
                    x = manager.to_device(x + torch.randn_like(x))
                    ((model(x) - 1).square().mean() * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.keeps_more:  # Through the objects from before the load.
                state["meter"].total += torch.rand((), generator=generator).item()
                for name, each in module.named_parameters():
                    average[name].lerp_(each.detach(), 0.5)
            if run.evaluates and state["count"] == 1:
                self._evaluate(model)
            if is_last := shares and loader.step == self._leg.stop:
                manager.save_checkpoint(self._folder, state, keep=1, blocking=self._leg.blocking)
            ends, has_saved = has_saved or (is_last and not self._leg.runs_on), has_saved or is_last
            if ends:
                break
        manager.wait_for_checkpoint()
        if has_saved:
            return
        if run.keeps_more:
            self.seen["the meter"] = np.array(state["meter"].total)
            self.seen |= {f"the average {k}": whole(x).numpy() for k, x in average.items()}
        self.seen["the steps"] = np.array([loader.step, loader.epoch, other.step])
        for name, value in (manager.full_state_dict(model) or {}).items():
            if name.endswith(("weight", "bias")):  # Running statistics do depend on the ranks.
                self.seen[f"the export's {name}"] = value.numpy()

    @torch.no_grad()
    def _evaluate(self, model):
        """A loader of whole batches, which is left early."""
        x, _ = next(iter(self._manager.data_loader(Samples(8), 4, check_dataset=False)))
        model.eval()(self._manager.to_device(x))
        model.train()


_streams = st.builds(
    Stream,
    st.lists(st.sampled_from([0, 1, 4, 9, 23]), min_size=1, max_size=6).filter(any).map(tuple),
    st.none() | st.integers(1, 6),
    *[st.booleans()] * 3,
)


@st.composite
def runs(draw, jobs):
    loop = draw(st.sampled_from(list(LOOPS)))
    orders = [each for each in ORDERS if each != "endless" or loop not in ("by_epochs", "with_zip")]
    stops = sorted(draw(st.sets(st.integers(1, 5), max_size=2)))
    wrappers = st.sampled_from(["ddp", "fsdp"])
    workers = rarely.flatmap(lambda has: st.integers(has, 2 * has))
    flags = [st.booleans(), st.booleans(), rarely]
    legs = [
        Leg(*map(draw, (st.sampled_from(jobs), wrappers, workers)), stop, *map(draw, flags))
        for stop in [*stops, None]
    ]
    length = 2 * draw(st.integers(3, 15))  # BatchNorm refuses a micro-batch of one sample.
    options = map(draw, (rarely, rarely, rarely, st.booleans()))
    # `zip` needs two loaders of one length.
    order = draw(st.sampled_from(orders) | (st.nothing() if loop == "with_zip" else _streams))
    return Run(tuple(legs), length, order, loop, *options)
